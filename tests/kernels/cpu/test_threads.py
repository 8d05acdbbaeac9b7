"""Results do not depend on threads, and back ends work from any thread and after a fork."""

import multiprocessing
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from cudacnn.kernels import host, ops
from cudacnn.kernels.cpu import backend
from cudacnn.kernels.cpu.jit.threads import MOST_RUNS, Pool
from cudacnn.kernels.tensor import Tensor
from tests import tiny
from tests.kernels.convolutions import Layer, random_inputs
from tests.kernels.cpu.running import allocate_nans, backend_for, run_program

# Winograd, im2col with a stride, depthwise, narrow groups and a dense layer, all of many tasks.
NETWORK = [
    {"type": "Conv", "channels": 40, "kernel": 3, "padding": 1},
    {"type": "BatchNorm", "activation": "relu"},
    {"type": "Conv", "channels": 50, "kernel": 3, "padding": 1, "activation": "relu"},
    {"type": "Conv", "channels": 50, "kernel": 3, "padding": 1, "groups": 50},
    {"type": "LayerNorm"},
    {"type": "Conv", "channels": 50, "kernel": 3, "padding": 1, "groups": 25},
    {"type": "Pooling", "size": 3, "stride": 1},
    {"type": "Conv", "channels": 50, "kernel": 3, "stride": 2},
    {"type": "FC", "units": 300, "activation": "relu", "dropout": 0.2},
    {"type": "SoftMax"},
]


@pytest.mark.parametrize("optimizer", ["muon", pytest.param("adamw", marks=pytest.mark.slow)])
def test_training_gives_the_same_bits_on_any_threads_and_in_any_memory(
    cli, tmp_path, monkeypatch, optimizer
):
    train = {"epochs": 2, "batch_size": 50, "optimizer": optimizer, "lr": 1e-3, "clip": 1}
    augment = {"flip": True, "rotate": 8, "elastic": 4, "mixup": 0.4}
    config = tiny.write_config(tmp_path, 150, network=NETWORK, train=train, augment=augment)
    for threads in 1, 2, 5:
        monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
        with threadpool_limits(threads):
            assert f"{threads} thread" in cli("train", config, "--output", threads).stderr
        tiny.assert_identical(Path("1"), Path(str(threads)))
        monkeypatch.setattr(backend, "allocate", allocate_nans)


def convolve(threads=3, by_fft=False):
    layer, grid = Layer(16, 12, 20, 50, 3, padding=1), (1, 14, 14)
    spectra = (Tensor("", ops.spectrum_shape(20 * n, grid), np.dtype("F"), ()) for n in (16, 50))
    fft = ops.FftConv(layer.x, layer.weights, layer.y.like("y"), layer.window, grid, *spectra)
    program = [fft] if by_fft else layer.unfused()
    results = run_program(program, random_inputs(program), backend_for(threads=threads))
    return [result.tobytes() for result in results.values()]


@pytest.mark.parametrize("by_fft", [False, True])
def test_back_ends_run_side_by_side_and_leave_blas_as_it_was(by_fft):
    expected = convolve(1, by_fft)
    with threadpool_limits(2), ThreadPoolExecutor(4) as pool:
        before = threadpool_info()
        assert list(pool.map(convolve, [3] * 8, [by_fft] * 8)) == [expected] * 8
        assert threadpool_info() == before


def test_the_caller_does_all_the_work_where_no_thread_may_start(monkeypatch):
    expected, closed = convolve(), Pool()
    closed.executor.shutdown()
    monkeypatch.setattr("cudacnn.kernels.cpu.jit.threads.pool", lambda: closed)
    assert convolve() == expected


@pytest.fixture
def counting(monkeypatch):
    """A pool, a program that counts its runs in each element of a tensor, and a reader of that."""
    pool, total = Pool(), Tensor("total", (1 << 15,), persistent=True)
    monkeypatch.setattr("cudacnn.kernels.cpu.jit.threads.pool", lambda: pool)
    cpu, ones = backend_for(threads=3), Tensor("ones", total.shape, persistent=True)
    cpu.write(ones, np.ones(ones.shape))
    return pool, *cpu.load([[ops.Merge(total, ones, total)]]), lambda: cpu.read(total)()


def test_threads_follow_many_runs_and_then_sleep_and_let_go_of_them(counting):
    pool, add, read = counting
    add()
    first = weakref.ref(pool._latest)
    for _ in range(3 * MOST_RUNS):
        add()
    pool.executor.shutdown()  # this waits for them
    assert first() is None
    assert (read() == 1 + 3 * MOST_RUNS).all()


def test_ctrl_c_is_raised_only_once_the_run_has_ended(counting, monkeypatch):
    pool, add, read = counting
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pool, "_wake", mock.Mock(side_effect=KeyboardInterrupt))
        add()
    assert (read() == 1).all()
    add()
    assert (read() == 2).all()


def test_python_exits_while_a_daemon_thread_keeps_the_pool_busy():
    program = """
import ctypes, threading
from cudacnn.kernels.cpu.jit.threads import Pool, Run
followed = threading.Semaphore(0)
never_the_last_run = lambda *arguments: followed.release() or 0
Pool().join(Run(*[(ctypes.c_int64 * 2)()] * 2), never_the_last_run)
followed.acquire(), followed.acquire()
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_threads_of_its_own():
    expected = convolve()
    with multiprocessing.get_context("fork").Pool(1) as child:
        assert child.apply_async(convolve).get(60) == expected
        assert child.apply_async(threading.active_count).get(60) > 1


@pytest.mark.parametrize("asked, membership, files, expected", [
    ("", "0::/job", {}, 6),
    ("3,2", "0::/job", {}, 3),
    ("many", "0::/job", {}, 6),
    ("", "0::/job/step", {"job/cpu.max": "150000 100000", "job/step/cpu.max": "max 100000"}, 2),
    ("", "0::/job", {"job/cpu.max": "900000 100000"}, 6),
    ("", "2:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}, 4),
    ("", "2:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 6),
])  # fmt: skip
def test_the_threads_are_as_many_as_the_process_may_keep_busy(
    tmp_path, monkeypatch, asked, membership, files, expected
):
    for name, text in (files | {"own": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(host, "MEMBERSHIPS", tmp_path / "own")
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda process: set(range(6)))
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    assert host.thread_count() == expected
