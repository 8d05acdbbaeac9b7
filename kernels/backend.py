"""What a device must do to run a plan."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np

from cudacnn.kernels.ops import Program
from cudacnn.kernels.tensor import Tensor

# The dtype of activations, and of weights as they are multiplied: what `Real.WORKING` stands for.
Precision = Literal["bf16", "fp16", "fp32", "fp64"]
HALF_PRECISIONS: tuple[Precision, ...] = ("bf16", "fp16")


class DeviceError(Exception):
    """The device cannot be used. The message gives the cause and the cure."""


class TooLarge(Exception):
    """A plan is past what the kernels can index, or what the device can hold."""


class Communicator(Protocol):
    """The ranks that train one model together."""

    rank: int
    size: int

    def broadcast(self, value: Any) -> Any:
        """Rank 0's value."""

    def sum_in_place(self, array: np.ndarray) -> None: ...


@dataclass(frozen=True)
class Timing:
    """One kernel of a program; on the CPU, one operation."""

    kernel: str
    tensor: str
    seconds: float
    flops: int
    bytes_moved: int


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float
    flops_per_second: float


class Backend(Protocol):
    """Work is queued in order, and may finish later. Arrays cross in their logical shapes."""

    description: str  # such as "cuda:0, NVIDIA H100, bf16 on mma.sync"
    precision: Precision

    def free_bytes(self) -> int: ...

    def ceilings(self) -> Ceilings: ...

    def footprint(self, programs: Sequence[Program]) -> int:
        """The bytes that `load` would take. Allocates and compiles nothing."""

    def load(self, programs: Sequence[Program]) -> list[Callable[[], None]]:
        """Returns a function that queues each program.

        Programs loaded together share scratch memory. A persistent tensor outlives them, and is
        the same memory in every load. It may be written or read before any load names it.
        """

    def write(self, tensor: Tensor, array: np.ndarray, first_row: int = 0) -> None:
        """Sets rows of a persistent tensor, after the queued work. `array` is free on return."""

    def write_ahead(self, tensor: Tensor, array: np.ndarray, first_row: int) -> None:
        """The same for rows that no queued work touches, so the copy runs beside that work."""

    def read(self, tensor: Tensor, rows: slice = slice(None)) -> Callable[[], np.ndarray]:
        """Queues a copy of a persistent tensor. The result waits for it alone, on any thread."""

    def profile(self, program: Program) -> list[Timing]:
        """Times each kernel of a loaded program."""
