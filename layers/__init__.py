"""The mathematics: layers, the graph that they form, and its execution plan."""

from cudacnn.layers import convolution, dense, joining, normalization, pooling, recurrent, shaping
from cudacnn.layers.base import LAYER_TYPES, Layer
from cudacnn.layers.network import DATA, Network, NetworkError, breadth_first

__all__ = [
    "DATA", "LAYER_TYPES", "Layer", "Network", "NetworkError", "breadth_first",
    "convolution", "dense", "joining", "normalization", "pooling", "recurrent", "shaping",
]  # fmt: skip
