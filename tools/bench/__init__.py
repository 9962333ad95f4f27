"""`specdec bench`: plain against speculative decoding, the sweeps and their report, and the peers."""
