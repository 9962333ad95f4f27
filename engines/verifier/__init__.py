"""The encoder and the verifier as plain calls on tokens, over any back end."""
