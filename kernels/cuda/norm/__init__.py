"""Normalisation layers: their statistics, and local response normalisation."""
