"""The weights that a run starts from: drawn at random, or pretrained."""
