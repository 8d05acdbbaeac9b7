"""`train.probe`: what a run trains after it has scored the frozen features."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from cudacnn.config import load_config
from cudacnn.inference.metrics import Scores
from cudacnn.runs.checkpoint import read_checkpoint
from cudacnn.training import probing
from cudacnn.training.linear_probe import LinearProbe
from tests import tiny
from tests.devices import emulated_if_cuda
from tests.faults import traps
from tests.faults.running import assert_same_run, metrics, outcome, stop_at

TRAIN = {
    "weights": "trunk.safetensors", "probe": True, "freeze": "auto", "class_weights": "balanced",
    "epochs": None, "min_steps": 16, "optimizer": "adamw", "lr": 0.02, "metric": "last",
}  # fmt: skip
NETWORK = [tiny.ANY_SIZE[0], tiny.ANY_SIZE[2] | {"mode": "average"}, tiny.ANY_SIZE[3]]
RED, GREEN, BLUE = range(3)


@pytest.fixture
def config(tmp_path):
    """Its frozen filters see red and green, and are blind to blue."""
    filters = np.random.default_rng(0).random((6, 3, 3, 3), np.float32) / 9
    filters[:, BLUE] = 0
    save_file({"conv.weight": filters, "conv.bias": np.ones(6, "f")}, tmp_path / TRAIN["weights"])
    return tiny.write_config(tmp_path, network=NETWORK, train=TRAIN)


def tinted(channel, counts=(30, 30)):
    """The second class is brighter in that channel."""
    rng, arrays = np.random.default_rng(0), {}
    for split, each in ("train", counts), ("test", (20, 20)):
        arrays[f"{split}_labels"] = labels = np.repeat([0, 1], each)
        arrays[f"{split}_images"] = images = rng.integers(0, 150, (len(labels), 8, 8, 3), np.uint8)
        images[labels == 1, ..., channel] += 100
    np.savez("tiny.npz", **arrays)


def accuracy(cli, run="run"):
    return cli.json("test", run)["accuracy"]


def trunk_has_changed(run="run"):
    return tiny.tensors(run)["conv.weight"][:, BLUE].any()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_features_that_separate_the_classes_need_no_steps(cli, config, device):
    tinted(RED)
    with emulated_if_cuda(device):
        said = cli("train", config, "report=true", "--output", "run", "--device", device).stderr
    [row] = metrics("run")
    assert "100.0%, out of fold" in said and row["oof_accuracy"] == row["val_accuracy"] == 1
    assert accuracy(cli) == 1 and not trunk_has_changed()


def test_a_probed_run_is_finished_until_it_is_extended(cli, config):
    tinted(RED)
    cli("train", config, "--output", "run")
    before = outcome("run")
    assert "has finished" in cli("train", config, "report=true", "--resume", "run").stderr
    assert outcome("run").items() >= before.items()  # an empty optimiser state is added
    cli("train", "--resume", "run", "train.epochs=3")
    assert len(metrics("run")) == 3 and not trunk_has_changed()


@pytest.mark.parametrize("asked", ["train.epochs=5", "augment.flip=true"])
def test_epochs_follow_if_the_config_asks_for_them(cli, config, asked):
    tinted(RED)
    cli("train", config, asked, "train.lr=1e-6", "--output", "run")
    assert [row["val_accuracy"] for row in metrics("run")][:5] == [1] * 5  # from the probe's head


def test_features_that_do_not_separate_the_classes_are_trained(cli, config):
    tinted(BLUE)
    assert "do not separate the classes" in cli("train", config, "--output", "run").stderr
    assert trunk_has_changed() and accuracy(cli) == 1
    said = cli("train", config, "train.freeze=trunk", "--output", "head").stderr
    assert "at chance: its balanced out-of-fold" in said and not trunk_has_changed("head")


@pytest.mark.parametrize("channel, is_kept", [(BLUE, False), (RED, True)])
def test_steps_start_from_the_probes_head_unless_it_is_near_chance(
    cli, config, monkeypatch, channel, is_kept
):
    monkeypatch.setattr(probing, "SEPARATED", 2)
    tinted(channel)
    said = cli("train", config, "train.lr=0", "train.epochs=1", "--output", "run").stderr
    assert "the whole network trains" in said
    assert tiny.tensors("run")["head.weight"].any() == is_kept


def large_set_with_wrong_labels():
    tinted(RED, (260, 260))
    with tiny.edited_arrays() as arrays:
        arrays["train_labels"][::10] ^= 1


def test_a_large_set_with_room_to_improve_goes_on_to_the_last_stage(cli, config):
    large_set_with_wrong_labels()
    assert "the last stage trains too" in cli("train", config, "--output", "run").stderr
    assert len(metrics("run")) == 3 and accuracy(cli) == 1
    assert trunk_has_changed()  # its one convolution is the last stage


def test_the_probe_and_the_last_stage_share_one_pass_of_the_frozen_layers(cli, config, monkeypatch):
    monkeypatch.setattr("cudacnn.training.step.feeds.MIN_FLOPS_PER_BYTE", 0)
    late = {"name": "late", "type": "Conv", "channels": 6, "kernel": 2, "stride": 2}
    config = tiny.write_config(config.parent, network=[NETWORK[0], late, *NETWORK[1:]], train=TRAIN)
    filters = {"late.weight": np.full((6, 6, 2, 2), 0.1, "f"), "late.bias": np.zeros(6, "f")}
    save_file(load_file(TRAIN["weights"]) | filters, TRAIN["weights"])
    large_set_with_wrong_labels()
    said = cli("train", config, "--output", "run").stderr
    assert "the last stage trains too" in said and said.count("computed once") == 1


def test_a_sweep_names_a_key_that_the_probe_leaves_without_effect(cli, config):
    tinted(BLUE)
    sweep = "sweep", config, "train.freeze=trunk", "train.lr=0.01,0.02"
    said = cli(*sweep, "data.seed=0,1").stderr
    assert "`train.lr` made no difference" in said and said.count("no difference") == 1
    assert "no difference" not in cli(*sweep, "train.epochs=2").stderr


def test_a_stop_after_the_probe_loses_nothing(cli, config):
    tinted(RED)
    cli("train", config, "--output", "unbroken")
    with traps.before("cudacnn.training.session.finish", traps.send("SIGINT")):
        assert "saved after epoch 1" in cli("train", config, "--output", "run", status=130).stderr
    cli("train", "--resume", "run")
    assert_same_run("run", "unbroken")


def test_a_resumed_run_keeps_its_choices(cli, config):
    tinted(BLUE)
    cli("train", config, "--output", "unbroken")
    stop_at(cli, 9, "train", config, "--output", "run")
    stop_at(cli, 9, "train", "--resume", "run")
    assert "applying" not in cli("train", config, "--resume", "run").stderr
    assert_same_run("run", "unbroken")


def test_cross_validation_probes_each_fold(cli, config):
    tinted(RED)
    assert "mean accuracy 100.00%" in cli("train", config, "--folds", 2, "--output", "run").stdout
    assert read_checkpoint(Path("run/fold-2/last.safetensors")).record.choices["epochs"] == 1


def test_one_validation_image_of_a_rare_class_gives_no_verdict(cli, config):
    tinted(RED, (60, 4))
    dead = "train.probe=false", "train.lr=0", "train.epochs=1"
    assert "at chance" not in cli("train", config, *dead).stderr
    tinted(RED)
    assert "at chance" in cli("train", config, *dead).stderr


def test_weights_that_have_seen_the_images_get_no_out_of_fold_score(cli, config):
    tinted(RED)
    cli("train", config, "--output", "base")
    said = cli("train", config, "train.weights=base", "--output", "run")
    assert len(metrics("run")) == 1 and "out of fold" not in said.stderr and accuracy(cli) == 1


def test_a_head_that_learned_from_other_images_is_kept(cli, config):
    tinted(RED)
    cli("train", config, "--output", "base")
    tinted(GREEN, (9, 9))
    cli("train", config, "train.weights=base", "train.lr=0", "--output", "run")
    heads = (tiny.tensors(run)["head.weight"] for run in ("base", "run"))
    np.testing.assert_array_equal(*heads)


def test_the_photos_of_one_group_stay_in_one_fold(cli, config, tmp_path):
    """A group has a colour of its own, which says nothing about any other group's class."""
    rng, rows = np.random.default_rng(0), ["path,label,group"]
    for group, image in np.ndindex(4, 10):
        colour = [0, 100 * (group // 2), 100 * (group % 2)]  # BGR: the corners of a square
        pixels = rng.integers(0, 99, (8, 8, 3), np.uint8) + np.uint8(colour)
        cv2.imwrite(name := f"{group}-{image}.png", pixels)
        rows.append(f"{name},{'abba'[group]},{group}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    keys = "data={path: labels.csv, validation: 0, test: 0}", "train.freeze=trunk"
    cli("train", config, *keys, "--output", "run")
    assert metrics("run")[0]["oof_accuracy"] < 0.1


@pytest.mark.parametrize("images, right, freeze", [
    (100, 0.88, "trunk"), (100, 0.84, "none"), (20, 0.9, "trunk"),
    (1000, 0.98, "trunk"), (1000, 0.84, "early"), (1000, 0.7, "none"),
])  # fmt: skip
def test_what_each_score_leads_to(images, right, freeze):
    labels = np.arange(images) % 2
    answers = np.where(np.arange(images) < right * images, labels, 1 - labels)
    evidence = Scores.of(np.eye(2)[answers], labels)
    assert probing._choose(load_config("finetune").train, evidence, images)[0]["freeze"] == freeze


@pytest.mark.parametrize(
    "keys, epochs", [([], 3), (["train.min_steps=99"], None), (["train.epochs=9"], None)]
)
def test_the_last_stage_is_short_unless_the_config_asks_for_more(keys, epochs):
    labels = np.arange(1000) % 2
    evidence = Scores.of(np.eye(2)[np.r_[1 - labels[:100], labels[100:]]], labels)
    choices, _ = probing._choose(load_config("finetune", keys).train, evidence, len(labels))
    assert (choices["freeze"], choices.get("epochs")) == ("early", epochs)


def test_a_head_with_large_weights_lowers_the_rate():
    features = np.full((4, 9), 10.0)
    small, large = (LinearProbe(np.full((2, 9), w), None, None, None) for w in (0.1, 1))
    assert [probing._safe_rate(1e-4, head, features) for head in (small, large)] == [1e-4, 4e-5]


@pytest.mark.slow
def test_finetune_finds_a_cue_at_the_side_of_a_wide_frame(cli):
    rng = np.random.default_rng(0)
    for split, label, number in np.ndindex(2, 2, 20):
        blotches = rng.integers(60, 160, (12, 12, 3), np.uint8)
        image = cv2.resize(blotches, (640, 360), interpolation=cv2.INTER_CUBIC)
        if label:
            centre = int(rng.choice([60, 580])), int(rng.integers(60, 300))
            cv2.circle(image, centre, 40, (30, 30, 240), -1)
        (folder := Path("photos", ("train", "test")[split], str(label))).mkdir(0o777, True, True)
        cv2.imwrite(str(folder / f"{rng.bytes(4).hex()}{number}.jpg"), image)
    cli("train", "finetune", "data.path=photos", "report=false", "--output", "run")
    assert accuracy(cli) >= 0.9
