"""Brings a checkpoint of an earlier format to the current one, as it is read.

No other module knows of format versions. A field that is added to the record needs a step here
only if its default would change what an earlier checkpoint means.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from cudacnn.errors import InputError

FORMAT_VERSION = 3

Fields = dict[str, Any]  # a checkpoint's metadata, parsed from JSON
Tensors = dict[str, np.ndarray]


def version_of(path: Path, metadata: Mapping[str, str]) -> int:
    version = metadata.get("format_version", "")
    if version not in map(str, range(1, FORMAT_VERSION + 1)):
        raise InputError(f"{path} has format version {version}: open it with a newer cudacnn")
    return int(version)


def hashes_each_tensor(version: int) -> bool:
    """Earlier checksums cover the tensors as one stream, which only one core can hash."""
    return version >= 3


def upgrade(path: Path, version: int, fields: Fields, tensors: Tensors) -> None:
    """Changes `fields` and `tensors` in place. `tensors` is empty if only the header was read."""
    for earlier in range(version, FORMAT_VERSION):
        STEPS[earlier](path, fields, tensors)


@contextmanager
def _parsed_config(fields: Fields) -> Iterator[dict[str, Any]]:
    """Yields the config for editing, and writes it back. That takes some milliseconds."""
    yield (config := yaml.load(fields["config"], yaml.CSafeLoader))
    style: dict[str, Any] = {"sort_keys": False, "default_flow_style": None, "allow_unicode": True}
    fields["config"] = yaml.dump(config, Dumper=yaml.CSafeDumper, **style)


def _from_format_1(path: Path, fields: Fields, tensors: Tensors) -> None:
    """Format 1 is that of release 0.1.0.

    It did not record which of `data:train` were validated on. That takes the data to work out, so
    `data:validation` stays absent.
    """
    with _parsed_config(fields) as config:
        config["data"]["layout"] = "plain"
        config["vote"]["views"] = config["vote"].get("views") or "combinations"
    progress = fields["progress"]
    # A run that stopped early finished too. Only a finished run has a report.
    is_over = progress["epoch"] == config["train"].get("epochs")
    is_over |= path.with_name("report.html").exists()
    progress["finished"] = is_over and not progress["step"]
    fields["preprocessing"]["white_by_peak"] = True
    tensors["data:left_out"] = np.zeros(0, np.uint64)
    tensors["data:hashes"] = np.zeros((0, 32), np.uint8)


def _from_format_2(path: Path, fields: Fields, tensors: Tensors) -> None:
    """Format 2 is that of release 0.2.0."""
    fields["progress"]["finished"] = bool(fields["progress"]["finished"])  # null if converted
    fields["config"] += "calibrate: false\n"  # or resuming a finished run would change its answers
    stored = fields["preprocessing"]
    if stored["dtype"] == "float32" and stored.get("value_range") is None:  # it began in format 1
        # Values from 0 to 1 have a variance of at most mean * (1 - mean).
        moments = zip(stored["mean"], stored["std"], strict=True)
        stored["unbounded"] = any(s != 1 and s**2 > m * (1 - m) + 1e-3 for m, s in moments)
    tensors["data:reader"] = np.array([2], np.uint8)


STEPS: dict[int, Callable[[Path, Fields, Tensors], None]] = {1: _from_format_1, 2: _from_format_2}
