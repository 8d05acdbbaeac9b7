"""The checkpoint format: one safetensors file that stands alone. See docs/checkpoints.md."""

import functools
import hashlib
import json
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import yaml
from msgspec import Struct, convert
from msgspec.structs import asdict

from cudacnn.config import Config, saved_config
from cudacnn.config.schema import Override
from cudacnn.data import Preprocessing
from cudacnn.errors import InputError
from cudacnn.runs.history import Row
from cudacnn.runs.migration import FORMAT_VERSION, hashes_each_tensor, upgrade, version_of
from cudacnn.runs.tensor_files import (
    bytes_of,
    file_pieces,
    json_fields,
    opened,
    read_tensors,
    tensor_digests,
)

if TYPE_CHECKING:
    from cudacnn.data.provenance import Provenance

Choices = dict[str, str | int | float]  # values for keys of the `train` section


class Progress(Struct):
    """How far a run has come."""

    epoch: int = 0  # how many are complete
    step: int = 0  # within the next
    loss_sum: float = 0.0  # these five cover that epoch so far
    right: float = 0.0  # images that were labelled rightly
    overflowed: int = 0  # images that loss_sum leaves out, since their step overflowed fp16
    seconds: float = 0.0
    feed_seconds: float = 0.0
    skipped_steps: int = 0  # by fp16's loss scaling, in the whole run
    history: list[Row] = []
    finished: bool = False

    @property
    def position(self) -> str:
        within = f"at epoch {self.epoch + 1}, step {self.step}"
        return within if self.step or not self.epoch else f"after epoch {self.epoch}"


class Record(Struct, frozen=True):
    """All of a checkpoint that is not a tensor."""

    name: str
    source: str
    config: str
    overrides: list[Override]
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    fingerprint: dict[str, str]
    optimizers: dict[str, str]
    progress: Progress
    choices: Choices = {}  # what `train.probe` decided, in place of the config's values


class Checkpoint(Struct, frozen=True, dict=True):
    path: Path
    record: Record
    arrays: dict[str, np.ndarray]
    parsed: Config | None = None  # the record's config, if the run that made it is at hand

    @functools.cached_property
    def config(self) -> Config:
        return self.parsed or saved_config(self.record.config, self.record.name, self.record.source)

    @property
    def provenance(self) -> "Provenance":
        from cudacnn.data.provenance import Provenance  # `predict` starts without it
        from cudacnn.data.splits.run_images import RunImages

        record, images = self.record, RunImages.from_tensors(self.arrays)
        return Provenance(
            self.config.data, record.preprocessing, record.classes, record.fingerprint, images
        )


def checkpoint_pieces(record: Record, arrays: dict[str, np.ndarray]) -> list[memoryview]:
    """The file's content, in order."""
    metadata = {key: json.dumps(value, default=asdict) for key, value in asdict(record).items()}
    metadata |= {"format": "cudacnn", "format_version": str(FORMAT_VERSION)}
    return file_pieces(metadata | {"sha256": _checksum(metadata, arrays)}, arrays)


def encode(record: Record, arrays: dict[str, np.ndarray]) -> bytes:
    return b"".join(checkpoint_pieces(record, arrays))


def read_record(path: Path) -> Record:
    """Reads only the header, so it is quick, but does not verify the checksum."""
    with opened(path) as file:
        return _record(path, file.metadata() or {}, {})


def read_checkpoint(path: Path) -> Checkpoint:
    return verified(path, *read_tensors(path))


def verified(path: Path, metadata: dict[str, str], arrays: dict[str, np.ndarray]) -> Checkpoint:
    if metadata.get("format") != "cudacnn":
        raise InputError(f"{path} is not a cudacnn checkpoint; `train.weights` can start from it")
    version = version_of(path, metadata)  # first, since a later format may have another checksum
    if metadata.pop("sha256", None) != _checksum(metadata, arrays, version):
        raise InputError(f"{path} is damaged or was altered: its checksum does not match")
    return Checkpoint(path, _record(path, metadata, arrays), arrays)


def _record(path: Path, metadata: dict[str, str], arrays: dict[str, np.ndarray]) -> Record:
    """Parses the metadata. An earlier format is upgraded, and its `arrays` with it."""
    try:
        fields = json_fields(metadata, Record.__struct_fields__)
        upgrade(path, version_of(path, metadata), fields, arrays)
        preprocessing = Preprocessing.from_json(json.dumps(fields["preprocessing"]))  # without NaNs
        return convert(fields | {"preprocessing": preprocessing}, Record)
    except (KeyError, TypeError, ValueError, yaml.YAMLError):
        raise InputError(f"{path} is damaged: its metadata cannot be read") from None


def _checksum(
    metadata: dict[str, str], arrays: dict[str, np.ndarray], version: int = FORMAT_VERSION
) -> str:
    layout = {name: (array.dtype.name, array.shape) for name, array in arrays.items()}
    digest = hashlib.sha256(json.dumps([metadata, layout], sort_keys=True).encode())
    in_order = [arrays[name] for name in sorted(arrays)]
    pieces = [tensor_digests(in_order)] if hashes_each_tensor(version) else map(bytes_of, in_order)
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()
