"""`specdec run` on a file: decode its records in order, write them, and resume if the job is killed."""
