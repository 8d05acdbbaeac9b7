"""A first run waits for NVRTC, whose time follows the number of kernel variants."""

import pytest

from cudacnn.kernels.cuda.runtime.compiler import Variant
from cudacnn.kernels.cuda.runtime.tasks import lower
from tests.engines import engine_of
from tests.kernels.harness import HOPPER


@pytest.mark.parametrize(
    "recipe, most", [("efficientnet_b0", 80), ("convnext_tiny", 45), ("cifar10-fast", 42)]
)
def test_a_whole_run_needs_few_variants(recipe, most):
    programs = engine_of(recipe).programs
    tasks = (task for program in programs for task in lower(program, HOPPER))
    assert len({Variant.of(call) for task in tasks for call in task.calls}) <= most
