"""One row for each layer and family of options, with the same thing written in PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from cudacnn.config import parse_config
from cudacnn.diagnostics.gradcheck import FixedBatch, perturbed
from cudacnn.kernels.cpu import CpuBackend
from cudacnn.layers import Network

CLASSES = 3


@dataclass(frozen=True)
class Case:
    """`layers` sit between a One layer, whose gradients are their input's element by element, and
    a head, which sends back a random gradient. `torch(x, p)` gets the parameters by name."""

    layers: str
    torch: Callable | None = None
    shape: tuple = (1, 7, 6, 5)
    first: bool = False  # reads the images itself

    @property
    def network(self):
        stem = "" if self.first else "{name: in, type: One}, "
        return f"[{stem}{self.layers}, {{name: head, type: SoftMax}}]"

    def build(self):
        config = parse_config(f"data: {{}}\nnetwork: {self.network}")
        return Network(config.layers, self.shape, CLASSES)

    def problem(self, count=3):
        """The network, its values, images and labels."""
        network, rng = self.build(), np.random.default_rng(1)
        images = rng.standard_normal((count, *self.shape), np.float32)
        values = perturbed(network, network.initial_values(0, lambda: images))
        return network, values, images, rng.integers(CLASSES, size=count)

    def batch(self, backend=None, fused=True, count=3):
        """The network's values, and its step on a back end: by default, the CPU in float64."""
        network, values, images, labels = self.problem(count)
        return values, FixedBatch(network, backend or CpuBackend("fp64"), images, labels, fused)


def conv(x, p, name="a", **options):
    convolve = F.conv3d if x.ndim == 5 else F.conv2d
    return convolve(x, p[f"{name}.weight"], p.get(f"{name}.bias"), **options)


def linear(x, p, name="a"):
    return F.linear(x.flatten(1), p[f"{name}.weight"], p.get(f"{name}.bias"))


def norm(x, p, name="a", batch=True):
    running = [p[f"{name}.running_{moment}"].detach().clone() for moment in ("mean", "var")]
    learned = p.get(f"{name}.weight"), p.get(f"{name}.bias")
    return F.batch_norm(x, *running, *learned, training=batch and p["training"])


def local(x, p, across):
    weights = p["a.weight"]
    patches = F.unfold(x, 3, padding=1).reshape(len(x), x.shape[1], 3, 3, *x.shape[2:])
    formula = "ncuvhw,ohwcuv->nohw" if across else "ncuvhw,chwuv->nchw"
    return torch.einsum(formula, patches, weights) + p["a.bias"]


def combined_maps(x, p, maps, learned):
    outputs, inputs = p["a.weight"].shape[:2]
    table = torch.tensor([[(i - o) % inputs < maps for i in range(inputs)] for o in range(outputs)])
    shares = maps * p["a.mix"].masked_fill(~table, -torch.inf).softmax(1) if learned else table
    return F.conv2d(x, p["a.weight"] * shares[..., None, None], p["a.bias"])


def recurrent(kind, x, p, axis, whole):
    items = x.movedim(axis, 1).flatten(2)
    module = kind(items.shape[2], 4, batch_first=True).double()
    names = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
    outputs, _ = torch.func.functional_call(module, {f"{n}_l0": p[f"a.{n}"] for n in names}, items)
    return outputs.transpose(1, 2) if whole else outputs[:, -1]


def peepholes(x, p):
    hidden = cell = x.new_zeros(len(x), 4)
    for item in x.movedim(2, 0).flatten(2):
        gates = F.linear(item, p["a.weight_ih"], p["a.bias_ih"])
        i, f, g, o = (gates + F.linear(hidden, p["a.weight_hh"], p["a.bias_hh"])).chunk(4, 1)
        i, f = (i + p["a.weight_ci"] * cell).sigmoid(), (f + p["a.weight_cf"] * cell).sigmoid()
        cell = f * cell + i * g.tanh()
        hidden = (o + p["a.weight_co"] * cell).sigmoid() * cell.tanh()
    return hidden


def basic_block(x, p):
    y = norm(conv(x, p, "a.conv1", stride=2, padding=1), p, "a.bn1").relu()
    y = norm(conv(y, p, "a.conv2", padding=1), p, "a.bn2")
    return (y + norm(conv(x, p, "a.downsample.0", stride=2), p, "a.downsample.1")).relu()


