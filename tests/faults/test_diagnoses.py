"""Runs that go wrong, and devices that do not work, get a cause and a fix."""

import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from msgspec.structs import replace

from cudacnn.kernels.cuda.runtime import libcuda
from tests import tiny
from tests.emulator import CARD, emulated
from tests.faults.running import command, metrics, progress

EXPLODING = "train.schedule=[{lr: 0.02, epochs: 1}, {lr: 1e30, epochs: 2}]"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)])
@pytest.mark.parametrize("save_every", [300, 1e-9])
def test_nan_stops_the_run_and_leaves_one_to_resume(cli, config, device, save_every):
    arguments = EXPLODING, f"train.save_every={save_every}", "--output", "run", "--device", device
    with emulated():
        message = cli("train", config, *arguments, status=1).stderr.splitlines()[-1]
    assert "learning rate of 1e+30 is probably too high" in message
    assert message.removeprefix("error: ") in Path("run/log.txt").read_text()
    assert all(np.isfinite(array).all() for array in tiny.tensors("run").values())
    good = message.partition("The last good checkpoint is ")[2]
    cli("train", "--resume", good, "train.schedule=constant", "--output", "again")
    assert metrics("again")[-1]["val_accuracy"] > 0.9


def test_nan_in_the_last_update_is_not_saved(cli, config):
    one_step = "train.epochs=1", "train.batch_size=99", "data.validation=0"
    overflowing = "train.lr=1e38", "train.weight_decay=1e38"
    failure = cli("train", config, *one_step, *overflowing, "--output", "run", status=1)
    assert "NaN or infinite" in failure.stderr
    assert not list(Path("run").glob("*.safetensors"))


def test_nan_from_a_layer_names_it(cli, config):
    failure = cli("train", config, "network.dense.activation=log", status=1).stderr
    assert "layer `dense` may take the log" in failure and "good checkpoint" not in failure


@pytest.mark.parametrize("split", ["data.validation=0.2", "data.validation=0"])
def test_a_model_at_chance_is_called_that_and_a_good_one_is_not(cli, config, split):
    dead = "network.dense.bias_init=-100"
    assert "at chance" in cli("train", config, split, dead).stderr
    assert "at chance" not in cli("train", config, split).stderr


@pytest.mark.skipif(libcuda.has_nvidia_driver(), reason="this machine has one")
def test_no_driver(config):
    failure = command("train", config, "--device", "cuda", status=1)
    assert re.search("No NVIDIA driver.*--device cpu", failure.stderr)
    assert not Path("Result").exists()


@pytest.mark.parametrize("device", ["cuda", "auto"])
def test_a_cupy_for_another_cuda(config, device):
    Path("cupy.py").write_text("raise ImportError('libcudart.so.13: cannot open shared object')")
    driver_12 = """
from cudacnn.kernels.cuda.runtime import libcuda
libcuda._query = {'cuDriverGetVersion': 12080, 'cuDeviceGetCount': 1}.get"""
    failure = command("train", config, "--device", device, prelude=driver_12, status=1).stderr
    assert "libcudart.so.13" in failure and 'pip install ".[cuda12]"' in failure


def test_a_gpu_that_is_too_old_or_absent(cli, config):
    with emulated(replace(CARD, capability=61)):
        assert "capability 6.1" in cli("train", config, status=1).stderr
        assert "sees 2 GPU" in cli("train", config, "--device", "cuda:2", status=1).stderr


def test_a_cache_that_cannot_be_written(cli, config):
    tiny.save_photos(Path("photos"), 30, 0)
    with mock.patch.dict("os.environ", CUDACNN_CACHE=str(config / "cache")):  # even root cannot
        done = cli("train", config, "data.path=photos", "data.size=8", "--output", "run")
        cli("test", "run")
    assert "a temporary folder is used" in done.stderr and progress("run").epoch == 3
