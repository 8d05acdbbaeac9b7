"""The acceptance script, over the stand-in for CUDA. No figure here is a GPU's."""

import json
import math
import os
import subprocess
import sys
import time
from typing import get_args

import psutil
import pytest

from benchmarks.acceptance import results, runner, stages
from benchmarks.acceptance.checks import convolutions, steps
from benchmarks.acceptance.runner import ROOT, Check, Result
from benchmarks.counts.profiles import load_profiles
from benchmarks.workloads import WORKLOADS
from cudacnn.kernels.cuda.launch import Tier
from cudacnn.kernels.ops import multiply_flops
from tests import tiny
from tests.emulator import standin

pytestmark = pytest.mark.uses_gpu  # so that the stand-in's GPU is not hidden
SANITIZER = '#!/bin/sh\necho "========= {report}"\nexit {status}\n'


@pytest.fixture
def accept(tmp_path):
    pytest.importorskip("cupy")

    def run(*words, status, variables=None, **settings):
        command = [sys.executable, "-m", "benchmarks.acceptance", "--out", tmp_path / "out", *words]
        environment = standin.environment(**settings) | (variables or {})
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        record = json.loads((tmp_path / "out/acceptance.json").read_text())
        assert record["finished"] and record["passed"] == (status == 0)
        assert (tmp_path / "out/acceptance.md").read_text("utf-8") in done.stdout
        return {check["name"]: check for check in record["checks"]}

    return run


def run_alone(check, folder):
    rows = []
    runner.run_together([check], folder, math.inf, 1, lambda row, output: rows.append(row))
    return rows[0]


def statuses(checks):
    return {name: check["status"] for name, check in checks.items() if name != "machine"}


def on_path(folder, report, status):
    (program := folder / "compute-sanitizer").write_text(SANITIZER.format_map(locals()))
    program.chmod(0o755)
    return {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}


@pytest.mark.slow
def test_the_correctness_stage(accept, tmp_path):
    config = tiny.write_config(tmp_path, train={"epochs": 8})
    checks = accept(
        "correctness", "--config", config, "--only", "train|CPU|vote|resume|NCCL", status=0
    )
    assert list(statuses(checks).values()) == ["passed"] * 6
    assert checks["machine"]["figures"]["tiers"] == list(get_args(Tier))
    assert checks["accuracy beside the CPU"]["figures"]["gpu_accuracy"] > 0.9


@pytest.mark.slow
def test_kernels_that_compute_nothing_fail(accept, tmp_path):
    config = tiny.write_config(tmp_path)
    checks = accept("--config", config, "--only", "CPU|size mnist", status=1, dry=True)
    failed = {"accuracy beside the CPU": "failed", "full-size mnist": "failed"}
    assert statuses(checks) == {"train": "passed", **failed}
    assert "from fp32" in checks["full-size mnist"]["note"]


@pytest.mark.slow
def test_a_hang_costs_its_row_and_later_stages_run(accept, tmp_path):
    words = "--config", tiny.write_config(tmp_path), "--only", "resume|memcheck plain"
    variables = on_path(tmp_path, "ERROR SUMMARY: 0 errors", 0)
    checks = accept(*words, "--stage-seconds=15", status=1, variables=variables, hang="next_batch")
    expected = {"train": "timed out", "resume": "not run", "memcheck plain": "passed"}
    assert statuses(checks) == expected


@pytest.mark.slow
def test_steps_are_timed_and_a_missing_peer_is_skipped(accept, tmp_path):
    import torch

    if torch.version.cuda:
        pytest.skip("a CUDA build of PyTorch would try to use the stand-in")
    checks = accept("steps", "--only", "mnist (mma|PyTorch)", status=0, dry=True)
    assert list(statuses(checks).values()) == ["passed", "skipped"]
    [profile] = load_profiles(tmp_path / "out/profiles")
    assert (profile.network, profile.tier) == ("mnist", "mma")
    assert profile.ms == checks["step mnist mma"]["figures"]["ms"] > 0
    assert profile.launches[-1].kernel == "update" and all(each.us > 0 for each in profile.launches)


@pytest.mark.slow
def test_convolutions_and_recipes_are_timed(tmp_path, monkeypatch):
    pytest.importorskip("cupy")
    monkeypatch.setattr(os, "environ", standin.environment(dry=True))
    timed = run_alone(Check("a", "convolutions.ours", (["mnist"], "mma")), tmp_path)
    assert timed.status == "passed"
    assert set(timed.figures) == set(map(str, convolutions.planned("mnist").values()))

    recipe = str(tiny.write_config(tmp_path)), str(tmp_path / "tiny.npz"), 2, 0.9
    trained = run_alone(Check("b", "training.recipe", recipe), tmp_path)
    assert trained.status == "failed" and "under 90%" in trained.note  # no kernel has run
    assert {"cold_seconds", "warm_seconds"} < set(trained.figures)


