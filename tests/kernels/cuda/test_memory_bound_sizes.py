"""The memory-bound kernels at the sizes of real networks: they compile, and stay in registers."""

from dataclasses import replace

import pytest

from cudacnn.kernels.cuda.launch import calls
from cudacnn.kernels.ops import Pooling, Rule, Window
from tests.kernels.cuda.conv.test_fourier import IMAGES, fft_conv_of
from tests.kernels.cuda.conv.test_mix_weights import mixing_of
from tests.kernels.cuda.elementwise.test_movement import concatenation, next_batch_of
from tests.kernels.cuda.elementwise.test_pointwise import (
    GELU,
    HALVE,
    OVERLAP,
    RELU,
    batch_norm_program,
    layer,
    statistics_of,
)
from tests.kernels.cuda.input.test_augment import augment_of
from tests.kernels.cuda.loss.test_loss import loss_of
from tests.kernels.cuda.norm.test_response_norm import response_norm_of
from tests.kernels.cuda.optim.test_update import update_of
from tests.kernels.harness import TARGETS
from tests.kernels.samples import require_registers_only, step_of

H100 = next(target for target in TARGETS if (target.capability, target.tier) == (90, "mma"))


def pool_with_moments():
    forward, backward = layer((2000, 31, 31, 64), (2000, 15, 15, 64), Pooling("max", HALVE))
    return [replace(forward, statistics=statistics_of(forward.y, step_of())), backward]


def global_pool():
    return layer((256, 7, 7, 512), (256, 512), Pooling("average", Window((1, 7, 7))))


def photos():
    options = {"views": 2, "retouch": True, "recolour": True, "unfold": (7, 2, 3)}
    return augment_of((1, 256, 256, 3), (1, 224, 224), count=256, **options)[0]


PROGRAMS = {
    "stem": lambda: batch_norm_program(
        (256, 112, 112, 64), 256, (256, 56, 56, 64), Pooling("max", OVERLAP), RELU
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
    "fourier": lambda: fft_conv_of(*IMAGES)[0],
}


@pytest.mark.parametrize(
    "targets", [[H100], pytest.param(TARGETS, marks=pytest.mark.slow)], ids=["h100", "all"]
)
@pytest.mark.parametrize("name", PROGRAMS)
def test_no_local_memory(name, targets):
    require_registers_only(PROGRAMS[name](), targets)


def test_a_global_pool_fills_the_gpu():
    for op in global_pool():
        strips, parts = calls(op, H100)[0].grid
        assert strips * parts >= H100.multiprocessors
