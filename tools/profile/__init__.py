"""`specdec profile`: real inputs for trtexec, and the speed-up that its timings predict."""
