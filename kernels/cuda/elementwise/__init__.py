"""Memory-bound kernels: activations, pooling, merges and gathers."""
