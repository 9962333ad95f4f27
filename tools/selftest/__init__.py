"""`specdec selftest`: check what works on this machine, with random models and no download."""
