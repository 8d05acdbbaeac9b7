"""The command line: `main`, and a module for each command, with its `add_arguments` and `run`."""
