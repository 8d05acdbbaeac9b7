"""The backbone recipes are timm's networks, and their plans are fused."""

import csv
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from cudacnn.config import load_config, parse_config
from cudacnn.kernels import ops
from cudacnn.layers import Network, NetworkError
from cudacnn.layers.plan import InferencePlan, OptimizerSpec, State, StepOptions, TrainingPlan
from tests import tiny
from tests.export.answers import cpu_logits, exported, onnx_answers
from tests.layers import backbones

TIMM = json.loads(backbones.FIXTURE.read_text())


def network_of(recipe, *overrides):
    layers = load_config(recipe, overrides).layers
    return Network(layers, backbones.shape_for(recipe), backbones.CLASSES)


def shapes_of(network):
    return {name: parameter.shape for name, parameter in network.parameters.items()}


def source(views, targets, y, unfold):
    return ops.Augment(y.like("stored"), views, targets, y, 1.0, (0.0,) * 3, (1.0,) * 3)


@pytest.mark.parametrize("recipe", TIMM)
def test_has_timms_parameter_names_and_shapes(recipe):
    assert backbones.digest(shapes_of(network_of(recipe))) == TIMM[recipe]["shapes"]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", TIMM)
def test_gives_timms_logits_on_the_cpu_and_in_onnx(recipe):
    network, images = network_of(recipe), backbones.images(recipe)
    values, expected = backbones.weights(shapes_of(network)), np.array(TIMM[recipe]["logits"])
    assert np.ptp(expected, axis=0).max() > 1e-6  # or the images would not matter
    np.testing.assert_allclose(cpu_logits(network, values, images)[0], expected, 1e-9, 1e-9)
    probabilities = np.exp(expected) / np.exp(expected).sum(1, keepdims=True)
    np.testing.assert_allclose(onnx_answers(exported(network, values), images), probabilities, 1e-3)


@pytest.mark.parametrize("recipe, expected", [
    ("convnext_tiny", {ops.Conv: 59, ops.LayerNorm: 23, ops.Pointwise: 1}),
    ("efficientnet_b0", {ops.Conv: 82, ops.Squeeze: 16, ops.Excite: 16, ops.Pointwise: 1}),
    ("mobilenetv3_small", {ops.Conv: 54, ops.Squeeze: 9, ops.Excite: 9, ops.Pointwise: 1}),
])  # fmt: skip
def test_at_inference_only_the_pooling_is_left_outside_epilogues(recipe, expected):
    plan = InferencePlan(State(network_of(recipe), "bf16"), source, 2)
    assert Counter(map(type, plan.forward[1:])) == expected
    assert all(op.pooling for op in plan.forward if isinstance(op, ops.Pointwise))


def test_a_transformer_block_is_seven_operations_at_inference():
    plan = InferencePlan(State(network_of("dinov2_small"), "bf16"), source, 2)
    in_block = [type(op) for op in plan.forward if op.writes()[0].name.startswith("blocks.5.")]
    assert Counter(in_block) == {ops.LayerNorm: 2, ops.Conv: 4, ops.Attention: 1}


@pytest.mark.parametrize("layers, shape, message", [
    ("dinov2_small", (1, 168, 160, 3), "multiple of 14, such as 154 or 168, and not 160"),
    ("dinov2_small", (1, 8, 14, 3), "multiple of 14, such as 14, and not 8"),
    ("dinov2_small", (1, 4200, 4200, 3), "resampling 1,369 positions to 90,000 is too much"),
    ("[{type: Attention, heads: 5}, {type: SoftMax}]", (1, 2, 2, 64), "gives each 12.8 of the 64"),
    ("[{type: Attention, heads: 2}, {type: SoftMax}]", (1, 2, 2, 24), "a multiple of 8"),
    ("[{type: Attention, heads: 1}, {type: SoftMax}]", (1, 2, 2, 136), "up to 128"),
])  # fmt: skip
def test_a_transformer_refuses_what_does_not_fit(layers, shape, message):
    with pytest.raises(NetworkError, match=message):
        Network(parse_config(f"data: {{}}\nnetwork: {layers}").layers, shape, 2)


def step_of(network):
    state = State(network, "bf16", dict.fromkeys(network.parameters, OptimizerSpec("adamw", 0)))
    return TrainingPlan(state, source, StepOptions(2)).phase(network.parameters).step


def test_a_transformers_residual_gradients_are_added_by_its_norms():
    step = step_of(network_of("dinov2_small"))
    assert sum(bool(op.addend) for op in step if isinstance(op, ops.LayerNormGradient)) == 24


def test_drop_path_and_its_residual_add_are_one_pass():
    step = step_of(network_of("convnext_tiny", "blocks.ConvNeXtBlock.arguments.drop_path=0.1"))
    assert sum(bool(op.factor and op.addend) for op in step if isinstance(op, ops.Broadcast)) == 17
    [last_add] = [op for op in step if isinstance(op, ops.Pointwise) and op.addend]
    assert last_add.pooling  # the last of the 18 blocks adds inside the global pooling


@pytest.mark.slow
@pytest.mark.parametrize("recipe, own", [
    ("convnext_tiny", ["data.size=32"]),
    ("dinov2_small", ["data.size=28", "network.blocks.repeat=1"]),
    ("mobilenetv3_small", ["data.size=32"]),
])  # fmt: skip
def test_trains_from_scratch_and_exports(cli, tmp_path, recipe, own):
    photos = tiny.save_photos(tmp_path / "photos", 60, 0)
    small = *own, "augment.crop=0", "augment.resized_crop=null", "train.batch_size=16"
    cli("train", recipe, f"data.path={photos}", *small, "train.epochs=6", "--output", "run")
    first, *_, last = csv.DictReader(Path("run/metrics.csv").read_text().splitlines())
    assert float(last["train_loss"]) < 0.8 * float(first["train_loss"])
    cli("export", "run", "model.onnx")
