"""Fuses a small depthwise convolution's two gradients, and the activation before it.

An inverted residual block's widest map is then stored once, before its activation, and the backward
pass reads it and the convolution's dy once each.
"""

from msgspec.structs import replace

from cudacnn.kernels import ops
from cudacnn.kernels.tensor import Tensor
from cudacnn.layers.plan.fusion.pairs import Replacements, count_readers, rewritten, stages

MAX_SIDE = 5  # a thread holds the filter and its gradient in registers


def fuse_depthwise(program: ops.Program) -> list[ops.Op]:
    readers = count_readers(program)
    writers = {op.y: op for op in program if isinstance(op, ops.Conv)}
    convs = {(conv.x, conv.weights): conv for conv in writers.values()}
    dgrads = {(op.dy, op.window): op for op in program if isinstance(op, ops.ConvInputGradient)}
    replaced: Replacements = {}
    for wgrad in (op for op in program if isinstance(op, ops.ConvWeightGradient)):
        dgrad = dgrads.get((wgrad.dy, wgrad.window))  # branches that are summed share their dy
        if not dgrad or dgrad in replaced or not _can_join(dgrad, wgrad, program):
            continue
        x, before, function = wgrad.x, dgrad.preactivation, dgrad.activation.function
        first, conv = writers.get(x), convs.get((x, dgrad.weights))
        if function == ops.IDENTITY or dgrad.activation.y is x:
            replaced |= {dgrad: [ops.DepthwiseGradients(None, dgrad, wgrad)], wgrad: []}
        elif before and first and _activates(first, before, function):
            again = ops.Pointwise(before, x.like(x.name), function=function)
            both = ops.DepthwiseGradients(again, dgrad, replace(wgrad, x=again.y))
            replaced |= {dgrad: [both], wgrad: []}
            is_private = readers[x] == 2 and not (x.persistent or first.statistics)
            if conv and is_private and not stages(conv):
                linear = replace(first, y=before, preactivation=None, function=ops.IDENTITY)
                activated = ops.ActivatedDepthwise(replace(again, y=x), conv)
                replaced |= {first: [linear], conv: [activated]}
    return rewritten(program, replaced)


def _can_join(
    dgrad: ops.ConvInputGradient, wgrad: ops.ConvWeightGradient, program: ops.Program
) -> bool:
    """Whether they are the plain gradients of a small depthwise filter, and can run together."""
    x, window = wgrad.x, wgrad.window
    is_depthwise = 1 < x.channels == wgrad.dy.channels == wgrad.groups == dgrad.groups
    is_alike = dgrad.dx.shape == x.shape and dgrad.weights.shape[0] == 1
    is_flat = x.shape[1] == wgrad.dy.shape[1] == window.size[0] == window.stride[0] == 1
    fits = max(window.size) <= MAX_SIDE and max(window.stride) <= 2 and window.span == window.size
    extras = dgrad.addend, dgrad.activation.dropout, wgrad.d_bias, wgrad.accumulate
    if not (is_depthwise and is_alike and is_flat and fits) or any(extras):
        return False
    # They run in dgrad's place, which is after wgrad's if a derivative was fused into it.
    between = program[program.index(wgrad) + 1 : program.index(dgrad)]
    return not any(wgrad.d_weights in op.reads() + op.writes() for op in between)


def _activates(conv: ops.Conv, before: Tensor, function: ops.Function) -> bool:
    """Whether its output is that function of `before`, and the function keeps zero at zero."""
    clamps_around_zero = function.name == "clamp" and function.a <= 0 <= function.b
    keeps_zero = clamps_around_zero or function.name in ("gelu", "silu", "hard_swish")
    return conv.preactivation is before and conv.function == function and keeps_zero
