import argparse
import itertools
import platform
from typing import NamedTuple, get_args

import numpy as np

from cudacnn.cli.arguments import add_device
from cudacnn.config.schema import TrainOptions
from cudacnn.diagnostics.doctor import check_device
from cudacnn.errors import Failure, InputError
from cudacnn.kernels.backend import Backend, Precision
from cudacnn.kernels.cuda.launch import Tier
from cudacnn.kernels.cuda.runtime.backend import CudaBackend
from cudacnn.system.console import counted
from cudacnn.system.devices import describe_for_training, open_device

PRECISIONS = [p for p in get_args(TrainOptions.model_fields["precision"].annotation) if p != "auto"]


class TierOptions(NamedTuple):
    hopper: bool
    precision: Precision


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tier",
        choices=list(dict.fromkeys([*get_args(Tier), *PRECISIONS])),
        help="check only this tier of kernels, or this precision; by default all that the GPU has",
    )
    add_device(parser)


def run(arguments: argparse.Namespace) -> None:
    failed, checks = [], 0
    for device in open_tiers(arguments.device, arguments.tier):
        description = describe_for_training(device)
        print(f"device: {description}", flush=True)  # heads its checks in a saved report
        for finding in check_device(device, lambda name: print(name, end=": ", flush=True)):
            checks += 1
            verdict = "ok" if finding.passed else f"WRONG in {finding.tensor}"
            print(f"error {finding.error:.1e}, {verdict}", flush=True)
            if not finding.passed:
                failed.append(f"{finding.operation} on {description}")
    if failed:
        raise Failure(f"these disagree with the reference: {'; '.join(dict.fromkeys(failed))}")
    versions = f"Python {platform.python_version()}, NumPy {np.__version__}"
    print(f"all is well in {counted(checks, 'check')} ({versions})")


def open_tiers(name: str, wanted: str | None) -> list[Backend]:
    """A back end for each tier that a config can get on the device. The wgmma tier comes last."""
    options = itertools.starmap(TierOptions, itertools.product((False, True), PRECISIONS))
    devices = {describe_for_training(d): d for d in (open_device(name, each) for each in options)}
    chosen = [device for device in devices.values() if wanted in (None, *_names(device))]
    if not chosen:
        known = dict.fromkeys(name for device in devices.values() for name in _names(device))
        raise InputError(f"this device has no {wanted} tier: choose from {', '.join(known)}")
    return chosen


def _names(device: Backend) -> list[str]:
    return [device.target.tier if isinstance(device, CudaBackend) else "plain", device.precision]
