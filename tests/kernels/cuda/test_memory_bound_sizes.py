"""The memory-bound kernels at the sizes of real networks: they compile, and stay in registers."""

import math

import pytest
from msgspec.structs import replace

from cudacnn.kernels.cuda.launch import calls
from cudacnn.kernels.cuda.runtime.survey import H100
from cudacnn.kernels.ops import Pooling, Rule, Window
from tests.kernels.harness import TARGETS
from tests.kernels.pointwise import (
    GELU,
    POOL_2X2,
    POOL_3X3,
    RELU,
    batch_norm_program,
    layer,
    statistics_of,
)
from tests.kernels.programs import (
    FFT_IMAGES,
    augment_of,
    concatenation,
    fft_conv_of,
    loss_of,
    mixing_of,
    next_batch_of,
    response_norm_of,
    update_of,
)
from tests.kernels.samples import require_registers_only, step_of


def pool_with_moments():
    forward, backward = layer((2000, 31, 31, 64), (2000, 15, 15, 64), Pooling("max", POOL_2X2))
    return [replace(forward, statistics=statistics_of(forward.y, step_of())), backward]


def global_pool():
    return layer((256, 7, 7, 512), (256, 512), Pooling("average", Window((1, 7, 7))))


def photos():
    options = {"views": 2, "retouch": True, "recolour": True, "unfold": (7, 2, 3)}
    return augment_of((1, 256, 256, 3), (1, 224, 224), count=256, **options)[0]


PROGRAMS = {
    "stem": lambda: batch_norm_program(
        (256, 112, 112, 64), 256, (256, 56, 56, 64), Pooling("max", POOL_3X3), RELU
    ),
    "relu": lambda: batch_norm_program((256, 28, 28, 128), 256, function=RELU),
    "residual": lambda: batch_norm_program((256, 56, 56, 256), 256, function=RELU, residual=True),
    "gelu": lambda: batch_norm_program((2000, 15, 15, 64), 2000, function=GELU),
    "pool with moments": pool_with_moments,
    "global pool": global_pool,
    "digits": lambda: augment_of((1, 28, 28, 1), (1, 28, 28), elastic=13.6, unfold=(5, 1, 0))[0],
    "photos": photos,
    "records": lambda: next_batch_of((5, 8, 10_000, 68_000))[0],
    "loss": lambda: loss_of(256, 1000)[0],
    "update": lambda: [update_of((Rule("adamw"),) * 3, averages=True)[0]],
    "gather": lambda: [concatenation((5, 8, 3))],
    "response norm": lambda: response_norm_of((128, 12, 12, 64), 5),
    "mixing": lambda: mixing_of(learned=True)[0],
    "fft": lambda: fft_conv_of(*FFT_IMAGES)[0],
}


@pytest.mark.parametrize(
    "targets", [[H100], pytest.param(TARGETS, marks=pytest.mark.slow)], ids=["h100", "all"]
)
@pytest.mark.parametrize("name", PROGRAMS)
def test_no_local_memory(name, targets):
    require_registers_only(PROGRAMS[name](), targets)


def test_a_global_pool_fills_the_gpu():
    for op in global_pool():
        assert math.prod(calls(op, H100)[0].grid) >= H100.multiprocessors
