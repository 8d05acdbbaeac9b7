"""Runs checks as processes of their own, each within a limit, so that a hang costs one row."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

ROOT = Path(__file__).resolve().parents[2]
SKIPPED = 77  # the exit status of a check that lacks an optional tool
POLL_SECONDS = 0.05
REAP_SECONDS = 5  # a process that is stuck inside the driver may outlive SIGKILL

Status = Literal["passed", "failed", "timed out", "skipped", "not run"]
Figures = dict[str, object]


@dataclass(frozen=True)
class Check:
    """`function` is MODULE.NAME within `checks`. `needs` names earlier checks that must pass."""

    name: str
    function: str
    arguments: tuple[object, ...] = ()
    limit: float = 120  # seconds
    needs: tuple[str, ...] = ()


@dataclass(frozen=True)
class Result:
    name: str
    status: Status
    seconds: float = 0.0
    note: str = ""
    figures: Figures = field(default_factory=dict)


class Process:
    """A running check. It leads a process group, which is killed whole when the check ends."""

    def __init__(self, check: Check, work: Path, limit: float) -> None:
        self.check, self._limit, self._started = check, limit, time.monotonic()
        stem = check.name.encode().hex()
        self._output, self._figures = work / f"{stem}.log", work / f"{stem}.json"
        call = json.dumps([check.function, check.arguments, str(self._figures)])
        inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        paths = [ROOT, *(Path(path).absolute() for path in inherited)]
        variables = {
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "PYTHONUNBUFFERED": "1",
            "CUDACNN_CACHE": str(work / "cache"),
            "TMPDIR": str(work),  # a killed check cannot remove its own temporary files
        }
        with self._output.open("wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.acceptance.checks", call],
                cwd=work,
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def is_over(self) -> bool:
        return self._process.poll() is not None or time.monotonic() > self._started + self._limit

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(REAP_SECONDS)

    def finish(self) -> tuple[Result, str]:
        """The result, with any figures that a killed check had reported, and all its output."""
        code, seconds = self._process.poll(), round(time.monotonic() - self._started, 1)
        self.kill()
        statuses: dict[int | None, Status] = {0: "passed", SKIPPED: "skipped", None: "timed out"}
        output = self._output.read_text("utf-8", "replace")
        note = output.strip().rpartition("\n")[2][-300:] if code != 0 else ""
        if code and code < 0:
            note = f"{signal.strsignal(-code)}, after: {note}"
        figures = json.loads(self._figures.read_text()) if self._figures.exists() else {}
        return Result(self.check.name, statuses.get(code, "failed"), seconds, note, figures), output


def run_together(
    checks: Sequence[Check],
    work: Path,
    deadline: float,
    jobs: int,
    report: Callable[[Result, str], None],
) -> None:
    """Runs up to `jobs` at once, none past `deadline`, and reports each as it ends."""
    waiting, running = list(checks), list[Process]()
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                check, left = waiting.pop(0), deadline - time.monotonic()
                if left > 0:
                    running.append(Process(check, work, min(check.limit, left)))
                else:
                    report(Result(check.name, "not run", note="its stage ran out of time"), "")
            for process in [process for process in running if process.is_over()]:
                report(*process.finish())
                running.remove(process)
            time.sleep(POLL_SECONDS)
    finally:
        for process in running:
            process.kill()
