"""Making a batch from stored images."""

import numpy as np
import pytest

from cudacnn.kernels.cuda.launch import calls
from tests.kernels.harness import TARGETS
from tests.kernels.programs import augment_of
from tests.kernels.samples import (
    in_all_precisions,
    in_bf16_first,
)

COORDINATE_ERROR = 1e-4  # fp32 places a sample to about 1e-5 of a pixel, between random values


@in_all_precisions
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


@in_bf16_first
@pytest.mark.parametrize("case", CASES)
def test_augment(check, case):
    arguments, options = CASES[case]
    check(*augment_of(*arguments, **options), noise=COORDINATE_ERROR)


@pytest.mark.slow
@in_all_precisions
def test_photos(check):
    case = augment_of((1, 256, 256, 3), (1, 224, 224), count=1, unfold=(7, 2, 3))
    check(*case, noise=COORDINATE_ERROR)
