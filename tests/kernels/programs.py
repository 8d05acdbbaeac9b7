"""Small programs for each family of memory-bound kernels, most with inputs to run them on."""

import math

import numpy as np

from cudacnn.kernels import ops, records
from cudacnn.kernels.tensor import Arena, Real, Tensor
from tests.kernels.samples import (
    arena,
    generator,
    maps,
    normal,
    positive,
    record,
    step_of,
    targets_of,
    unpadded,
    vectors,
)


def fft_conv_of(shape, output, window, grid):
    x, y = maps("x", shape), maps("y", output)
    weights = Tensor("weights", (1, window.taps, x.channels, y.channels), padded=(-2, -1))
    planes = {"x_spectrum": shape[0] * x.channels, "weight_spectrum": math.prod(weights.shape[2:])}
    spectra = [unpadded(k, ops.spectrum_shape(n, grid), np.complex64) for k, n in planes.items()]
    dy, dx, d_weights = y.like("dy"), x.like("dx"), weights.like("d_weights", Real.FULL)
    program = [
        ops.FftConv(x, weights, y, window, grid, *spectra),
        ops.FftConvGradient(*spectra, dy, dx, d_weights, window, grid),
    ]
    return program, normal(x, weights, dy)


FFT_IMAGES = ((5, 6, 7, 3), (5, 6, 7, 9), ops.Window((1, 3, 5), padding=(0, 1, 2)), (1, 8, 12))


def mixing_of(learned, padded=(-1,)):
    weights = Tensor("weights", (1, 6, 37, 11), Real.FULL, (-2, -1))
    connected = unpadded("connected", (37, 11), np.uint8)
    mix = Tensor("mix", connected.shape, Real.FULL, padded) if learned else None
    d_mixed, d_weights, d_mix = *map(weights.like, ("d_mixed", "d_weights")), mix and mix.like("d")
    program = [
        ops.MixWeights(weights, connected, mix, weights.like("mixed", Real.WORKING)),
        ops.MixWeightsGradient(weights, connected, mix, d_mixed, d_weights, d_mix),
    ]
    table = generator(connected).random(connected.shape) < 0.6
    return program, normal(weights, mix, d_mixed) | {connected: table}


def next_batch_of(lengths):
    cursor = unpadded("cursor", (1,), np.int32)
    queues = tuple(unpadded(f"queue{i}", (3, n), np.int32) for i, n in enumerate(lengths))
    currents = tuple(unpadded(f"current{i}", (n,), np.int32) for i, n in enumerate(lengths))
    inputs = {queue: generator(queue).integers(1 << 30, size=queue.shape) for queue in queues}
    return [ops.NextBatch(cursor, queues, currents)], inputs | {cursor: [1]}


def load_features_of(shape, column):
    y, table = maps("y", shape), unpadded("table", (7, 150), np.float32)
    views = unpadded("views", (shape[0], 1), records.VIEW)
    chosen = np.zeros(views.shape, records.VIEW)
    chosen["image"] = generator(views).integers(7, size=views.shape)
    values = generator(table).integers(-99, 99, table.shape)
    return [ops.LoadFeatures(table, views, y, column)], {table: values, views: chosen}


def concatenation(channels):
    sources = tuple(maps(f"source{i}", (3, 2, 3, count)) for i, count in enumerate(channels))
    starts = np.cumsum([0, *channels]) * 6
    tables = [at + np.arange(6 * n).reshape(6, n) for at, n in zip(starts, channels, strict=False)]
    return ops.Gather(sources, maps("y", (3, 2, 3, sum(channels))), np.hstack(tables))


SCALES = {np.uint8: 255, np.uint16: 65535, np.float32: 1}


