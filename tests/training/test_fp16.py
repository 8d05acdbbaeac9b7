"""Whole runs in fp16 on an emulated Turing GPU, with overflows planted at chosen steps."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import cudacnn
from cudacnn.inference.evaluator import Evaluator
from cudacnn.layers.plan import state
from cudacnn.runs.checkpoint import encode, read_checkpoint
from cudacnn.training import trainer
from tests import tiny
from tests.emulator import TURING, emulated
from tests.faults import traps
from tests.faults.running import stop_at

pytestmark = pytest.mark.uses_gpu
TRAIN = {"epochs": 2, "optimizer": "adamw", "average": 0.5, "clip": 5}


@pytest.fixture(autouse=True)
def _turing():
    with emulated(TURING):
        yield


@pytest.fixture
def config(tmp_path):
    """Two steps an epoch."""
    return tiny.write_config(tmp_path, 40, network=tiny.WITH_NORM, train=TRAIN)


def last(run):
    return read_checkpoint(Path(run, "last.safetensors"))


def test_turing_trains_in_fp16_by_default_and_follows_the_cpu(cli, config):
    assert "fp16 on mma.sync" in cli("train", config, "--output", "gpu").stderr
    cli("train", config, "--device", "cpu", "--output", "cpu")
    ours, theirs = (last(run).record.progress.history[-1] for run in ("gpu", "cpu"))
    assert ours["skipped_steps"] == 0
    assert ours["val_loss"] == pytest.approx(theirs["val_loss"], rel=0.01)


def test_overflows_skip_steps_and_resuming_stays_exact(cli, config):
    """The first step overflows in its backward pass, and the third in its forward pass."""
    with mock.patch.object(state, "SCALED_LOGIT_GRADIENT", 2**17), traps.forward_overflows(2):
        cli("train", config, "train.epochs=5", "--output", "unbroken")
        stop_at(cli, 2, "train", config, "train.epochs=5", "--output", "stopped")
        assert last("stopped").record.progress.epoch < 2
        cli("train", "--resume", "stopped")
    tiny.assert_identical("stopped", "unbroken")

    scale, good_steps, bad_steps, skipped = last("unbroken").arrays[state.LOSS_SCALE_KEY]
    assert skipped >= 2 and scale == 2**21 / 2**skipped and good_steps and not bad_steps
    ours, theirs = (last(run).record.progress.history for run in ("stopped", "unbroken"))
    for key in "train_loss", "val_loss", "skipped_steps":
        assert [row[key] for row in ours] == [row[key] for row in theirs]
    assert ours[-1]["skipped_steps"] == skipped and ours[-1]["train_loss"] < ours[0]["train_loss"]


def test_validation_images_that_overflow_are_scored_in_fp32(cli, config, monkeypatch):
    """From the second epoch on, the device has trained further by the time the host finds out."""
    monkeypatch.setattr(trainer, "SHORT_EPOCH_SECONDS", np.inf)
    cli("train", config, "train.epochs=3", "--output", "sound")
    totals, precisions = Evaluator._totals, []

    def overflowing(evaluator, outputs, voting):
        precisions.append(evaluator.backend.precision)
        if precisions[-1] == "fp16":
            outputs[0][:, 1::2] = np.inf
        return totals(evaluator, outputs, voting)

    monkeypatch.setattr(Evaluator, "_totals", overflowing)
    cli("train", config, "train.epochs=3", "--output", "overflowed")
    assert precisions.count("fp32") == 3
    ours, theirs = (last(run).record.progress.history for run in ("overflowed", "sound"))
    losses = [[row["val_loss"] for row in history] for history in (ours, theirs)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


def test_an_epoch_of_nothing_but_overflows_is_divergence(cli, config):
    with traps.forward_overflows(2, 3):
        assert "train.precision=fp32" in cli("train", config, "--output", "run", status=1).stderr
    assert last("run").record.progress.epoch == 1


def test_a_stored_bf16_config_resumes_in_fp32(cli, config):
    """As every checkpoint of format version 1 has, and as it always did on Turing."""
    cli("train", config, "train.precision=bf16", "--device", "cpu", "--output", "run")
    log = cli("train", "--resume", "run", "train.epochs=3", "--device", "cuda").stderr
    assert "emulated Turing, fp32" in log and last("run").record.progress.epoch == 3


def test_a_model_past_the_range_of_fp16_is_run_in_fp32(cli, config):
    cli("train", config, "--device", "cpu", "--output", "run")
    checkpoint = last("run")
    # Scaling one layer's output up and the next layer's weights down leaves the same function.
    factors = {"dense.weight": 2**20, "dense.bias": 2**20, "head.weight": 2**-20}
    arrays = {name: array * factors.get(name, 1) for name, array in checkpoint.arrays.items()}
    Path("large.safetensors").write_bytes(encode(checkpoint.record, arrays))

    images = tiny.stripes(5, 2)[0]
    normal, large = (cudacnn.load(path) for path in (checkpoint.path, "large.safetensors"))
    np.testing.assert_allclose(large.embed(images) / 2**20, normal.embed(images), atol=0.02)
    assert [each.models[0].backend.precision for each in (normal, large)] == ["fp16", "fp32"]
    ours, theirs = (cli.json("test", each.models[0].path)["loss"] for each in (large, normal))
    assert ours == pytest.approx(theirs, rel=0.01)
