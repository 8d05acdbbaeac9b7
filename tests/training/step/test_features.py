"""A frozen trunk is computed once, and a run from its features is the run from the images."""

import os
import time
from pathlib import Path

import pytest
from safetensors.numpy import save_file

from cudacnn.kernels import ops
from cudacnn.runs.comparison import compare_runs
from cudacnn.training.step import features
from tests import tiny
from tests.devices import assert_the_gpu_follows_the_cpu, emulated_if_cuda
from tests.faults.running import advised, assert_same_run, metrics, stop_at
from tests.training.engines import engine_of

NETWORK = [
    {"name": "conv", "type": "Conv", "channels": 6, "kernel": 3, "activation": "relu"},
    {"name": "norm", "type": "BatchNorm"},
    {"name": "left", "type": "Pooling"},
    {"name": "middle", "type": "Conv", "channels": 6, "kernel": 3, "padding": 1},
    {"name": "sum", "type": "Combine", "inputs": ["left", "middle"], "mode": "sum"},
    {"name": "dense", "type": "FC", "units": 12, "activation": "relu"},
    {"name": "drop", "type": "Dropout"},
    {"name": "head", "type": "SoftMax"},
]
GROUPS = [{"match": ["conv", "norm"], "frozen": True}, {"match": ["dense"], "start": 0.4}]
TWO_OUTPUTS = "train.groups=[{match: [conv, norm, middle], frozen: true}]"
CASES = {
    "two trunks": ["network.middle.frozen=true"],
    "one trunk": [],
    "two outputs": [TWO_OUTPUTS, "network.sum.activation=prelu"],
    "flips": ["augment={flip: alternating}", "network.middle.frozen=true"],
    "crops": ["augment={crop: [1, 0]}", "data.stream=false"],
    "voting": ["augment={flip: true}", "vote.every=1"],
    "averaged": ["train.average=0.9", "train.accumulate=2", "train.sampling=balanced"],
}


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setattr("cudacnn.training.step.feeds.MIN_FLOPS_PER_BYTE", 1)
    monkeypatch.setattr(features, "KIND", f"features-{tmp_path.name}")  # an empty cache
    return tiny.write_config(tmp_path, network=NETWORK, train={"groups": GROUPS})


@pytest.fixture
def computed(monkeypatch):
    """The number of rows that each trunk has been run on."""
    counts, compute = [], features.FeatureCache._compute

    def counting(cache, backend, rows, meanwhile):
        counts.append(len(rows))
        return compute(cache, backend, rows, meanwhile)

    monkeypatch.setattr(features.FeatureCache, "_compute", counting)
    return counts


def cached_files():
    return list(Path(os.environ["CUDACNN_CACHE"], features.KIND).glob(f"*/*/{features.VALUES}"))


def trunk_outputs(config, *overrides):
    return [
        [op.y.name for op in phase.step if isinstance(op, ops.LoadFeatures)]
        for phase in engine_of(config, *overrides).phases.values()
    ]


@pytest.mark.parametrize("case", CASES)
def test_the_cache_changes_nothing_but_rounding(cli, config, computed, case):
    cli("train", config, *CASES[case], "train.cache_features=false", "--output", "plain")
    assert not computed
    cli("train", config, *CASES[case], "--output", "cached")
    assert computed
    tiny.assert_close("cached", "plain", 1e-5)
    for ours, theirs in zip(metrics("cached"), metrics("plain"), strict=True):
        assert ours["val_loss"] == pytest.approx(theirs["val_loss"], 1e-4)


@pytest.mark.parametrize("overrides, outputs", [
    ([], [["left"], ["left"]]),
    (CASES["two trunks"], [["dense"], ["sum"]]),  # dropout ends the first
    (CASES["two outputs"], [["left", "middle"]]),
    (["train.groups=[{match: conv, frozen: true}]"], [["conv"]]),  # statistics change
    (["train.groups=[{match: conv, stop: 0.5}]"], [[], []]),
    (["augment.rotate=5"], [[], []]),
    (["augment.noise=0.1"], [[], []]),
    (["augment.shift=1"], [[], []]),  # 9 views in 3 epochs
    (["augment.shift=1", "train.epochs=10"], [["left"], ["left"]]),
])  # fmt: skip
def test_where_the_trunk_ends(config, overrides, outputs):
    assert trunk_outputs(config, *overrides) == outputs


def test_check_says_when_its_step_starts_from_features(cli, config):
    assert "H100, from cached features:" in cli("check", config).stdout
    assert "H100:" in cli("check", config, "train.cache_features=false").stdout


def test_a_cheap_trunk_is_not_cached(config, monkeypatch):
    monkeypatch.setattr("cudacnn.training.step.feeds.MIN_FLOPS_PER_BYTE", 500)
    assert trunk_outputs(config) == [[], []]


def test_other_splits_and_rates_share_features_but_other_weights_and_images_do_not(
    cli, config, computed
):
    def newly_computed(*overrides):
        computed.clear()
        cli("train", config, "data.normalize={mean: 0.5, std: 0.2}", "train.epochs=2", *overrides)
        return sum(computed)

    assert newly_computed() == 70
    assert newly_computed("data.seed=1", "train.lr=0.01") == 0
    assert newly_computed("augment.flip=true") == 55  # the training images, mirrored
    assert newly_computed("train.seed=1") == newly_computed("data.normalize.std=0.3") == 70
    with tiny.edited_arrays() as arrays:
        arrays["train_images"][:5] //= 2
    assert newly_computed() == 5


def test_the_folds_of_a_cross_validation_share_a_pretrained_trunk(cli, config, computed):
    cli("train", config, "train.epochs=1", "train.cache_features=false", "--output", "first")
    weights = tiny.tensors("first")
    save_file({name: weights[name] for name in weights if ":" not in name}, "trunk.safetensors")
    cli("train", config, "train.weights=trunk.safetensors", "--folds", 3)
    assert computed == [70]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_run_resumes_exactly_in_either_phase_and_without_its_cache(cli, config, device):
    words = "train", config, *CASES["flips"], "--device", device
    with emulated_if_cuda(device):
        cli(*words, "--output", "unbroken")
        stop = stop_at(cli, 2, *words, "--output", "run")
        stop = stop_at(cli, 4, *advised(stop)[1:])
        assert len(cached_files()) == 2
        for file in cached_files():
            file.write_bytes(b"cut short")
        cli(*advised(stop)[1:])
    assert_same_run("run", "unbroken")


@pytest.mark.uses_gpu
@pytest.mark.parametrize("stream", ["false", pytest.param("true", marks=pytest.mark.slow)])
def test_a_gpu_follows_the_cpu(cli, config, stream):
    assert_the_gpu_follows_the_cpu(cli, config, *CASES["two outputs"], f"data.stream={stream}")


def test_a_full_disk_only_costs_time(cli, config, computed, monkeypatch):
    monkeypatch.setattr("cudacnn.training.step.planning.room_on_disk", lambda: 1000)
    assert "the cache has no room for" in cli("train", config).stderr
    assert not computed


def test_the_frozen_layers_pass_counts_in_the_time_of_the_run(cli, config, monkeypatch):
    clock, compute = time.perf_counter, features.FeatureCache._compute

    def taking_an_hour(*arguments):
        monkeypatch.setattr(time, "perf_counter", lambda: clock() + 3600)
        return compute(*arguments)

    monkeypatch.setattr(features.FeatureCache, "_compute", taking_an_hour)
    cli("train", config, "--output", "run")
    [run] = compare_runs(Path("run"))
    assert run.seconds // 3600 == 1
