"""Find a checkpoint, and read it into the Transformer with its tokenizer and settings."""
