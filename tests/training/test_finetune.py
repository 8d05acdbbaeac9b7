"""Which layers the `finetune` recipe trains, and when."""

import shutil

import pytest

from cudacnn.config import files, load_config
from cudacnn.config.hub import BACKBONES
from cudacnn.data.synthetic import noise
from cudacnn.kernels import ops
from cudacnn.layers import Network
from cudacnn.training.step.engine import Engine
from cudacnn.training.step.lr_schedule import LrSchedule
from cudacnn.training.step.parts import parts_of
from tests import tiny
from tests.faults.running import assert_same_run, stop_at

FIRST_LATE_AND_HEAD = {
    "convnext_tiny": ("stages.3.downsample.1", "head.fc"),
    "dinov2_base": ("blocks.9.norm1", "head"),
    "dinov2_small": ("blocks.9.norm1", "head"),
    "efficientnet_b0": ("blocks.5.0.conv_dw", "classifier"),
    "mobilenetv3_large": ("blocks.5.0.conv_dw", "classifier"),
    "mobilenetv3_small": ("blocks.4.0.conv_dw", "classifier"),
    "resnet18": ("layer4.0.conv1", "fc"),
    "resnet34": ("layer4.0.conv1", "fc"),
    "resnet50": ("layer4.0.downsample.0", "fc"),
}
QUICK = ["network=resnet18", "augment=null", "train.freeze=auto", "train.min_steps=16"]


@pytest.mark.parametrize("recipe", BACKBONES)
def test_the_late_part_is_the_last_stage(recipe):
    parts = parts_of(Network(load_config(recipe).layers, (1, 112, 112, 3), 2))
    late, head = ([name for name in parts if parts[name] == part] for part in ("late", "head"))
    assert (late[0], *head) == FIRST_LATE_AND_HEAD[recipe]


def test_hidden_dense_layers_are_in_the_head(tmp_path):
    parts = parts_of(Network(load_config(tiny.write_config(tmp_path)).layers, (1, 9, 9, 3), 2))
    assert parts == {"conv": "early", "pool": "late", "dense": "head", "head": "head"}


@pytest.mark.parametrize("images, overrides, first, last", [
    (399, [], {"fc"}, {"fc"}),
    (400, [], {"fc"}, {"fc", "layer4"}),
    (9, ["train.freeze=early"], {"fc"}, {"fc", "layer4"}),
    (400, ["train.freeze=trunk"], {"fc"}, {"fc"}),
    (9, ["train.freeze=none"], {"fc"}, {"fc", "conv1", "bn1", *(f"layer{i}" for i in "1234")}),
    (9, ["train.groups=[{match: conv1, frozen: false}]"], {"fc", "conv1"}, {"fc", "conv1"}),
])  # fmt: skip
def test_more_images_train_more_layers(images, overrides, first, last):
    config = load_config("finetune", [*QUICK, *overrides])
    schedule = LrSchedule(config, Network(config.layers, (1, 64, 64, 3), 2), images)
    trained = [schedule.trainable(step) for step in (0, schedule.total - 1)]
    assert [{name.split(".")[0] for name in names} for names in trained] == [first, last]
    assert schedule.epochs <= 16 and not any("running" in name for name in trained[1])


@pytest.mark.parametrize("recipe", BACKBONES)
def test_on_few_photos_only_the_imagenet_1k_backbones_train_their_last_stage(recipe):
    config = load_config("finetune", [f"network={recipe}"])
    network = Network(config.layers, (1, 56, 56, 3), 2)
    schedule, parts = LrSchedule(config, network, 90), parts_of(network)
    trained = {parts[network.parameters[n].layer] for n in schedule.trainable(schedule.total - 1)}
    keeps_it = recipe.startswith(("convnext", "dinov2"))
    expected = ({"head"}, None, 18) if keeps_it else ({"head", "late"}, 0.35, 72)
    assert (trained, config.augment.resized_crop, schedule.total) == expected


@pytest.mark.parametrize("keys, trained, scored", [([], 224, 288), (["data.size=90"], 70, 90)])
def test_a_student_trains_on_smaller_images_than_it_scores(keys, trained, scored):
    config = load_config("finetune", ["network=resnet18", "train.teacher=large", *keys])
    engine = Engine(config, noise(8, config.data.size, 3, 2), "fp32", True)
    [batch] = (op.y for op in engine.last_phase.step if isinstance(op, ops.Augment))
    assert (batch.shape[2], engine.network.shape[1]) == (trained, scored)


def test_no_step_computes_a_frozen_layer():
    config = load_config("finetune", QUICK)
    head_first, then = Engine(config, noise(400, 64, 3, 2), "bf16", True).phases.values()

    def layers(phase, kind):
        parts = (part for op in phase.step for part in op.unfused())
        names = (part.writes()[0].name for part in parts if isinstance(part, kind))
        return {name.split(".")[0].split(":")[0] for name in names}

    assert layers(head_first, ops.Conv) == layers(head_first, ops.ConvWeightGradient) == {"fc"}
    assert not layers(head_first, ops.ConvInputGradient | ops.PointwiseGradient)
    assert layers(then, ops.Conv) == layers(then, ops.ConvWeightGradient) == {"fc", "layer4"}
    assert layers(then, ops.ConvInputGradient) == {"avgpool", "layer4"}


def test_a_run_resumes_after_its_recipe_has_changed(cli, tmp_path, monkeypatch):
    (recipes := tmp_path / "recipes").mkdir()
    current = shutil.copy(files.RECIPES / "finetune.yaml", tmp_path / "current.yaml")
    monkeypatch.setattr(files, "RECIPES", recipes)
    tiny.write_config(recipes, name="finetune")
    cli("train", "finetune", "--output", "unbroken")
    stop_at(cli, 6, "train", "finetune")
    shutil.copy(current, recipes / "finetune.yaml")
    cli("train", "finetune", "--resume")
    assert_same_run("Result/finetune", "unbroken")


def test_the_report_scores_no_image_again(cli, tmp_path, monkeypatch):
    config = tiny.write_config(tmp_path, report=True)
    cli("train", config, "report=false", "--output", "later")
    cli("train", "--resume", "later", "report=true")
    monkeypatch.delattr("cudacnn.inference.model.Model.scores")
    cli("train", config, "--output", "at-once")
    later, at_once = ((tmp_path / run / "report.html").read_text() for run in ("later", "at-once"))
    scores = [page.split("<h2>Confusion")[1].split("<h2>Network")[0] for page in (later, at_once)]
    assert scores[0] == scores[1]
