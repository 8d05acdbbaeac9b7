"""Bringing a batch in, and moving elements."""
