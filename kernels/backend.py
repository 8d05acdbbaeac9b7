"""The interface that the CPU and CUDA back ends implement.

It imports nothing slow, since a command needs it to start a GPU before all else.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal, Protocol, TypeVar

from msgspec import Struct

if TYPE_CHECKING:
    import numpy as np

    from cudacnn.kernels.ops import Program
    from cudacnn.kernels.tensor import Tensor

# The dtype of activations, and of weights as they are multiplied: what `Real.WORKING` stands for.
Precision = Literal["bf16", "fp16", "fp32", "fp64"]
PrecisionChoice = Precision | Literal["auto"]  # auto is the quickest that the device has
HALF_PRECISIONS: tuple[Precision, ...] = ("bf16", "fp16")
Value = TypeVar("Value")


class DeviceError(Exception):
    """The device cannot be used. The message says why, and what to do about it."""


class TooLarge(Exception):
    """A plan exceeds the kernels' 32-bit indices or the device's memory."""


class Communicator(Protocol):
    """The collectives of the process group that trains one model."""

    rank: int
    size: int

    def broadcast(self, value: Value) -> Value:
        """Returns rank 0's value on every rank."""

    def sum_in_place(self, array: np.ndarray) -> None: ...


class Timing(Struct, frozen=True):
    """The time of one kernel, or on the CPU of one operation."""

    kernel: str
    tensor: str
    seconds: float
    flops: int
    bytes_moved: int


class Ceilings(Struct, frozen=True):
    """The peak rates of a roofline model."""

    bytes_per_second: float
    flops_per_second: float


class Backend(Protocol):
    """Work runs asynchronously, in the order queued. Arrays have no padding on the host."""

    description: str  # such as "cuda:0, NVIDIA H100, bf16 on mma.sync"
    precision: Precision
    is_cpu: bool

    def free_bytes(self) -> int: ...

    def ceilings(self) -> Ceilings: ...

    def footprint(self, programs: Sequence[Program]) -> int:
        """The bytes that `load` would take. Allocates and compiles nothing."""

    def load(
        self, programs: Sequence[Program], meanwhile: Callable[[], None] = lambda: None
    ) -> list[Callable[[], None]]:
        """Returns a function that queues each program.

        Programs loaded together share scratch memory. A persistent tensor outlives them, and is
        the same memory in every load. It may be written or read before any load names it.
        `meanwhile` is called while the kernels compile, and may do that.
        """

    def host_array(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """An empty array that the device can read in place. Once written, it must not change."""

    def write(self, tensor: Tensor, array: np.ndarray, first_row: int = 0) -> None:
        """Sets rows of a persistent tensor after the queued work. The caller may reuse `array`."""

    def write_ahead(self, tensor: Tensor, array: np.ndarray, first_row: int) -> None:
        """Like `write`, but overlaps with the queued work, which must not touch these rows."""

    def read(self, tensor: Tensor, rows: slice = slice(None)) -> Callable[[], np.ndarray]:
        """Queues a copy to the host. The returned function waits for it, on any thread."""

    def profile(self, program: Program) -> list[Timing]:
        """Times each kernel of a loaded program."""
