"""Convolutions to test with: their three operations, and random inputs for them."""

import math

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from cudacnn.kernels import ops
from cudacnn.kernels.records import STEP, TARGET
from cudacnn.kernels.tensor import Real, Tensor
from tests.kernels.harness import FP32_SUMS, compare
from tests.kernels.pointwise import GELU, RELU

PASSES = ("forward", "input_gradient", "weight_gradient")


def triple(value, depth):
    return (depth, value, value) if isinstance(value, int) else (depth, *value)[-3:]


class Layer(Struct, dict=True):
    """A number stands for both height and width; a triple has a depth too."""

    batch: int
    size: int | tuple
    inputs: int
    outputs: int
    kernel: int | tuple
    stride: int | tuple = 1
    padding: int | tuple = 0
    dilation: int | tuple = 1
    groups: int = 1
    unshared: bool = False

    def __post_init__(self):
        self.window = window = ops.Window(
            triple(self.kernel, 1), triple(self.stride, 1),
            triple(self.padding, 0), triple(self.dilation, 1),
        )  # fmt: skip
        axes = zip(triple(self.size, 1), window.span, window.stride, window.padding, strict=True)
        counts = [(size + 2 * padding - span) // stride + 1 for size, span, stride, padding in axes]
        self.x = Tensor("x", (self.batch, *triple(self.size, 1), self.inputs))
        self.y = Tensor("y", (self.batch, *counts, self.outputs))
        positions = math.prod(counts) if self.unshared else 1
        shape = positions, window.taps, self.inputs // self.groups, self.outputs
        self.weights = Tensor("weights", shape, padded=(-2, -1) if self.groups == 1 else (-1,))
        self.bias_shape = (positions, self.outputs) if self.unshared else (self.outputs,)
        self.dropout = ops.Dropout(0.25, 7, Tensor("targets", (self.batch,), TARGET, ()))

    def vector(self, name):
        return Tensor(name, (self.outputs,), Real.FULL)

    def forward(self, full=False, bias=False, moments=False, **epilogue):
        y = self.y.like("y", Real.FULL if full else None)
        if bias:
            epilogue["bias"] = Tensor("bias", self.bias_shape, Real.FULL)
        if moments:
            names = "running_mean", "running_variance", "mean", "inverse_std", "scale", "shift"
            step, vectors = Tensor("step", (1,), STEP, ()), map(self.vector, names)
            epilogue["statistics"] = ops.Statistics(y, step, None, None, *vectors, 1e-5, 0.1)
        return ops.Conv(self.x, self.weights, y, self.window, self.groups, **epilogue)

    def input_gradient(self, **epilogue):
        dx = self.x.like("dx")
        return ops.ConvInputGradient(self.y, self.weights, dx, self.window, self.groups, **epilogue)

    def weight_gradient(self, weights=True, bias=False, accumulate=False):
        d_weights = self.weights.like("d_weights", Real.FULL) if weights else None
        d_bias = Tensor("d_bias", self.bias_shape, Real.FULL) if bias else None
        return ops.ConvWeightGradient(
            self.x, self.y, d_weights, d_bias, self.window, self.groups, accumulate
        )

    def unfused(self):
        return [getattr(self, name)() for name in PASSES]

    def fused(self):
        """The passes with every epilogue option. A sigmoid shows any leak into the padding."""
        activation = ops.ActivationBackward(
            ops.Function("tanh"), self.dropout, self.x.like("activated")
        )
        return [
            self.forward(
                bias=True, scale=self.vector("scale"), addend=self.y.like("addend"),
                function=ops.Function("sigmoid"), dropout=self.dropout,
            ),
            self.input_gradient(addend=self.x.like("addend"), activation=activation),
            self.weight_gradient(bias=True, accumulate=True),
        ]  # fmt: skip

    def with_preactivations(self, function=GELU):
        """The passes on either side of a function whose gradient reads its input."""
        activation = ops.ActivationBackward(function, self.dropout)
        return [
            self.forward(
                bias=True, addend=self.y.like("addend"), function=function, dropout=self.dropout,
                preactivation=self.y.like("preactivation"),
            ),
            self.input_gradient(
                addend=self.x.like("addend"), activation=activation,
                preactivation=self.x.like("earlier preactivation"),
            ),
        ]  # fmt: skip


def fused_depthwise(layer):
    """After a SiLU that they compute again, and after a ReLU whose output is stored."""
    silu, before = ops.Function("silu"), layer.x.like("preactivation")
    activation = ops.Pointwise(before, layer.x.like("activated"), function=silu)
    at_input = layer.input_gradient(activation=ops.ActivationBackward(silu), preactivation=before)
    at_output = layer.input_gradient(activation=ops.ActivationBackward(RELU, None, layer.x))
    wgrad = replace(layer.weight_gradient(), x=activation.y)
    return [
        ops.ActivatedDepthwise(activation, replace(layer.forward(), x=activation.y)),
        ops.DepthwiseGradients(activation, at_input, wgrad),
        ops.DepthwiseGradients(None, at_output, layer.weight_gradient()),
    ]


def random_inputs(program):
    """All but the last image are live. Weights keep the outputs near 1."""
    random, inputs = np.random.default_rng(0), {}
    for op in program:
        changed = op.writes() if getattr(op, "accumulate", False) else []
        if statistics := getattr(op, "statistics", None):
            changed = [statistics.running_mean, statistics.running_variance]
        for tensor in op.reads() + changed:
            if isinstance(tensor.dtype, Real):
                fan_in = math.prod(tensor.shape[1:3]) if tensor.name == "weights" else 1
                inputs[tensor] = random.standard_normal(tensor.shape) / fan_in**0.5
                continue
            inputs[tensor] = records = np.zeros(tensor.shape, tensor.dtype)
            if tensor.dtype == STEP:
                records["live"] = op.x.shape[0] - 1
            else:
                records["key"] = random.integers(2**32, size=tensor.shape)
    return inputs


def check(program, tier, accumulation_error=FP32_SUMS, run=compare, **options):
    """Statistics are of the rounded output, which the reference does not round."""
    moments = [op.statistics for op in program if getattr(op, "statistics", None)]
    noise = {tensor: accumulation_error for op in program for tensor in op.writes()}
    noise |= {tensor: 1e-5 if tier == "plain" else 4e-3 for op in moments for tensor in op.writes()}
    return run(program, random_inputs(program), tier=tier, noise=noise, **options)


# The convolutions of the networks that benchmarks/ times; first layers arrive unfolded.
MNIST = (
    Layer(128, (28, 24), 5, 32, (5, 1)),
    Layer(128, 12, 32, 64, 5),
    Layer(128, 4, 64, 512, 4),
    Layer(128, 1, 512, 10, 1),
)
NIN = (
    Layer(128, 24, 15, 32, (5, 1), padding=(2, 0)),
    Layer(128, 24, 32, 128, 1),
    Layer(128, 12, 128, 64, 5, padding=2),
    Layer(128, 12, 64, 128, 1),
    Layer(128, 6, 128, 1024, 6),
    Layer(128, 6, 128, 64, 3, padding=1),
    Layer(128, 1, 5632, 10, 1),
)
SPEEDRUN = (
    Layer(2000, 31, 24, 64, 3, padding=1),
    Layer(2000, 15, 64, 64, 3, padding=1),
    Layer(2000, 15, 64, 256, 3, padding=1),
    Layer(2000, 7, 256, 256, 3, padding=1),
    Layer(2000, 3, 256, 256, 3, padding=1),
)
RESNET = (
    Layer(256, (224, 112), 21, 64, (7, 1), (2, 1), (3, 0)),
    Layer(256, 56, 64, 64, 3, padding=1),
    Layer(256, 56, 64, 256, 1),
    Layer(256, 56, 256, 64, 1),
    Layer(256, 56, 64, 128, 3, stride=2, padding=1),
    Layer(256, 56, 256, 512, 1, stride=2),
    Layer(256, 28, 128, 128, 3, padding=1),
    Layer(256, 14, 256, 256, 3, padding=1),
    Layer(256, 14, 256, 1024, 1),
    Layer(256, 14, 512, 512, 3, stride=2, padding=1),
    Layer(256, 7, 512, 512, 3, padding=1),
    Layer(256, 7, 2048, 512, 1),
    Layer(256, 1, 2048, 1000, 1),
    Layer(256, 14, 1024, 2048, 1, stride=2),
)


def as_trained(layer):
    """Its passes as those networks fuse them: with a bias and a ReLU, or else with batch norm."""
    relu = ops.Function("relu")
    if layer in MNIST + NIN:
        forward = layer.forward(bias=True, function=relu)
        backward = layer.input_gradient(
            activation=ops.ActivationBackward(relu, None, layer.x.like("activated"))
        )
    else:
        forward = layer.forward(moments=True)
        backward = layer.input_gradient(addend=layer.x.like("addend"))
    return [forward, backward, layer.weight_gradient(bias=forward.bias is not None)]
