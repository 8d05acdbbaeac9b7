"""Launches the scaling of filters by a connection table or by learned mixing coefficients."""

from cudacnn.kernels.cuda.common.packs import PACK, THREADS, element_types
from cudacnn.kernels.cuda.launch import Call, Defines, GpuTarget, Launch, calls, stored_shape
from cudacnn.kernels.ops import MixWeights, MixWeightsGradient
from cudacnn.kernels.tensor import Tensor


@calls.register
def _mix_weights(op: MixWeights, target: GpuTarget) -> list[Call]:
    return [_launch("mix_weights", op, target, op.mixed)]


@calls.register
def _mix_weights_gradient(op: MixWeightsGradient, target: GpuTarget) -> list[Call]:
    return [_launch("mix_weights_gradient", op, target, op.d_mixed, op.d_weights, op.d_mix)]


def _launch(
    kernel: str,
    op: MixWeights | MixWeightsGradient,
    target: GpuTarget,
    mixed: Tensor,
    *gradients: Tensor | None,
) -> Launch:
    _, taps, inputs, outputs = stored_shape(op.weights)
    mix_rows, mix_stride = stored_shape(op.mix or op.connected)[-2:]
    defines: Defines = {
        **element_types(target, mix=op.mix, mixed=mixed),
        "TAPS": taps,
        "INPUTS": op.weights.shape[2],
        "OUTPUTS": op.weights.channels,
        "PADDED_INPUTS": inputs,
        "PADDED_OUTPUTS": outputs,
        "CONNECTED_STRIDE": stored_shape(op.connected)[-1],
        "MIX_ROWS": mix_rows,
        "MIX_STRIDE": mix_stride,
        "THREADS": THREADS,
    }
    arguments = (op.weights, op.connected, op.mix, mixed, *gradients)
    return Launch("conv/mix_weights.cu", kernel, defines, (outputs // PACK,), (THREADS,), arguments)
