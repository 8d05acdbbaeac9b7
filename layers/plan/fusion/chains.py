"""Fuses element-wise operations in a row into one Pointwise, and their gradients likewise."""

from collections import Counter
from dataclasses import replace

from cudacnn.kernels import ops
from cudacnn.kernels.tensor import Tensor
from cudacnn.layers.plan.autodiff import Backward
from cudacnn.layers.plan.fusion.pairs import (
    count_readers,
    fuse_pairs,
    in_order,
    pointwise_of,
    stages,
)


def fuse_chains(forward: ops.Program, backward: Backward | None) -> list[ops.Op]:
    links: dict[Tensor, list[Tensor]] = {}  # the tensors that a chain no longer stores, by its y

    def rule(first: ops.Op, consumer: ops.Op, link: Tensor) -> list[ops.Op]:
        second = pointwise_of(consumer, link)
        if isinstance(first, ops.Pointwise) and second and (chain := _chained(first, second)):
            links[chain.y] = [link, *links.pop(link, ())]
            return [chain]
        return []

    program = fuse_pairs(forward, rule)
    if not backward:
        return program
    readers = count_readers(backward.ops)
    replacements: dict[ops.Op, ops.Op | None] = {}
    for chain in program:
        if isinstance(chain, ops.Pointwise) and chain.y in links:
            emitted = (
                op for y in (chain.y, *links[chain.y]) for op in backward.rule_ops.get(y, ())
            )
            if parts := [op for op in emitted if isinstance(op, ops.PointwiseGradient)]:
                replacements |= dict.fromkeys(parts)
                replacements[parts[0]] = _chain_gradient(chain, parts, readers)
    return program + [fused for op in backward.ops if (fused := replacements.get(op, op))]


def _chained(first: ops.Pointwise, second: ops.Pointwise) -> ops.Pointwise | None:
    earlier, later = set(stages(first)), stages(second)
    if list(later) == ["pooling"] and second.pooling and second.pooling.mode in ("max", "min"):
        earlier.discard("function")  # one that passes the check below commutes with this pooling
    if not in_order(earlier, later):
        return None
    chain = replace(first, y=second.y, argmax=first.argmax or second.argmax, **later)
    return chain if chain.function.backward_from_output or not chain.pooling else None


def _chain_gradient(
    chain: ops.Pointwise, parts: list[ops.PointwiseGradient], readers: Counter[Tensor]
) -> ops.PointwiseGradient:
    """`parts` are the gradients of the chain's stages, last stage first.

    Those of the dropout, the function and the pooling lead to g, the gradient of the sum
    x * scale + shift + addend. It is stored only if something outside the chain reads it.
    """
    outer = [part for part in parts if part.pooling or part.activation != ops.NO_ACTIVATION]
    g = outer[-1].dx if outer else None
    if g and readers[g] == count_readers(parts)[g]:
        g = None
    no_part = ops.PointwiseGradient(parts[0].dy)
    scaling = next((part for part in parts if part.scale), no_part)
    dx, d_addend = (scaling.dx, g) if chain.scale else (g, None)

    recomputes = bool(outer) and not chain.function.backward_from_output
    # Unpooling takes its shape from dx, or from x if there is no dx.
    reads_x = recomputes or scaling.x or (chain.pooling and not dx)
    reads_addend = recomputes or (reads_x and outer and not d_addend)
    return replace(
        scaling,
        dy=parts[0].dy,
        activation=ops.ActivationBackward.of(chain.function, chain.dropout, chain.y),
        pooling=chain.pooling,
        argmax=chain.argmax,
        x=chain.x if reads_x else None,
        scale=chain.scale,
        shift=chain.shift if reads_x else None,
        addend=chain.addend if reads_addend else None,
        dx=dx,
        d_addend=d_addend,
        d_shift=next((part.d_shift for part in parts if part.d_shift), None),
    )