def augment_of(stored, grid, dtype=np.uint8, count=2, views=1, unfold=None, **options):
    """The views rotate and shift far enough to sample past the image's edges."""
    random, channels = np.random.default_rng(0), stored[-1]
    images, shape = unpadded("images", (3, *stored), dtype), (count, views)
    values = random.uniform(0.1, 0.9, images.shape) ** 2 * SCALES[dtype]
    values[:, :, 0, 0], values[:, :, -1, -1] = 0, SCALES[dtype]  # black and white
    values[1, ..., 0] = values[1].flat[0]  # a flat channel
    warp = np.eye(3, 4) + random.normal(0, [0.1, 0.1, 0.1, 2], (*shape, 3, 4))
    warp[..., 0, :] = [-1, 0, 0, stored[0] - 0.25] if stored[0] > 1 else 0
    edits = {
        "colour": np.eye(3, 4) + random.normal(0, 0.3, (*shape, 3, 4)),
        "tone": np.arange(count * views).reshape(shape) % 5,
        "tone_level": np.where(np.arange(count * views).reshape(shape) % 5 == 3, 3, 100),
        "sharpen": random.choice([0, 0.7], shape),
        "share": 0.3,
        "box": [[1, 3, 2, 4], [2, 99, 0, 5]][:views],
    }
    is_edited = views > 1 or options.get("retouch") or options.get("recolour")
    view_records = record(
        "views",
        records.EDITED_VIEW if is_edited else records.VIEW,
        shape,
        image=np.arange(count * views).reshape(shape) % 3,
        key=random.integers(1 << 32, size=shape),
        warp=warp,
        **edits if is_edited else {},
    )
    depth, height, width = grid
    y = maps("y", (count, *grid, channels))
    if unfold:
        taps, stride, padding = unfold
        columns = (width + 2 * padding - taps) // stride + 1
        y = maps("y", (count, depth, height, columns, taps * channels))
        unfold = ops.Unfold(width, *unfold)
    mean, std = (tuple(random.uniform(0.2, 0.6, channels)) for _ in range(2))
    tensors = (images, view_records, targets_of(count), y)
    op = ops.Augment(*tensors, SCALES[dtype], mean, std, unfold=unfold, **options)
    return [op], {images: values}


def loss_of(count, classes, **options):
    logits = maps("logits", (count, classes), Real.FULL)
    values = 30 + 4 * normal(logits)[logits].reshape(count, classes)
    values[0, -1] = values[0].max()  # a tie, in which the first class is the prediction
    labels = np.stack([values.argmax(1), np.arange(count) % classes], axis=1)
    labels[1, 0] = values[1].argmin()
    weights = np.where(np.arange(count)[:, None] < count - 1, [0.2, 0.05], 0)
    targets, log = targets_of(count, labels=labels, weights=weights), unpadded("log", (3, count, 2))
    d_logits = logits.like("d_logits", Real.WORKING)
    op = ops.Loss(logits, targets, step_of(slot=1), d_logits, log, **options)
    return [op], {logits: values.reshape(logits.shape)} | normal(log)


def small_head_of(inputs, classes, function=ops.IDENTITY, dropout=0.0):
    (loss,), _ = loss_of(4, classes, smoothing=0.1)
    x, (bias,) = maps("x", (4, inputs)), vectors("bias", classes)
    weights = Tensor("weights", (1, 1, inputs, classes), padded=(2, 3))
    dropped = ops.Dropout(dropout, 1 << 16, loss.targets) if dropout else None
    activation = ops.ActivationBackward.of(function, dropped, x)
    fprop = ops.Conv(x, weights, loss.logits, ops.Window(), bias=bias)
    dx = x.like("dx")
    dgrad = ops.ConvInputGradient(loss.d_logits, weights, dx, ops.Window(), activation=activation)
    values = normal(x, bias, loss.log) | {weights: normal(weights)[weights] / inputs**0.5}
    return [ops.SmallHead(fprop, loss, dgrad)], values


def response_norm_of(shape, size, k=1.0):
    x, response = maps("x", shape), ops.Response(size, alpha=0.8, beta=0.75, k=k)
    y, dy, dx = map(x.like, ("y", "dy", "dx"))
    return [ops.ResponseNorm(x, y, response), ops.ResponseNormGradient(x, dy, dx, response)]


RATES = {
    "rate": [0.1, 0.3],
    "momentum": [0.9, 0.5],
    "bias_correction1": [1.5, 2],
    "bias_correction2": [30, 40],
}


def update_of(rules, averages=False):
    gradients, values, first = map(arena, ("gradients", "values", "first"))
    second = arena("second") if any(rule.kind == "adamw" for rule in rules) else None
    average, working = arena("average") if averages else None, arena("working", Real.WORKING)
    rates, step = record("rates", records.RATE, (2,), **RATES), step_of(average=0.8)
    op = ops.Update(rules, rates, step, gradients, values, working, first, second, average)
    filled = [part for a in (gradients, values, first, working, average) if a for part in a.parts]
    return op, normal(*filled) | positive(*second.parts if second else ())


def orthogonalize(shapes, iterations, in_arenas=True):
    kinds = [
        [Tensor(name, shape, Real.FULL, (-2, -1) if shape[2] > 1 else (-1,)) for shape in shapes]
        for name in ("value", "gradient", "velocity")
    ]
    if in_arenas:
        for offset, tensors in enumerate(kinds):
            Arena([Tensor("other", (200 * offset + 1,), Real.FULL), *tensors])
    matrices = (ops.MuonMatrix(*three, i % 2) for i, three in enumerate(zip(*kinds, strict=True)))
    rates = record("rates", records.RATE, (2,), momentum=[0.6, 0.9], renormalize=[1, 0])
    return ops.Orthogonalize(tuple(matrices), rates, iterations)
