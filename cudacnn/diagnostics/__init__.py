"""Checks that users can run: gradients by finite differences, and a device against the CPU."""
