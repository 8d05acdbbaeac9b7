"""Kernels that fetch and augment a batch."""
