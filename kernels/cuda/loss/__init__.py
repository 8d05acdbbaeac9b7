"""Losses and penalties, with their gradients."""
