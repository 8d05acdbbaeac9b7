"""Decides which images are trained on and which are scored, so that no score is flattered."""
