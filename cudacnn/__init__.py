"""Trains image classifiers from a YAML file."""
