"""The checkpoint format: one safetensors file that stands alone. See docs/checkpoints.md."""

import contextlib
import functools
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
import yaml
from pydantic import BaseModel

from cudacnn.config import Config, saved_config
from cudacnn.config.schema import Override
from cudacnn.data import Preprocessing, Provenance
from cudacnn.data.splits.run_images import RunImages
from cudacnn.errors import InputError
from cudacnn.kernels.host import free_bytes
from cudacnn.runs.history import Row
from cudacnn.runs.migration import FORMAT_VERSION, upgrade

Choices = dict[str, str | int]  # values for keys of the `train` section


class Progress(BaseModel):
    epoch: int = 0  # how many are complete
    step: int = 0  # within the next
    loss_sum: float = 0.0  # these five cover that epoch so far
    right: float = 0.0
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


class Record(BaseModel):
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


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    record: Record
    arrays: dict[str, np.ndarray]

    @functools.cached_property
    def config(self) -> Config:
        return saved_config(self.record.config, self.record.name, self.record.source)

    @property
    def provenance(self) -> Provenance:
        record, images = self.record, RunImages.from_tensors(self.arrays)
        return Provenance(
            self.config.data, record.preprocessing, record.classes, record.fingerprint, images
        )


def encode(record: Record, arrays: dict[str, np.ndarray]) -> bytes:
    metadata = {key: json.dumps(value) for key, value in record.model_dump().items()}
    metadata |= {"format": "cudacnn", "format_version": str(FORMAT_VERSION)}
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    return safetensors.numpy.save(arrays, metadata | {"sha256": _digest(metadata, arrays)})


def read_tensors(path: Path) -> tuple[dict[str, str], dict[str, np.ndarray]]:
    with _opened(path, copies=2) as file:  # it is mapped, and then copied
        if any(file.get_slice(name).get_dtype() == "BF16" for name in file.keys()):  # noqa: SIM118
            import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16, and is slow to import)
        return file.metadata() or {}, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def read_record(path: Path) -> Record:
    """Reads only the header, so it is quick, but does not verify the checksum."""
    with _opened(path) as file:
        return _record(path, file.metadata() or {}, {})


@contextlib.contextmanager
def _opened(path: Path, copies: int = 0) -> Iterator[safetensors.safe_open]:
    """The library refuses a header of over 100 MB, or one that claims more than the file holds."""
    try:
        if copies * path.stat().st_size > free_bytes():
            raise InputError(f"{path} is too large for the memory that is free")
        with safetensors.safe_open(path, "np") as file:
            yield file
    except (safetensors.SafetensorError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{path} is truncated, damaged or not a checkpoint ({error})") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error}") from None


def read_checkpoint(path: Path) -> Checkpoint:
    return verified(path, *read_tensors(path))


def verified(path: Path, metadata: dict[str, str], arrays: dict[str, np.ndarray]) -> Checkpoint:
    if metadata.get("format") != "cudacnn":
        raise InputError(f"{path} is not a cudacnn checkpoint; `train.weights` can start from it")
    _format_version(path, metadata)  # a later format may have another checksum
    if metadata.pop("sha256", None) != _digest(metadata, arrays):
        raise InputError(f"{path} is damaged or was altered: its checksum does not match")
    return Checkpoint(path, _record(path, metadata, arrays), arrays)


def _format_version(path: Path, metadata: dict[str, str]) -> int:
    version = metadata.get("format_version", "")
    if version not in map(str, range(1, FORMAT_VERSION + 1)):
        raise InputError(f"{path} has format version {version}: open it with a newer cudacnn")
    return int(version)


def _record(path: Path, metadata: dict[str, str], arrays: dict[str, np.ndarray]) -> Record:
    """Upgrades an earlier format, and `arrays` with it."""
    try:
        fields = {key: json.loads(metadata[key]) for key in Record.model_fields if key in metadata}
        upgrade(path, _format_version(path, metadata), fields, arrays)
        preprocessing = Preprocessing.model_validate_json(json.dumps(fields.pop("preprocessing")))
        return Record(**fields, preprocessing=preprocessing)
    except (KeyError, TypeError, ValueError, yaml.YAMLError):
        raise InputError(f"{path} is damaged: its metadata cannot be read") from None


def _digest(metadata: dict[str, str], arrays: dict[str, np.ndarray]) -> str:
    layout = {name: (array.dtype.name, array.shape) for name, array in arrays.items()}
    digest = hashlib.sha256(json.dumps([metadata, layout], sort_keys=True).encode())
    for name in sorted(arrays):
        digest.update(arrays[name].ravel().view(np.uint8).data)
    return digest.hexdigest()
