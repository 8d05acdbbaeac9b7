"""`network: auto` and `train.weights: auto` each follow from the other."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from cudacnn.config import load_config, parse_config
from cudacnn.config.hub import BACKBONES
from cudacnn.errors import InputError
from cudacnn.layers import Network
from tests import tiny

AUTO = "extends: finetune\nnetwork: auto\ntrain: {weights: auto}"


def auto(*overrides):
    return parse_config(AUTO, overrides=overrides)


def save_weights_of(recipe, path):
    parameters = Network(load_config(recipe).layers, (1, 56, 56, 3), 2).parameters
    save_file({name: np.zeros(p.shape[0], np.float32) for name, p in parameters.items()}, path)


def test_the_default_is_convnext():
    assert auto().layers == load_config("convnext_tiny").layers
    assert auto().train.weights == "timm/convnext_tiny.fb_in22k"


@pytest.mark.parametrize("recipe", BACKBONES)
def test_either_key_picks_a_backbone(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "timm").mkdir()
    (tmp_path / "auto").touch()
    by_network, own = auto(f"network={recipe}"), load_config(recipe)
    assert by_network.resolved() == auto(f"train.weights={BACKBONES[recipe]}").resolved()
    assert by_network.layers == own.layers
    assert all(word in by_network.train.weights for word in recipe.split("_"))
    assert own.train.weights is None
    assert parse_config(f"data: {{}}\nnetwork: {recipe}").train.weights is None


@pytest.mark.parametrize("recipe", [
    "resnet18", "resnet34", "mobilenetv3_small", "convnext_tiny", "dinov2_small", "dinov2_base",
])  # fmt: skip
def test_a_bare_file_is_recognised_by_its_names(recipe, tmp_path):
    save_weights_of(recipe, tmp_path / "w.safetensors")
    assert auto(f"train.weights={tmp_path}/w.safetensors").layers == load_config(recipe).layers


def test_layers_can_be_edited_before_the_weights_are_named():
    config = auto("network.fc.lr=0.5", "train.weights=timm/resnet34.a1_in1k")
    assert (config.layers[-1].name, config.layers[-1].lr) == ("fc", 0.5)


def test_a_variant_of_a_backbone_gets_its_weights(tmp_path):
    (tmp_path / "own.yaml").write_text("extends: resnet34\nnetwork: {fc: {scale: 2}}")
    assert auto(f"network={tmp_path}/own.yaml").train.weights == BACKBONES["resnet34"]


def test_a_run_brings_its_network_and_its_input(cli, tmp_path):
    config = tiny.write_config(tmp_path, train={"epochs": 1}, augment={"crop": 2})
    cli("train", config, "--output", "first")
    brought = auto("train.weights=first")
    assert brought.layers == load_config(config).layers and brought.data.size == [8, 6]
    assert auto("train.weights=first/last.safetensors", "data.size=9").data.size == 9
    assert auto("train.weights=first", "network=resnet18").layers == load_config("resnet18").layers


def test_what_cannot_be_paired_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_weights_of("mnist", "w.safetensors")
    for folder in "empty", "vit":
        (tmp_path / folder).mkdir()
    save_weights_of("mnist", "vit/model.safetensors")
    (tmp_path / "vit/config.json").write_text(json.dumps({"architecture": "vit_small"}))
    (tmp_path / "notes.txt").write_text("not weights")
    for override, message in {
        "network=mnist": "only these networks come with weights: convnext_tiny",
        "train.weights=w.safetensors": "does not say which network it is for",
        "train.weights=vit": "are for vit_small, which has no recipe",
        "train.weights=empty": "holds no checkpoint",
        "train.weights=empty/run": "neither a file nor a model on the hub",
        "train.weights=notes.txt": "damaged or not a checkpoint",
    }.items():
        with pytest.raises(InputError, match=message):
            auto(override)
