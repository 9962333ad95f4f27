"""How a request chooses its tokens from the verifier's verdicts: greedily, by sampling, with beams, or as given."""
