"""What a training step would cost on a GPU, counted without one."""
