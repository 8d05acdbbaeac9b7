"""Convolution of images with few channels, as in a first layer, by halo tiles and mma.sync."""
