"""Layers as a newcomer might write them, each beside the same thing in PyTorch."""

import numpy as np
import torch
import torch.nn.functional as F

from cudacnn.kernels import ops
from cudacnn.layers import LAYER_TYPES, moves, primitives
from cudacnn.layers.base import Weighted
from cudacnn.layers.initializers import filled
from tests.layers.cases import Case

BODIES, CUSTOM = {}, {}
SPATIAL = ("height", "width")


class Custom(Weighted):
    """Runs one of BODIES. Tests register it for as long as they need it."""

    body: str

    def lower(self, net, x, *others):
        return BODIES[self.body](self, net, x)

    def learned(self, net, *shape, role="p", kind="scale"):
        return net.declare(self.vector(role, kind, shape, filled(1)))

    def square_filters(self, x):
        return self.weight((x.channels, x.channels, 1, 1), (x.channels, 1, x.channels, 1))


del LAYER_TYPES["Custom"]


def case_of(body, in_torch=None, **options):
    BODIES[body.__name__] = body
    layers = f"{{name: a, type: Custom, body: {body.__name__}}}"
    return Case(layers, in_torch, **{"shape": (1, 4, 3, 6)} | options)


def like(in_torch, **options):
    def register(body):
        CUSTOM[body.__name__] = case_of(body, in_torch, **options)

    return register


def column(p, name="a.p"):
    return p[name][:, None, None]


def squeeze(net, x):
    pooling = ops.Pooling("average", ops.Window(x.shape[1:4]))
    return net.apply(net.pool(x, pooling, (1, 1, 1)), "sigmoid")


def excited(x, p):
    return x * x.mean((2, 3), True).sigmoid()


@like(lambda x, p: x * column(p))
def layer_scale(self, net, x):
    return net.pointwise(x, scale=self.learned(net, x.channels))


@like(lambda x, p: (x * column(p)).tanh() * column(p))
def shared_scale(self, net, x):
    gamma = self.learned(net, x.channels)
    return net.pointwise(net.apply(net.pointwise(x, scale=gamma), "tanh"), scale=gamma)


@like(lambda x, p: x * column(p).sigmoid())
def computed_scale(self, net, x):
    return net.pointwise(x, scale=net.apply(self.learned(net, x.channels), "sigmoid"))


@like(lambda x, p: x + p["a.p"])
def position_embedding(self, net, x):
    return net.pointwise(x, shift=self.learned(net, x.channels, *x.shape[2:4], kind="bias"))


@like(lambda x, p: x + column(p))
def added_parameter(self, net, x):
    return net.add(x, self.learned(net, x.channels, kind="bias"))


@like(excited)
def excitation_by_merge(self, net, x):
    return net.merge(x, squeeze(net, x), "product")


@like(excited)
def excitation_by_gather(self, net, x):
    table = np.broadcast_to(np.arange(x.channels, dtype=np.int32), x.shape[1:]).copy()
    return net.merge(x, net.gather([squeeze(net, x)], table), "product")


@like(None)
def two_dropouts(self, net, x):
    return net.dropout(net.dropout(x, 0.5), 0.5)


@like(lambda x, p: x * (p["a.p"] * x).sigmoid())
def swish_with_a_learned_number(self, net, x):
    beta = self.learned(net, 1, kind="weight")
    return net.multiply(x, net.apply(net.multiply(beta, x), "sigmoid"))


@like(lambda x, p: x.maximum(column(p) - 1))
def learned_threshold(self, net, x):
    return net.merge(net.add(self.learned(net, x.channels), -1), x, "max")


@like(lambda x, p: F.gelu(x * column(p) ** 2 + column(p) + x))
def a_parameter_in_every_stage(self, net, x):
    gamma = self.learned(net, x.channels)
    return net.apply(net.pointwise(x, net.multiply(gamma, gamma), gamma, x), "gelu")


@like(lambda x, p: F.instance_norm(x))
def instance_norm(self, net, x):
    centred = net.merge(x, net.reduce(x, "mean", SPATIAL), weights=(1, -1))
    variance = net.reduce(net.multiply(centred, centred), "mean", SPATIAL)
    deviation = net.apply(net.add(variance, 1e-5), "sqrt")
    return net.multiply(centred, net.apply(deviation, "reciprocal"))


@like(lambda x, p: x * (x.amax(1, True) + x.sum(1, True)).sigmoid() + x.amin((1, 3), True))
def spatial_attention(self, net, x):
    summary = net.add(*(net.reduce(x, mode, ["channels"]) for mode in ("max", "sum")))
    gated = net.multiply(x, net.apply(summary, "sigmoid"))
    return net.add(gated, net.reduce(x, "min", ["channels", "width"]))


@like(lambda x, p: x.mean(2, True) * x.mean(3, True) * torch.arange(6.0)[:, None, None])
def outer_product(self, net, x):
    outer = net.multiply(*(net.reduce(x, "mean", [axis]) for axis in SPATIAL))
    return net.multiply(outer, net.constant(range(x.channels)))


@like(lambda x, p: torch.cat([p["a.p"].expand(len(x), -1, -1, -1), x], 2))
def learned_row(self, net, x):
    return net.rearrange([self.learned(net, x.channels, 1, x.shape[3]), x], moves.Concat(2))


@like(lambda x, p: x * column(p)[:6] + column(p)[6:])
def sliced_parameter(self, net, x):
    both = self.learned(net, 2 * x.channels)
    return net.pointwise(x, *(net.rearrange([both], moves.Slice(0, i, i + 6)) for i in (0, 6)))


@like(lambda x, p: F.interpolate(x, scale_factor=2).relu())
def upsampling(self, net, x):
    numbers = np.arange(x.size // x.shape[0]).reshape(x.shape[1:])
    return net.apply(net.gather([x], numbers.repeat(2, 1).repeat(2, 2)), "relu")


@like(lambda x, p: F.conv2d(F.conv2d(x, p["a.weight"], p["a.p"].tanh()), p["a.weight"], p["a.p"]))
def filters_used_twice(self, net, x):
    weights, bias = net.declare(self.square_filters(x)), self.learned(net, x.channels)
    for term in net.apply(bias, "tanh"), bias:
        x = net.conv(x, weights, term, ops.Window(), x.shape[1:4])
    return x


@like(lambda x, p: F.conv2d(x, p["a.weight"], padding=1) + x, shape=(1, 4, 3, 2), first=True)
def images_read_twice(self, net, x):
    window = ops.Window((1, 3, 3), padding=(0, 1, 1))
    unfolded, narrower = net.unfolded(x, window, x.shape[3])
    weights = net.filters(self.weight((2, 2, 3, 3), (2, 1, 2, 9)), 1, window.taps // narrower.taps)
    return net.add(net.conv(unfolded, weights, None, narrower, x.shape[1:4]), x)


@like(None)
def batch_norm_with_a_computed_scale(self, net, x):
    x = net.apply(x, "tanh")
    gamma = net.apply(self.learned(net, x.channels), "sigmoid")
    running = (self.learned(net, x.channels, role=role, kind="statistic") for role in "mv")
    momentum = 0.1 if net.training else None
    return net.record(primitives.BatchNorm(x, gamma, None, 1e-5, *running, momentum))
