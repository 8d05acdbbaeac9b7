"""What plans cost, and that any graph gives the same numbers on both back ends."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from benchmarks.counts.profiles import longest_chain
from benchmarks.workloads import WORKLOADS
from cudacnn.diagnostics.gradcheck import FixedBatch, finite_differences, perturbed
from cudacnn.kernels import ops
from cudacnn.kernels.cpu import CpuBackend
from cudacnn.kernels.cuda.runtime.survey import H100, survey
from cudacnn.kernels.cuda.runtime.tasks import lower
from cudacnn.layers.plan import TrainingPlan
from cudacnn.training.step.engine import Engine
from tests.engines import engine_of, step_of
from tests.kernels.harness import HOPPER, backends
from tests.layers.cases import CASES, Case
from tests.layers.contract import assert_same_gradients, partial_gradients


@pytest.mark.parametrize("recipe, launches, chain", [("mnist", 15, 12), ("quickstart", 21, 18)])
def test_small_networks_take_few_launches(recipe, launches, chain):
    tasks = lower(engine_of(recipe).last_phase.step, H100)
    assert sum(len(task.calls) for task in tasks) <= launches
    assert longest_chain(tasks) <= chain


@pytest.mark.parametrize("name, limit", [
    ("speedrun", 5), ("resnet18", 16), ("resnet50", 48), ("convnext_tiny", 30),
    ("efficientnet_b0", 40),
])  # fmt: skip
def test_gigabytes_that_a_step_moves(name, limit):
    found = survey([step_of(name)], HOPPER)
    assert found.programs[0].bytes_moved <= limit * 1e9
    assert found.footprint <= 8.5e9


def test_a_resnet_fuses_each_norm_with_its_neighbours():
    config, dataset = WORKLOADS["resnet18"].config(), WORKLOADS["resnet18"].dataset()
    engine = Engine(config, replace(dataset, validation=dataset.train), "bf16", streams=False)
    step = engine.phases[0].step
    # Every norm's gradient starts in a dgrad, except the last and those of the three shortcuts.
    gradients = [getattr(op, "gradient", op) for op in step]
    assert sum(bool(op.consumer) for op in gradients if isinstance(op, ops.ConvInputGradient)) == 16
    assert sum(bool(op.consumer) for op in step if isinstance(op, ops.Pointwise)) == 3
    kinds = Counter(type(part) for op in step for part in op.unfused())
    assert sum(bool(op.statistics) for op in step if isinstance(op, ops.Conv)) == 20
    assert kinds[ops.Pointwise] == kinds[ops.PointwiseGradient] == 20 + 1  # and the global pool
    assert (kinds[ops.ConvInputGradient], kinds[ops.Update], kinds[ops.Statistics]) == (20, 1, 0)
    testing = Counter(type(op) for op in engine.validations[0].forward)
    assert testing == {ops.Augment: 1, ops.Conv: 21, ops.Pointwise: 2}  # just the two pools

    unfused = TrainingPlan(
        engine.state, engine.plan.source, replace(engine.plan.options, fused=False)
    )
    fused, plain = survey(
        [step, unfused.phase(engine.lr_schedule.trainable(0)).step], H100
    ).programs
    assert fused.bytes_moved < 0.62 * plain.bytes_moved


def test_convnexts_gelus_run_in_the_convolutions_on_either_side():
    step = engine_of("convnext_tiny").last_phase.step
    parts = [part for op in step for part in op.unfused()]
    fused = Counter(type(op) for op in parts if getattr(op, "preactivation", None))
    assert fused == {ops.Conv: 18, ops.ConvInputGradient: 18}
    assert not any(op.function.name == "gelu" for op in step if isinstance(op, ops.Pointwise))


@pytest.mark.parametrize(
    "scheme, spread", [("he", (2 / 180) ** 0.5), ("xavier", (2 / (180 + 270)) ** 0.5)]
)
def test_starting_weights_have_their_spread(scheme, spread):
    options = f"channels: 30, kernel: 3, activation: relu, init: {scheme}, bias_init: 0.1"
    case = Case(f"{{name: a, type: Conv, {options}}}", shape=(1, 5, 5, 20))
    values = case.build().initial_values(0, None)
    assert values["a.weight"].std() == pytest.approx(spread, rel=0.03)
    assert (values["a.bias"] == np.float32(0.1)).all()


@pytest.mark.parametrize("channels", [4, 50])
def test_orthogonal_weights_are_so_either_way_round(channels):
    case = Case(f"{{name: a, type: Conv, channels: {channels}, kernel: 2, init: orthogonal}}")
    weights = case.build().initial_values(0, None)["a.weight"].reshape(channels, -1)
    np.testing.assert_allclose(np.linalg.svd(weights, compute_uv=False), 1, 1e-5)


def test_identity_and_whitening_filters():
    layers = "{name: a, type: Conv, channels: 24, kernel: 2, init: whiten}, "
    layers += "{name: b, type: Conv, channels: 30, kernel: 3, init: identity}"
    images = np.random.default_rng(0).standard_normal((99, 1, 6, 6, 3)).cumsum(3).cumsum(4)
    values = Case(layers, shape=(1, 6, 6, 3), first=True).build().initial_values(0, lambda: images)
    patches = np.stack([images[:, 0, y : y + 5, x : x + 5] for y, x in np.ndindex(2, 2)], -1)
    outputs = patches.reshape(-1, 12) @ values["a.weight"].reshape(24, 12).T
    np.testing.assert_allclose(
        outputs.T @ outputs / len(outputs), np.kron([[1, -1], [-1, 1]], np.eye(12)), atol=0.01
    )
    square = values["b.weight"][:24]
    assert (square[..., 1, 1] == np.eye(24)).all() and square.sum() == 24


def test_dropout_keeps_its_share_and_the_mean():
    network, values, images, labels = Case(
        "{name: a, type: Dropout, rate: 0.3}", first=True
    ).problem(60)
    batch = FixedBatch(network, CpuBackend(), np.ones_like(images), labels)
    [dropout] = [op for op in batch.program if getattr(op, "dropout", None)]
    dropout.y.persistent = True
    batch.state.upload(batch.backend, values)
    batch.backend.load([batch.program])[0]()
    kept = batch.backend.read(dropout.y)().reshape(60, -1)
    assert np.unique(kept) == pytest.approx([0, 1 / 0.7])
    assert kept.mean() == pytest.approx(1, abs=0.02) and len(np.unique(kept, axis=0)) == 60


@pytest.mark.parametrize(
    "name", ["residual block", "conv norm relu pool", "convnext block", "prelu", "fc tied", "lstm"]
)
def test_freezing_other_parameters_leaves_a_gradient_as_it_was(name):
    values, batch = CASES[name].batch()
    # The statistics are frozen too, so they fold into convolutions.
    expected = partial_gradients(batch, values, batch.names)
    for learning in batch.names:
        assert_same_gradients(partial_gradients(batch, values, [learning]), expected, 1e-10)


def test_weights_that_are_used_at_every_step_are_summed_in_place():
    program = CASES["lstm"].batch()[1].program
    assert sum(isinstance(op, ops.ConvWeightGradient) and op.accumulate for op in program) == 4
    assert not any(isinstance(op, ops.Merge) and len(op.y.shape) < 5 for op in program)


KEEPING_THE_SHAPE = [
    "Conv, channels: 4, kernel: 3, padding: same",
    "Conv, channels: 4, kernel: [1, 2], padding: same, groups: 2, bias: false",
    "NIN, channels: 4",
    "BatchNorm",
    "Pooling, size: 3, stride: 1, padding: 1",
    "Pooling, mode: average, size: 2, stride: 1, padding: same",
    "LRN, size: 3, alpha: 0.3",
    "One",
]


@st.composite
def graphs(draw):
    """Any layer may read any before it; what nothing reads is joined for the head."""
    names, unread, layers = ["in"], {"in"}, []
    for name in (f"n{index}" for index in range(draw(st.integers(2, 5)))):
        inputs = draw(st.lists(st.sampled_from(names[::-1]), min_size=1, max_size=2))
        joins = [
            f"Combine, mode: {mode}, dropout: {rate}"
            for mode, rate in (("sum", 0), ("sum", 0.2), ("product", 0))
        ]
        kind = draw(st.sampled_from(joins if len(inputs) > 1 else KEEPING_THE_SHAPE))
        activation = draw(st.sampled_from(["identity", "leaky_relu", "tanh", "gelu"]))
        layers.append(f"{{name: {name}, inputs: {inputs}, activation: {activation}, type: {kind}}}")
        names, unread = [*names, name], unread - set(inputs) | {name}
    return Case(
        ", ".join([*layers, f"{{type: Combine, inputs: {sorted(unread)}}}"]), shape=(1, 4, 3, 4)
    )


@settings(max_examples=120, derandomize=True, deadline=None)
@given(graphs())
def test_a_random_graph_has_the_right_gradients(case):
    (values, fused), (_, plain) = case.batch(), case.batch(fused=False)
    gradients = fused.gradients(values)
    assert_same_gradients(gradients, plain.gradients(values), 1e-8)
    assert all(each.error < 1e-4 for each in finite_differences(fused, values, gradients, 1e-4))


@settings(max_examples=6, derandomize=True, deadline=None)
@given(graphs())
def test_a_random_graph_agrees_on_cuda(case):
    (values, batch), (_, reference) = case.batch(backends("plain")[-1]), case.batch()
    assert_same_gradients(batch.gradients(values), reference.gradients(values), 5e-4)


EVERY_CONSUMER = Case(
    "{type: Conv, channels: 8, kernel: 3, padding: 1, activation: relu}, {type: Pooling}, "
    "{type: Conv, channels: 8, kernel: 2, bias: false}, {type: Pooling}, "
    "{type: BatchNorm, activation: gelu}, {type: NIN, channels: 8, bias: false}, "
    "{type: BatchNorm, activation: relu}, {type: Pooling, size: 3, stride: 2, padding: 1}, "
    "{type: BasicBlock, channels: 12, stride: 2, project: true}",
    shape=(1, 26, 25, 3),
)


@pytest.mark.parametrize("tier, tolerance", [
    ("plain", 1e-4),
    *(pytest.param(*case, marks=pytest.mark.slow)
      for case in [("mma-fp16", 0.01), ("mma", 0.1), ("wgmma", 0.1)]),
])  # fmt: skip
def test_a_fused_step_on_cuda_equals_the_unfused_one(tier, tolerance):
    """The two round at different points, so in 16 bits a ReLU or an argmax may flip, which moves
    every earlier gradient. A fault would show for any weights, so one match in eight will do."""
    network, values, images, labels = EVERY_CONSUMER.problem(6)
    backend = backends(tier)[-1]
    fused, plain = (FixedBatch(network, backend, images, labels, f) for f in (True, False))
    assert {tuple(type(part).__name__ for part in op.unfused()) for op in fused.program} >= {
        ("Conv", "Pointwise"),
        ("Pointwise", "Pointwise"),
        ("ConvInputGradient", "PointwiseGradient"),
        ("ConvInputGradient", "PointwiseGradient", "PointwiseGradient"),
    }
    errors = []
    for _ in range(8):
        found, expected = fused.gradients(values), plain.gradients(values)
        norm = np.linalg.norm
        errors.append(np.max([norm(found[k] - expected[k]) / norm(expected[k]) for k in expected]))
        if errors[-1] < tolerance:
            break
        values = perturbed(network, values)
    assert errors[-1] < tolerance, errors
