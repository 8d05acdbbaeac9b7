"""Training: the LR schedule, the batches, the loop, checkpoints and resuming."""
