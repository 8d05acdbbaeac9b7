"""Squeeze and excitation, on a map that is normalised and activated as it is loaded."""
