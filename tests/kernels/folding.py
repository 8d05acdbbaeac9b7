"""The operations that fold a batch norm or a channel scale into a convolution, with inputs."""

from msgspec.structs import asdict

from cudacnn.kernels import ops
from cudacnn.kernels.tensor import Real, Tensor
from tests.kernels.samples import maps, normal, positive, step_of, vectors


def filters(name, inputs, outputs, taps=1, dtype=Real.WORKING, groups=1):
    shape = 1, taps, inputs // groups, outputs
    return Tensor(name, shape, dtype, (2, 3) if groups == 1 else (3,))


def statistics_of(shape, outputs, live):
    x = maps("x", shape)
    weights = filters("weights", x.channels, outputs)
    bias, *given = vectors("bias gamma beta running_mean running_variance", outputs)
    results = vectors("mean inverse_std scale shift", outputs)
    (input_mean,) = vectors("input_mean", x.channels)
    covariance = weights.like("covariance", Real.FULL)
    op = ops.ConvStatistics(
        x, step_of(live=live), *given, *results, 1e-3, 0.3, weights, bias, input_mean, covariance
    )
    return op, normal(weights, bias, *given[:3]) | positive(x, given[3])


def gradient_of(weights):
    raw, d_weights = (weights.like(name, Real.FULL) for name in ("raw", "d_weights"))
    raw_bias, *given = vectors("raw_bias bias scale mean inverse_std", weights.channels)
    results = vectors("d_bias d_scale d_shift", weights.channels)
    op = ops.FoldedGradient(raw, raw_bias, weights, *given, d_weights, *results)
    return op, normal(*op.reads())


def statistics_gradient_of(inputs, outputs):
    parts, values = gradient_of(filters("weights", inputs, outputs))
    input_mean, dgrad_bias = vectors("input_mean dgrad_bias", inputs)
    covariance = parts.raw.like("covariance")
    op = ops.ConvStatisticsGradient(
        **asdict(parts),
        step=step_of(live=3),
        pixels=50,
        input_mean=input_mean,
        covariance=covariance,
        dgrad_weights=filters("dgrad_weights", inputs, outputs + inputs),
        dgrad_bias=dgrad_bias,
    )
    return op, values | normal(input_mean, covariance)
