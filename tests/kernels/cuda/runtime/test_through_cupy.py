"""The real CuPy, NVRTC and driver.py, in subprocesses whose GPU is the stand-in."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.counts.cards import CARDS
from cudacnn.config import recipe_names
from tests import tiny
from tests.emulator import build, emulated, standin
from tests.faults.running import command, finished, started

pytest.importorskip("cupy", minversion="14.3", reason="the stand-in cannot serve an older CuPy")
HERE = Path(__file__).parent
LINEAR = "network=[{type: SoftMax}]"  # few kernels to compile
MMA = "train.hopper=false"


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tiny.write_config(tmp_path, 40, train={"epochs": 1})


def dry(**settings):
    return standin.environment(dry=True, **settings)


def through_cupy(*arguments):
    words = [sys.executable, "-m", "tests.emulator", "--through-cupy", *map(str, arguments)]
    done = subprocess.run(words, cwd=HERE.parents[3], capture_output=True, text=True, timeout=7200)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_the_back_end_works_without_deprecated_calls():
    files = HERE / "test_cuda_backend.py", HERE / "standin_cases.py"
    options = "-q", "-Werror::DeprecationWarning", "-pno:cacheprovider", "-knot pytorch"
    assert "skipped" not in through_cupy("--module", "pytest", *options, *files).stdout


@pytest.mark.parametrize("overrides", [[LINEAR], pytest.param([], marks=pytest.mark.slow)])
def test_training_gives_the_same_bits_as_on_the_emulated_driver(cli, config, tmp_path, overrides):
    done = through_cupy("train", config, *overrides, "--output", tmp_path / "real")
    assert "device: cuda:0, stand-in H100" in done.stderr
    with emulated(CARDS["h100"]):
        cli("train", config, *overrides, "--output", "emulated")
    tiny.assert_identical(Path("real"), Path("emulated"))


@pytest.mark.slow
def test_two_ranks_train_through_nccl(cli, config):
    words = "train", config, LINEAR, "train.precision=fp32"
    command(*words, "--output", "two", ranks=2, env=standin.environment(gpus=2))
    cli(*words, "--device", "cpu", "--output", "one")
    tiny.assert_close(Path("two"), Path("one"), 1e-4)


@pytest.mark.parametrize("card, overrides, recipes", [
    ("t4", [], ["mnist"]),
    *(pytest.param(card, overrides, recipe_names(), marks=pytest.mark.slow) for card, overrides in [
        ("t4", []), ("3060", []), ("h100", []), ("h100", ["--set", MMA]), ("5090", []),
    ]),
])  # fmt: skip
def test_every_launch_of_a_recipe_fits_its_cubin(card, overrides, recipes, monkeypatch):
    monkeypatch.setenv("CUDACNN_CACHE", str(build.CACHE))  # later runs compile only what changed
    module = "--module", "tests.emulator.standin.recipes"
    done = through_cupy("--dry", "--gib", 80, "--card", card, *module, *recipes, *overrides)
    launches = {line.split(":")[0]: int(line.split()[1]) for line in done.stdout.splitlines()}
    assert list(launches) == recipes and min(launches.values()) > 10


def test_a_driver_that_fails_to_start_does_not_mean_the_cpu(config):
    failure = command("train", config, env=dry(fail="cuInit:*:803"), status=1).stderr
    assert "does not start: CUDA_ERROR_SYSTEM_DRIVER_MISMATCH" in failure


def test_a_driver_without_a_gpu_means_the_cpu(config):
    assert "device: cpu" in command("check", config, env=dry(gpus=0)).stdout


def test_an_nvrtc_newer_than_the_driver_is_named(config):
    failure = command("train", config, env=dry(cuda=12080), status=1).stderr
    assert "NVRTC 13 is installed, and a CUDA 12 driver" in failure
    assert 'nvidia-cuda-nvrtc`, then run `pip install ".[cuda12]"`' in failure


def test_a_faulting_kernel_ends_the_run_with_one_message(config):
    env = dry(fail="cudaEventQuery:20:700")
    failure = command("train", config, LINEAR, "train.epochs=9", env=env, status=1).stderr
    assert "cudaErrorIllegalAddress" in failure.splitlines()[-1]


def test_sigterm_ends_a_run_whose_kernel_hangs(config):
    prelude = "from cudacnn.kernels import stopping; stopping.GRACE_SECONDS = 0.1\n"
    prelude += signal_when_hung("SIGTERM")
    with started("train", config, LINEAR, prelude=prelude, env=dry(hang="loss")) as run:
        run.wait(120)
        assert "A kernel has probably hung" in finished(run, 1).stderr


def test_ctrl_c_ends_any_other_command_at_once(config):
    prelude = signal_when_hung("SIGINT")
    with started("bench", config, LINEAR, prelude=prelude, env=dry(hang="loss")) as run:
        run.wait(120)
        finished(run, 128 + signal.SIGINT)


def signal_when_hung(name):
    return f"""
import os, signal, threading, time
from tests.emulator.standin.install import install
def send():
    while not install().hung.value:
        time.sleep(0.01)
    time.sleep(0.5)
    os.kill(os.getpid(), signal.{name})
threading.Thread(target=send, daemon=True).start()"""


@pytest.mark.slow
def test_every_run_of_a_sweep_gets_the_whole_gpu(config):
    wide = "network=[{type: FC, units: 4096}, {type: SoftMax}]"  # needs about 15 MB
    words = "sweep", config, wide, "train.seed=1,2", "report=true"  # reports leave cycles
    command(*words, prelude="import gc; gc.disable()", env=dry(gib=0.024))


def test_more_ranks_than_gpus_are_refused(config):
    failure = command("train", config, ranks=2, env=dry(), status=2).stderr
    assert failure.count("ranks 0 and 1 would share one GPU") == 1
