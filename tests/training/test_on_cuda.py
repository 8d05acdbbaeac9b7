"""Whole commands through the CUDA back end: a GPU if there is one, else the emulator."""

import pytest

from cudacnn.kernels.cuda import device_count
from tests import tiny
from tests.devices import any_gpu, assert_the_gpu_follows_the_cpu

pytestmark = pytest.mark.uses_gpu
AUGMENT = {"flip": True, "crop": 1, "rotate": 8, "scale": 0.1, "elastic": 4, "noise": 0.02}


@pytest.fixture(autouse=True)
def _gpu():
    with any_gpu():
        yield


@pytest.fixture
def config(tmp_path):
    return tiny.write_config(
        tmp_path, 40, network=tiny.WITH_NORM, augment=AUGMENT, train={"epochs": 2}
    )


def test_fp32_training_follows_the_cpu(cli, config):
    assert_the_gpu_follows_the_cpu(cli, config)


def test_bf16_training_repeats_exactly_streamed_or_not(cli, config):
    cli("train", config, "--device", "cuda", "--output", "resident")
    cli("train", config, "--device", "cuda", "--output", "streamed", "data.stream=true")
    tiny.assert_identical("resident", "streamed")
    cli("train", config, "--device", "cpu", "--output", "cpu")
    gpu, cpu = (cli.json("test", *each) for each in (["resident"], ["cpu", "--device", "cpu"]))
    assert gpu["loss"] == pytest.approx(cpu["loss"], rel=0.05)


@pytest.mark.parametrize("keys", [
    ["train.optimizer=muon", "train.average=0.9"],
    pytest.param(["train.optimizer=adamw", "train.precision=fp16"], marks=pytest.mark.slow),
])  # fmt: skip
def test_updating_weights_early_changes_no_bit(cli, config, keys, monkeypatch):
    cli("train", config, *keys, "--output", "late")
    monkeypatch.setattr("cudacnn.layers.plan.updates.LARGE", 1)
    cli("train", config, *keys, "--output", "early")
    tiny.assert_identical("late", "early")


@pytest.mark.skipif(device_count(), reason="the emulator's card is a Hopper; a real one may not be")
def test_hopper_gets_wgmma_by_default_and_resumes_a_run_of_another_tier(cli, config):
    assert "wgmma" in cli("train", config, "train.epochs=1").stderr.splitlines()[0]
    older = cli("train", config, "train.hopper=false", "train.epochs=1", "--output", "run")
    assert "mma.sync" in older.stderr.splitlines()[0]
    assert "mma.sync" in cli("train", "--resume", "run", "train.epochs=2").stderr.splitlines()[0]
    moved = cli("train", "--resume", "run", "train.epochs=3", "train.hopper=true")
    assert "wgmma" in moved.stderr.splitlines()[0] and "3/3" in moved.stdout + moved.stderr


def test_check_counts_the_default_tier(cli):
    default, wgmma, mma = (
        cli.json("check", "quickstart", "network=cifar10", *keys)["gpu_step"]
        for keys in ([], ["train.hopper=true"], ["train.hopper=false"])
    )
    assert default == wgmma != mma


def test_gradcheck_bench_and_preview(cli, config):
    assert "all 8 gradients agree" in cli("gradcheck", config).stdout
    kernels = cli.json("bench", config, "--repeats", 1)["kernels"]
    assert {"augment", "update"} < {kernel["kernel"] for kernel in kernels}
    assert "preview.png" in cli("preview", config).stdout


@pytest.mark.slow
def test_doctor(cli, monkeypatch):
    """With one recipe, since the emulator needs minutes for them all."""
    monkeypatch.setattr("cudacnn.diagnostics.coverage.recipe_names", lambda: ["lowrank"])
    report = cli("doctor").stdout
    assert "all is well" in report and "fp32" in report
