import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

from cudacnn.cli.arguments import add_config, add_device, add_json
from cudacnn.config import Config, load_config
from cudacnn.data import Dataset
from cudacnn.data.classes import class_counts
from cudacnn.data.samples import abridged
from cudacnn.kernels.backend import TooLarge
from cudacnn.kernels.cuda import choose_tier
from cudacnn.kernels.cuda.runtime.survey import H100, survey
from cudacnn.kernels.ops import LoadFeatures
from cudacnn.layers.geometry import describe
from cudacnn.system.console import printable, quantity, table
from cudacnn.system.devices import open_device
from cudacnn.training.distillation import read_teacher
from cudacnn.training.preparation import load_data
from cudacnn.training.step.engine import Engine
from cudacnn.training.step.planning import plan_engine
from cudacnn.training.weights.pretrained import load_pretrained

SHOWN_GROUPS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--layers", action="store_true", help="list each layer's shape and cost")
    add_json(parser)
    add_device(parser)


def run(arguments: argparse.Namespace) -> None:
    config = load_config(arguments.config, arguments.overrides)
    backend = open_device(arguments.device, config.train)
    weights = config.train.weights  # which are not downloaded, if they are on the hub
    pretrained = load_pretrained(config, weights) if weights and Path(weights).exists() else None
    dataset = load_data(config, pretrained, read_teacher(config))
    engine = Engine(
        config, dataset, backend.precision, streams=True, memory_bound=not backend.is_cpu
    )
    network = engine.network
    result = {
        "device": backend.description,
        "parameters": network.parameter_count,
        "flops": sum(network.flops.values()),
        "memory": backend.footprint(engine.programs),
        "gpu_step": gpu_step(config, dataset),
        "input": describe(network.shape),
        "layers": [
            {
                "name": layer.name,
                "type": type(layer).__name__,
                "inputs": layer.inputs,
                "shape": describe(network.shapes[layer.name]),
                "parameters": network.counts[layer.name],
                "flops": network.flops[layer.name],
            }
            for layer in network.layers
        ],
        "classes": dataset.classes,
        "images": {
            name: class_counts(split.labels, len(dataset.classes)).tolist()
            for name, split in dataset.splits.items()
        },
        "totals": {name: len(split) for name, split in dataset.splits.items()},
        "summary": dataset.summary,
        "findings": dataset.findings,
        "skipped": [{"path": path, "reason": reason} for path, reason in dataset.skipped],
        "copies": dataset.copies,
    }
    print(json.dumps(result) if arguments.json else _as_text(result, arguments.layers))
    plan_engine(config, dataset, backend)  # refuses what `train` would, with the figures shown


def gpu_step(config: Config, dataset: Dataset) -> dict[str, int] | None:
    """The last phase's step on an H100, counted from its plan; None if that cannot be indexed."""
    train = config.train
    target = replace(H100, tier=choose_tier(H100.capability, train.precision, train.hopper))
    engine = Engine(config, dataset, target.precision, streams=True)
    phase = engine.last_phase
    try:
        counted = survey([phase.step, phase.update], target)
    except TooLarge:
        return None
    one_pass, update = map(asdict, counted.programs)
    totals = {key: train.accumulate * one_pass[key] + update[key] for key in update}
    is_cached = any(isinstance(op, LoadFeatures) for op in phase.step)
    return totals | {"memory": counted.footprint, "from_cached_features": is_cached}


def _copies_as_text(copies: Sequence[Sequence[str]]) -> Iterator[str]:
    yield from (printable(f"  copies: {abridged(group)}") for group in copies[:SHOWN_GROUPS])
    if len(copies) > SHOWN_GROUPS:
        yield f"  and {len(copies) - SHOWN_GROUPS:,} more groups of copies, which --json lists"


def _layers_as_text(result: dict[str, Any]) -> str:
    layers = [["data", "", "", result["input"], "", ""]] + [
        [
            row["name"],
            row["type"],
            ", ".join(row["inputs"]),
            row["shape"],
            f"{row['parameters']:,}",
            f"{row['flops']:,}",
        ]
        for row in result["layers"]
    ]
    return table(["layer", "type", "input", "output", "parameters", "FLOPs"], layers, left=4)


def _as_text(result: dict[str, Any], with_layers: bool) -> str:
    """The data and its warnings come last, so that nothing scrolls them away."""
    images = result["images"]
    by_class = [
        *zip(result["classes"], *images.values(), strict=True),
        ("all", *result["totals"].values()),  # with several labels, less than the sum
    ]
    lines = [
        f"device: {result['device']}",
        _layers_as_text(result)
        if with_layers
        else f"{len(result['layers'])} layers, which --layers lists",
        f"{result['parameters']:,} parameters; "
        f"{quantity(result['flops'], 'FLOP')} to label an image; "
        f"{quantity(result['memory'], 'B')} to train on this device",
    ]
    if step := result["gpu_step"]:
        source = ", from cached features" if step["from_cached_features"] else ""
        lines.append(
            f"a step on an H100{source}: {step['launches']} launches, "
            f"{quantity(step['bytes_moved'], 'B')} moved, "
            f"{quantity(step['flops'], 'FLOP')}, {quantity(step['memory'], 'B')} of memory"
        )
    lines += ["", table(["class", *images], by_class), *map(printable, result["summary"])]
    warnings = [printable(f"warning: {finding}") for finding in result["findings"]]
    if warnings := [*warnings, *_copies_as_text(result["copies"])]:
        lines += ["", *warnings]
    return "\n".join(lines)
