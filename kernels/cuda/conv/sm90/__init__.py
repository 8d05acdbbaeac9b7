"""Convolution on Hopper, by TMA and wgmma."""
