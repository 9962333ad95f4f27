"""Read fairseq's checkpoints without importing fairseq."""
