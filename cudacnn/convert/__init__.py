"""Translates CUDA-CNN's config files and checkpoints. See docs/converting.md."""

from cudacnn.convert.conversion import Conversion, convert_config
from cudacnn.convert.weights import convert_checkpoint

__all__ = ["Conversion", "convert_checkpoint", "convert_config"]
