"""The training step: its plan on a device, and the batches and rates that feed it."""
