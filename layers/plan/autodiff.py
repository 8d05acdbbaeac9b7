"""Reverse-mode autodiff: one rule for each primitive, which emits unfused kernel operations.

Every reader of a tensor computes its own term of that tensor's gradient, and `Backward` sums the
terms. It treats parameters and activations alike; fusion later removes most of those sums.
"""

import functools
import math
from collections.abc import Iterable, Mapping

import numpy as np
from msgspec.structs import asdict, replace

from cudacnn.kernels import ops
from cudacnn.kernels.tensor import Real, Tensor
from cudacnn.layers import primitives
from cudacnn.layers.graph import Graph
from cudacnn.layers.moves import LARGEST_TABLE
from cudacnn.layers.plan.folding import Folded, FoldedBatchNorm
from cudacnn.layers.plan.lowering import PlanError


class Backward:
    """The operations that turn `seeds`, pairs of a tensor and its gradient, into other gradients.

    `destinations` maps each tensor whose gradient is wanted to the tensor that receives it. A
    parameter's master and working copies share one. `only` limits it to a part of the graph.
    """

    def __init__(
        self,
        graph: Graph,
        seeds: Iterable[tuple[Tensor, Tensor]],
        destinations: Mapping[Tensor, Tensor],
        only: list[primitives.Primitive] | None = None,
    ) -> None:
        self.graph, self._destinations = graph, destinations
        self.ops: list[ops.Op] = []
        self.rule_ops: dict[Tensor, list[ops.Op]] = {}  # what each primitive's rule emits, by its y
        self._totals: dict[Tensor, Tensor] = {}
        self._pending: dict[Tensor, Tensor] = {}  # each unwritten term, and the tensor it is for
        self._received: set[Tensor] = set()
        self._emitted: list[ops.Op] = []

        forward = graph.primitives if only is None else only
        self._needed = set(destinations)
        for primitive in forward:
            if not self._needed.isdisjoint(primitive.inputs):
                self._needed.add(primitive.y)
        for x, gradient in seeds:
            self.accumulate(x, gradient)
        for primitive in reversed(forward):
            if dy := self._totals.get(primitive.y):
                self._differentiate(primitive, dy)
        for destination in dict.fromkeys(destinations.values()):
            if total := self._totals.get(destination):
                self.ops.append(ops.Merge(total, None, destination))

    def term(self, x: Tensor | None) -> Tensor | None:
        """A new term of x's gradient for the next `emit` to write, or None if none is needed."""
        if x is None or x not in self._needed:
            return None
        term = x.like(f"{x.name}:gradient", Real.WORKING if x in self.graph.features else Real.FULL)
        self._pending[term] = x
        return term

    def emit(self, op: ops.Op) -> None:
        self.ops.append(op)
        self._emitted.append(op)
        for written in op.writes():
            if x := self._pending.pop(written, None):
                self.accumulate(x, written)

    def accumulate(self, x: Tensor, term: Tensor) -> None:
        if x not in self._needed:
            return
        self._received.add(x)
        key = self._destinations.get(x, x)
        if earlier := self._totals.get(key):
            total = term.like(term.name)
            is_map = len(term.shape) == 5
            self.ops.append(
                ops.Pointwise(term, total, addend=earlier)
                if is_map
                else ops.Merge(term, earlier, total)
            )
            term = total
        self._totals[key] = term

    def _differentiate(self, primitive: primitives.Primitive, dy: Tensor) -> None:
        self._received, self._emitted = set(), []
        _rule(primitive, dy, self)
        self.rule_ops[primitive.y] = self._emitted
        for x in primitive.inputs:
            if x in self._needed and x not in self._received:
                raise PlanError(primitive, f"cannot be differentiated with respect to `{x.name}`")


@functools.singledispatch
def _rule(p: primitives.Primitive, dy: Tensor, backward: Backward) -> None:
    """Runs only if some input needs a gradient."""
    raise PlanError(p, "has no rule in layers/plan/autodiff.py")


@_rule.register
def _apply(p: primitives.Apply, dy: Tensor, backward: Backward) -> None:
    activation = ops.ActivationBackward.of(p.function, None, p.y)
    x = None if p.function.backward_from_output else ops.Preactivation(p.x)
    backward.emit(ops.PointwiseGradient(dy, activation, x, dx=backward.term(p.x)))


@_rule.register
def _dropout(p: primitives.Dropout, dy: Tensor, backward: Backward) -> None:
    activation = ops.ActivationBackward(dropout=p.dropout)
    backward.emit(ops.PointwiseGradient(dy, activation, dx=backward.term(p.x)))


@_rule.register
def _add(p: primitives.Add, dy: Tensor, backward: Backward) -> None:
    backward.accumulate(p.x, dy)
    if p.other.shape == p.x.shape:
        backward.accumulate(p.other, dy)
    elif d_other := backward.term(p.other):
        per_channel = ops.PointwiseGradient(dy, d_shift=d_other)
        backward.emit(per_channel if p.is_per_channel else ops.Reduce(dy, d_other))


