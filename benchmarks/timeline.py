"""Where the wall-clock time of one command goes, from Python's start to the end of the process.

python -m benchmarks.timeline train cifar10-fast data.path=CIFAR --device cuda

The command runs in a child process. Run it twice, since the first run fills the kernel cache.
"""

import atexit
import contextlib
import functools
import importlib.machinery
import inspect
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

LAUNCHED = "CUDACNN_TIMELINE_LAUNCHED"
SHORTEST_SECONDS = 0.002  # a stage that takes less is not shown
EPOCHS = "Trainer.epochs"
# By module: the functions to time. Its import is timed too. One that is missing is passed over,
# since `benchmarks.startup` runs this file in other checkouts.
STAGES = {
    "numpy": [],
    "ml_dtypes": [],
    "cupy": [],
    "cudacnn.cli.train": ["load_config", "_summary"],
    "cudacnn.cli.test": ["score"],
    "cudacnn.cli.predict": ["run"],
    "cudacnn.data.load": ["read_inventory", "new_splits", "normalisation"],
    "cudacnn.data.inventory": ["open_source", "store_as_trained"],
    "cudacnn.inference.model": ["read_checkpoint", "open_device"],
    "cudacnn.inference.runner": ["Runner._evaluator_that_fits"],
    "cudacnn.kernels.cuda.runtime.libcuda": ["device_count", "create_context"],
    "cudacnn.kernels.cuda.runtime.compiler": ["nvrtc_version"],
    "cudacnn.kernels.cuda.runtime.backend": [
        "CudaBackend.footprint",
        "CudaBackend.load",
        "CudaBackend._compile",
    ],
    "cudacnn.layers.plan.state": ["State.upload"],
    "cudacnn.pipeline.image_store": ["Resident.preload"],
    "cudacnn.training.checkpoint_writer": [
        "checkpoint_pieces",
        "replace_files",
        "CheckpointWriter.close",
    ],
    "cudacnn.training.trainer": [EPOCHS],
    "cudacnn.training.preparation": ["open_device", "load_pretrained", "load_dataset"],
    "cudacnn.training.session": [
        "plan_engine",
        "starting_arrays",
        "probe_features",
        "LoadedEngine.__init__",
        "calibrate",
        "finish",
    ],
    "cudacnn.training.finishing": ["calibrate"],
    "cudacnn.training.probing": ["fit_probe"],
    "cudacnn.report": ["write_report"],
}

spans: list[tuple[float, float, float, str]] = []  # start, end, its thread's CPU seconds, name
cpu_seconds: dict[str, float] = {}  # of the whole process, during a stage's last span
thread = threading.local()


@contextlib.contextmanager
def span(name: str) -> Iterator[None]:
    depth, start, cpu = getattr(thread, "depth", 0), time.time(), time.process_time()
    thread.depth, own_cpu = depth + 1, time.thread_time()
    try:
        yield
    finally:
        thread.depth, cpu_seconds[name] = depth, time.process_time() - cpu
        where = "" if threading.current_thread() is threading.main_thread() else " (a thread)"
        spans.append(
            (start, time.time(), time.thread_time() - own_cpu, "  " * depth + name + where)
        )


def timed(name: str, function: Callable[..., Any]) -> Callable[..., object]:
    @functools.wraps(function)
    def generator(*arguments: object) -> Iterator[object]:
        with span(name):
            yield from function(*arguments)

    return generator if inspect.isgeneratorfunction(function) else span(name)(function)


def time_functions(module: ModuleType) -> None:
    for path in STAGES[module.__name__]:
        *owners, name = path.split(".")
        with contextlib.suppress(AttributeError):
            owner = functools.reduce(getattr, owners, module)
            setattr(owner, name, timed(path, getattr(owner, name)))


def time_stages() -> None:
    """Wraps each module as it is imported, so that the order of the imports does not change."""
    execute = importlib.machinery.SourceFileLoader.exec_module

    def exec_module(loader: importlib.machinery.SourceFileLoader, module: ModuleType) -> None:
        if module.__name__ not in STAGES:
            return execute(loader, module)
        timed(f"import {module.__name__}", execute)(loader, module)
        return time_functions(module)

    importlib.machinery.SourceFileLoader.exec_module = exec_module  # type: ignore[assignment]
    for name in STAGES.keys() & sys.modules.keys():
        time_functions(sys.modules[name])


def print_spans(launched: float) -> None:
    print("   from      to  seconds    CPU")
    for start, end, cpu, name in sorted(spans):
        if end - start >= SHORTEST_SECONDS:
            times = f"{start - launched:7.3f} {end - launched:7.3f} {end - start:8.3f} {cpu:6.3f}"
            print(f"{times}  {name}")
    print(f"CPU time outside the epochs: {time.process_time() - cpu_seconds.get(EPOCHS, 0):.3f} s")


def main() -> int:
    if LAUNCHED in os.environ:
        time_stages()
        atexit.register(print_spans, float(os.environ[LAUNCHED]))
        from cudacnn.cli.process import run

        timed_run = timed("the command", run)
        return 1 if timed_run() else 0
    import subprocess

    launched = time.time()
    command = [sys.executable, "-m", __spec__.name, *sys.argv[1:]]
    status = subprocess.call(command, env=os.environ | {LAUNCHED: repr(launched)})
    print(f"the process ended after {time.time() - launched:.3f} s")
    return status


if __name__ == "__main__":
    sys.exit(main())
