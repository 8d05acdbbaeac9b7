"""A plan that will not fit is refused before training, with advice that works."""

import gc
import re
import weakref
from pathlib import Path

import pytest

from cudacnn.kernels import host
from cudacnn.training import session
from cudacnn.training.finishing import finish
from tests import tiny
from tests.emulator import driver, emulated
from tests.faults.running import assert_same_but_for_rounding, command, progress

# A cap of so much more than the libraries take, which differs between machines.
HEADROOM = """
import resource, psutil, cudacnn.cli.train, llvmlite.binding
limit = psutil.Process().memory_info().vms + ({} << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))"""


def cures(refusal):
    found = re.findall(r"train\.(?:batch_size|accumulate)=\d+", refusal.stderr)
    assert len(found) == 2 and not Path("Result").exists()
    return found


def wide(folder, images, channels, units=12):
    conv, pool, dense, head = tiny.NETWORK
    network = [conv | {"channels": channels}, pool | {"global": True}, dense | {"units": units}]
    train = {"epochs": 1, "batch_size": images}
    return tiny.write_config(folder, images, network=[*network, head], train=train)


@pytest.mark.parametrize("cure", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_the_advice_fits_under_a_real_limit(cli, tmp_path, cure):
    arguments, cap = ("train", wide(tmp_path, 1000, 4096), "--device", "cpu"), HEADROOM.format(500)
    advice = cures(command(*arguments, prelude=cap, status=2))[cure]
    command(*arguments, advice, prelude=cap)


def test_trainings_memory_is_freed_before_calibration(cli, tmp_path, monkeypatch):
    engines, alive, load = weakref.WeakSet(), [], session._load_engine
    monkeypatch.setattr(session, "_load_engine", lambda *a: engines.add(new := load(*a)) or new)
    monkeypatch.setattr(session, "finish", lambda *a: alive.append(len(engines)) or finish(*a))
    gc.disable()
    try:
        cli("train", tiny.write_config(tmp_path), "--device", "cpu")
    finally:
        gc.enable()
    assert alive == [0]


def test_the_copies_that_saving_takes_are_counted(cli, tmp_path):
    config = wide(tmp_path, 20, 4096, units=4096)  # 134 MB to save
    refusal = command("train", config, "--device", "cpu", prelude=HEADROOM.format(600), status=2)
    assert "no batch size fits" in refusal.stderr and not Path("Result").exists()


@pytest.mark.parametrize("cure", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_the_advice_fits_on_the_emulated_gpu(cli, tmp_path, monkeypatch, cure):
    config = wide(tmp_path, 100, 128)
    monkeypatch.setattr(driver, "MEMORY_BYTES", 1 << 20)
    with emulated():
        cli("train", config, cures(cli("train", config, status=2))[cure])
    assert progress("Result/tiny").epoch == 1


def test_a_tensor_past_32_bit_indices_is_refused(cli, tmp_path, monkeypatch):
    config = wide(tmp_path, 1000, 65536)
    monkeypatch.setattr(driver, "MEMORY_BYTES", 1 << 40)
    with emulated():
        refusal = cli("train", config, status=2)
    assert "index fewer than 2,147,483,648" in refusal.stderr
    assert int(cures(refusal)[0].partition("=")[2]) * 8 * 6 * 65536 < 2**31


@pytest.mark.parametrize("membership, files", [
    ("0::/job/step", {"job/memory.max": 2**20, "job/step/memory.max": "max"}),
    ("5:cpu:/\n4:memory:/job", {"memory/job/memory.limit_in_bytes": 2**20}),
])  # fmt: skip
def test_a_cgroup_limit_counts(cli, config, tmp_path, monkeypatch, membership, files):
    for name, text in (files | {"own": membership}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{text}\n")
    monkeypatch.setattr(host, "MEMBERSHIPS", tmp_path / "own")
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    assert "0 B is free" in cli("train", config, "--device", "cpu", status=2).stderr


@pytest.mark.parametrize("passes", [2, 3, 20])
def test_accumulation_equals_the_whole_batch(cli, tmp_path, passes):
    train = {"clip": 0.5, "average": 0.9, "weight_decay": 0.01, "precision": "fp32"}
    config = tiny.write_config(tmp_path, train=train, augment={"mixup": 0.4, "flip": True})
    cli("train", config, "--output", "whole")
    cli("train", config, f"train.accumulate={passes}", "--output", "parts")
    assert_same_but_for_rounding("parts", "whole")
