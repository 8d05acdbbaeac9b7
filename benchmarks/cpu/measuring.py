"""Clocks and memory gauges. Each library is timed in a process of its own.

That gives it its own peak of memory, and keeps one's idle threads from spinning on another's cores.
"""

import math
import multiprocessing
import os
import resource
import statistics
import sys
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

import psutil

Rows = Iterator[Sequence[object]]
Result = TypeVar("Result")

SECONDS, FEWEST_RUNS = 0.5, 3


def in_new_process(
    function: Callable[..., Result], *arguments: object, setup: Callable[[], None] | None = None
) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), setup) as process:
        return process.submit(function, *arguments).result()


def restrict_to_avx2() -> None:
    """Hides AVX-512 from cudacnn and from PyTorch, in a process that has not yet used either."""
    import llvmlite.binding as llvm

    os.environ.update(
        ATEN_CPU_CAPABILITY="avx2", ONEDNN_MAX_CPU_ISA="AVX2", MKL_ENABLE_INSTRUCTIONS="AVX2"
    )
    features = llvm.get_host_cpu_features()
    features.update({name: False for name in features if name.startswith(("avx512", "avx10"))})
    llvm.get_host_cpu_features = lambda: features


def median_seconds(work: Callable[[], object], to_beat: float = math.inf) -> float:
    """After one run to warm up. It stops early where even the best run is far behind."""
    work()
    times, started = [], time.perf_counter()
    while len(times) < FEWEST_RUNS or time.perf_counter() - started < SECONDS:
        times.append(timeit.timeit(work, number=1))
        if min(times) > 1.25 * to_beat and time.perf_counter() - started > SECONDS:
            break
    return statistics.median(times)


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def peak_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


def milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:,.{1 if seconds < 0.1 else 0}f}"
