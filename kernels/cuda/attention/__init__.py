"""Attention and its gradient, which never store the scores."""
