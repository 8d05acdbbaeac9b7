"""Where the wall-clock time of one command goes, from Python's start to the end of the process.

python -m benchmarks.timeline train cifar10-fast data.path=CIFAR --device cuda

The command runs in a child process. Run it twice, since the first run fills the kernel cache.
"""

import atexit
import functools
import importlib.machinery
import os
import sys
import threading
import time
from collections.abc import Callable
from types import ModuleType

LAUNCHED = "CUDACNN_TIMELINE_LAUNCHED"
SHORTEST_SECONDS = 0.002  # a stage that takes less is not shown
# By module: the functions to time. Its import is timed too.
STAGES = {
    "numpy": [],
    "ml_dtypes": [],
    "cupy": [],
    "cudacnn.cli.train": ["load_config", "_summary"],
    "cudacnn.cli.test": ["score"],
    "cudacnn.cli.predict": ["run"],
    "cudacnn.data.load": ["read_inventory", "new_splits", "normalisation"],
    "cudacnn.data.inventory": ["open_source", "store_as_trained"],
    "cudacnn.inference.model": ["read_checkpoint", "open_device", "Model._evaluator_that_fits"],
    "cudacnn.kernels.cuda.runtime.libcuda": ["device_count", "create_context"],
    "cudacnn.kernels.cuda.runtime.compiler": ["nvrtc_version"],
    "cudacnn.kernels.cuda.runtime.backend": [
        "CudaBackend.footprint",
        "CudaBackend.load",
        "CudaBackend._compile",
    ],
    "cudacnn.layers.plan.state": ["State.upload"],
    "cudacnn.pipeline.image_store": ["Resident.preload"],
    "cudacnn.training.checkpoint_writer": ["encode", "replace_file", "CheckpointWriter.close"],
    "cudacnn.training.trainer": ["Trainer._train_epoch"],
    "cudacnn.training.preparation": ["open_device", "load_pretrained", "load_dataset"],
    "cudacnn.training.session": ["plan_engine", "starting_arrays", "_train_epochs", "_finish"],
}

spans: list[tuple[float, float, str]] = []
thread = threading.local()


def timed(name: str, function: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(function)
    def call(*arguments: object, **keywords: object) -> object:
        depth, start = getattr(thread, "depth", 0), time.time()
        thread.depth = depth + 1
        try:
            return function(*arguments, **keywords)
        finally:
            thread.depth = depth
            where = "" if threading.current_thread() is threading.main_thread() else " (a thread)"
            spans.append((start, time.time(), "  " * depth + name + where))

    return call


def time_functions(module: ModuleType) -> None:
    for path in STAGES[module.__name__]:
        *owners, name = path.split(".")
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
    print("   from      to  seconds")
    for start, end, name in sorted(spans):
        if end - start >= SHORTEST_SECONDS:
            print(f"{start - launched:7.3f} {end - launched:7.3f} {end - start:8.3f}  {name}")


def main() -> int:
    if LAUNCHED in os.environ:
        time_stages()
        atexit.register(print_spans, float(os.environ[LAUNCHED]))
        from cudacnn.cli.process import run

        timed_run = timed("the command", run)
        return 1 if timed_run() else 0
    import subprocess

    launched = time.time()
    command = [sys.executable, "-m", "benchmarks.timeline", *sys.argv[1:]]
    status = subprocess.call(command, env=os.environ | {LAUNCHED: repr(launched)})
    print(f"the process ended after {time.time() - launched:.3f} s")
    return status


if __name__ == "__main__":
    sys.exit(main())
