"""Imports every launcher module, so that each registers its operations with `calls`."""
