"""Making a batch from stored images."""

import numpy as np
import pytest

from cudacnn.kernels import ops, records
from cudacnn.kernels.cuda.launch import calls
from tests.kernels.harness import TARGETS
from tests.kernels.samples import both_widths, maps, quickly_bf16, record, targets_of, unpadded

COORDINATE_ERROR = 1e-4  # fp32 places a sample to about 1e-5 of a pixel, between random values
SCALES = {np.uint8: 255, np.uint16: 65535, np.float32: 1}


def augment_of(stored, grid, dtype=np.uint8, count=2, views=1, unfold=None, **options):
    """Views that turn and shift far enough to pass the edges."""
    random, channels = np.random.default_rng(0), stored[-1]
    images, shape = unpadded("images", (3, *stored), dtype), (count, views)
    values = random.uniform(0.1, 0.9, images.shape) ** 2 * SCALES[dtype]
    values[1, ..., 0] = values[1].flat[0]  # a flat channel
    warp = np.eye(3, 4) + random.normal(0, [0.1, 0.1, 0.1, 2], (*shape, 3, 4))
    warp[..., 0, :] = [-1, 0, 0, stored[0] - 0.25] if stored[0] > 1 else 0
    view_records = record(
        "views",
        records.VIEW,
        shape,
        image=np.arange(count * views).reshape(shape) % 3,
        key=random.integers(1 << 32, size=shape),
        warp=warp,
        colour=np.eye(3, 4) + random.normal(0, 0.3, (*shape, 3, 4)),
        tone=np.arange(count * views).reshape(shape) % 5,
        tone_level=np.where(np.arange(count * views).reshape(shape) % 5 == 3, 3, 100),
        sharpen=random.choice([0, 0.7], shape),
        share=0.3,
        box=[[1, 3, 2, 4], [2, 99, 0, 5]][:views],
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


@both_widths
def test_elastic_digits_take_one_launch(check):
    program, inputs = augment_of((1, 28, 28, 1), (1, 28, 28), elastic=13.6, unfold=(5, 1, 0))
    assert len(calls(program[0], TARGETS[0])) == 1
    check(program, inputs, noise=COORDINATE_ERROR)


CASES = {
    "retouched and mixed": (
        ((1, 9, 11, 3), (1, 7, 8)),
        {"count": 8, "views": 2, "retouch": True, "recolour": True, "noise": 0.1},
    ),
    "elastic over several tiles": (
        ((1, 30, 50, 2), (1, 35, 41), np.uint16, 1, 2),
        {"elastic": 20.0, "fill": "edge", "unfold": (7, 2, 3), "noise": 0.1},
    ),
    "volume": (
        ((3, 6, 7, 11), (4, 5, 9), np.float32),
        {"fill": "black", "recolour": True, "noise": 0.2},
    ),
    "deep and retouched": (((2, 4, 5, 6), (2, 4, 5), np.uint16, 5), {"retouch": True}),
    "rows past shared memory": (((1, 2, 50, 300), (1, 2, 50), np.uint8, 1), {}),
}


@quickly_bf16
@pytest.mark.parametrize("case", CASES)
def test_augment(check, case):
    arguments, options = CASES[case]
    check(*augment_of(*arguments, **options), noise=COORDINATE_ERROR)


@pytest.mark.slow
@both_widths
def test_photos(check):
    case = augment_of((1, 256, 256, 3), (1, 224, 224), count=1, unfold=(7, 2, 3))
    check(*case, noise=COORDINATE_ERROR)
