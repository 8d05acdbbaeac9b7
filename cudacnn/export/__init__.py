"""Writes a model as ONNX. Layers lower to operations, and each operation has one rule here."""

from cudacnn.export.check import TOLERANCE, largest_difference, random_images, real_images
from cudacnn.export.model import to_onnx

__all__ = ["TOLERANCE", "largest_difference", "random_images", "real_images", "to_onnx"]
