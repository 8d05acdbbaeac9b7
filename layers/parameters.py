"""A network's parameters, and the tensors that hold them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Literal

import numpy as np
from msgspec import Struct

from cudacnn.kernels.backend import HALF_PRECISIONS, Precision
from cudacnn.kernels.tensor import Arena, Real, Tensor
from cudacnn.layers.options import Tuning

Kind = Literal["weight", "bias", "scale", "statistic"]
Shape = tuple[int, ...]

# Called with an RNG, the shape, and a function that returns normalised training images.
# In quotes, since NumPy imports `random` when it is first named, and a prediction needs none.
Initializer = Callable[["np.random.Generator", Shape, Callable[[], np.ndarray]], np.ndarray]


class Parameter(Struct, frozen=True):
    """`shape` is PyTorch's, which checkpoints use. `factors` converts it to the kernels' layout."""

    name: str
    layer: str
    kind: Kind
    shape: Shape
    factors: Shape  # outputs, positions, inputs, taps
    initialize: Initializer
    tuning: Tuning
    count: int  # of learned values, which leaves out missing connections
    is_matrix: bool = False  # whether Muon applies: shared weights of a hidden layer
    as_stored: bool = False  # whether checkpoints have the kernels' order, with the channels last

    def to_stored(self, saved: np.ndarray, shape: Shape) -> np.ndarray:
        return (saved if self.as_stored else to_stored(saved, self.factors)).reshape(shape)

    def to_saved(self, stored: np.ndarray) -> np.ndarray:
        outputs, positions, inputs, taps = self.factors
        moved = stored.reshape(positions, taps, inputs, outputs).transpose(3, 0, 2, 1)
        return np.ascontiguousarray(stored if self.as_stored else moved).reshape(self.shape)


def to_stored(saved: np.ndarray, factors: Shape) -> np.ndarray:
    return saved.reshape(factors).transpose(1, 3, 2, 0)


class Weights:
    """Each parameter's master tensor, by name, and in half precision its working copy too."""

    def __init__(self, precision: Precision = "fp32", prefix: str = "") -> None:
        self.precision, self.prefix = precision, prefix
        self.full: dict[str, Tensor] = {}
        self.working: dict[str, Tensor] = {}

    def declare(self, name: str, shape: Shape, padded: Shape) -> Tensor:
        if name not in self.full:
            full = self.full[name] = Tensor(
                self.prefix + name, shape, Real.FULL, padded, persistent=True
            )
            is_half = self.precision in HALF_PRECISIONS
            self.working[name] = _like(full, ":working", Real.WORKING) if is_half else full
        return self.full[name]

    def fill(self, parameters: Mapping[str, Parameter], saved: Mapping[str, np.ndarray]) -> None:
        """Initialises the tensors from a checkpoint, for a plan that has no `State`."""
        for name, tensor in self.full.items():
            stored = parameters[name].to_stored(saved[name], tensor.shape)
            tensor.initial = self.working[name].initial = stored

    def arena_like(self, suffix: str) -> Arena:
        return Arena(_like(tensor, suffix, Real.FULL) for tensor in self.full.values())

    def tensors(self, names: Iterable[str]) -> set[Tensor]:
        return {group[name] for name in names for group in (self.full, self.working)}


def _like(tensor: Tensor, suffix: str, dtype: Real) -> Tensor:
    return Tensor(tensor.name + suffix, tensor.shape, dtype, tensor.padded, persistent=True)
