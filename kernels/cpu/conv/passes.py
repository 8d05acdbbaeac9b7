"""Chooses the algorithm for each pass of a convolution, from its shapes alone."""

import functools
from types import ModuleType

from cudacnn.kernels.cpu.conv import depthwise, im2col, problem, unshared, winograd
from cudacnn.kernels.cpu.epilogue import Affine, Epilogue
from cudacnn.kernels.cpu.lowering import Context, Step, lower
from cudacnn.kernels.cpu.pointwise import apply_epilogue
from cudacnn.kernels.cpu.sums import column_sums
from cudacnn.kernels.ops import Conv, ConvInputGradient, ConvWeightGradient


def algorithm(correlation: problem.Correlation, context: Context) -> ModuleType:
    if depthwise.suits(correlation):
        return depthwise
    return winograd if winograd.pays(correlation, context.target) else im2col


@lower.register
def _forward(op: Conv, context: Context) -> list[Step]:
    steps: list[Step]
    if op.weights.shape[0] > 1:
        epilogue = Epilogue.forward(op, Affine.of(None, None, op.addend))
        steps = [functools.partial(unshared.forward, op), apply_epilogue(op.y, epilogue)]
    else:
        correlation = problem.forward(op.x, op.weights, op.y, op.window, op.groups)
        epilogue = Epilogue.forward(op, Affine.of(op.scale, op.bias, op.addend))
        steps = algorithm(correlation, context).correlate(correlation, epilogue, context)
    return steps + (lower(op.statistics, context) if op.statistics else [])


@lower.register
def _dgrad(op: ConvInputGradient, context: Context) -> list[Step]:
    epilogue = Epilogue.backward(op)
    if op.weights.shape[0] > 1:
        return [functools.partial(unshared.dgrad, op), apply_epilogue(op.dx, epilogue)]
    return [
        step
        for phase in problem.dgrad(op)
        for step in algorithm(phase, context).correlate(phase, epilogue, context)
    ]


@lower.register
def _wgrad(op: ConvWeightGradient, context: Context) -> list[Step]:
    steps: list[Step] = []
    if op.d_bias:
        steps += column_sums(op.dy, op.d_bias, op.accumulate)
    if op.d_weights and op.d_weights.shape[0] > 1:
        steps.append(functools.partial(unshared.wgrad, op))
    elif op.d_weights:
        correlation = problem.forward(op.x, op.d_weights, op.dy, op.window, op.groups)
        steps += algorithm(correlation, context).weight_gradient(
            correlation, op.accumulate, context
        )
    return steps
