"""The CUDA back end: .cu files, each beside the launcher that plans it."""
