"""A command on a GPU starts the driver early, and imports nothing slow that it does not need."""

import json
import subprocess
import sys

import pytest

from tests import tiny
from tests.emulator import standin

pytest.importorskip("cupy", minversion="14.3", reason="the stand-in cannot serve an older CuPy")
pytestmark = pytest.mark.uses_gpu

COMMAND = """
import json, sys
from cudacnn.cli.process import run
from tests.emulator.standin.install import install
assert run() == 0
print(json.dumps({"modules": list(sys.modules), "calls": install().calls}))
import ml_dtypes  # it was hidden only from CuPy
"""


def modules_and_calls(folder, *options):
    config = tiny.write_config(folder, 40, train={"epochs": 1})
    words = "train", config, "network=[{type: SoftMax}]", "report=false", *options
    output = subprocess.check_output(
        [sys.executable, "-c", COMMAND, *map(str, words)],
        cwd=folder,
        env=standin.environment(dry=True),
        timeout=300,
    )
    return json.loads(output.splitlines()[-1]).values()


def test_a_run_on_a_gpu_creates_its_context_early_and_skips_slow_imports(tmp_path):
    modules, calls = modules_and_calls(tmp_path)
    assert calls["cuDevicePrimaryCtxRetain"] == 1 and "cupy" in modules
    assert not {"ml_dtypes", "cudacnn.kernels.cpu", "cv2"} & set(modules)
    assert not {"cudacnn.data.preprocessing.photos", "cudacnn.data.held_out"} & set(modules)


def test_a_run_on_the_cpu_leaves_the_gpu_alone(tmp_path):
    modules, calls = modules_and_calls(tmp_path, "--device", "cpu")
    assert not calls and "cupy" not in modules


def imported_with(*modules):
    script = f"import sys, {', '.join(modules)}; print(*sys.modules)"
    return subprocess.check_output([sys.executable, "-c", script], text=True).split()


def test_the_driver_starts_before_numpy_is_imported():
    assert "numpy" not in imported_with("cudacnn.cli.main", "cudacnn.system.devices")


def test_predict_starts_without_the_modules_for_training():
    unneeded = {"numpy.random", "cudacnn.data.load", "cudacnn.training"}
    assert not unneeded & set(imported_with("cudacnn.cli.predict"))


def test_a_worker_decodes_photos_without_importing_the_layers_or_pydantic():
    modules = imported_with("cudacnn.data.workers", "cudacnn.data.preprocessing.batches")
    assert "cudacnn.data.decode" in modules and not {"cudacnn.layers", "pydantic"} & set(modules)
