"""How a request chooses its tokens from the verifier's verdicts: greedily, by sampling, or with beams."""
