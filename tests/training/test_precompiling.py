"""A GPU's kernels are compiled while slow data loads, for the shapes that it is going to have."""

import shutil
import threading
from unittest import mock

import pytest

from benchmarks.counts.cards import CARDS, IdleDriver
from cudacnn.config import load_config
from cudacnn.data import inventory
from cudacnn.data.download import QUICKSTART
from cudacnn.errors import InputError
from cudacnn.kernels.cuda.runtime import compiler
from cudacnn.kernels.cuda.runtime.backend import CudaBackend
from cudacnn.training import precompiling, preparation
from cudacnn.training.step.planning import plan_engine
from tests import tiny

PATIENCE = 60  # seconds, only so that a failure does not hang


@pytest.fixture
def gpu(monkeypatch):
    """Runs nothing, records the variants that it compiles, and says when it has precompiled."""
    backend = CudaBackend(IdleDriver(CARDS["h100"]), "mma")
    backend.driver.load, backend.precompiled = mock.Mock(), threading.Event()

    def precompile(*arguments):
        CudaBackend.precompile(backend, *arguments)
        backend.precompiled.set()

    backend.precompile = precompile
    monkeypatch.setattr(preparation, "open_device", lambda *arguments: backend)
    monkeypatch.setattr(precompiling, "DELAY_SECONDS", 0)
    return backend


def hold_up(monkeypatch, name, event, work=None):
    """That step of loading the data waits for the event."""
    work = work or getattr(inventory, name)

    def held_up(*arguments):
        assert event.wait(PATIENCE)
        return work(*arguments)

    monkeypatch.setattr(inventory, name, held_up)


def compiled_early_and_late(config, gpu):
    run = preparation.prepare_run(config, "cuda", None)
    early = gpu.driver.load.call_count
    gpu.load(plan_engine(config, run.dataset, gpu).programs)
    return early, gpu.driver.load.call_count - early


@pytest.mark.parametrize(
    "data",
    [
        {},
        {"path": "photos"},
        {"path": "photos", "size": [12, 10], "channels": 1},
        {"path": "photos", "validation": 0, "folds": 3, "fold": 2},
    ],
)
def test_nothing_is_left_to_compile_after_decoding(gpu, data, tmp_path, monkeypatch):
    tiny.save_photos(tmp_path / "photos", 90, 0)
    hold_up(monkeypatch, "store_as_trained", gpu.precompiled)
    early, late = compiled_early_and_late(load_config(tiny.write_config(tmp_path, data=data)), gpu)
    assert early > 0 and late == 0


def test_nothing_is_left_to_compile_after_a_download(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDACNN_CACHE", str(tmp_path))
    digits = shutil.copy(QUICKSTART, tmp_path / "digits.npz")  # of MNIST's shape
    hold_up(monkeypatch, "fetch", gpu.precompiled, lambda name: digits)
    early, late = compiled_early_and_late(load_config("mnist", ["data.validation=0"]), gpu)
    assert early > 0 and late == 0


def test_data_that_loads_quickly_is_not_planned_twice(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(precompiling, "DELAY_SECONDS", PATIENCE)
    early, late = compiled_early_and_late(load_config(tiny.write_config(tmp_path)), gpu)
    assert early == 0 and late > 0


def test_a_guess_that_fails_does_not_fail_the_run(gpu, tmp_path, monkeypatch):
    guessed = threading.Event()

    def guess(*arguments):
        guessed.set()
        raise InputError("the first photo is damaged")

    monkeypatch.setattr(precompiling, "dataset_like", guess)
    hold_up(monkeypatch, "store_as_trained", guessed)
    early, late = compiled_early_and_late(load_config(tiny.write_config(tmp_path)), gpu)
    assert early == 0 and late > 0


def test_bad_data_is_refused_without_compiling_the_rest(gpu, tmp_path, monkeypatch):
    compiling = threading.Event()

    def precompile(programs, stop):
        gpu.driver.load.side_effect = lambda variant: (compiling.set(), stop.wait(PATIENCE))
        CudaBackend.precompile(gpu, programs, stop)

    gpu.precompile = precompile
    monkeypatch.setattr(compiler, "core_count", lambda: 1)
    hold_up(monkeypatch, "store_as_trained", compiling, mock.Mock(side_effect=InputError("bad")))
    threads = threading.active_count()
    with pytest.raises(InputError, match="bad"):
        preparation.prepare_run(load_config(tiny.write_config(tmp_path)), "cuda", None)
    assert gpu.driver.load.call_count == 1
    assert threading.active_count() == threads
