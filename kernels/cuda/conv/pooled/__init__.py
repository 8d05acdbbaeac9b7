"""A 1 x 1 convolution fused with the 3 x 3 max pooling after it, in both directions."""
