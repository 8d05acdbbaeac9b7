"""A step of SGD with momentum. Ours also gathers and normalises its batch."""

import hashlib
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from msgspec.structs import replace

from benchmarks.cpu import measuring
from benchmarks.cpu.measuring import Rows, in_new_process, milliseconds
from benchmarks.our_steps import loaded_engine
from benchmarks.workloads import WORKLOADS, Workload
from cudacnn.config import Config
from cudacnn.kernels import host
from cudacnn.kernels.backend import PrecisionChoice
from cudacnn.kernels.cpu import CpuBackend
from cudacnn.training.step.loaded import LoadedEngine
from cudacnn.training.step.timing import step_seconds

if TYPE_CHECKING:
    from torch import nn

DATA_BYTES = 2e6  # so little that it does not count in the memory
BATCHES = {"mnist": 128, "nin": 128, "speedrun": 250, "resnet18": 32, "resnet50": 16}
TUNED = {name: replace(WORKLOADS[name], batch=batch) for name, batch in BATCHES.items()}
BACKBONES = {
    "convnext_tiny": Workload("convnext_tiny", 8, 160, classes=1000),
    "dinov2_small": Workload("dinov2_small", 8, 224, classes=1000),
    "dinov2_base": Workload("dinov2_base", 4, 224, classes=1000),
    "efficientnet_b0": Workload("efficientnet_b0", 16, 160, classes=1000),
}
PLAIN_WIDTHS = 40, 80, 160, 320


class PlainNetwork(Workload):
    """Two convolutions with batch norm and then pooling, at each width."""

    def config(self, *overrides: str) -> Config:
        layers = []
        for width in PLAIN_WIDTHS:
            conv = f"{{type: Conv, channels: {width}, kernel: 3, padding: 1, bias: false}}"
            layers += [conv, "{type: BatchNorm, activation: relu}"] * 2 + [
                "{type: Pooling, size: 2}"
            ]
        network = f"[{', '.join(layers)}, {{type: SoftMax}}]"
        return Workload(network, self.batch, self.side).config(*overrides)

    def in_torch(self) -> "nn.Module":
        from torch import nn

        layers, inputs = [], self.channels
        for width in PLAIN_WIDTHS:
            for _ in range(2):
                conv = nn.Conv2d(inputs, inputs := width, 3, padding=1, bias=False)
                layers += [conv, nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
            layers.append(nn.MaxPool2d(2))
        features = inputs * (self.side >> len(PLAIN_WIDTHS)) ** 2
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(features, self.classes))


# The kernels were not tuned on these.
UNTUNED = {
    "plain": PlainNetwork("", 48, 48),
    "mnist-best": Workload("mnist-best", 128, 28, channels=1),
    "resnet34": Workload("resnet34", 24, 128, classes=1000),
}
NETWORKS = TUNED | BACKBONES | UNTUNED


def _engine(
    workload: Workload, threads: int | None = None, precision: PrecisionChoice = "auto"
) -> LoadedEngine:
    backend = CpuBackend(precision, threads=threads)
    return loaded_engine(workload, workload.config(), backend, DATA_BYTES)[0]


def _ours(workload: Workload, precision: PrecisionChoice) -> tuple[float, int]:
    """Seconds, and the peak of memory above that of the libraries."""
    import llvmlite.binding  # noqa: F401

    before = measuring.resident_bytes()
    seconds = step_seconds(_engine(workload, precision=precision), 3)
    return seconds, measuring.peak_bytes() - before


def _pytorch(workload: Workload) -> tuple[float, int]:
    """The seconds of its faster memory format, and the peak of channels last."""
    import torch._dynamo  # noqa: F401 (the optimiser imports it)

    from benchmarks.torch_steps import training_step

    before = measuring.resident_bytes()
    seconds = measuring.median_seconds(training_step(workload, "cpu", "channels_last"))
    peak = measuring.peak_bytes() - before
    other = measuring.median_seconds(training_step(workload, "cpu", "contiguous"), seconds)
    return min(seconds, other), peak


def steps(only: Collection[str], setup: Callable[[], None] | None = None) -> Rows:
    """The second speed is with `train.precision=fp32`, which rounds no gradient to int16."""
    speeds = "Speed", "Speed in fp32"
    yield "Step of", "Batch", "cudacnn, ms", "PyTorch, ms", *speeds, "cudacnn, MB", "PyTorch, MB"
    for name, workload in NETWORKS.items():
        if name in (only or NETWORKS):
            theirs, their_bytes = in_new_process(_pytorch, workload, setup=setup)
            ours, our_bytes = in_new_process(_ours, workload, "auto", setup=setup)
            in_fp32, _ = in_new_process(_ours, workload, "fp32", setup=setup)
            times = milliseconds(ours), milliseconds(theirs)
            ratios = f"{theirs / ours:.2f}", f"{theirs / in_fp32:.2f}"
            sizes = round(our_bytes / 1e6), round(their_bytes / 1e6)
            yield f"`{name}`", f"{workload.batch} of {workload.side} px", *times, *ratios, *sizes


def steps_with_avx2(only: Collection[str]) -> Rows:
    """As on most laptops, with both libraries restricted alike."""
    return steps(
        only or ("resnet18", "convnext_tiny", "efficientnet_b0"), measuring.restrict_to_avx2
    )


def _with_threads(workload: Workload, count: int) -> tuple[float, bytes]:
    """Seconds a step, and a digest of the weights after the first two steps."""
    loaded, digest = _engine(workload, count), hashlib.sha256()
    for step in range(2):
        loaded.queue(0, range(step, step + 1)).results()
    for part in loaded.engine.state.values.parts:
        digest.update(loaded.backend.read(part)())
    return step_seconds(loaded, 3), digest.digest()


def threads(only: Collection[str]) -> Rows:
    count = host.thread_count()
    yield "Step of", "1 thread, ms", f"{count} threads, ms", "Gain", "Equal bits"
    for name in only or ("mnist", "nin", "speedrun", "resnet18"):
        if name in NETWORKS:
            (one, bits), (many, other) = (
                in_new_process(_with_threads, NETWORKS[name], n) for n in (1, count)
            )
            times = milliseconds(one), milliseconds(many), f"{one / many:.2f}"
            yield f"`{name}`", *times, "yes" if bits == other else "NO"
