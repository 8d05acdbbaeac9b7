"""Opens a GPU, compiles kernels, plans streams and memory, and replays CUDA graphs."""
