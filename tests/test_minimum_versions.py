"""Installs every dependency at the lower bound that pyproject.toml states, and tests with those."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
TESTS = [
    "tests/data/decode",
    "tests/cli/test_commands.py",
    "tests/cli/test_everyday_use.py::test_half_precision_and_grey_weights_start_a_run",
    "tests/export/test_export.py::test_the_file_crops_and_normalises_as_predict_does",
    "tests/api/test_classifier.py::test_exported_weights_replace_only_their_own_kind",
    "tests/cli/test_test.py",
]
NEEDS_NEWER_WRITER = "packed_samples or unusual_compressed"  # to write their inputs, not to read


@pytest.mark.slow
def test_the_oldest_versions_that_we_allow_work(tmp_path):
    pip = [sys.executable, "-m", "pip"]
    probe = [*pip, "index", "versions", "safetensors", "--retries=0", "--timeout=10"]
    if subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("no package index can be reached")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    pins = [
        requirement.split(",")[0].replace(">=", "==", 1) for requirement in project["dependencies"]
    ]
    assert all("==" in pin for pin in pins)
    options = "--quiet", "--no-compile", "--only-binary=:all:", f"--target={tmp_path}"
    subprocess.run([*pip, "install", *options, *pins], check=True)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, [tmp_path, ROOT])),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # the newer packages' plugins are now hidden
    }
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-k", f"not ({NEEDS_NEWER_WRITER})"]
    subprocess.run([*command, *TESTS], cwd=ROOT, env=environment, check=True)
