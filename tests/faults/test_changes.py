"""Resuming with another config or other data: the change is shown and applied, or refused."""

from pathlib import Path

import pytest

from tests import tiny
from tests.faults.running import assert_same_run, contents, metrics, progress, stop_at


@pytest.fixture
def refused(cli):
    def resume(*arguments):
        before = contents(".")
        message = cli("train", "--resume", *arguments, status=2).stderr
        assert contents(".") == before
        return message

    return resume


@pytest.mark.parametrize("override, words", [
    ("network.dense.units=13", "network.dense.units: 12 -> 13"),
    ("network.conv.activation=tanh", "relu -> tanh"),
    ("train.optimizer=adamw", "sgd -> adamw"),
    ("train.epochs=1", "past train.epochs=1"),
    ("train.batch_size=4", "train.batch_size: 8 -> 4"),
    ("train.seed=1", "train.seed: 0 -> 1"),
    ("train.metric=loss", "accuracy -> loss"),
    ("augment.crop=2", "augment.crop: 0 -> 2"),
    ("data.validation=0.4", "data.validation: 0.2 -> 0.4"),
    ("data.size=8", "stored differently"),
    ("train.lrr=1", "lrr"),
])  # fmt: skip
def test_a_change_that_cannot_apply_is_refused(cli, config, refused, override, words):
    stop_at(cli, 9, "train", config)
    assert words in refused(override)


def test_a_new_rate_applies(cli, config):
    stop_at(cli, 9, "train", config, "train.schedule=constant", "train.lr=0.01")
    assert "train.lr: 0.01 -> 0.002" in cli("train", "--resume", "train.lr=0.002").stderr
    assert [row["lr"] for row in metrics("Result/tiny")] == [0.01, 0.002, 0.002]


def test_a_layer_may_be_frozen_and_unfrozen(cli, config):
    def filters():
        return tiny.tensors("Result/tiny")["conv.weight"]

    stop_at(cli, 2, "train", config, "train.optimizer=adamw")
    before = filters()
    stop_at(cli, 2, "train", "--resume", "network.conv.frozen=true", "train.accumulate=2")
    assert (filters() == before).all()
    cli("train", "--resume", "network.conv.frozen=false", "train.average=0.5")
    assert (filters() != before).any()


def test_an_edit_of_the_file_applies_and_overrules_an_old_override(cli, config):
    cli("train", config, "train.epochs=2", "train.lr=0.01")
    config.write_text(config.read_text().replace("epochs: 3", "epochs: 4"))
    message = cli("train", config, "--resume").stderr
    assert "train.epochs: 2 -> 4" in message and "train.lr" not in message
    assert len(metrics("Result/tiny")) == 4


def test_an_edit_of_the_runs_own_config_applies(cli, config):
    cli("train", config, "train.epochs=2")
    own = Path("Result/tiny/config.yaml")
    own.write_text(own.read_text().replace("epochs: 2", "epochs: 3"))
    assert "train.epochs: 2 -> 3" in cli("train", own, "--resume").stderr
    assert len(metrics(own.parent)) == 3


def test_the_overrides_of_every_resume_persist(cli, config):
    stop_at(cli, 2, "train", config, "train.lr=0.01")
    stop_at(cli, 2, "train", "--resume", "train.momentum=0.5", "train.lr=0.03")
    assert "applying" not in cli("train", config, "--resume").stderr


def test_an_extended_run_equals_a_longer_one_at_a_constant_rate(cli, config):
    constant = "train", config, "train.schedule=constant"
    cli(*constant, "train.epochs=5", "--output", "longer")
    cli(*constant, "--output", "run")
    assert "train.epochs: 3 -> 5" in cli("train", "--resume", "run", "train.epochs=5").stderr
    assert_same_run("run", "longer")


def test_a_finished_run_is_left_as_it_is(cli, unbroken):
    before = contents(unbroken)
    assert "has finished" in cli("train", "--resume", unbroken).stderr
    assert [p.name for p, data in contents(unbroken).items() if data != before[p]] == ["log.txt"]


def test_the_batch_size_may_change_between_epochs(cli, unbroken):
    longer = cli("train", "--resume", unbroken, "train.epochs=4", "train.batch_size=28")
    assert "4 epochs of 2 steps" in longer.stderr and len(metrics(unbroken)) == 4


def test_the_batch_size_may_not_change_with_sdca(cli, config, refused):
    cli("train", config, "train.optimizer=sdca", "train.weight_decay=0.1")
    assert "train.batch_size: 8 -> 4" in refused("train.epochs=4", "train.batch_size=4")


def test_without_its_average_a_run_goes_on_from_the_trained_weights(cli, config, unbroken):
    stop_at(cli, 9, "train", config, "train.average=0.9", "--output", "run")
    cli("train", "--resume", "run", "train.average=0")
    tiny.assert_identical("run", unbroken)


def test_a_run_that_stopped_early_goes_on_only_with_more_patience(cli, config):
    impatient = "train.patience=1", "train.epochs=40", "--output", "run"
    assert "stopping early" in cli("train", config, *impatient).stderr
    epochs = progress("run").epoch
    assert "stopping early" in cli("train", "--resume", "run").stderr
    assert progress("run").epoch == epochs < 40
    cli("train", "--resume", "run", "train.patience=3")
    assert progress("run").epoch >= epochs + 2


def test_moved_data_is_known_by_its_contents(cli, config, unbroken, refused):
    stop_at(cli, 9, "train", config, "--output", "run")
    Path("tiny.npz").rename("moved.npz")
    assert "tiny.npz" in refused("run")
    cli("train", "--resume", "run", "data.path=moved.npz")
    assert_same_run("run", unbroken)


@pytest.mark.parametrize("array", ["train_labels", "train_images"])
def test_one_changed_value_in_the_data_is_refused(cli, config, refused, array):
    stop_at(cli, 9, "train", config)
    with tiny.edited_arrays() as arrays:
        arrays[array].flat[0] = not arrays[array].flat[0]
    assert "the data has changed" in refused()


def test_a_renamed_class_is_refused_by_name(cli, config, refused):
    tiny.save_photos(Path("photos"), 45, 0, ("cat", "dog", "eel"))
    cli("train", config, "data.path=photos", "data.size=8")
    Path("photos/dog").rename("photos/dingo")
    assert "`dingo` is new, `dog` is gone" in refused("train.epochs=4")
