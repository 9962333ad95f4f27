"""fairseq's checkpoints, read without fairseq."""
