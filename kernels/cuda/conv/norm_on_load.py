"""Launches ops.NormGradientOnLoad. Where no kernel can apply the norm's gradient, dy is stored."""

from cudacnn.kernels.cuda.common.partials import finish_sums
from cudacnn.kernels.cuda.conv.fprop_dgrad import dgrad_with_sums
from cudacnn.kernels.cuda.conv.sm90.back_to_back import gradients_through_norm
from cudacnn.kernels.cuda.conv.wgrad import wgrad_through_norm
from cudacnn.kernels.cuda.elementwise.pointwise import take_norm_sums
from cudacnn.kernels.cuda.launch import Call, GpuTarget, calls
from cudacnn.kernels.ops import ConvInputGradient, ConvWeightGradient, NormGradientOnLoad


@calls.register
def _norm_gradient_on_load(op: NormGradientOnLoad, target: GpuTarget) -> list[Call]:
    if isinstance(op.gradient, ConvInputGradient):
        sums = dgrad_with_sums(op.gradient, target)
    else:
        sums = take_norm_sums(op.gradient, target)
    norm = sums.rest
    if isinstance(op.reader, ConvWeightGradient):
        fused = wgrad_through_norm(op.reader, norm, target)
    else:
        fused = gradients_through_norm(op.reader, norm, target)
    if not fused:
        return [*sums.then_dx(target), *calls(op.reader, target)]
    return [sums.launch, *finish_sums(sums.partials, norm.d_shift, norm.d_scale), *fused]
