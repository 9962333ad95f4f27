"""What `specdec run` does with a file: decode its records in order, write them, and resume after a kill."""
