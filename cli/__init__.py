"""The command line. Each command is a module with an `EXAMPLE`, `add_arguments(parser)` and `run(args)`."""
