"""Whole commands on the GPU."""

import json
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from safetensors.numpy import load_file

from benchmarks.acceptance.checks import Failed, Skipped
from benchmarks.acceptance.runner import Figures
from benchmarks.recipe import cudacnn, each_seed, summary

FIRST = "first"  # the run that the other checks compare with
TRAINED_APART = 0.02  # in accuracy: rounding sends two runs apart, much as two seeds would
SAME_WEIGHTS = 0.01  # in accuracy, when one model is scored on both devices
CHUNKS_BEFORE_STOPPING = 3


def train(config: str) -> Iterator[Figures]:
    started = time.perf_counter()
    cudacnn("train", config, "--device=cuda", "--output", FIRST)
    yield {"cold_seconds": time.perf_counter() - started}


def train_again(config: str) -> Iterator[Figures]:
    cudacnn("train", config, "--device=cuda", "--output=again")
    yield _require_equal_weights("again")


def beside_the_cpu(config: str) -> Iterator[Figures]:
    cudacnn("train", config, "--device=cpu", "--output=cpu")
    gpu, cpu = _scored(FIRST, "cuda")["accuracy"], _scored("cpu", "cpu")["accuracy"]
    yield from _require_near(gpu, cpu, TRAINED_APART)


def vote() -> Iterator[Figures]:
    gpu, cpu = (_scored(FIRST, device, "--vote")["vote"]["accuracy"] for device in ("cuda", "cpu"))
    yield from _require_near(gpu, cpu, SAME_WEIGHTS)


def resume(config: str) -> Iterator[Figures]:
    """The run signals itself, since on a GPU it may be over before an outside signal arrives."""
    from cudacnn.cli.main import main
    from cudacnn.runs.checkpoint import read_checkpoint
    from cudacnn.training.step.loaded import LoadedEngine

    def queue_then_signal(*arguments: object) -> object:
        if spy.call_count == CHUNKS_BEFORE_STOPPING:
            signal.raise_signal(signal.SIGTERM)
        return queue(*arguments)

    queue = LoadedEngine.queue
    patch = mock.patch.object(LoadedEngine, "queue", autospec=True, side_effect=queue_then_signal)
    with patch as spy:
        status = main(["train", config, "--device=cuda", "--output=resumed"])
    if status != 128 + signal.SIGTERM:
        raise Failed(f"after SIGTERM, the run exited with {status}")
    yield {"stopped": read_checkpoint(Path("resumed/last.safetensors")).record.progress.position}
    cudacnn("train", "--resume", "resumed", "--device=cuda")
    yield _require_equal_weights("resumed")


def recipe(name: str, data: str, seeds: int, least_accuracy: float) -> Iterator[Figures]:
    if not Path(data).exists():
        raise Skipped(f"there is no {data}")
    results = []
    for result in each_seed(name, [f"data.path={data}", "--device=cuda"], seeds):
        results.append(result)
        yield summary(results)
    if not (voted := summary(results)["voted"]) >= least_accuracy:
        raise Failed(f"the voted accuracy is {voted:.2%}, under {least_accuracy:.0%}")


def _scored(run: str, device: str, *options: str) -> dict:
    return json.loads(cudacnn("test", run, "--json", "--device", device, *options))


def _require_near(gpu: float, cpu: float, tolerance: float) -> Iterator[Figures]:
    yield {"gpu_accuracy": gpu, "cpu_accuracy": cpu}
    if not abs(gpu - cpu) <= tolerance:
        raise Failed(f"the accuracy is {gpu:.2%} on the GPU, and {cpu:.2%} on the CPU")


def _require_equal_weights(run: str) -> Figures:
    ours, first = (load_file(Path(folder, "last.safetensors")) for folder in (run, FIRST))
    if unequal := [name for name in first if ours[name].tobytes() != first[name].tobytes()]:
        raise Failed(f"{len(unequal)} tensors differ from the first run's, such as {unequal[0]}")
    return {"equal_tensors": len(first)}
