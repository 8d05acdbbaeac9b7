"""The cache of machine code, and who loads the compiler."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from cudacnn.kernels.cpu.jit.compiler import CACHE_FOLDER
from tests import tiny

ROOT = Path(__file__).parents[4]
# Prints a kernel's result, and how many functions it had to compile.
SCRIPT = """
import sys, numpy as np
from unittest import mock
from cudacnn.kernels import ops
from cudacnn.kernels.cpu import CpuBackend, functions
from cudacnn.kernels.cpu.jit import compiler
from cudacnn.kernels.tensor import Tensor, constant

functions.TANH_HEIGHT = float(sys.argv[1])
x, y, backend = constant("x", np.full(3, 99.0)), Tensor("y", (3,), persistent=True), CpuBackend()
with mock.patch.object(compiler, "optimized", wraps=compiler.optimized) as optimized:
    backend.load([[ops.Pointwise(x, y, function=ops.Function("scaled_tanh"))]])[0]()
print(round(backend.read(y)()[0]), optimized.call_count)
"""


def start(cache, height=2):
    words, variables = [sys.executable, "-c", SCRIPT, str(height)], {"CUDACNN_CACHE": str(cache)}
    return subprocess.Popen(words, stdout=subprocess.PIPE, env=os.environ | variables, cwd=ROOT)


def result(process):
    return tuple(map(int, process.communicate(timeout=120)[0].split()))


def test_code_is_shared_among_processes_and_is_never_stale_or_damaged(tmp_path):
    assert [result(process)[0] for process in [start(tmp_path) for _ in range(3)]] == [2, 2, 2]
    entries = list((tmp_path / CACHE_FOLDER).iterdir())
    assert len(entries) == 2  # the kernel, and the threads' loop
    assert result(start(tmp_path)) == (2, 0)
    assert result(start(tmp_path, height=3)) == (3, 1)  # as if a function's source had changed
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:-9])
    assert result(start(tmp_path)) == (2, 2)


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path):
    (tmp_path / "file").touch()  # even root cannot make a folder inside it
    assert result(start(tmp_path / "file" / "cache")) == (2, 2)


@pytest.mark.parametrize(
    "commands, loads",
    [
        ([["--help"], ["train", "--help"]], False),
        ([["check", "tiny.yaml", "--device=cpu"]], True),
        pytest.param(
            [["check", "tiny.yaml"], ["train", "tiny.yaml", "report=true"], ["test"]],
            False,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_only_work_on_the_cpu_loads_llvm(tmp_path, commands, loads):
    tiny.write_config(tmp_path, 40, train={"epochs": 1, "lr": 1e-6})
    script = f"""
import contextlib, sys
from cudacnn.cli.main import main
from tests.emulator import emulated
for words in {commands}:
    with emulated(), contextlib.suppress(SystemExit):
        assert main(words) == 0
print("llvmlite" in sys.modules)
"""
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=variables)
    assert output.split()[-1].decode() == str(loads)
