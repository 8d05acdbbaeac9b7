"""Turns each primitive into the kernel operations that compute it, before any fusion."""

import functools
from collections.abc import Collection, Iterable
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from cudacnn.kernels import ops
from cudacnn.kernels.tensor import Tensor
from cudacnn.layers import primitives
from cudacnn.layers.graph import Graph
from cudacnn.layers.plan.folding import Folded, FoldedBatchNorm


class PlanError(Exception):
    """A primitive lacks a rule, or a rule left something out: a fault in code, not in a config."""

    def __init__(self, primitive: primitives.Primitive, problem: str) -> None:
        super().__init__(f"layer `{primitive.y.name}`: {type(primitive).__name__} {problem}")


class Context(Struct, frozen=True):
    step: Tensor
    saved: Collection[Tensor]


def operations(
    graph: Graph,
    backward: ops.Program = (),
    only: Iterable[primitives.Primitive] | None = None,
) -> list[ops.Op]:
    """The graph's forward pass, or `only` a part of it. It saves what `backward` reads."""
    context = Context(graph.step, {tensor for op in backward for tensor in op.reads()})
    chosen = graph.primitives if only is None else only
    return [op for primitive in chosen for op in _lower(primitive, context)]


@functools.singledispatch
def _lower(p: primitives.Primitive, context: Context) -> list[ops.Op]:
    raise PlanError(p, "has no rule in layers/plan/lowering.py")


@_lower.register
def _apply(p: primitives.Apply, context: Context) -> list[ops.Op]:
    return [ops.Pointwise(p.x, p.y, function=p.function)]


@_lower.register
def _dropout(p: primitives.Dropout, context: Context) -> list[ops.Op]:
    return [ops.Pointwise(p.x, p.y, dropout=p.dropout)]


@_lower.register
def _add(p: primitives.Add, context: Context) -> list[ops.Op]:
    if p.is_per_channel:
        return [ops.Pointwise(p.x, p.y, shift=p.other)]
    if p.other.shape == p.x.shape:
        return [ops.Pointwise(p.x, p.y, addend=p.other)]
    return [ops.Broadcast(p.other, p.y, addend=p.x)]


@_lower.register
def _multiply(p: primitives.Multiply, context: Context) -> list[ops.Op]:
    if p.is_per_channel:
        return [ops.Pointwise(p.x, p.y, scale=p.other)]
    if p.other.shape == p.x.shape:
        return [ops.Merge(p.x, p.other, p.y, "product")]
    return [ops.Broadcast(p.other, p.y, factor=p.x)]


@_lower.register
def _merge(p: primitives.Merge, context: Context) -> list[ops.Op]:
    return [ops.Merge(p.x, p.other, p.y, p.mode, p.weights)]


@_lower.register
def _broadcast(p: primitives.Broadcast, context: Context) -> list[ops.Op]:
    return [ops.Broadcast(p.x, p.y)]


@_lower.register
def _sum(p: primitives.Sum, context: Context) -> list[ops.Op]:
    return [ops.Reduce(p.x, p.y, scale=p.scale)]


@_lower.register
def _as_map(p: primitives.AsMap, context: Context) -> list[ops.Op]:
    return [ops.Merge(p.x, None, p.y)]


@_lower.register
def _gather(p: primitives.Gather, context: Context) -> list[ops.Op]:
    return [ops.Gather(p.sources, p.y, p.table)]


@_lower.register
def _pool(p: primitives.Pool, context: Context) -> list[ops.Op]:
    argmax = p.argmax if p.argmax in context.saved else None
    return [ops.Pointwise(p.x, p.y, pooling=p.pooling, argmax=argmax)]


@_lower.register
def _convolve(p: primitives.Convolve, context: Context) -> list[ops.Op]:
    return [ops.Conv(p.x, p.weights, p.y, p.window, p.groups, bias=p.bias)]


@_lower.register
def _fft_convolve(p: primitives.FftConvolve, context: Context) -> list[ops.Op]:
    return [ops.FftConv(p.x, p.weights, p.y, p.window, p.lengths, *p.spectra)]


@_lower.register
def _mix_filters(p: primitives.MixFilters, context: Context) -> list[ops.Op]:
    return [ops.MixWeights(p.weights, p.connected, p.mix, p.y)]


@_lower.register
def _batch_norm(p: primitives.BatchNorm, context: Context) -> list[ops.Op]:
    return [_statistics(p, context), ops.Pointwise(p.x, p.y, *p.saved[2:])]


def _statistics(p: primitives.BatchNorm, context: Context) -> ops.Op:
    given = p.gamma, p.beta, p.running_mean, p.running_variance
    if p.momentum is None:
        return ops.FrozenStatistics(*given, *p.saved[1:], p.epsilon)
    return ops.Statistics(p.x, context.step, *given, *p.saved, p.epsilon, p.momentum)


@_lower.register
def _folded(p: Folded, context: Context) -> list[ops.Op]:
    conv, affine = p.conv, p.affine
    if isinstance(affine, primitives.BatchNorm):
        program, (scale, shift) = [_statistics(affine, context)], affine.saved[2:]
        merges, bias = fold_bias(conv.bias, scale, shift)
    else:
        program, scale = [], affine.other
        merges, bias = fold_bias(conv.bias, scale, None)
    scaled = ops.Conv(conv.x, conv.weights, p.y, conv.window, conv.groups, scale, bias)
    return [*program, *merges, scaled]


@_lower.register
def _folded_batch_norm(p: FoldedBatchNorm, context: Context) -> list[ops.Op]:
    conv, norm = p.conv, p.affine
    fields: dict[str, Any] = asdict(_statistics(norm, context)) | {"x": conv.x}
    statistics = ops.ConvStatistics(
        **fields,
        weights=conv.weights,
        bias=conv.bias,
        input_mean=p.saved[0],
        covariance=p.saved[1],
    )
    scale, shift = norm.saved[2:]
    return [statistics, ops.Conv(conv.x, conv.weights, p.y, conv.window, scale=scale, bias=shift)]


def fold_bias(
    bias: Tensor | None, scale: Tensor | None, shift: Tensor | None
) -> tuple[list[ops.Op], Tensor | None]:
    """The operations that compute bias * scale + shift, and their result.

    With that as its bias, an epilogue can apply the scale first.
    """
    if not bias:
        return [], shift
    merges: list[ops.Op] = []
    if scale:
        merges.append(ops.Merge(bias, scale, bias := bias.like(bias.name), "product"))
    if shift:
        merges.append(ops.Merge(bias, shift, bias := bias.like(bias.name)))
    return merges, bias


@_lower.register
def _layer_norm(p: primitives.LayerNorm, context: Context) -> list[ops.Op]:
    return [ops.LayerNorm(p.x, p.gamma, p.beta, p.y, p.epsilon)]


@_lower.register
def _response_norm(p: primitives.ResponseNorm, context: Context) -> list[ops.Op]:
    return [ops.ResponseNorm(p.x, p.y, p.response)]


@_lower.register
def _attention(p: primitives.Attention, context: Context) -> list[ops.Op]:
    logsumexp = p.logsumexp if p.logsumexp in context.saved else None
    return [ops.Attention(p.qkv, p.y, logsumexp, p.heads)]
