"""Splits off the work that depends only on frozen parameters, so that it runs once."""

from collections.abc import Iterable

from cudacnn.kernels import ops
from cudacnn.kernels.tensor import Tensor


def hoist(program: ops.Program, fixed: Iterable[Tensor]) -> tuple[list[ops.Op], list[ops.Op]]:
    """Returns the operations that read only `fixed` tensors and constants, and then the others."""
    known, once, always = set(fixed), [], []
    for op in program:
        if all(tensor in known or tensor.initial is not None for tensor in op.reads()):
            for tensor in op.writes():
                tensor.persistent = True
                known.add(tensor)
            once.append(op)
        else:
            always.append(op)
    return once, always
