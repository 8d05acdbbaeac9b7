"""Each distinct convolution of the workloads, in microseconds, in cudacnn and in cuDNN.

The comparison favours cuDNN. Ours is timed inside a step, between two events, with all that is
fused into it. cuDNN's is the bare convolution, repeated on inputs that may stay in the cache.
Norms are not folded here, since a folded convolution has other shapes than cuDNN's.
"""

import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

from benchmarks.acceptance.checks import require_pytorch
from benchmarks.acceptance.checks.steps import REPEATS, engine_on_gpu, launch_seconds
from benchmarks.acceptance.runner import Figures
from benchmarks.counts.convolutions import Convolution, convolutions_of
from benchmarks.workloads import WORKLOADS
from cudacnn.kernels.cuda.launch import Launch
from cudacnn.kernels.cuda.runtime.survey import kernel_name
from cudacnn.kernels.cuda.runtime.tasks import lower
from cudacnn.kernels.ops import Op
from cudacnn.training.step.engine import Engine
from cudacnn.training.step.loaded import LoadedEngine
from cudacnn.training.step.timing import step_seconds

LAUNCHES_PER_GRAPH = 10


class Timed(NamedTuple):
    convolution: Convolution
    name: str  # of the tensor that it writes
    launch: Launch  # the first
    seconds: float


def planned(network: str) -> dict[Op, Convolution]:
    workload = WORKLOADS[network]
    engine = Engine(
        workload.config(), workload.dataset(), "bf16", streams=False, memory_bound=False
    )
    return convolutions_of(engine.last_phase.step)


def ours(networks: list[str], tier: str) -> Iterator[Figures]:
    """A shape that occurs several times gets the mean of its times."""
    seconds: dict[str, list[float]] = {}
    for network in networks:
        for timed in timed_in_a_step(engine_on_gpu(network, tier, folds=False)[0]):
            seconds.setdefault(str(timed.convolution), []).append(timed.seconds)
        yield {name: 1e6 * statistics.mean(times) for name, times in seconds.items()}


def timed_in_a_step(loaded: LoadedEngine) -> Iterator[Timed]:
    step_seconds(loaded, 1)
    medians = iter(launch_seconds(loaded))
    convolutions = convolutions_of(loaded.engine.last_phase.step)
    for task in lower(loaded.engine.last_phase.step, loaded.backend.target):
        timed = [(kernel_name(call), next(medians)) for call in task.calls]
        if task.op in convolutions:  # a consumer's own passes are no part of the convolution
            own = (seconds for kernel, seconds in timed if not kernel.startswith("pointwise"))
            yield Timed(convolutions[task.op], task.writes[0].name, task.calls[0], sum(own))


def cudnn(networks: list[str]) -> Iterator[Figures]:
    require_pytorch()
    import torch

    from benchmarks.torch_steps import gpu_dtype, median_seconds

    torch.backends.cudnn.benchmark = True
    for convolution in dict.fromkeys(each for name in networks for each in planned(name).values()):
        run, graph = in_pytorch(convolution, "cuda", gpu_dtype()), torch.cuda.CUDAGraph()
        run()  # autotunes, which a capture forbids
        with torch.cuda.graph(graph):
            for _ in range(LAUNCHES_PER_GRAPH):
                run()
        seconds = median_seconds(graph.replay, torch.cuda.synchronize, REPEATS, 0.002)
        yield {str(convolution): 1e6 * seconds / LAUNCHES_PER_GRAPH}


def in_pytorch(layer: Convolution, device: str, dtype: object) -> Callable[[], object]:
    """A function that runs that pass alone on channels-last tensors, and returns its result."""
    import torch

    def drawn(*shape: int) -> torch.Tensor:
        values = torch.randn(shape, device=device, dtype=dtype)
        return values.contiguous(memory_format=torch.channels_last)

    x = drawn(layer.batch, layer.inputs, *layer.plane)
    weights = drawn(layer.outputs, layer.inputs // layer.groups, *layer.kernel)
    window = layer.stride, layer.padding, (1, 1), False, (0, 0), layer.groups

    def forward() -> torch.Tensor:
        return torch.ops.aten.convolution(x, weights, None, *window)

    if layer.direction == "fprop":
        return forward
    dy, wanted = drawn(*forward().shape), [layer.direction == d for d in ("dgrad", "wgrad", "")]
    backward = torch.ops.aten.convolution_backward
    return lambda: backward(dy, x, weights, None, *window, wanted)[wanted.index(True)]
