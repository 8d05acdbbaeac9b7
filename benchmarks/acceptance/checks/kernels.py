"""The kernels against their references, plainly and under compute-sanitizer."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from subprocess import PIPE, STDOUT
from xml.etree import ElementTree

from benchmarks.acceptance.checks import Failed, Skipped
from benchmarks.acceptance.runner import ROOT, Figures

GPU_TESTS = ("tests/kernels/cuda", "tests/layers", "tests/training/test_on_cuda.py")
GPU_KEYWORDS = "cuda or captured or bf16"  # the last two choose among tests/layers
ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # for checks that run side by side


def doctor(tier: str) -> Iterator[Figures]:
    yield {"checks": _checks_passed(*_run_doctor(tier))}


def sanitize(tool: str, tier: str) -> Iterator[Figures]:
    folders = os.environ.get("PATH", ""), f"{os.environ.get('CUDA_PATH', '/usr/local/cuda')}/bin"
    if not (program := shutil.which("compute-sanitizer", path=os.pathsep.join(folders))):
        raise Skipped("compute-sanitizer is not installed")
    under = [program, "--tool", tool, "--error-exitcode", "1", "--print-limit", "20"]
    # By default it waits only 10 s for the first CUDA call, and Python's imports come before that.
    under += ["--launch-timeout", "120"]
    # Libraries probe the driver with calls that may fail. Ours raise an error when they do.
    under += ["--report-api-errors", "no"] if tool == "memcheck" else []
    status, output = _run_doctor(tier, under)
    if "Device not supported" in output:
        raise Skipped("compute-sanitizer does not support this GPU, or its virtual machine")
    yield {"checks": _checks_passed(status, output)}
    if not (summary := re.search(r"SUMMARY: (\d+)", output)):
        raise Failed("compute-sanitizer gave no summary, so it may have watched nothing")
    yield {"warnings": int(summary[1])}


def _run_doctor(tier: str, under: Sequence[str] = ()) -> tuple[int, str]:
    """Passes output on as it comes, so that the log's unfinished last line names a hung kernel."""
    command = [*under, sys.executable, "-m", "cudacnn", "doctor", "--device=cuda", "--tier", tier]
    output, variables = bytearray(), os.environ | ONE_THREAD
    with subprocess.Popen(command, 0, env=variables, stdout=PIPE, stderr=STDOUT) as process:
        while piece := process.stdout.read(65536):
            sys.stdout.buffer.write(piece)
            output += piece
    return process.returncode, output.decode(errors="replace")


def _checks_passed(status: int, output: str) -> int:
    if status:
        raise subprocess.CalledProcessError(status, "cudacnn doctor")
    return len(re.findall(r", ok$", output, re.MULTILINE))


def tests() -> Iterator[Figures]:
    workers = ["-n", "auto"] if importlib.util.find_spec("xdist") else []
    yield from _pytest(*GPU_TESTS, "-k", GPU_KEYWORDS, "-p", "tests.gpu_only", *workers)


def nccl() -> Iterator[Figures]:
    yield from _pytest("tests/faults/test_ranks.py", "-k", "nccl_sums_over_one_rank")


def _pytest(*words: str) -> Iterator[Figures]:
    if not importlib.util.find_spec("pytest"):
        raise Skipped("pytest is not installed")
    report = Path(tempfile.mkdtemp(), "report.xml")
    # -v names each test before it runs, and so the one that hangs.
    options = "-v", "--tb=short", "--continue-on-collection-errors", "-p", "no:cacheprovider"
    command = [sys.executable, "-m", "pytest", *words, *options, f"--junitxml={report}"]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | ONE_THREAD, check=False)
    if report.exists():
        suite = next(ElementTree.parse(report).iter("testsuite"))
        others = {key: int(suite.attrib[key]) for key in ("failures", "errors", "skipped")}
        passed = int(suite.attrib["tests"]) - sum(others.values())
        yield {"passed": passed, **others}
        if not (passed or done.returncode):
            raise Skipped(next(suite.iter("skipped")).attrib["message"])
    done.check_returncode()
