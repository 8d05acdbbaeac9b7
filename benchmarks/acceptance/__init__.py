"""All that must be run on a GPU, in one command. Only `checks` imports cudacnn."""
