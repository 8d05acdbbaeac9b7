"""Worker processes give the same results as threads, and never outlive the program."""

import os
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from cudacnn.data import parallel, workers
from cudacnn.data.workers import in_worker, require_room, workers_for
from cudacnn.errors import InputError
from cudacnn.inference.chunks import prepared_chunks
from tests.data.files import load, noise, pixels_of, save_folder, save_photo

UNGUARDED_SCRIPT = """
import os, time
from cudacnn.data import parallel, workers
parallel.core_count = lambda: 2
print("started", flush=True)
with workers.workers_for(10**6):
    while (worker := workers.in_worker(os.getpid)) == os.getpid():
        time.sleep(0.02)
    if (child := os.fork()) == 0:  # which must neither use the workers nor keep them alive
        print(workers.in_worker(os.getpid) == os.getpid(), os.getpid(), worker, flush=True)
    time.sleep(600)
"""


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(scope="module")
def started():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parallel, "core_count", lambda: 2)
        with workers_for(workers.WORTH_STARTING):
            wait_until(lambda: len(workers._pool._free) == 2)
            yield
    workers._pool.stop_if_unused()
    assert not workers._pool._workers


def test_a_few_images_start_no_process(monkeypatch):
    monkeypatch.setattr(workers, "usable_threads", lambda: 8)
    before = psutil.Process().children()
    with workers_for(parallel.decoding_seconds([bytes(50_000)] * 50)):
        assert psutil.Process().children() == before


def test_a_set_is_stored_and_prepared_as_it_is_by_threads(started, tmp_path, monkeypatch):
    folder = save_folder(tmp_path / "photos", {"a": 20, "b": 20})
    (folder / "a/3.png").write_text("not a photo")
    save_photo(folder / "b/grey.png", noise(9, 7))
    monkeypatch.chdir(folder)  # after the workers have started
    paths = sorted(path.relative_to(folder) for path in folder.glob("*/*"))

    def results(cache):
        monkeypatch.setenv("CUDACNN_CACHE", str(tmp_path / cache))
        data = load(folder, size=5)
        model = SimpleNamespace(preprocessing=data.preprocessing, batch_size=4, classes="ab")
        with np.printoptions(threshold=sys.maxsize):
            prepared = repr([*prepared_chunks([model], paths, failures := []), failures])
        return data.fingerprint, data.skipped, pixels_of(data.train).tolist(), prepared

    with monkeypatch.context() as patch:
        for module in "batches", "preparation":  # so that only workers can decode
            patch.setattr(f"cudacnn.data.preprocessing.{module}.decode", None)
        from_workers = results("first")
    monkeypatch.setattr(workers._pool, "_free", [])
    assert from_workers == results("second")


def test_an_error_in_a_worker_is_raised_here(started, tmp_path):
    save_photo(
        save_folder(tmp_path, {"a": 2, "b": 2}) / "b/large.png", np.zeros((2100, 2100), "u1")
    )
    with pytest.raises(InputError, match=r"large\.png is 2100x2100"):
        load(tmp_path)


def pid_with_room(size):
    require_room(size)
    return os.getpid()


def die_unless(pid):
    return pid if os.getpid() == pid else os._exit(1)


def test_what_a_worker_cannot_do_is_done_here(started):
    assert in_worker(pid_with_room, 1) != os.getpid()
    assert in_worker(pid_with_room, 2**60) == os.getpid()
    assert in_worker(die_unless, os.getpid()) == os.getpid()
    assert in_worker(os.getpid) != os.getpid()


def test_workers_serve_an_unguarded_script_and_end_when_it_is_killed(tmp_path):
    (script := tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) as program:
        try:
            assert program.stdout.readline() == "started\n"
            child_works_alone, *pids = program.stdout.readline().split()
            child, worker = (psutil.Process(int(pid)) for pid in pids)
        finally:
            program.kill()
        try:
            wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
        finally:
            child.kill()
    assert child_works_alone == "True"
