"""Launches the passes of a squeeze-and-excitation block."""

from collections.abc import Mapping

import numpy as np

from cudacnn.kernels import ops
from cudacnn.kernels.cuda.common.functions import function_defines
from cudacnn.kernels.cuda.common.packs import element_types
from cudacnn.kernels.cuda.common.partials import finish_in_one_launch
from cudacnn.kernels.cuda.common.per_channel import per_image_grid
from cudacnn.kernels.cuda.launch import Argument, Call, Defines, GpuTarget, Launch, calls
from cudacnn.kernels.tensor import Real, Tensor


@calls.register
def _squeeze(op: ops.Squeeze, target: GpuTarget) -> list[Call]:
    weight = np.float32(op.weight)
    return [_launch("squeeze", op.source, target, {"y": op.y}, weight, reduces=True)]


@calls.register
def _excite(op: ops.Excite, target: GpuTarget) -> list[Call]:
    last = op.function != ops.IDENTITY
    defines = {"ACTIVATES_LAST": last, **(function_defines(op.function, None) if last else {})}
    tensors = {"gate": op.gate, "addend": op.addend, "y": op.y}
    return [_launch("excite", op.source, target, tensors, op.mask, defines=defines)]


@calls.register
def _gate_gradient(op: ops.GateGradient, target: GpuTarget) -> list[Call]:
    tensors = {"dy": op.dy, "d_gate": op.d_gate, "image_sums": op.image_sums}
    return [_launch("gate_gradient", op.source, target, tensors, reduces=True)]


@calls.register
def _gradient(op: ops.SqueezeExciteGradient, target: GpuTarget) -> list[Call]:
    norm = op.scaling if isinstance(op.scaling, ops.BatchNormBackward) else None
    mean, inverse_std, step = (norm.mean, norm.inverse_std, norm.step) if norm else (None,) * 3
    d_shift, d_scale = op.d_shift, op.d_scale
    if step:  # dx needs both sums, even if no parameter does
        like = Tensor(op.dy.name, (op.dy.channels,), Real.FULL).like
        d_shift, d_scale = d_shift or like("d_shift"), d_scale or like("d_scale")
    small = {"gate": op.gate, "d_squeezed": op.d_squeezed}
    weight, per_channel = np.float32(op.weight), (mean, inverse_std, d_shift, d_scale)
    launches: list[Call] = []
    if op.image_sums:
        file, types = "squeeze_excite/finish_gated_sums.cu", element_types(target, **small)
        sums, arguments = op.image_sums, (*small.values(), weight, *per_channel)
        launches.append(finish_in_one_launch(file, "finish_gated_sums", types, sums, *arguments))
    if op.dx:
        tensors = {"dy": op.dy, **small, "dx": op.dx}
        rest = weight, step, *(per_channel if step else [None] * 4)
        kernel, defines = "squeeze_excite_gradient", {"BATCH_STATISTICS": bool(step)}
        launches.append(_launch(kernel, op.source, target, tensors, *rest, defines=defines))
    return launches


def _launch(
    kernel: str,
    source: ops.Activated,
    target: GpuTarget,
    tensors: Mapping[str, Tensor | None],
    *rest: Argument,
    reduces: bool = False,
    defines: Defines | None = None,
) -> Launch:
    """The kernel takes source.cuh's parameters, then `tensors`, whose types are defines."""
    tensors = {"x": source.x, "scale": source.scale, "shift": source.shift, **tensors}
    loads = 1 + bool(tensors.get("dy") or tensors.get("addend"))
    # A gradient holds six or seven packs besides its inputs, and a forward pass three.
    blocks = 2 if "dy" in tensors else 3
    grid = per_image_grid(source.x, target, reduces=reduces, loads=loads, blocks_per_sm=blocks)
    every = {**element_types(target, **tensors), **function_defines(source.function, None)}
    file = f"squeeze_excite/{kernel}.cu"
    return grid.launch(file, kernel, {**every, **(defines or {})}, *tensors.values(), *rest)
