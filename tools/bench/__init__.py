"""`specdec bench`: timing in this process, against other libraries (the peers), and over a sweep of settings."""
