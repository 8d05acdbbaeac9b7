"""A training step in cudacnn and in PyTorch, in one run, as the table that the docs quote.

    python -m benchmarks.steps [NETWORK ...]                        on a GPU
    python -m benchmarks.steps --device cpu NETWORK --batch N       see also benchmarks.cpu

Speed is PyTorch's fastest time over ours. Our step also gathers and normalises its batch.
"""

import argparse
import gc
from collections.abc import Sequence

from msgspec.structs import replace

from benchmarks import torch_steps
from benchmarks.our_steps import loaded_engine
from benchmarks.workloads import WORKLOADS, Workload
from cudacnn.system.devices import describe_for_training, open_device
from cudacnn.training.step.timing import step_seconds

TIERS = "train.hopper=false", "train.hopper=true"


def ours(workload: Workload, device: str, repeats: int) -> dict[str, tuple[float, int]]:
    """Seconds a step and bytes (without the stored images), for each tier that the device has."""
    results = {}
    for tier in TIERS:
        config = workload.config(tier)
        backend = open_device(device, config.train)
        if (description := describe_for_training(backend)) not in results:
            engine, size = loaded_engine(workload, config, backend)
            results[description] = step_seconds(engine, repeats), size
            del engine
        gc.collect()
    return results


def compare(name: str, device: str, repeats: int, batch: int | None) -> list[list[str]]:
    workload = replace(WORKLOADS[name], batch=batch or WORKLOADS[name].batch)
    measure = torch_steps.on_cpu if device == "cpu" else torch_steps.on_gpu
    modes = torch_steps.CPU_MODES if device == "cpu" else torch_steps.GPU_MODES
    theirs = {mode: measure(workload, mode, repeats) for mode in modes}
    torch_steps.release_gpu_memory()
    fastest, their_bytes = min(theirs.values(), key=lambda pair: pair[0])
    return [
        [
            name,
            str(workload.batch),
            description,
            f"{1e3 * seconds:.3f}",
            ", ".join(f"{mode} {1e3 * each:.3f}" for mode, (each, _) in theirs.items()),
            f"{fastest / seconds:.2f}",
            f"{size / their_bytes:.2f}" if their_bytes else "-",
        ]
        for description, (seconds, size) in ours(workload, device, repeats).items()
    ]


def show(cells: Sequence[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--batch", type=int, help="instead of the workload's own")
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()
    timed = ["Device", "cudacnn, ms", "PyTorch, ms", "Speed", "Memory, ours over theirs"]
    show(header := ["Network", "Batch", *timed])
    show(["---"] * len(header))
    for name in arguments.networks:
        for row in compare(name, arguments.device, arguments.repeats, arguments.batch):
            show(row)


if __name__ == "__main__":
    main()
