"""The long jobs of `specdec run` and `specdec transcribe`: write their outputs, and resume if a job is killed."""
