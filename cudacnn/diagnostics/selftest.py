"""Compares a device with the float64 reference one operation at a time, so a fault has a name."""

from collections.abc import Callable, Iterator

import numpy as np
from msgspec import Struct

from cudacnn.kernels import ops
from cudacnn.kernels.backend import Backend
from cudacnn.kernels.cpu.windows import at_argmax
from cudacnn.kernels.tensor import Real, Tensor
from cudacnn.system.devices import has_int16_gradients

# As shares of a tensor's largest value.
TOLERANCES = {"fp32": 2e-4, "int16": 2e-3, "fp16": 2e-3, "bf16": 1e-2}
NEWTON_SCHULZ_FACTOR = 5  # on the tolerance, since it rounds several products in a row


class Finding(Struct, frozen=True):
    """An operation's largest error, and the tensor that has it."""

    operation: str
    tensor: str
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance  # false for NaN


def compare_operations(
    program: ops.Program,
    reference: Backend,
    device: Backend,
    before: Callable[[ops.Op], None] = lambda op: None,
) -> Iterator[Finding]:
    """Runs each operation on both, after calling `before`. `reference` holds the inputs.

    Both start each operation from the same values, rounded as the device stores them, so that no
    error carries over to the next. All of the program's tensors become persistent.
    """
    for tensor in (tensor for op in program for part in op.unfused() for tensor in part.writes()):
        tensor.persistent = True
    coarsest = "int16" if has_int16_gradients(device) else device.precision
    singly = [[op] for op in program]
    for op, *runs in zip(program, reference.load(singly), device.load(singly), strict=True):
        before(op)
        for tensor in op.reads() + op.writes():
            device.write(tensor, reference.read(tensor)())
            reference.write(tensor, device.read(tensor)())
        for run in runs:
            run()
        written = op.writes()
        errors = [_output_error(op, tensor, device, reference) for tensor in written]
        worst = int(np.argmax(errors))  # or the first NaN
        factor = NEWTON_SCHULZ_FACTOR if isinstance(op, ops.Orthogonalize) else 1
        tolerance = factor * TOLERANCES[coarsest]
        yield Finding(type(op).__name__, written[worst].name, errors[worst], tolerance)


def _output_error(op: ops.Op, tensor: Tensor, device: Backend, reference: Backend) -> float:
    found, expected = device.read(tensor)(), reference.read(tensor)()
    pool = op.consumer if isinstance(op, ops.Conv) else None
    pool = op.pool if isinstance(op, ops.PooledConv) else pool
    if pool and pool.pooling and tensor is pool.argmax and found.max() < pool.pooling.window.taps:
        # Rounding in the convolution may break a tie either way, so compare what is selected.
        x, window = reference.read(pool.x)(), pool.pooling.window
        return _error(pool.x, at_argmax(x, window, found), at_argmax(x, window, expected))
    return _error(tensor, found, expected)


def _error(tensor: Tensor, found: np.ndarray, expected: np.ndarray) -> float:
    """The largest error over the largest value or, for integers, the share that differ."""
    if isinstance(tensor.dtype, Real) or tensor.dtype.kind in "fc":
        # The floor is for what cancels to zero, such as the gradient of a bias before a batch norm.
        return float(abs(found - expected).max() / max(abs(expected).max(), 1e-3))
    return float((found != expected).mean())
