"""Optimisers, gradient accumulation and clipping."""
