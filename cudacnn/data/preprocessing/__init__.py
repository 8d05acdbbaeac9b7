"""Brings decoded pixels to one size, type and range, for training and prediction alike."""
