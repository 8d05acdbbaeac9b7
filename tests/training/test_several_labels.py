"""Training with `data.multilabel`."""

import numpy as np
import pytest

from tests import tiny
from tests.devices import assert_the_gpu_follows_the_cpu
from tests.faults.running import metrics


def save_bands(folder, count=160):
    """Each of three bands is bright or not, and each bright one is a label."""
    rng = np.random.default_rng(0)
    flags = rng.random((count, 3)) < [0.6, 0.4, 0.2]
    images = rng.integers(0, 120, (count, 9, 8)) + 120 * flags.repeat(3, 1)[..., None]
    np.savez(folder / "tiny.npz", x=images.astype(np.uint8), y=flags, classes=["a", "b", "c"])


@pytest.mark.parametrize(
    "keys", [(), ("train.sampling=balanced",), ("train.class_weights=balanced",)]
)
def test_it_learns_every_label(cli, tmp_path, keys):
    config = tiny.write_config(
        tmp_path,
        data={"multilabel": True, "validation": 0},
        network=[{"type": "SoftMax"}],
        train={"epochs": 6, "lr": 0.1},
    )
    save_bands(tmp_path)
    cli("train", config, *keys)
    first, *_, last = metrics("Result/tiny")
    assert first["train_accuracy"] < last["train_accuracy"] == 1 and last["train_loss"] < 0.1


def test_a_run_is_summed_up_by_its_mean_average_precision(cli, tmp_path):
    config = tiny.write_config(tmp_path, data={"multilabel": True}, network=[{"type": "SoftMax"}])
    save_bands(tmp_path)
    assert "validation mean average precision 100.00%" in cli("train", config).stdout
    assert "folds, mean average precision 100.00%" in cli("train", config, "--folds", 2).stdout
    assert "mean val mean average precision" in cli("sweep", config, "train.seed=0").stdout


@pytest.mark.slow
@pytest.mark.uses_gpu
def test_cuda_follows_the_cpu_with_mixup(cli, tmp_path):
    config = tiny.write_config(
        tmp_path,
        data={"multilabel": True},
        augment={"mixup": 0.4},
        train={"epochs": 2, "label_smoothing": 0.1},
    )
    save_bands(tmp_path, 60)
    assert_the_gpu_follows_the_cpu(cli, config)
    for ours, theirs in zip(metrics("gpu"), metrics("cpu"), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-4)
