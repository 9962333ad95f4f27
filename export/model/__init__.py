"""The one Transformer, and running it in torch."""
