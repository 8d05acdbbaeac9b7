"""The checks of `cudacnn doctor`, for one tier of one device.

Each check is announced before it runs, and single operations come before whole steps, so that the
last line of the output names a kernel that hangs or faults.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from cudacnn.config import Config, load_config
from cudacnn.data.load import load_dataset
from cudacnn.diagnostics.coverage import Case, covering_cases, launches, shipped_recipes, tile_of
from cudacnn.diagnostics.random_inputs import random_inputs
from cudacnn.diagnostics.selftest import Finding, compare_operations
from cudacnn.kernels import records
from cudacnn.kernels.backend import Backend, DeviceError
from cudacnn.kernels.cpu import CpuBackend
from cudacnn.kernels.cuda.launch import Fft, GpuTarget, calls
from cudacnn.kernels.cuda.runtime.backend import CudaBackend
from cudacnn.kernels.ops import Op
from cudacnn.system.console import say
from cudacnn.training.step.engine import Engine
from cudacnn.training.step.loaded import LoadedEngine
from cudacnn.training.weights.starting import starting_arrays

SMALL_NETWORK = Path(__file__).with_name("small_network.yaml")
RARE_KERNELS = Path(__file__).with_name("rare_kernels.yaml")
STEPS = 3
LOSS_TOLERANCES = {"fp32": 2e-3, "fp16": 5e-2, "bf16": 5e-2}  # relative, over those steps

Announce = Callable[[str], None]


def check_device(device: Backend, announce: Announce) -> Iterator[Finding]:
    config, reference = load_config(SMALL_NETWORK), CpuBackend("fp64")
    dataset = load_dataset(config.data)

    def train_on(backend: Backend) -> tuple[Engine, np.ndarray]:
        engine = Engine(config, dataset, device.precision, streams=False)
        loaded = LoadedEngine(engine, backend, starting_arrays(config, dataset, engine.network))
        return engine, loaded.queue(0, range(STEPS)).results()[:, 0]

    # The reference's steps leave realistic weights and records for the single operations.
    engine, expected = train_on(reference)
    reference.write(engine.plan.cursor, np.array([engine.plan.options.slots // 2], np.int32))
    for validation in engine.validations:
        drawn = reference.read(engine.plan.views)()[:, :1]
        reference.write(validation.views, drawn[list(records.VIEW.names or ())])
    program = [op for program in engine.programs for op in program]
    yield from compare_operations(
        program, reference, device, lambda op: announce(_describe(op, device))
    )
    if isinstance(device, CudaBackend):
        cases = covering_cases(planned_configs(), device.target, device.precision, program)
        yield from _check_cases(cases, device, announce)

    announce(f"{STEPS} whole steps")
    losses = train_on(device)[1]
    error = float(abs(losses / expected - 1).max())
    yield Finding(f"{STEPS} whole steps", "the loss", error, LOSS_TOLERANCES[device.precision])
    if isinstance(device, CudaBackend) and device.programmatic_launch:
        announce(name := "the same steps without programmatic launch")
        device.programmatic_launch = False
        error = float(abs(train_on(device)[1] - losses).max())
        device.programmatic_launch = True
        yield Finding(name, "the loss", error, 0)


def planned_configs() -> dict[str, Config]:
    return shipped_recipes() | {RARE_KERNELS.stem: load_config(RARE_KERNELS)}


def _check_cases(cases: list[Case], device: CudaBackend, announce: Announce) -> Iterator[Finding]:
    """Cases are loaded in groups, whose kernels compile in parallel."""
    groups: dict[tuple[GpuTarget, bool], dict[Op, Case]] = defaultdict(dict)
    for case in cases:
        needs_cufft = any(isinstance(call, Fft) for call in calls(case.op, case.target))
        groups[case.target, needs_cufft][case.op] = case
    whole_gpu, rng = device.target, np.random.default_rng(0)

    def prepare(reference: Backend, group: dict[Op, Case], op: Op) -> None:
        case = group[op]
        announce(f"{case.recipe}: {_describe(op, device)}")
        for each in (*case.producers, op):
            for tensor, values in random_inputs(each, rng):
                reference.write(tensor, values)
        reference.load([case.producers])[0]()

    for (target, needs_cufft), group in groups.items():
        reference, device.target = CpuBackend("fp64"), target
        try:
            before = functools.partial(prepare, reference, group)
            yield from compare_operations(list(group), reference, device, before)
        except DeviceError as error:
            if not (needs_cufft and "needs cuFFT" in str(error)):
                raise
            say("`method: fft` is not checked, since cuFFT is not installed")
        finally:
            device.target = whole_gpu


def _describe(op: Op, device: Backend) -> str:
    """The operation, what it writes, and on a GPU its kernels with their tiles."""
    name = f"{type(op).__name__} {op.writes()[0].name}"
    if not isinstance(device, CudaBackend):
        return name
    kernels = (f"{each.kernel} {tile_of(each)}".strip() for each in launches(op, device.target))
    return f"{name} [{', '.join(dict.fromkeys(kernels))}]"
