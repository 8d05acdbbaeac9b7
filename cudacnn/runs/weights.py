"""A model's weights alone, as safetensors in PyTorch's names and layouts."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy
from msgspec import Struct, convert

from cudacnn.data import Preprocessing
from cudacnn.errors import InputError
from cudacnn.runs.calibration import Calibration
from cudacnn.runs.checkpoint import Checkpoint, read_checkpoint
from cudacnn.runs.tensor_files import json_fields


class ExportRecord(Struct, frozen=True):
    """The metadata that cudacnn reads back from an export, be it weights or an ONNX file."""

    classes: tuple[str, ...]
    preprocessing: Preprocessing
    thresholds: tuple[float | None, ...] | None = None  # only an ONNX file has them
    checkpoint: str = ""  # its path from the export's folder
    # A run may be extended or replaced after an export, so these identify what it held then.
    fingerprint: dict[str, str] = {}
    seen_digest: str | None = None  # None in a file that does not say
    held_out_digest: str | None = None

    def __post_init__(self) -> None:
        if self.thresholds is not None and len(self.thresholds) != len(self.classes):
            raise ValueError("`classes` and `thresholds` differ in length")


def export_record(file: Path, metadata: Mapping[str, str]) -> ExportRecord:
    try:
        return convert(json_fields(metadata, ExportRecord.__struct_fields__), ExportRecord)
    except ValueError as error:
        raise InputError(f"{file} is damaged: its metadata cannot be read ({error})") from None


def encode_weights(checkpoint: Checkpoint, names: Iterable[str], file: Path) -> bytes:
    """The content of `file`: the named parameters, and what is needed to use them."""
    arrays = {name: np.ascontiguousarray(checkpoint.arrays[name]) for name in names}
    for name in [name for name in arrays if name.endswith(".running_mean")]:
        # PyTorch's BatchNorm has this counter in its state, though a momentum leaves it unused.
        arrays[name.removesuffix("running_mean") + "num_batches_tracked"] = np.zeros((), np.int64)
    calibration = Calibration.from_tensors(checkpoint.arrays)
    metadata = {
        "format": "pt",  # Hugging Face's loaders require it
        "producer": "cudacnn",
        "classes": json.dumps(checkpoint.record.classes),
        "preprocessing": checkpoint.record.preprocessing.to_json(),
        "temperature": json.dumps(calibration.temperature),
        "bias": json.dumps(np.resize(calibration.bias, len(checkpoint.record.classes)).tolist()),
    }
    return safetensors.numpy.save(arrays, metadata | link_to(checkpoint, file))


def link_to(checkpoint: Checkpoint, file: Path) -> dict[str, str]:
    """The metadata by which `source_checkpoint` finds the checkpoint from an exported file."""
    source = checkpoint.path.resolve()
    with contextlib.suppress(ValueError):  # on another drive
        source = Path(os.path.relpath(source, file.parent.resolve()))
    link = {
        "checkpoint": source.as_posix(),
        "fingerprint": checkpoint.record.fingerprint,
        "seen_digest": _seen_digest(checkpoint),
        "held_out_digest": held_out_digest(Calibration.from_tensors(checkpoint.arrays)),
    }
    return {key: json.dumps(value) for key, value in link.items()}


def _seen_digest(checkpoint: Checkpoint) -> str:
    """Unlike the fingerprint, it covers what a teacher or the starting weights had seen."""
    return hashlib.sha256(np.unique(checkpoint.provenance.images.seen).tobytes()).hexdigest()


def held_out_digest(calibration: Calibration) -> str | None:
    held_out = calibration.held_out
    return hashlib.sha256(held_out.probabilities.tobytes()).hexdigest() if held_out else None


def is_exported(metadata: Mapping[str, str]) -> bool:
    return metadata.get("producer") == "cudacnn"


def holds_exported_weights(file: Path) -> bool:
    try:
        with safetensors.safe_open(file, "np") as opened:
            return is_exported(opened.metadata() or {})
    except (safetensors.SafetensorError, OSError):
        return False


def source_checkpoint(file: Path, record: ExportRecord) -> Checkpoint | None:
    """The checkpoint that the weights came from, which knows the images that they have seen."""
    with contextlib.suppress(InputError):
        checkpoint = read_checkpoint(file.parent / record.checkpoint)
        has_seen_the_same = record.seen_digest in (None, _seen_digest(checkpoint))
        if checkpoint.record.fingerprint == record.fingerprint and has_seen_the_same:
            return checkpoint
    return None
