"""The arrays behind tensors, and the dispatch from an operation to its NumPy code."""

import copy
import functools
import weakref
from collections.abc import MutableMapping

import numpy as np
from msgspec import Struct

from cudacnn.kernels.backend import Communicator
from cudacnn.kernels.cpu.jit.kernel import allocate
from cudacnn.kernels.ops import Op
from cudacnn.kernels.tensor import Real, Tensor


class Version(Struct):
    """Counts the writes to a persistent tensor."""

    number: int = 0


class Memory:
    """Tensors have no padding here, and never move: compiled kernels hold their addresses."""

    def __init__(self, real: np.dtype, world: Communicator | None) -> None:
        self.real, self.world = real, world
        self._persistent: MutableMapping[Tensor, np.ndarray] = weakref.WeakKeyDictionary()
        self._versions: MutableMapping[Tensor, Version] = weakref.WeakKeyDictionary()
        self._scratch: dict[Tensor, np.ndarray] = {}

    def with_scratch(self, pool: np.ndarray, offsets: dict[Tensor, int]) -> "Memory":
        """As one program sees it: the same persistent tensors, and its own in `pool`."""
        memory = copy.copy(self)
        memory._scratch = {t: self._view(t, pool[offset:]) for t, offset in offsets.items()}
        return memory

    def version(self, tensor: Tensor) -> Version:
        return self._versions.setdefault(tensor, Version())

    def dtype(self, tensor: Tensor) -> np.dtype:
        if isinstance(tensor.dtype, Real):
            return self.real
        return np.result_type(self.real, tensor.dtype) if tensor.dtype.kind == "c" else tensor.dtype

    def nbytes(self, tensor: Tensor) -> int:
        return tensor.size * self.dtype(tensor).itemsize

    def address(self, tensor: Tensor) -> int:
        return self[tensor].ctypes.data

    def __getitem__(self, tensor: Tensor) -> np.ndarray:
        if tensor in self._scratch:
            return self._scratch[tensor]
        if tensor not in self._persistent:
            array = self._persistent[tensor] = self._view(tensor, allocate(self.nbytes(tensor)))
            if tensor.initial is not None:
                array[...] = tensor.initial
        return self._persistent[tensor]

    def __setitem__(self, tensor: Tensor | None, array: np.ndarray) -> None:
        """None stands for an output that is not wanted."""
        if tensor is not None:
            self[tensor][...] = array.reshape(tensor.shape)

    def get(self, tensor: Tensor | None) -> np.ndarray | None:
        return None if tensor is None else self[tensor]

    def record(self, tensor: Tensor, row: int = 0) -> np.void:
        return self[tensor][row]

    def _view(self, tensor: Tensor, block: np.ndarray) -> np.ndarray:
        return block[: self.nbytes(tensor)].view(self.dtype(tensor)).reshape(tensor.shape)


@functools.singledispatch
def run(op: Op, memory: Memory) -> None:
    """Computes an operation that is written in NumPy."""
    raise NotImplementedError(type(op).__name__)
