"""Times the steps of a loaded engine, in the last phase of its run. This changes its weights."""

import functools
import statistics
import time
from collections.abc import Callable

import numpy as np

from cudacnn.inference.evaluator import one_ahead
from cudacnn.kernels.backend import Timing
from cudacnn.training.step.loaded import LoadedEngine

MIN_SECONDS = 0.1  # of one measurement


def _run(loaded: LoadedEngine, steps: int) -> None:
    """Queues the steps as training does: in chunks, with the host one chunk ahead."""
    engine = loaded.engine
    epoch, first = divmod(engine.lr_schedule.phase_starts[-1], engine.lr_schedule.steps)
    longest = min(engine.max_chunk_steps, engine.lr_schedule.steps - first)
    lengths = (min(longest, steps - done) for done in range(0, steps, longest))
    for chunk in one_ahead(loaded.queue(epoch, range(first, first + n)) for n in lengths):
        chunk.results()


def median_step_seconds(run: Callable[[int], object], repeats: int, shortest: float) -> float:
    """Times `run(n)`, which finishes n steps, with an n that lasts at least `shortest` seconds."""
    steps, times = 1, list[float]()
    while len(times) < repeats:
        started = time.perf_counter()
        run(steps)
        if (elapsed := time.perf_counter() - started) < shortest:
            steps *= 2
        else:
            times.append(elapsed / steps)
    return statistics.median(times)


def step_seconds(loaded: LoadedEngine, repeats: int) -> float:
    """A step's median time, including any wait for the host to draw its batch."""
    _run(loaded, 1)
    return median_step_seconds(functools.partial(_run, loaded), repeats, MIN_SECONDS)


def kernel_timings(loaded: LoadedEngine) -> list[Timing]:
    """Times each kernel alone. Call it after `step_seconds`, which fills the queue's first row."""
    phase = loaded.engine.last_phase
    loaded.backend.write(loaded.engine.plan.cursor, np.zeros(1, np.int32))
    programs = filter(None, (phase.step, phase.update))
    return [timing for program in programs for timing in loaded.backend.profile(program)]
