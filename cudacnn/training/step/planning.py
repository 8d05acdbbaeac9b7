"""Finds a plan that fits the device's memory, or says what would."""

import numpy as np
from msgspec.structs import replace

from cudacnn.config import Config
from cudacnn.data import Dataset
from cudacnn.kernels.backend import Backend, TooLarge
from cudacnn.system.console import quantity, say
from cudacnn.system.devices import USABLE
from cudacnn.system.process_group import SINGLE_PROCESS, ProcessGroup
from cudacnn.training.step.engine import Engine
from cudacnn.training.step.features import room_on_disk

HOST_COPIES = 5  # of a checkpoint's tensors: the initial ones, and four while saving


def plan_engine(
    config: Config, dataset: Dataset, backend: Backend, world: ProcessGroup = SINGLE_PROCESS
) -> Engine:
    """Plans a run, with its images on the GPU if there is room. Refuses one that cannot fit."""
    on_cpu = backend.is_cpu
    available = min(
        world.all_gather(USABLE * backend.free_bytes() / (world.local_size if on_cpu else 1))
    )

    requested, errors = config.data.stream, list[str]()
    choices = [True] if on_cpu else [False, True]
    if requested is not None:
        choices = [requested]

    def plan_with(accumulate: int) -> tuple[Engine, float]:
        """The first of resident and streamed images that fits, or the smaller; and its size."""
        trial = replace(config, train=config.train.model_copy(update={"accumulate": accumulate}))
        plans: list[tuple[Engine, float]] = []
        for streams in choices:
            engine = Engine(trial, dataset, backend.precision, streams, world, not on_cpu)
            on_host = HOST_COPIES * engine.state.saved_bytes if on_cpu else 0
            try:
                plans.append((engine, backend.footprint(engine.programs) + on_host))
            except TooLarge as error:
                errors.append(str(error).partition(". ")[0].rstrip("."))
                plans.append((engine, np.inf))
            if plans[-1][1] <= available:
                break
        return min(plans, key=lambda plan: plan[1])

    accumulate = config.train.accumulate
    engine, needed = plan_with(accumulate)
    cache_bytes = sum(cache.placeholder.nbytes for cache in engine.caches)
    if cache_bytes and cache_bytes > min(world.all_gather(room_on_disk())):
        if world.rank == 0:
            size = quantity(cache_bytes, "B")
            say(f"the cache has no room for {size} of features, so each epoch computes them again")
        uncached = config.train.model_copy(update={"cache_features": False})
        return plan_engine(replace(config, train=uncached), dataset, backend, world)
    if needed <= available:
        return engine
    shortfall = (
        f"this plan needs {quantity(needed, 'B')} of memory, and {quantity(available, 'B')} is free"
        if needed < np.inf
        else errors[-1]
    )
    while engine.batches.size > 1:
        accumulate *= 2
        engine, needed = plan_with(accumulate)
        if needed <= available:
            advice = f"train.batch_size={engine.batches.size * world.size} fits"
            advice += f", or keep the batch and add train.accumulate={accumulate}"
            raise config.error("train.batch_size", f"{shortfall}: {advice}")
    advice = (
        "remove `data.stream: false`" if requested is False else "use a smaller network or image"
    )
    raise config.error("network", f"{shortfall}; no batch size fits, so {advice}")
