"""Compiles a run's GPU kernels while its data is still being downloaded or decoded.

The plan is made for synthetic data of the expected shape. Most kernels take their sizes as
arguments, so a close guess gives the same ones. A wrong guess only wastes some compilation.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from cudacnn.config import Config
from cudacnn.data.sources import Source
from cudacnn.data.synthetic import dataset_like
from cudacnn.kernels.backend import Backend
from cudacnn.system.process_group import ProcessGroup
from cudacnn.training.step.engine import Engine

DELAY_SECONDS = 1.0  # data that loads sooner does not repay the extra planning


@contextmanager
def precompiling(
    config: Config, source: Source | None, gpu: Backend, world: ProcessGroup
) -> Iterator[None]:
    """Compiles on a thread during the block. It then waits only for the kernels in progress."""
    from cudacnn.kernels.cuda.runtime.backend import CudaBackend

    assert isinstance(gpu, CudaBackend)
    stop = threading.Event()

    def precompile() -> None:
        if stop.wait(DELAY_SECONDS):
            return
        # An error that the guess did not cause comes up again in the real plan.
        with suppress(Exception):
            dataset = dataset_like(config.data, source)
            engine = Engine(config, dataset, gpu.precision, streams=False, world=world)
            gpu.precompile(engine.programs, stop)

    thread = threading.Thread(target=precompile)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
