"""Find a checkpoint and read it: its weights, its tokenizer and its generation settings. Start at checkpoint.py."""
