"""The back ends, which own the buffers and run a bundle's graphs. choice.py picks one."""