def layer_norm(x, p, name="a", epsilon=1e-5):
    learned = p.get(f"{name}.weight"), p.get(f"{name}.bias")
    return F.layer_norm(x.movedim(1, -1), x.shape[1:2], *learned, epsilon).movedim(-1, 1)


def convnext_block(x, p):
    y = layer_norm(conv(x, p, "b", padding=1, groups=5), p).movedim(1, -1)
    y = F.linear(y, p["c.weight"], p["c.bias"]) * p["gamma"]
    return x + y.movedim(-1, 1)


def attention(x, p, name="a", heads=2):
    tokens = x.flatten(2).mT
    qkv = F.linear(tokens, p[f"{name}.qkv.weight"], p.get(f"{name}.qkv.bias"))
    q, k, v = qkv.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    results = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
    y = F.linear(results, p[f"{name}.proj.weight"], p.get(f"{name}.proj.bias"))
    return y.mT.reshape(x.shape)


def positions(x, p, grid):
    learned = p["a"].mT.unflatten(2, grid)
    return x + F.interpolate(learned, x.shape[2:], mode="bicubic", antialias=True)


def tokens(x, p, name="a"):
    return torch.cat([p[name].mT.expand(len(x), -1, -1), x.flatten(2)], 2)


def vision_transformer(x, p):
    x = tokens(positions(conv(x, p, "b", stride=2), p, (4, 4)), p, "c")
    x = x + attention(layer_norm(x, p, "d.norm1", 1e-6), p, "d.attn", 1) * p["d.ls1.gamma"][:, None]
    hidden = F.gelu(linear(layer_norm(x[..., 0], p, "d.norm2", 1e-6), p, "d.mlp.fc1"))
    return x[..., 0] + linear(hidden, p, "d.mlp.fc2") * p["d.ls2.gamma"]


def a(options):
    return f"{{name: a, type: {options}}}"


def combine(options, merge):
    layers = "{name: b, type: NIN, channels: 5}, {name: c, type: NIN, input: in, channels: 5}, "
    layers += a(f"Combine, inputs: [b, in, c], {options}")
    return Case(layers, lambda x, p: merge([conv(x, p, "b"), x, conv(x, p, "c")]))


def broadcasting(options, merge):
    """Combines a map with one value for each channel, and with one for each pixel."""
    layers = "{name: b, type: Pooling, mode: average, global: true}, "
    layers += "{name: c, type: NIN, input: in, channels: 1}, "
    layers += a(f"Combine, inputs: [b, c, in], {options}")
    return Case(layers, lambda x, p: merge(x.mean((2, 3), True), conv(x, p, "c"), x))


VOLUME, SHORT = (5, 6, 4, 2), (1, 3, 4, 2)
FUNCTIONS = {
    "relu": F.relu,
    "leaky_relu": lambda x: F.leaky_relu(x, 0.1),
    "tanh": torch.tanh,
    "scaled_tanh": lambda x: 1.7159 * torch.tanh(2 * x / 3),
    "sigmoid": torch.sigmoid,
    "gelu": F.gelu,
    "silu": F.silu,
    "exp": torch.exp,
    "clamp": lambda x: x.clamp(0, 1),
    "sin": torch.sin,
    "cos": torch.cos,
}
OF_POSITIVES = {"reciprocal": torch.reciprocal, "sqrt": torch.sqrt, "log": torch.log}

