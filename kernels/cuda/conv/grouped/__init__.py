"""Grouped, depthwise and unshared convolutions."""
