"""Measurements. Run each from the checkout's root, as `python -m benchmarks.NAME`."""
