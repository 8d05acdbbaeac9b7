"""The GEMM main loop, split-K, and the choice of tiles."""
