"""The arrays behind tensors, and the dispatch from an operation to its NumPy code."""

import functools

import numpy as np

from cudacnn.kernels.backend import Communicator
from cudacnn.kernels.ops import Op
from cudacnn.kernels.tensor import Real, Tensor


class Memory:
    """Scratch arrays may alias each other, so an operation changes only kept ones in place."""

    def __init__(self, real: type[np.floating], world: Communicator | None) -> None:
        self.real = np.dtype(real)
        self.world = world
        self.arrays: dict[Tensor, np.ndarray] = {}

    def dtype(self, tensor: Tensor) -> np.dtype:
        if isinstance(tensor.dtype, Real):
            return self.real
        return np.result_type(self.real, tensor.dtype) if tensor.dtype.kind == "c" else tensor.dtype

    def __getitem__(self, tensor: Tensor) -> np.ndarray:
        if tensor.persistent and tensor not in self.arrays:
            self.arrays[tensor] = np.zeros(tensor.shape, self.dtype(tensor))
            if tensor.initial is not None:
                self.arrays[tensor][...] = tensor.initial
        return self.arrays[tensor]

    def __setitem__(self, tensor: Tensor | None, array: np.ndarray) -> None:
        """None stands for an output that nobody wants."""
        if tensor is None:
            return
        if tensor.persistent:
            self[tensor][...] = array.reshape(tensor.shape)
        else:
            self.arrays[tensor] = np.ascontiguousarray(array, self.dtype(tensor)).reshape(
                tensor.shape
            )

    def get(self, tensor: Tensor | None) -> np.ndarray | None:
        return None if tensor is None else self[tensor]

    def record(self, tensor: Tensor, row: int = 0) -> np.void:
        return self[tensor][row]


@functools.singledispatch
def run(op: Op, memory: Memory) -> None:
    raise NotImplementedError(type(op).__name__)
