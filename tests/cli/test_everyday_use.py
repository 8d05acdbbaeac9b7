"""Slips and unusual wishes: each gets the right result, or one clear message."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import cudacnn
from cudacnn.config import load_config, parse_config, saved_config
from cudacnn.errors import InputError
from tests import tiny
from tests.tiny import save_photos

BARE = "data: {}\nnetwork: [{name: head, type: SoftMax}]\n"
USUAL_MUON = {"iterations": 5, "renormalize": False}


@pytest.fixture
def run(cli, tmp_path):
    save_photos(tmp_path / "photos", 30, 0)
    cli("train", tiny.write_config(tmp_path, data={"path": "photos"}, train={"epochs": 1}))
    return Path("Result/tiny")


@pytest.mark.parametrize("section, key", [
    ("train: {beta2: 0.9}", "train.beta2"),
    ("train: {muon: {iterations: 2}}", "train.muon"),
    ("train: {min_steps: 9, epochs: 1}", "train.min_steps"),
    ("train: {groups: [{frozen: true, lr: 1}]}", "lr"),
    ("augment: {fill: black, flip: true}", "augment.fill"),
])  # fmt: skip
def test_an_idle_key_is_an_error_unless_a_checkpoint_holds_it(section, key):
    for overrides in [], ["train.seed=1", "augment.noise=0.1"]:
        with pytest.raises(InputError, match=f"config:3: `{key}` has no effect"):
            parse_config(BARE + section, overrides=overrides)
    with pytest.raises(InputError, match=f"`{key}` has no effect"):
        parse_config(BARE, overrides=[section.replace(": ", "=", 1)])
    assert parse_config(saved_config(BARE + section, "old", "old").to_yaml()).layers


def test_an_optimizer_of_one_layer_makes_its_keys_act():
    overrides = ["network.head.optimizer=adamw", "train.beta2=0.9"]
    assert parse_config(BARE, overrides=overrides).train.beta2 == 0.9


@pytest.mark.parametrize("recipe, override, section, key, value", [
    ("cifar10-fast", "train.optimizer=sgd", "train", "muon", USUAL_MUON),
    ("finetune", "train.epochs=3", "train", "min_steps", 0),
    ("quickstart", "augment.shift=0", "augment", "fill", "reflect"),
    ("quickstart", "train.schedule=[{lr: 0.1, epochs: 2}]", "train", "lr", None),
])  # fmt: skip
def test_an_override_takes_the_place_of_keys_that_it_leaves_idle(
    recipe, override, section, key, value
):
    assert load_config(recipe, [override]).resolved()[section].get(key) == value


def test_so_it_does_on_resuming(cli, tmp_path):
    cli("train", tiny.write_config(tmp_path, augment={"flip": True}))
    changes = "augment.flip=false", "train.precision=fp32", "train.epochs=4"
    assert "augment.flip: True -> False" in cli("train", "--resume", *changes).stderr


@pytest.mark.parametrize("overrides, cause", [
    (["train.groups=[{match: conv}]"], "sets nothing"),
    (["vote.views=[{scale: [-1, 0]}]"], "greater than -1"),
    (["augment={flip: true, flip_axes: [depth]}"], "only volumes"),
    (["network.0={type: Conv, channels: 2, kernel: 9, padding: 2, init: whiten}"], "fits"),
])  # fmt: skip
def test_what_cannot_work_is_refused(cli, tmp_path, overrides, cause):
    assert cause in cli("train", tiny.write_config(tmp_path), *overrides, status=2).stderr


def test_a_misfit_in_a_shipped_block_names_the_line_that_uses_it(cli, tmp_path):
    data = tiny.write_config(tmp_path).with_suffix(".npz")
    refusal = cli("check", "lowrank", f"data.path={data}", "data.size=12", status=2).stderr
    assert "lowrank.yaml:10: layer `late.filter`" in refusal


def test_no_result_overwrites_the_users_files(cli, run):
    Path("labels.csv").write_text("path,label\n")
    photo = next(Path("photos").glob("*/*.png"))
    for path, command in (
        (run / "best.safetensors", ["test", "--csv"]),
        (run / "metrics.csv", ["test", "--csv"]),
        (Path("labels.csv"), ["test", "--csv"]),
        (photo, ["preview", "tiny.yaml", "--output"]),
    ):
        before = path.read_bytes()
        assert "choose another" in cli(*command, path, status=2).stderr
        assert path.read_bytes() == before
    for _ in range(2):
        cli("test", "--csv", "answers.csv")
    for path in ".", "no/answers.csv":
        cli("test", "--csv", path, status=2)
    for path in "no/sheet.png", "sheet.pgm":
        cli("preview", "tiny.yaml", "--output", path, status=2)


def test_a_lost_model_or_data_set_gets_a_cure(cli, run):
    assert f"did you mean `{run}`" in cli("test", "tiny", status=2).stderr
    Path("photos").rename("moved")
    assert "--data" in cli("test", status=2).stderr


@pytest.mark.parametrize("name", ["-a b'\"=%s$x猫", os.fsdecode(b"caf\xe9")], ids=["odd", "latin"])
def test_any_folder_may_hold_the_data(cli, tmp_path, name):
    save_photos(tmp_path / name, 30, 0)
    cli("train", tiny.write_config(tmp_path), f"data.path={name}", "train.epochs=1")
    cli("train", "Result/tiny/config.yaml", "--resume", "train.epochs=2")
    assert cudacnn.load().config.data.path == str(tmp_path / name)
    assert cli.json("test")["images"] == 3


def test_weights_of_zero_leave_their_images_out_of_the_loss(cli, tmp_path):
    network = [{"name": "head", "type": "SoftMax"}]
    data = {"validation": 0, "normalize": {"mean": 0.5, "std": 0.25}}
    config = tiny.write_config(tmp_path, 12, network=network, data=data)
    arrays, kept = dict(np.load("tiny.npz")), np.arange(12) < 8
    np.savez("weighted.npz", **arrays, train_weights=5 * kept)
    np.savez("fewer.npz", **arrays | {k: arrays[k][kept] for k in ("train_images", "train_labels")})
    for name in "weighted", "fewer", "tiny":
        cli("train", config, f"data.path={name}.npz", "--output", name, "--device", "cpu")
    weighted, fewer, plain = (
        tiny.tensors(name)["head.weight"] for name in ("weighted", "fewer", "tiny")
    )
    np.testing.assert_allclose(weighted, fewer, atol=1e-6)
    assert abs(weighted - plain).max() > 1e-3


def test_volumes_are_labelled_from_npy_files(cli, tmp_path):
    config, (volumes, labels) = tiny.write_config(tmp_path), tiny.stripes(30, 0, (9, 6, 5, 2))
    np.savez("tiny.npz", train_images=volumes, train_labels=labels)
    cli("train", config)
    Path("scans").mkdir()
    np.save("scans/one.npy", volumes[0])
    np.save("scans/objects.npy", np.array([None]))
    done = cli("predict", "Result/tiny", "scans", "--json")
    [expected] = cudacnn.load().predict(volumes[0])
    assert json.loads(done.stdout)["probabilities"] == expected.probabilities
    assert "skipped scans/objects.npy" in done.stderr


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_and_grey_weights_start_a_run(cli, run, dtype):
    saved = load_file(run / "best.safetensors")
    weights = {name: t.to(getattr(torch, dtype)) for name, t in saved.items() if ":" not in name}
    grey = weights["conv.weight"] = weights["conv.weight"][:, :1].contiguous()
    save_file(weights, "half.safetensors")
    arguments = "tiny.yaml", "train.weights=half.safetensors", "train.lr=0"
    cli("train", *arguments, "--output", "again")
    started = load_file("again/last.safetensors")
    assert torch.equal(started["dense.weight"], weights["dense.weight"].float())
    torch.testing.assert_close(started["conv.weight"].sum(1, keepdim=True), grey.float())
    save_file(weights | {"conv.weight": grey * torch.nan}, "half.safetensors")
    assert "`conv.weight` holds a NaN" in cli("train", *arguments, status=2).stderr
