"""sources.py turns the caller's input into token ids, and tasks.py turns those into requests and results."""
