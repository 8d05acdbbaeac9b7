"""A first run waits for NVRTC, whose time follows the number of kernel variants."""

import pytest

from cudacnn.config import load_config
from cudacnn.data.synthetic import dataset_like
from cudacnn.kernels.cuda.launch import GpuTarget
from cudacnn.kernels.cuda.runtime.compiler import Variant
from cudacnn.kernels.cuda.runtime.tasks import lower
from cudacnn.training.step.engine import Engine

HOPPER = GpuTarget(90, 132, 227 * 1024, "wgmma")


@pytest.mark.parametrize(
    "recipe, most", [("efficientnet_b0", 80), ("convnext_tiny", 45), ("cifar10-fast", 42)]
)
def test_a_whole_run_needs_few_variants(recipe, most):
    config = load_config(recipe)
    programs = Engine(config, dataset_like(config.data), "bf16", streams=False).programs
    tasks = (task for program in programs for task in lower(program, HOPPER))
    assert len({Variant.of(call) for task in tasks for call in task.calls}) <= most