@pytest.mark.parametrize(
    ("report", "exit_status", "expected"),
    [
        ("ERROR SUMMARY: 2 errors", 1, "failed"),
        ("Error: Device not supported.", 1, "skipped"),
        ("No attachable process found", 0, "failed"),
    ],
)
def test_the_sanitizers_verdict(tmp_path, monkeypatch, report, exit_status, expected):
    monkeypatch.setenv("PATH", on_path(tmp_path, report, exit_status)["PATH"])
    [[check, *_]] = stages.sanitizer(stages.Setting(["mma"], "", None))
    assert run_alone(check, tmp_path).status == expected


def test_every_tier_can_be_timed():
    assert set(steps.OVERRIDES) == set(get_args(Tier))


def test_a_check_is_killed_with_its_children_and_the_rest_are_listed(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", on_path(tmp_path, "", 0)["PATH"])
    (tmp_path / "compute-sanitizer").write_text("#!/bin/sh\nsleep 600 &\nprintf $!\nwait\n")
    [checks], rows = stages.sanitizer(stages.Setting(["mma"], "", None)), []
    deadline = time.monotonic() + 5
    runner.run_together(checks[:2], tmp_path, deadline, 1, lambda row, output: rows.append(row))
    assert [row.status for row in rows] == ["timed out", "not run"]
    child = int(rows[0].note)  # the unfinished last line, which is how doctor names a hung kernel
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_without_any_dependency_it_still_reports(tmp_path):
    command = [sys.executable, "-S", "-m", "benchmarks.acceptance", "--out", tmp_path]
    (shadow := tmp_path / "numpy.py").write_text("raise ModuleNotFoundError('no NumPy here')")
    variables = os.environ | {"PYTHONPATH": str(shadow.parent)}
    assert subprocess.run(command, cwd=ROOT, env=variables, capture_output=True).returncode == 1
    [machine] = json.loads((tmp_path / "acceptance.json").read_text())["checks"]
    assert machine["status"] == "failed" and "no NumPy here" in machine["note"]


def test_the_tables_put_the_worst_first_and_need_every_mode(tmp_path):
    table = results.Results(tmp_path)
    for name, figures in {
        "machine": {"card": "a card", "driver": "1.2"},
        "step mnist mma": {"ms": 2.0},
        "step mnist PyTorch": {"eager_ms": 9.0, "graph_ms": 3.0},
        "step nin mma": {"ms": 2.0},
        "step nin PyTorch": {"eager_ms": 9.0, "graph_ms": 3.0, "compiled_ms": 5.0},
        "convolutions mma": {"quick": 1.0, "slow": 8.0},
        "convolutions cuDNN": {"quick": 2.0, "slow": 4.0},
    }.items():
        table.add(Result(name, "passed", figures=figures))
    text = (tmp_path / "acceptance.md").read_text("utf-8")
    assert text.startswith("**Unfinished** on a card, driver 1.2")
    assert "| mnist | mma | 2 | 9 | 3 | - | - |\n| nin | mma | 2 | 9 | 3 | 5 | 1.5 |" in text
    assert "| slow | mma | 8 | 4 | 0.5 |\n| quick | mma | 1 | 2 | 2 |" in text


def pytorchs_convolutions(workload):
    """The layers that multiply at more than one pixel. ConvNeXt writes some of them as Linear."""
    import torch

    found = []

    def note(layer, inputs, y):
        if isinstance(layer, torch.nn.Conv2d) and y.shape[2:] != (1, 1):
            window = layer.kernel_size, layer.stride, layer.padding
            found.append((layer.in_channels, layer.out_channels, *window))
        elif isinstance(layer, torch.nn.Linear) and y.ndim == 4:
            found.append((layer.in_features, layer.out_features, (1, 1), (1, 1), (0, 0)))

    with torch.device("meta"), torch.nn.modules.module.register_module_forward_hook(note):
        workload.in_torch()(torch.empty(2, workload.channels, workload.side, workload.side))
    return found


@pytest.mark.parametrize("network", stages.NETWORKS)
def test_cudnn_is_given_the_same_arithmetic(network):
    import torch

    workload = WORKLOADS[network]
    found = convolutions.planned(network)
    forward = [layer for layer in found.values() if layer.direction == "fprop"]
    ours = [(f.inputs, f.outputs, f.kernel, f.stride, f.padding) for f in forward]
    assert sorted(ours) == sorted(pytorchs_convolutions(workload))
    for op, layer in found.items():
        y = convolutions.in_pytorch(layer._replace(direction="fprop"), "meta", torch.float32)()
        group_inputs = layer.inputs // layer.groups
        assert 2 * y.numel() * group_inputs * math.prod(layer.kernel) == multiply_flops(op)
        sizes = {"fprop": layer.outputs, "dgrad": layer.inputs, "wgrad": group_inputs}
        result = convolutions.in_pytorch(layer, "meta", torch.float32)()
        assert result.shape[1] == sizes[layer.direction]
