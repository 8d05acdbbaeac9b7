"""A command starts a GPU's driver early, and imports nothing slow that it does not need."""

import importlib.util
import json
import subprocess
import sys

import pytest

from tests import tiny
from tests.emulator import standin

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
    pytest.importorskip("cupy", minversion="14.3", reason="the stand-in cannot serve an older CuPy")
    config = tiny.write_config(folder, 40, train={"epochs": 1})
    words = "train", config, "network=[{type: SoftMax}]", "report=false", *options
    output = subprocess.check_output(
        [sys.executable, "-c", COMMAND, *map(str, words)],
        cwd=folder,
        env=standin.environment(dry=True),
        timeout=300,
    )
    return json.loads(output.splitlines()[-1]).values()


def assert_absent(modules, *names):
    """One of ours that has been renamed would be absent too, so they must exist."""
    assert all(importlib.util.find_spec(name) for name in names if name.startswith("cudacnn"))
    assert not set(names) & set(modules)


def test_a_run_on_a_gpu_creates_its_context_early_and_skips_slow_imports(tmp_path):
    modules, calls = modules_and_calls(tmp_path)
    assert calls["cuDevicePrimaryCtxRetain"] == 1 and "cupy" in modules
    assert_absent(modules, "ml_dtypes", "cudacnn.kernels.cpu", "cv2")
    assert_absent(modules, "cudacnn.data.preprocessing.photos", "cudacnn.data.held_out")


def test_a_run_on_the_cpu_leaves_the_gpu_alone(tmp_path):
    modules, calls = modules_and_calls(tmp_path, "--device", "cpu")
    assert not calls and "cupy" not in modules


def imported_with(*modules):
    script = f"import sys, {', '.join(modules)}; print(*sys.modules)"
    return subprocess.check_output([sys.executable, "-c", script], text=True).split()


def test_the_driver_starts_before_numpy_is_imported():
    assert "numpy" not in imported_with("cudacnn.cli.main", "cudacnn.system.devices")


def test_predict_starts_without_the_modules_for_training():
    modules = imported_with("cudacnn.cli.predict")
    assert_absent(modules, "numpy.random", "cudacnn.data.load", "cudacnn.training")


def test_training_loads_no_heavy_library(tmp_path):
    script = "import sys, cudacnn; cudacnn.train(sys.argv[1], device='cpu'); print(*sys.modules)"
    command = [sys.executable, "-c", script, tiny.write_config(tmp_path)]
    modules = subprocess.check_output(command, cwd=tmp_path, text=True).split()
    assert "numpy" in modules
    assert_absent(modules, "cupy", "cv2", "huggingface_hub", "jinja2", "ml_dtypes", "mpi4py")
    assert_absent(modules, "onnx", "pooch", "torch")


def test_a_worker_decodes_photos_without_importing_the_layers_or_pydantic():
    modules = imported_with("cudacnn.data.workers", "cudacnn.data.preprocessing.batches")
    assert "cudacnn.data.decode" in modules and not {"cudacnn.layers", "pydantic"} & set(modules)
