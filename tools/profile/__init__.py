"""`specdec profile`: record real inputs for trtexec, and predict the speedup from its timings."""
