"""Holds a device to the float64 reference, one operation at a time, so a fault names its kernel."""

from collections.abc import Iterator
from dataclasses import dataclass

from cudacnn.kernels import ops
from cudacnn.kernels.backend import Backend
from cudacnn.kernels.tensor import Real

# Of the largest value in a tensor. Newton-Schulz rounds several products in a row.
TOLERANCES = {"fp32": 2e-4, "bf16": 1e-2}
ITERATED = 5


@dataclass(frozen=True)
class Finding:
    operation: str
    tensor: str
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance  # and so NaN fails


def compare_operations(
    program: ops.Program, reference: Backend, device: Backend
) -> Iterator[Finding]:
    """`reference` holds the program's inputs. Each operation starts from the same values on both,
    as the device stores them, so that no rounding carries over. Every tensor becomes kept."""
    for tensor in (tensor for op in program for tensor in op.writes()):
        tensor.persistent = True
    singly = [[op] for op in program]
    for op, *runs in zip(program, reference.load(singly), device.load(singly), strict=True):
        for tensor in op.reads() + op.writes():
            device.write(tensor, reference.read(tensor)())
            reference.write(tensor, device.read(tensor)())
        for run in runs:
            run()
        tolerance = TOLERANCES[device.precision] * (
            ITERATED if isinstance(op, ops.Orthogonalize) else 1
        )
        for tensor in op.writes():
            expected, found = reference.read(tensor)(), device.read(tensor)()
            if isinstance(tensor.dtype, Real) or tensor.dtype.kind == "c":
                # The floor is for what cancels to zero, such as a bias's gradient before a norm.
                error = float(abs(found - expected).max() / max(abs(expected).max(), 1e-3))
            else:
                error = float((found != expected).mean())
            yield Finding(type(op).__name__, tensor.name, error, tolerance)
