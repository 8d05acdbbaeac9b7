"""Short epochs overlap with the host's work at their ends, and are not all written to disk."""

import math
import time
from pathlib import Path
from unittest import mock

import pytest

from cudacnn.training import checkpoint_writer, trainer
from tests import tiny
from tests.emulator import emulated
from tests.faults import traps
from tests.faults.running import advised, assert_same_run, metrics, progress, stop_at

RESIDENT = "data.stream=false", "--device", "cpu"


@pytest.fixture
def config(cli, tmp_path):
    """5 epochs of 7 steps."""
    return tiny.write_config(tmp_path, network=tiny.WITH_NORM, train={"batch_size": 8, "epochs": 5})


def train(cli, *arguments, overlap):
    """Returns the run's folder, and how many epochs had the next queued before they ended."""
    queue = trainer.Trainer._queue_past_the_epoch
    with (
        mock.patch.object(trainer, "SHORT_EPOCH_SECONDS", math.inf if overlap else 0),
        mock.patch.object(trainer.Trainer, queue.__name__, autospec=True, side_effect=queue) as spy,
    ):
        cli("train", *arguments, "--output", f"overlap-{overlap}")
    return f"overlap-{overlap}", spy.call_count


@pytest.mark.parametrize("overrides", [
    ["vote.every=2", "augment.flip=true", "train.average=0.9"],
    ["vote.every=1", "vote.below=0.6", "augment.shift=3", "train.lr=0.002"],
    ["train.groups=[{match: conv, stop: 0.4}]", "train.clip=0.5"],  # a phase ends with an epoch
    ["train.batch_size=99", "data.validation=0"],
])  # fmt: skip
def test_overlapping_changes_no_bit(cli, config, overrides):
    plain, never = train(cli, config, *overrides, *RESIDENT, overlap=False)
    overlapped, count = train(cli, config, *overrides, *RESIDENT, overlap=True)
    assert (never, count) == (0, 4)
    assert_same_run(overlapped, plain)


@pytest.mark.slow
def test_nor_on_a_gpu_whose_work_runs_late(cli, config):
    with emulated():
        plain, _ = train(cli, config, overlap=False)
        overlapped, count = train(cli, config, overlap=True)
    assert count == 4
    assert_same_run(overlapped, plain)


def test_steps_queued_beyond_an_early_stop_are_not_saved(cli, config):
    stalls = config, "train.epochs=30", "train.patience=2", "train.metric=loss", *RESIDENT
    stalls += ("train.schedule=[{lr: 0.02, epochs: 2}, {lr: 1, epochs: 28}]",)
    plain, _ = train(cli, *stalls, overlap=False)
    overlapped, count = train(cli, *stalls, overlap=True)
    assert count and len(metrics(overlapped)) < 30
    assert_same_run(overlapped, plain)


@pytest.mark.parametrize("step", [13, 14, 15, 16])
def test_a_stop_around_the_end_of_an_epoch_resumes_exactly(cli, config, step, monkeypatch):
    plain, _ = train(cli, config, *RESIDENT, overlap=False)
    monkeypatch.setattr(trainer, "SHORT_EPOCH_SECONDS", math.inf)
    stop = stop_at(cli, step, "train", config, *RESIDENT, "--output", "run")
    assert step <= 7 * progress("run").epoch + progress("run").step <= step + 2
    cli(*advised(stop)[1:])
    assert_same_run("run", plain)


def test_quick_epochs_are_written_once_at_the_start_and_once_at_the_end(cli, config, monkeypatch):
    monkeypatch.setattr(checkpoint_writer, "MIN_SECONDS_BETWEEN_WRITES", 250)
    pieces = checkpoint_writer.checkpoint_pieces
    with mock.patch.object(checkpoint_writer, pieces.__name__, wraps=pieces) as encode:
        cli("train", config, "train.metric=last", "train.epochs=20", "--output", "run")
    assert encode.call_count <= 2
    assert progress("run").epoch == progress("run", "best").epoch == len(metrics("run")) == 20


def test_a_postponed_save_is_written_while_training_goes_on(cli, config, monkeypatch):
    def await_the_third_epoch():
        for _ in range(3000):
            if Path("run/last.safetensors").exists() and progress("run").epoch == 3:
                return
            time.sleep(0.02)
        raise AssertionError("it was never written")

    monkeypatch.setattr(checkpoint_writer, "MIN_SECONDS_BETWEEN_WRITES", 0.3)
    with traps.before("cudacnn.training.trainer.Trainer._train_epoch", await_the_third_epoch, 4):
        cli("train", config, "--output", "run")