@_rule.register
def _multiply(p: primitives.Multiply, dy: Tensor, backward: Backward) -> None:
    dx, d_other = backward.term(p.x), backward.term(p.other)
    if p.is_per_channel:
        learned = ops.LearnedScaleBackward(p.other, p.x, d_other) if d_other else None
        scaling = learned or ops.ScaleBackward(p.other)
        backward.emit(ops.PointwiseGradient(dy, scaling=scaling, dx=dx))
    elif p.other.shape == p.x.shape:
        backward.emit(ops.MergeGradient(p.x, p.other, dy, dx, d_other, "product"))
    else:
        if d_other:
            backward.emit(ops.Reduce(dy, d_other, factor=p.x))
        if dx:
            backward.emit(ops.Broadcast(p.other, dx, factor=dy))


@_rule.register
def _merge(p: primitives.Merge, dy: Tensor, backward: Backward) -> None:
    if p.mode != "sum" and p.other:
        terms = backward.term(p.x), backward.term(p.other)
        backward.emit(ops.MergeGradient(p.x, p.other, dy, *terms, p.mode))
        return
    for x, weight in zip(p.inputs, p.weights, strict=False):
        if weight == 1:
            backward.accumulate(x, dy)
        elif dx := backward.term(x):
            backward.emit(ops.Merge(dy, None, dx, weights=(weight, 0)))


@_rule.register
def _broadcast(p: primitives.Broadcast, dy: Tensor, backward: Backward) -> None:
    if dx := backward.term(p.x):
        backward.emit(ops.Reduce(dy, dx))


@_rule.register
def _sum(p: primitives.Sum, dy: Tensor, backward: Backward) -> None:
    if dx := backward.term(p.x):
        backward.emit(ops.Broadcast(dy, dx, scale=p.scale))


@_rule.register
def _as_map(p: primitives.AsMap, dy: Tensor, backward: Backward) -> None:
    if dx := backward.term(p.x):
        backward.emit(ops.Merge(dy, None, dx))


@_rule.register
def _gather(p: primitives.Gather, dy: Tensor, backward: Backward) -> None:
    """The gradient gathers by the inverse table, and sums the copies of a repeated element."""
    first = 0
    for source in p.sources:
        count = math.prod(source.shape[1:])
        if dx := backward.term(source):
            gathered, table = dy, _inverse(p, p.table.ravel() - first, count)
            if len(table) > 1:
                copies = Tensor(dx.name, (dy.shape[0], len(table), 1, 1, count), dy.dtype)
                gathered = Tensor(dx.name, (dy.shape[0], 1, 1, 1, count), dy.dtype)
                backward.emit(ops.Gather((dy,), copies, table.reshape(copies.shape[1:])))
                backward.emit(ops.Reduce(copies, gathered))
                table = np.arange(count, dtype=np.int32)
            backward.emit(ops.Gather((gathered,), dx, table.reshape(dx.shape[1:])))
        first += count


def _inverse(p: primitives.Gather, table: np.ndarray, count: int) -> np.ndarray:
    """Row k says where the k-th copy of each element from 0 to `count` is in `table`, or -1."""
    places = np.flatnonzero((table >= 0) & (table < count))
    places = places[np.argsort(table[places], kind="stable")]
    elements = table[places]
    copy = np.arange(len(places)) - np.searchsorted(elements, elements)
    if (rows := int(copy.max(initial=0)) + 1) * count > LARGEST_TABLE:
        raise PlanError(p, f"repeats an element {rows:,} times, which is too many: broadcast it")
    inverse = np.full((rows, count), -1, np.int32)
    inverse[copy, elements] = places
    return inverse


@_rule.register
def _pool(p: primitives.Pool, dy: Tensor, backward: Backward) -> None:
    unpooling = ops.PoolingBackward(p.pooling, p.argmax)
    backward.emit(ops.PointwiseGradient(dy, unpooling=unpooling, dx=backward.term(p.x)))


@_rule.register
def _convolve(p: primitives.Convolve, dy: Tensor, backward: Backward) -> None:
    if dy.dtype is Real.FULL:  # y depends on parameters alone, but GEMMs take working operands
        backward.emit(ops.Merge(dy, None, dy := dy.like(dy.name, Real.WORKING)))
    if dx := backward.term(p.x):
        backward.emit(ops.ConvInputGradient(dy, p.weights, dx, p.window, p.groups))
    d_weights, d_bias = backward.term(p.weights), backward.term(p.bias)
    if d_weights or d_bias:
        backward.emit(ops.ConvWeightGradient(p.x, dy, d_weights, d_bias, p.window, p.groups))


@_rule.register
def _fft_convolve(p: primitives.FftConvolve, dy: Tensor, backward: Backward) -> None:
    terms = backward.term(p.x), backward.term(p.weights)
    backward.emit(ops.FftConvGradient(*p.spectra, dy, *terms, p.window, p.lengths))


