"""Fuses element-wise operations in a row into one Pointwise, and their gradients likewise."""

from collections import Counter

from msgspec.structs import replace

from cudacnn.kernels import ops
from cudacnn.kernels.tensor import Tensor
from cudacnn.layers.plan.autodiff import Backward
from cudacnn.layers.plan.fusion.pairs import (
    Replacements,
    count_readers,
    fuse_pairs,
    in_order,
    pointwise_of,
    rewritten,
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
    replacements: Replacements = {}
    for chain in program:
        if isinstance(chain, ops.Pointwise) and chain.y in links:
            emitted = (
                op for y in (chain.y, *links[chain.y]) for op in backward.rule_ops.get(y, ())
            )
            if parts := [op for op in emitted if isinstance(op, ops.PointwiseGradient)]:
                replacements |= {part: [] for part in parts}
                replacements[parts[0]] = [_chain_gradient(chain, parts, readers)]
    return program + rewritten(backward.ops, replacements)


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
    outer = [part for part in parts if part.unpooling or part.activation != ops.NO_ACTIVATION]
    g = outer[-1].dx if outer else None
    if g and readers[g] == count_readers(parts)[g]:
        g = None
    scaled = next((part for part in parts if part.scaling), None)
    scaling = scaled.scaling if scaled else None
    # Without a scale, x and the addend have the same gradient.
    dx, d_addend = (scaled.dx if scaled else None, g) if chain.scale else (g, None)

    # Where x is read anyway, a kernel may spare itself y. Without a dx, x gives unpooling's shape.
    has_x = (scaled and scaled.x) or (chain.pooling and not dx)
    recomputes = outer and (not chain.function.backward_from_output or (has_x and not d_addend))
    preactivation = ops.Preactivation(chain.x, chain.scale, chain.shift, chain.addend)
    return ops.PointwiseGradient(
        parts[0].dy,
        ops.ActivationBackward.of(chain.function, chain.dropout, chain.y),
        preactivation if recomputes else None,
        ops.PoolingBackward(chain.pooling, chain.argmax) if chain.pooling else None,
        scaling,
        dx,
        d_addend,
        next((part.d_shift for part in parts if part.d_shift), None),
    )
