"""Chooses the algorithm for each pass of a convolution, from its shapes alone."""

import functools
from collections.abc import Iterable
from types import ModuleType

from msgspec.structs import replace

from cudacnn.kernels.cpu.conv import (
    balanced_wgrad,
    depthwise,
    direct,
    im2col,
    im2col_wgrad,
    problem,
    strassen,
    unshared,
    winograd,
)
from cudacnn.kernels.cpu.conv.folding import conv_of_two_sources, dgrad_through_statistics
from cudacnn.kernels.cpu.conv.grouped import MergedGroups
from cudacnn.kernels.cpu.epilogue import Affine, Epilogue, write_mask
from cudacnn.kernels.cpu.lowering import Context, Step, lower
from cudacnn.kernels.cpu.sums import column_sums
from cudacnn.kernels.ops import (
    Conv,
    ConvInputGradient,
    ConvWeightGradient,
    Op,
    PointwiseGradient,
    Pooling,
    PoolingBackward,
    Window,
)
from cudacnn.kernels.tensor import Tensor


def algorithm(correlation: problem.Correlation, context: Context) -> ModuleType:
    if correlation.weights.shape[0] > 1:
        return unshared
    if depthwise.suits(correlation):
        return depthwise
    if direct.suits(correlation):
        return direct
    if strassen.pays(correlation, context):
        return strassen
    return winograd if winograd.pays(correlation, context.target) else im2col


def _wgrad_algorithm(correlation: problem.Correlation, context: Context) -> ModuleType:
    forward = algorithm(correlation, context)
    if forward in (unshared, depthwise, winograd):
        return forward
    return balanced_wgrad if balanced_wgrad.pays(correlation, context) else im2col_wgrad


def _lower_all(operations: Iterable[Op], context: Context) -> list[Step]:
    return [step for op in operations for step in lower(op, context)]


@lower.register
def _forward(op: Conv, context: Context) -> list[Step]:
    if op.second_source:
        return conv_of_two_sources(op, op.second_source, context)
    statistics = lower(op.statistics, context) if op.statistics else []
    merged = MergedGroups(op.weights, op.groups, op.y.channels // op.groups, context.target)
    correlation = problem.forward(op.x, merged.weights, op.y, op.window, merged.groups)
    epilogue = Epilogue.forward(op, Affine.of(op.scale, op.bias, op.addend))
    steps = algorithm(correlation, context).correlate(correlation, epilogue, context)
    if op.mask and op.mask.persistent:
        steps.append(functools.partial(write_mask, op))
    return [*_lower_all(merged.spread(), context), *steps, *statistics]


@lower.register
def _dgrad(op: ConvInputGradient, context: Context) -> list[Step]:
    if op.addend and op.addend_stride > 1:
        return _with_whole_addend(op, op.addend, context)
    if op.through_statistics:
        return dgrad_through_statistics(op, op.through_statistics, context)
    epilogue = Epilogue.backward(op)
    merged = MergedGroups(op.weights, op.groups, op.dx.channels // op.groups, context.target)
    steps = _lower_all(merged.spread(), context)
    for phase in problem.dgrad(replace(op, weights=merged.weights, groups=merged.groups)):
        steps += algorithm(phase, context).correlate(phase, epilogue, context)
    return steps


def _with_whole_addend(op: ConvInputGradient, addend: Tensor, context: Context) -> list[Step]:
    whole, stride = op.dx.like("addend"), op.addend_stride
    unpooling = PoolingBackward(Pooling("sum", Window(stride=(1, stride, stride))))
    spreading = PointwiseGradient(addend, unpooling=unpooling, dx=whole)
    return _lower_all([spreading, replace(op, addend=whole, addend_stride=1)], context)


@lower.register
def _wgrad(op: ConvWeightGradient, context: Context) -> list[Step]:
    steps: list[Step] = [*column_sums(op.dy, op.d_bias, op.accumulate)] if op.d_bias else []
    if not op.d_weights:
        return steps
    merged = MergedGroups(op.d_weights, op.groups, op.dy.channels // op.groups, context.target)
    correlation = problem.forward(op.x, merged.weights, op.dy, op.window, merged.groups)
    accumulate = op.accumulate and merged.weights is op.d_weights
    chosen = _wgrad_algorithm(correlation, context)
    steps += chosen.weight_gradient(correlation, accumulate, context)
    return steps + _lower_all(merged.collect(op.accumulate), context)