CASES = {
    "conv": Case(a("Conv, channels: 9, kernel: 3"), conv),
    "conv strided": Case(
        a("Conv, channels: 4, kernel: [3, 2], stride: [2, 3], padding: [2, 1], bias: false"),
        lambda x, p: conv(x, p, stride=(2, 3), padding=(2, 1)),
    ),
    "conv dilated": Case(
        a("Conv, channels: 4, kernel: 3, dilation: 2, padding: same"),
        lambda x, p: conv(x, p, dilation=2, padding=2),
    ),
    "conv same even": Case(
        a("Conv, channels: 4, kernel: 2, padding: same"),
        lambda x, p: conv(F.pad(x, (0, 1, 0, 1)), p),
    ),
    "conv grouped": Case(
        a("Conv, channels: 8, kernel: 3, groups: 2"),
        lambda x, p: conv(x, p, groups=2),
        (1, 5, 4, 10),
    ),
    "conv depthwise": Case(
        a("Conv, channels: 5, kernel: 3, groups: 5, stride: 2"),
        lambda x, p: conv(x, p, groups=5, stride=2),
    ),
    "conv first": Case(
        a("Conv, channels: 6, kernel: 5, stride: 2, padding: 2, activation: relu"),
        lambda x, p: conv(x, p, stride=2, padding=2).relu(),
        (1, 9, 8, 3),
        first=True,
    ),
    "conv volume": Case(
        a("Conv, channels: 3, kernel: 3, stride: [2, 1, 1], padding: 1"),
        lambda x, p: conv(x, p, stride=(2, 1, 1), padding=1),
        VOLUME,
    ),
    "conv fft": Case(
        a("Conv, channels: 4, kernel: 3, stride: 2, padding: 1, dilation: [2, 1], method: fft"),
        lambda x, p: conv(x, p, stride=2, padding=1, dilation=(2, 1)),
    ),
    "conv fft volume": Case(a("Conv, channels: 3, kernel: 3, method: fft"), conv, VOLUME),
    "cfm": Case(a("ConvCFM, channels: 6, kernel: 3"), conv),
    "cfm sparse": Case(
        a("ConvCFM, channels: 6, kernel: 3, maps: 2"), lambda x, p: combined_maps(x, p, 2, False)
    ),
    "cfm learned": Case(
        a("ConvCFM, channels: 6, kernel: 3, maps: 3, mix: learned"),
        lambda x, p: combined_maps(x, p, 3, True),
    ),
    "nin": Case(a("NIN, channels: 7, activation: tanh"), lambda x, p: conv(x, p).tanh()),
    "low rank": Case(
        a("LowRankConv, channels: 4, kernel: 3, rank: 2"),
        lambda x, p: conv(conv(x, p, "a.mix"), p, "a.filter", groups=4),
    ),
    "local": Case(a("LocalConnect, kernel: 3"), lambda x, p: local(x, p, False)),
    "local across": Case(a("LocalConnect, kernel: 3, channels: 2"), lambda x, p: local(x, p, True)),
    "one": Case(a("One"), lambda x, p: x * p["a.weight"] + p["a.bias"]),
    "fc": Case(a("FC, units: 11, activation: relu"), lambda x, p: linear(x, p).relu()),
    "fc first": Case(a("FC, units: 11"), linear, (1, 5, 6, 3), first=True),
    "fc volume": Case(a("FC, units: 4"), linear, VOLUME),
    "fc dropout": Case(a("FC, units: 11, activation: tanh, dropout: 0.4")),
    "fc sparse": Case(a("FC, units: 6, activation: sigmoid, sparsity: {target: 0.1, weight: 0.5}")),
    "fc tied": Case(
        a("FC, units: 6, activation: tanh") + ", {name: b, type: FC, tied: a}",
        lambda x, p: linear(x, p).tanh() @ p["a.weight"] + p["b.bias"],
        SHORT,
    ),
    "dropout": Case(a("Dropout, rate: 0.3")),
    "lrn": Case(
        a("LRN, size: 3, alpha: 0.5, beta: 0.6, k: 2"),
        lambda x, p: F.local_response_norm(x, 3, 0.5, 0.6, 2),
    ),
    # For an even size, PyTorch leans its window the other way from Caffe and ONNX.
    "lrn even": Case(
        a("LRN, size: 4, alpha: 0.5"), lambda x, p: F.local_response_norm(x.flip(1), 4, 0.5).flip(1)
    ),
    "norm": Case(a("BatchNorm"), norm),
    "norm bias only": Case(
        a("BatchNorm, scale: false, activation: gelu"), lambda x, p: F.gelu(norm(x, p))
    ),
    "norm running": Case(a("BatchNorm, statistics: running"), lambda x, p: norm(x, p, batch=False)),
    "norm volume": Case(a("BatchNorm, activation: silu"), lambda x, p: F.silu(norm(x, p)), VOLUME),
    "local norm": Case(
        "{name: b, type: LocalConnect, kernel: 1, bias: false}, " + a("BatchNorm"),
        lambda x, p: norm(x * p["b.weight"][..., 0, 0], p),
    ),
    "layer norm": Case(a("LayerNorm, epsilon: 0.1"), lambda x, p: layer_norm(x, p, epsilon=0.1)),
    "layer norm plain": Case(
        a("LayerNorm, scale: false, bias: false, activation: relu"),
        lambda x, p: layer_norm(x, p).relu(),
        (2, 3, 2, 9),
    ),
    "layer norm of a vector": Case(
        "{name: b, type: FC, units: 7}, " + a("LayerNorm"),
        lambda x, p: layer_norm(linear(x, p, "b"), p),
    ),
    "channel scale": Case(a("ChannelScale"), lambda x, p: x * p["a"][:, None, None]),
    "drop path": Case(a("DropPath, rate: 0.4") + ", {type: Combine, inputs: [a, in], mode: sum}"),
    "convnext block": Case(
        "{name: b, type: Conv, channels: 5, kernel: 3, padding: 1, groups: 5}, "
        + a("LayerNorm")
        + ", {name: c, type: NIN, channels: 5, matrix: true}, {name: gamma, type: ChannelScale}, "
        + "{type: Combine, inputs: [gamma, in], mode: sum}",
        convnext_block,
    ),
    "squeeze and excitation": Case(
        "{type: Pooling, mode: average, global: true}, "
        "{name: b, type: NIN, channels: 5, activation: sigmoid}, "
        + a("Combine, inputs: [in, b], mode: product"),
        lambda x, p: x * conv(x.mean((2, 3), True), p, "b").sigmoid(),
    ),
    "conv norm relu pool": Case(
        "{name: b, type: Conv, channels: 6, kernel: 3}, "
        + a("BatchNorm, activation: relu")
        + ", {type: Pooling, size: 3, stride: 2, padding: 1}",
        lambda x, p: F.max_pool2d(norm(conv(x, p, "b"), p).relu(), 3, 2, 1),
    ),
    "pool norm": Case(
        "{type: Pooling}, " + a("BatchNorm"), lambda x, p: norm(F.max_pool2d(x, 2), p)
    ),
    "residual block": Case(a("BasicBlock, channels: 6, stride: 2, project: true"), basic_block),
    "max pool": Case(a("Pooling, activation: gelu"), lambda x, p: F.gelu(F.max_pool2d(x, 2))),
    "max pool ceil": Case(
        a("Pooling, size: 3, stride: 2, ceil: true"),
        lambda x, p: F.max_pool2d(x, 3, 2, ceil_mode=True),
    ),
    "max pool to the end": Case(
        a("Pooling, size: 3, stride: 2, padding: end"),
        lambda x, p: F.max_pool2d(F.pad(x, (0, 1, 0, 2), value=-torch.inf), 3, 2),
    ),
    "max filter": Case(
        a("Pooling, stride: 1, dilation: 2"), lambda x, p: F.max_pool3d(x, 2, 1, 0, 2), VOLUME
    ),
    "average pool": Case(
        a("Pooling, mode: average, size: 3, stride: 2, padding: 1, ceil: true"),
        lambda x, p: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
    ),
    "global pool": Case(a("Pooling, mode: average, global: true"), lambda x, p: x.mean((2, 3))),
    "min pool": Case(a("Pooling, mode: min, size: [2, 3]"), lambda x, p: -F.max_pool2d(-x, (2, 3))),
    "sum pool": Case(a("Pooling, mode: sum"), lambda x, p: 8 * F.avg_pool3d(x, 2), VOLUME),
    "branch": Case(
        "{name: fork, type: Branch}, {name: b, type: FC, units: 4}, "
        + a("Combine, inputs: [b, fork], mode: flatten"),
        lambda x, p: torch.cat([linear(x, p, "b"), x.flatten(1)], 1),
    ),
    "same input twice": Case(a("Combine, inputs: [in, in], mode: sum"), lambda x, p: x + x),
    "concat": combine("mode: concat", lambda xs: torch.cat(xs, 1)),
    "concat width": combine("axis: width", lambda xs: torch.cat(xs, 3)),
    "sum": combine("mode: sum, activation: silu", lambda xs: F.silu(sum(xs))),
    "weighted sum": combine(
        "mode: sum, weights: [0.5, -2, 1]", lambda xs: 0.5 * xs[0] - 2 * xs[1] + xs[2]
    ),
    "mean": combine("mode: mean", lambda xs: sum(xs) / 3),
    "max": combine("mode: max", lambda xs: torch.stack(xs).amax(0)),
    "min": combine("mode: min", lambda xs: torch.stack(xs).amin(0)),
    "product": combine("mode: product", lambda xs: torch.stack(xs).prod(0)),
    "broadcast sum": broadcasting("mode: sum, weights: [2, 1, -1]", lambda b, c, x: 2 * b + c - x),
    "broadcast product": broadcasting("mode: product", lambda b, c, x: b * c * x),
    "broadcast max": broadcasting("mode: max", lambda b, c, x: b.maximum(c).maximum(x)),
    "split": Case(a("Split, axis: width, parts: 3, part: 1"), lambda x, p: x[..., 2:4]),
    "pad": Case(a("Pad, padding: [1, 2]"), lambda x, p: F.pad(x, (2, 2, 1, 1))),
    "crop": Case(a("Crop, size: [3, 4, 2]"), lambda x, p: x[:, :, 1:4, 1:5, 1:3], VOLUME),
    "reshape": Case(
        "{type: Reshape, shape: [3, 10, 7]}, " + a("Conv, channels: 2, kernel: 3"),
        lambda x, p: conv(x.reshape(-1, 3, 10, 7), p),
    ),
    "permute": Case(
        a("Permute, order: [width, channels, height]"), lambda x, p: x.permute(0, 3, 1, 2)
    ),
    "prelu": Case(a("Activation, function: prelu"), lambda x, p: F.prelu(x, p["a.slope"])),
    "lstm": Case(a("LSTM, units: 4"), lambda x, p: recurrent(torch.nn.LSTM, x, p, 2, False), SHORT),
    "lstm peepholes": Case(a("LSTM, units: 4, peepholes: true"), peepholes, SHORT),
    "gru": Case(
        a("GRU, units: 4, along: columns, output: sequence"),
        lambda x, p: recurrent(torch.nn.GRU, x, p, 3, True),
        SHORT,
    ),
    "attention": Case(a("Attention, heads: 2"), attention, (1, 7, 6, 16)),
    "attention, pooled": Case(
        a("Attention, heads: 2, pool: true"),
        lambda x, p: attention(x, p)[..., :1, :1],
        (1, 7, 6, 16),
    ),
    "position embedding": Case(  # one axis shrinks, and the other grows
        a("PositionEmbedding, grid: [16, 4]"), lambda x, p: positions(x, p, (16, 4))
    ),
    "tokens": Case(a("Tokens, count: 3"), tokens),
    "vision transformer": Case(
        "{name: b, type: PatchEmbedding, channels: 8, patch: 2}, "
        + a("PositionEmbedding, grid: 4")
        + ", {name: c, type: Tokens}, "
        + "{name: d, type: TransformerBlock, width: 8, heads: 1, pool: true}",
        vision_transformer,
        (1, 4, 6, 3),
        first=True,
    ),
    "two heads": Case(
        "{name: b, type: SoftMax, loss: mse, loss_weight: 0.3, scale: 0.5}, "
        + a("NIN, input: in, channels: 2")
    ),
}
for name, function in FUNCTIONS.items():
    CASES[name] = Case(a(f"Activation, function: {name}"), lambda x, p, f=function: f(x))
for name, function in {"hard_sigmoid": F.hardsigmoid, "hard_swish": F.hardswish}.items():
    layers = "{name: b, type: ChannelScale, scale_init: 3}, "  # to reach the kinks at -3 and 3
    layers += a(f"Activation, function: {name}")
    CASES[name] = Case(layers, lambda x, p, f=function: f(x * p["b"][:, None, None]))
for name, function in OF_POSITIVES.items():
    layers = "{type: Activation, function: sigmoid}, " + a(f"Activation, function: {name}")
    CASES[name] = Case(layers, lambda x, p, f=function: f(x.sigmoid()))
