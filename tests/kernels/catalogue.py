"""A few operations that between them launch every .cu file."""

from cudacnn.kernels import ops
from cudacnn.kernels.tensor import Real
from cudacnn.layers.plan.fusion.pooled import fuse_pooled_convs
from cudacnn.layers.plan.fusion.squeeze_excite import fuse_squeeze_excite
from tests.kernels import back_to_back, folding, programs, squeeze_excite
from tests.kernels.attention import attention_of
from tests.kernels.convolutions import RESNET, Layer, as_trained, fused_depthwise
from tests.kernels.pointwise import RELU, batch_norm_program
from tests.kernels.pooled import conv_and_pool
from tests.kernels.samples import arena, loss_scale_of, maps, step_of, targets_of, unpadded, vectors


def every_kind_of_operation():
    x = maps("x", (4, 3, 5, 11))
    gamma, beta, mean, variance, *affine = vectors("gamma beta mean variance inverse a b", 11)
    log = unpadded("log", (3, 11))
    return [
        *as_trained(RESNET[0]),
        *as_trained(RESNET[1]),
        *as_trained(RESNET[7]),
        *Layer(3, 5, 3, 10, 3, unshared=True).fused(),
        *Layer(2, 6, 16, 16, 3, groups=16).fused(),
        *Layer(2, 8, 16, 16, 7, groups=16).fused(),
        *fused_depthwise(Layer(2, 6, 16, 16, 3, groups=16)),
        *Layer(2, 6, 16, 16, 3, groups=4).fused(),
        back_to_back.Pair().fprops(),
        back_to_back.Pair().gradients(),
        *fuse_pooled_convs(conv_and_pool()),
        *programs.fft_conv_of(*programs.FFT_IMAGES)[0],
        *programs.mixing_of(learned=True)[0],
        *batch_norm_program(x.shape, 3, function=RELU),
        *fuse_squeeze_excite(squeeze_excite.block(x.shape)),
        ops.FrozenStatistics(gamma, beta, mean, variance, *affine, epsilon=1e-3),
        folding.statistics_of(x.shape, 16, 3)[0],
        folding.statistics_gradient_of(11, 16)[0],
        *programs.response_norm_of(x.shape, 5),
        ops.LayerNorm(x, gamma, beta, x.like("y"), 1e-6),
        ops.LayerNormGradient(x, gamma, x.like("dy"), x.like("dx"), *affine[:2], 1e-6),
        *attention_of(2, 5, 2, 8)[0],
        ops.Broadcast(maps("gate", (4, 11)), x.like("y"), factor=x),
        ops.Reduce(x, maps("sum", (4, 11))),
        ops.Merge(x, x.like("b"), x.like("y")),
        ops.Cast(arena("source"), arena("destination", Real.WORKING)),
        programs.concatenation((5, 8, 3)),
        *programs.next_batch_of((5, 8))[0],
        *programs.load_features_of((3, 2, 3, 11), 5)[0],
        *programs.augment_of((1, 9, 11, 3), (1, 7, 8), retouch=True)[0],
        *programs.loss_of(4, 10)[0],
        *programs.small_head_of(19, 10)[0],
        ops.SparsityPenalty(x, targets_of(4), step_of(), x.like("dx"), log, 0.1, 3.0),
        ops.UnscaleGradients(arena("gradients"), loss_scale_of()),
        ops.ClipGradNorm(arena("gradients"), 2.0),
        programs.orthogonalize([(1, 9, 13, 21)], 1),
        programs.update_of((ops.Rule("adamw"),) * 3, averages=True)[0],
    ]
