"""Runs the real command in a subprocess, and compares what runs leave behind."""

import contextlib
import os
import shlex
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from cudacnn.runs.checkpoint import read_checkpoint
from tests import tiny
from tests.faults import traps

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[2]
LOOPBACK = {"UCX_NET_DEVICES": "lo", "FI_TCP_IFACE": "lo"}
HUNG_SECONDS = 600
needs_mpi = pytest.mark.skipif(not (BIN / "mpiexec").exists(), reason="needs the dev extra")
EMULATED = """import atexit, tests.emulator
(gpu := tests.emulator.emulated()).__enter__()
atexit.register(gpu.__exit__, None, None, None)"""


@contextlib.contextmanager
def started(*arguments, prelude="", ranks=1, env=None, mpiexec=(BIN / "mpiexec",)):
    """`prelude` is Python that runs first, with the names of `traps`. None in `env` unsets."""
    code = f"from tests.faults.traps import *\n{prelude}\nimport cudacnn.__main__"
    launcher = [*mpiexec, "-n", ranks] if ranks > 1 else []
    words = [str(word) for word in (*launcher, sys.executable, "-c", code, *arguments)]
    variables = os.environ | LOOPBACK | {"PYTHONPATH": str(ROOT)} | (env or {})
    with subprocess.Popen(
        words,
        env={name: value for name, value in variables.items() if value is not None},
        text=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
                process.kill()


def finished(process, status):
    """With no `status`, any failure will do."""
    out, err = process.communicate(timeout=HUNG_SECONDS)
    assert process.returncode if status is None else process.returncode == status, err
    assert status is None or "Traceback" not in err, err
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def command(*arguments, status=0, **options):
    with started(*arguments, **options) as process:
        return finished(process, status)


def await_line(process, start):
    assert any(line.startswith(start) for line in process.stderr), f"it never said `{start}`"


def capped(resource, limit):
    """A prelude that does what `ulimit` does."""
    return f"import resource; resource.setrlimit(resource.RLIMIT_{resource}, ({limit}, {limit}))"


def stop_at(cli, step, *arguments):
    """Runs a command in this process, and presses Ctrl-C at that step."""
    with ctrl_c_at(step):
        return cli(*arguments, status=130)


@contextlib.contextmanager
def ctrl_c_at(step):
    single_steps, interrupt = traps.at_step(step, traps.send("SIGINT"))
    with single_steps, interrupt:
        yield


def advised(result):
    """The words of the command that a stopped run printed."""
    return shlex.split(result.stderr.partition("To go on: ")[2].splitlines()[0])


def progress(run, name="last"):
    return read_checkpoint(Path(run) / f"{name}.safetensors").record.progress


def metrics(run):
    """The rows of metrics.csv, without their timings."""
    rows = tiny.csv_rows(Path(run, "metrics.csv"))
    return [{k: float(v) for k, v in row.items() if v and "seconds" not in k} for row in rows]


def assert_same_run(run, other):
    assert metrics(run) == metrics(other)
    assert outcome(run) == outcome(other)


def assert_same_but_for_rounding(run, other):
    tiny.assert_close(run, other, 1e-4)
    for ours, theirs in zip(metrics(run), metrics(other), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)


def outcome(run):
    return {
        (path.name, name): array.tobytes()
        for path in Path(run).glob("*.safetensors")
        for name, array in read_checkpoint(path).arrays.items()
    }


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}
