"""Layers, the primitives that they lower to, and the execution plan."""

from cudacnn.layers import (  # noqa: F401 (importing a module registers its layers)
    convolution,
    dense,
    elementwise,
    joining,
    normalization,
    pooling,
    recurrent,
    shaping,
    transformer,
)
from cudacnn.layers.base import LAYER_TYPES, Layer
from cudacnn.layers.network import DATA, Network, NetworkError, breadth_first

__all__ = ["DATA", "LAYER_TYPES", "Layer", "Network", "NetworkError", "breadth_first"]
