"""Times the steps of a loaded engine, in the last phase of its run. Its weights change."""

import statistics
import time

import numpy as np

from cudacnn.kernels.backend import Timing
from cudacnn.training.engine import Engine

LEAST_SECONDS = 0.05  # of one measurement


def _queue_one(engine: Engine) -> None:
    epoch, step = divmod(engine.timetable.phase_starts[-1], engine.timetable.steps)
    engine.queue(epoch, range(step, step + 1)).results()


def step_seconds(engine: Engine, repeats: int) -> float:
    """The median, with the records already on the device, as they are while a run is ahead."""
    _queue_one(engine)
    count, times = 1, []
    while len(times) < repeats:
        started = time.perf_counter()
        engine.repeat(count)
        elapsed = time.perf_counter() - started
        if elapsed < LEAST_SECONDS:
            count *= 2
        else:
            times.append(elapsed / count)
    return statistics.median(times)


def kernel_timings(engine: Engine) -> list[Timing]:
    _queue_one(engine)
    *_, phase = engine.phases.values()
    engine.backend.write(engine.plan.cursor, np.array([engine.first_slot], np.int32))
    return [t for program in (phase.step, phase.update) if program for t in engine.backend.profile(program)]
