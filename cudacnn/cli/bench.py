import argparse
import json
import statistics
from typing import Any

from msgspec.structs import asdict, replace

from cudacnn.cli.arguments import add_config, add_device, add_json, count
from cudacnn.config import load_config
from cudacnn.data.load import load_dataset
from cudacnn.kernels.backend import Ceilings, Timing
from cudacnn.system.console import quantity, say, table
from cudacnn.system.devices import describe_for_training, open_device
from cudacnn.training.step.loaded import LoadedEngine
from cudacnn.training.step.planning import plan_engine
from cudacnn.training.step.timing import kernel_timings, step_seconds
from cudacnn.training.weights.starting import starting_arrays


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument(
        "--repeats", metavar="N", type=count, default=5, help="timings in each median; by default 5"
    )
    add_json(parser)
    add_device(parser)


def run(arguments: argparse.Namespace) -> None:
    config = load_config(arguments.config, arguments.overrides)
    backend = open_device(arguments.device, config.train)
    say(f"device: {describe_for_training(backend)}")
    dataset = load_dataset(config.data)
    engine = plan_engine(config, dataset, backend)
    loaded = LoadedEngine(engine, backend, starting_arrays(config, dataset, engine.network))
    seconds = step_seconds(loaded, arguments.repeats)
    repeats = zip(*(kernel_timings(loaded) for _ in range(arguments.repeats)), strict=True)
    timings = [
        replace(kernel[0], seconds=statistics.median(timing.seconds for timing in kernel))
        for kernel in repeats
    ]
    ceilings = backend.ceilings()
    result = {
        "device": backend.description,
        "step_seconds": seconds,
        "images_per_second": engine.lr_schedule.batch / seconds,
        "ceilings": asdict(ceilings),
        "kernels": [asdict(timing) | _roofline(timing, ceilings) for timing in timings],
    }
    print(json.dumps(result) if arguments.json else _as_text(result))


def _roofline(timing: Timing, ceilings: Ceilings) -> dict[str, Any]:
    """Whether arithmetic or memory traffic bounds a kernel, and how near it is to that bound."""
    arithmetic = timing.flops / ceilings.flops_per_second
    traffic = timing.bytes_moved / ceilings.bytes_per_second
    bound = "flops" if arithmetic > traffic else "bytes_moved"
    return {"bound": bound, "of_ceiling": max(arithmetic, traffic) / max(timing.seconds, 1e-9)}


def _as_text(result: dict[str, Any]) -> str:
    units = {"flops": "FLOP/s", "bytes_moved": "B/s"}
    total = sum(row["seconds"] for row in result["kernels"])
    rows = [
        [
            row["kernel"],
            row["tensor"],
            f"{1e6 * row['seconds']:,.1f}",
            f"{row['seconds'] / total:.1%}",
            quantity(row[row["bound"]] / max(row["seconds"], 1e-9), units[row["bound"]]),
            f"{row['of_ceiling']:.0%}",
        ]
        for row in result["kernels"]
    ]
    ceilings = result["ceilings"]
    return (
        f"{table(['kernel', 'writes', 'microseconds', 'share', 'rate', 'of ceiling'], rows, 2)}\n\n"
        f"ceilings: {quantity(ceilings['flops_per_second'], 'FLOP/s')} and "
        f"{quantity(ceilings['bytes_per_second'], 'B/s')}\n"
        f"a step takes {1e3 * result['step_seconds']:.3f} ms "
        f"({result['images_per_second']:,.0f} images a second); "
        f"its {len(rows)} kernels, one at a time, take {1e3 * total:.3f} ms"
    )
