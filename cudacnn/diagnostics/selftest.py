"""Compares a device with the float64 reference one operation at a time, so a fault has a name."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from cudacnn.kernels import ops
from cudacnn.kernels.backend import Backend
from cudacnn.kernels.tensor import Real, Tensor

TOLERANCES = {"fp32": 2e-4, "fp16": 2e-3, "bf16": 1e-2}  # as shares of a tensor's largest value
NEWTON_SCHULZ_FACTOR = 5  # on the tolerance, since it rounds several products in a row


@dataclass(frozen=True)
class Finding:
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
    for tensor in (tensor for op in program for tensor in op.writes()):
        tensor.persistent = True
    singly = [[op] for op in program]
    for op, *runs in zip(program, reference.load(singly), device.load(singly), strict=True):
        before(op)
        for tensor in op.reads() + op.writes():
            device.write(tensor, reference.read(tensor)())
            reference.write(tensor, device.read(tensor)())
        for run in runs:
            run()
        written = op.writes()
        errors = [_error(t, device.read(t)(), reference.read(t)()) for t in written]
        worst = int(np.argmax(errors))  # or the first NaN
        factor = NEWTON_SCHULZ_FACTOR if isinstance(op, ops.Orthogonalize) else 1
        tolerance = factor * TOLERANCES[device.precision]
        yield Finding(type(op).__name__, written[worst].name, errors[worst], tolerance)


def _error(tensor: Tensor, found: np.ndarray, expected: np.ndarray) -> float:
    """Relative to the largest value; for integers, the share of elements that differ."""
    if isinstance(tensor.dtype, Real) or tensor.dtype.kind in "fc":
        # The floor is for what cancels to zero, such as the gradient of a bias before a batch norm.
        return float(abs(found - expected).max() / max(abs(expected).max(), 1e-3))
    return float((found != expected).mean())
