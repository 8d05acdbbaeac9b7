"""The algebra that folds a batch norm or a channel scale into a convolution, in training."""
