"""Removes the sums and the final copy that autodiff emits for a parameter's gradient."""

from collections.abc import Collection, Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from cudacnn.kernels import ops
from cudacnn.kernels.tensor import Real, Tensor
from cudacnn.layers.plan.fusion.pairs import count_readers


def accumulate_in_place(program: ops.Program) -> list[ops.Op]:
    """The first term is written straight to the destination, and each later wgrad adds to it."""
    readers = count_readers(program)
    writers = {tensor: op for op in program for tensor in op.writes()}

    def can_share_memory(x: Tensor, y: Tensor) -> bool:
        is_temporary = x in writers and not x.persistent and readers[x] == 1
        return is_temporary and x.shape == y.shape and x.dtype is y.dtype is Real.FULL

    moved: dict[Tensor, Tensor] = {}  # where each term is written instead
    added: set[Tensor] = set()  # the terms that are added to what is there
    backwards: list[ops.Op] = []
    for op in reversed(program):
        if (
            isinstance(op, ops.Merge)
            and (op.mode, op.weights) == ("sum", (1, 1))
            and all(can_share_memory(x, op.y) for x in op.reads())
            and (not op.b or isinstance(writers[op.a], ops.ConvWeightGradient))
        ):
            moved |= dict.fromkeys(op.reads(), moved.get(op.y, op.y))
            added |= {op.a} if op.b else set()
        else:
            backwards += _redirected(op, moved, added)
    return backwards[::-1]


def _redirected(
    op: ops.Op, moved: Mapping[Tensor, Tensor], added: Collection[Tensor]
) -> list[ops.Op]:
    if isinstance(op, ops.ConvWeightGradient):
        # One flag covers both outputs, so they take two launches if only one is added to.
        launches: list[ops.Op] = []
        for accumulate in True, False:
            d_weights, d_bias = (
                moved.get(term, term) if term and (term in added) == accumulate else None
                for term in (op.d_weights, op.d_bias)
            )
            if d_weights or d_bias:
                launches.append(
                    replace(op, d_weights=d_weights, d_bias=d_bias, accumulate=accumulate)
                )
        return launches
    return [op if moved.keys().isdisjoint(op.writes()) else _substituted(op, moved)]


def _substituted(value: Any, moved: Mapping[Tensor, Tensor]) -> Any:
    """An operation, or one of its fields or stages, with each tensor in its new place."""
    if isinstance(value, Tensor):
        return moved.get(value, value)
    if not isinstance(value, Struct):
        return value
    return replace(value, **{name: _substituted(v, moved) for name, v in asdict(value).items()})
