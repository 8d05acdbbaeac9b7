"""A training step of each workload, in cudacnn and in PyTorch, never in the same process."""

import statistics
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from benchmarks.acceptance.checks import require_pytorch
from benchmarks.acceptance.runner import Figures
from benchmarks.counts.profiles import describe
from benchmarks.our_steps import loaded_engine
from benchmarks.workloads import WORKLOADS
from cudacnn.kernels.cuda.runtime.tasks import lower
from cudacnn.system.devices import open_device
from cudacnn.training.step.loaded import LoadedEngine
from cudacnn.training.step.timing import kernel_timings, step_seconds

REPEATS = 7
OVERRIDES = {
    "plain": "train.precision=fp32",
    "mma": "train.hopper=false",
    "mma-fp16": "train.precision=fp16",
    "wgmma": "train.hopper=true",
}


def engine_on_gpu(network: str, tier: str, folds: bool = True) -> tuple[LoadedEngine, int]:
    config = WORKLOADS[network].config(OVERRIDES[tier])
    return loaded_engine(WORKLOADS[network], config, open_device("cuda", config.train), folds=folds)


def launch_seconds(loaded: LoadedEngine) -> list[float]:
    """Each launch's median time, alone on the GPU. Call it after `step_seconds`."""
    repeats = zip(*(kernel_timings(loaded) for _ in range(REPEATS)), strict=True)
    return [statistics.median(timing.seconds for timing in launch) for launch in repeats]


def ours(network: str, tier: str, profiles: str) -> Iterator[Figures]:
    """Times a step, and saves each launch's time in `profiles` for `benchmarks.counts.fit`."""
    loaded, size = engine_on_gpu(network, tier)
    ms = 1e3 * step_seconds(loaded, REPEATS)
    yield {"ms": ms, "MB": round(size / 1e6)}

    phase, target = loaded.engine.last_phase, loaded.backend.target
    step = describe(network, lower([*phase.step, *phase.update], target), target)
    timed = zip(step.launches, launch_seconds(loaded), strict=True)
    launches = [replace(record, us=round(1e6 * seconds, 2)) for record, seconds in timed]
    replace(step, launches=launches, ms=ms).save(Path(profiles))


def pytorch(network: str) -> Iterator[Figures]:
    """The modes share a process, so that cuDNN tunes its convolutions only once."""
    require_pytorch()
    from benchmarks import torch_steps

    for mode in torch_steps.GPU_MODES:
        seconds, size = torch_steps.on_gpu(WORKLOADS[network], mode, REPEATS)
        yield {f"{mode}_ms": 1e3 * seconds, f"{mode}_MB": round(size / 1e6)}
