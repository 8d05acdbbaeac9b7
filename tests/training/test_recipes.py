"""Networks really learn."""

import numpy as np
import pytest

from cudacnn.config import load_config
from cudacnn.data.synthetic import dataset_like
from cudacnn.kernels.ops import multiply_flops
from cudacnn.training.step.engine import Engine
from tests import tiny

pytestmark = pytest.mark.uses_gpu
SLOW = pytest.mark.slow


@pytest.mark.parametrize("recipe, least", [
    ("quickstart", 0.85),
    pytest.param("inception", 0.8, marks=SLOW),
    pytest.param("lowrank", 0.8, marks=SLOW),
    pytest.param("recurrent", 0.8, marks=SLOW),
])  # fmt: skip
def test_recipes_on_the_quickstart_data(cli, recipe, least):
    cli("train", recipe)
    result = cli.json("test", "--vote")
    assert result["images"] == 1000 and min(result["accuracy"], result["vote"]["accuracy"]) >= least


def solids(count, seed):
    """Balls, rods and discs in noise. The slice through the middle of each is the same circle."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 3
    radii = np.array([[2.5, 2.5, 2.5], [9, 2.5, 2.5], [0.8, 2.5, 2.5]])[labels]
    offsets = np.indices((12, 12, 12)) - rng.integers(4, 8, (count, 3, 1, 1, 1))
    inside = ((offsets / radii[..., None, None, None]) ** 2).sum(1) < 1
    return (inside + rng.normal(0, 0.3, inside.shape))[..., None].astype(np.float32), labels


def test_a_3d_network_tells_solids_apart(cli, tmp_path):
    network = [
        {"type": "Conv", "channels": 8, "kernel": 3},
        {"type": "BatchNorm", "activation": "relu"},
        {"type": "Pooling"},
        {"type": "Conv", "channels": 12, "kernel": 3, "activation": "relu"},
        {"type": "Pooling", "global": True},
        {"type": "SoftMax"},
    ]
    augment = {"crop": 1, "flip": True, "flip_axes": ["depth", "height", "width"]}
    train = {"epochs": 20, "optimizer": "adamw", "lr": 0.01}
    config = tiny.write_config(tmp_path, network=network, augment=augment, train=train)
    with tiny.edited_arrays() as arrays:
        arrays["train_images"], arrays["train_labels"] = solids(150, 0)
        arrays["test_images"], arrays["test_labels"] = solids(60, 1)
    cli("train", config)
    assert cli.json("test", "--vote")["vote"]["accuracy"] >= 0.9


@pytest.mark.parametrize("network", [
    "cifar10",  # wide, with linear layers and overlapping pools: prone to diverge
    (
        "[{type: Conv, channels: 16, kernel: 3, stride: 4, activation: relu}, "
        "{type: Conv, channels: 16, kernel: 3, padding: 1, activation: relu, repeat: 14}, "
        "{type: SoftMax}]"
    ),  # deep, with no batch norm: prone to stall
], ids=["wide", "deep"])  # fmt: skip
def test_the_default_start_neither_diverges_nor_stalls(cli, tmp_path, network):
    config = tiny.write_config(tmp_path, 200, data={"size": 20}, train={"epochs": 10, "lr": 0.02})
    cli("train", config, f"network={network}")
    assert cli.json("test")["accuracy"] >= 0.9


def test_cifar10_fast_takes_no_more_arithmetic_than_the_record():
    """Training's passes and the test split's votes, which for airbench's recipe make 0.29e15."""
    config = load_config("cifar10-fast")
    engine = Engine(config, dataset_like(config.data), "fp32", streams=True)
    schedule, views = engine.lr_schedule, len(config.vote.views)
    assert schedule.images == 50_000
    passes = sum(
        len(schedule.phase(start)) * sum(map(multiply_flops, phase.step))
        for start, phase in engine.phases.items()
    )
    voting = 10_000 * views * sum(engine.network.flops.values())
    assert 0.23e15 < passes + voting <= 0.24e15