@_rule.register
def _mix_filters(p: primitives.MixFilters, dy: Tensor, backward: Backward) -> None:
    terms = backward.term(p.weights), backward.term(p.mix)
    backward.emit(ops.MixWeightsGradient(p.weights, p.connected, p.mix, dy, *terms))


@_rule.register
def _batch_norm(p: primitives.BatchNorm, dy: Tensor, backward: Backward) -> None:
    dx, d_gamma, d_beta = map(backward.term, (p.x, p.gamma, p.beta))
    mean, inverse_std, scale, _ = p.saved
    step = backward.graph.step if dx and p.momentum is not None else None
    norm = ops.BatchNormBackward(scale, p.x, mean, inverse_std, step, d_gamma)
    scaling = norm if d_gamma or step else ops.ScaleBackward(scale)
    backward.emit(ops.PointwiseGradient(dy, scaling=scaling, dx=dx, d_shift=d_beta))


@_rule.register
def _folded(p: Folded, dy: Tensor, backward: Backward) -> None:
    conv, gradient = p.conv, _folded_gradient(p, dy, backward)
    if dx := backward.term(conv.x):
        scaled = conv.weights.like(f"{conv.weights.name}:scaled", Real.WORKING)
        backward.emit(ops.ScaleWeights((conv.weights,), (gradient.scale,), scaled))
        backward.emit(ops.ConvInputGradient(dy, scaled, dx, conv.window, conv.groups))
    backward.emit(_raw_wgrad(conv, dy, gradient))
    backward.emit(gradient)


@_rule.register
def _folded_batch_norm(p: FoldedBatchNorm, dy: Tensor, backward: Backward) -> None:
    """Here dgrad waits for wgrad, which gives the sums over dy that the norm's gradient needs."""
    conv, step = p.conv, backward.graph.step
    inputs, outputs = conv.weights.shape[2:]
    weights = Tensor(f"{conv.weights.name}:dgrad", (1, 1, inputs, outputs + inputs), padded=(2, 3))
    bias, dx = p.saved[0].like(f"{p.y.name}:dgrad_bias"), backward.term(conv.x)
    gradient = ops.ConvStatisticsGradient(
        **asdict(replace(_folded_gradient(p, dy, backward), bias=None)),
        step=step,
        pixels=math.prod(conv.grid),
        input_mean=p.saved[0],
        covariance=p.saved[1],
        dgrad_weights=dx and weights,
        dgrad_bias=dx and bias,
    )
    backward.emit(_raw_wgrad(conv, dy, gradient))
    backward.emit(gradient)
    if dx:
        second = ops.ThroughStatistics(conv.x, bias, step)
        backward.emit(
            ops.ConvInputGradient(dy, weights, dx, conv.window, through_statistics=second)
        )


def _folded_gradient(p: Folded, dy: Tensor, backward: Backward) -> ops.FoldedGradient:
    conv, affine = p.conv, p.affine
    raw = conv.weights.like(f"{conv.weights.name}:raw_gradient", Real.FULL)
    raw_bias = Tensor(f"{p.y.name}:raw_bias_gradient", (1, dy.channels), Real.FULL)
    d_weights, d_bias = backward.term(conv.weights), backward.term(conv.bias)
    assert d_weights
    if isinstance(affine, primitives.BatchNorm):
        mean, inverse_std, scale, _ = affine.saved
        d_scale, d_shift = backward.term(affine.gamma), backward.term(affine.beta)
    else:
        mean, inverse_std, scale = None, None, affine.other
        d_scale, d_shift = backward.term(scale), None
    given = raw, raw_bias, conv.weights, conv.bias, scale, mean, inverse_std
    return ops.FoldedGradient(*given, d_weights, d_bias, d_scale, d_shift)


def _raw_wgrad(conv: primitives.Convolve, dy: Tensor, gradient: ops.FoldedGradient) -> ops.Op:
    raw = gradient.raw, gradient.raw_bias
    return ops.ConvWeightGradient(conv.x, dy, *raw, conv.window, conv.groups)


@_rule.register
def _layer_norm(p: primitives.LayerNorm, dy: Tensor, backward: Backward) -> None:
    dx, d_gamma, d_beta = map(backward.term, (p.x, p.gamma, p.beta))
    backward.emit(ops.LayerNormGradient(p.x, p.gamma, dy, dx, d_gamma, d_beta, p.epsilon))


@_rule.register
def _response_norm(p: primitives.ResponseNorm, dy: Tensor, backward: Backward) -> None:
    if dx := backward.term(p.x):
        backward.emit(ops.ResponseNormGradient(p.x, dy, dx, p.response))


@_rule.register
def _attention(p: primitives.Attention, dy: Tensor, backward: Backward) -> None:
    if d_qkv := backward.term(p.qkv):
        backward.emit(ops.AttentionGradient(p.qkv, p.y, p.logsumexp, p.heads, dy, d_qkv))
