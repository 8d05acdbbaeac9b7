import argparse
import platform
from collections import defaultdict
from pathlib import Path

import numpy as np

from cudacnn.cli.arguments import add_device
from cudacnn.config import Config, load_config
from cudacnn.data import Dataset, load_dataset
from cudacnn.diagnostics.selftest import Finding, compare_operations
from cudacnn.errors import Failure
from cudacnn.kernels.backend import Backend
from cudacnn.kernels.cpu import CpuBackend
from cudacnn.system.console import say, table
from cudacnn.system.devices import open_device
from cudacnn.training.engine import Engine
from cudacnn.training.starting import starting_arrays

CONFIG = Path(__file__).with_suffix(".yaml")
TIERS = ("train.precision=bf16", "train.precision=fp32", "train.hopper=true")
STEPS = 3
DRIFTS = {"fp32": 2e-3, "bf16": 5e-2}  # of the loss, over those steps


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device(parser)


def run(arguments: argparse.Namespace) -> None:
    checked, failed = set(), []
    dataset = load_dataset(load_config(CONFIG).data)
    for tier in TIERS:
        config = load_config(CONFIG, [tier])
        device = open_device(arguments.device, config.train)
        if device.description in checked:
            continue
        checked.add(device.description)
        say(f"device: {device.description}")
        by_operation = defaultdict(list)
        for finding in _findings(config, dataset, device):
            by_operation[finding.operation].append(finding)
        rows = [
            [name, f"{np.max([f.error for f in found]):.1e}", _verdict(found)]
            for name, found in by_operation.items()
        ]
        print(table([device.description, "error", ""], rows), end="\n\n", flush=True)
        failed += [f"{row[0]} on {device.description}" for row in rows if row[2] != "ok"]
    if failed:
        raise Failure(f"these disagree with the reference: {'; '.join(failed)}")
    print(f"all is well (Python {platform.python_version()}, NumPy {np.__version__})")


def _verdict(findings: list[Finding]) -> str:
    return next((f"WRONG in {finding.tensor}" for finding in findings if not finding.passed), "ok")


def _findings(config: Config, dataset: Dataset, device: Backend) -> list[Finding]:
    """Whole steps first, as captured graphs; then, from where they ended, each operation alone."""
    reference, losses = CpuBackend("fp64"), []
    for backend in device, reference:
        engine = Engine(config, dataset, device.precision, streams=False)
        engine.load(backend, starting_arrays(config, dataset, engine.network))
        losses.append(engine.queue(0, range(STEPS)).results()[:, 0])
    drift = float(abs(losses[0] / losses[1] - 1).max())
    reference.write(engine.plan.cursor, np.array([engine.plan.options.slots // 2], np.int32))
    if engine.evaluator:
        reference.write(engine.evaluator.plan.views, reference.read(engine.plan.views)()[:, :1])
    program = [op for program in engine.programs for op in program]
    return [
        *compare_operations(program, reference, device),
        Finding(f"{STEPS} whole steps", "the loss", drift, DRIFTS[device.precision]),
    ]
