"""Writes a model as ONNX. Layers lower to primitives, and each primitive has one rule here."""

from cudacnn.export.check import TOLERANCE, largest_difference, random_images, real_images
from cudacnn.export.model import to_onnx

__all__ = ["TOLERANCE", "largest_difference", "random_images", "real_images", "to_onnx"]
