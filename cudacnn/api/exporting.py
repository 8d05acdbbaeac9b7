"""Writes a model in the format that the file's name asks for."""

from pathlib import Path

import numpy as np

from cudacnn import export
from cudacnn.errors import Failure, InputError
from cudacnn.inference.model import Model
from cudacnn.runs.checkpoint import Checkpoint
from cudacnn.runs.weights import encode_weights, holds_exported_weights
from cudacnn.system.console import quantity, say
from cudacnn.system.devices import open_device
from cudacnn.system.files import replace_file, require_place, require_replaceable

ONNX_PRODUCER = b"\x12\x07cudacnn"  # producer_name, as ONNX encodes it


def export_checkpoint(checkpoint: Checkpoint, file: Path) -> str:
    """Returns a line that describes the file."""
    if (write := {".onnx": _onnx, ".safetensors": _weights}.get(file.suffix.lower())) is None:
        raise InputError(f"{file} must name a file that ends in .onnx or .safetensors")
    backend = open_device("cpu", checkpoint.config.train)  # a GPU's bf16 would blur the check
    content, remark = write(Model(checkpoint, backend), file)
    replace_file(file, content)
    return f"{file}: {quantity(len(content), 'B')}. {remark}"


def _weights(model: Model, file: Path) -> tuple[bytes, str]:
    require_place(file)
    if file.exists() and file.stat().st_size and not holds_exported_weights(file):
        problem = "exists and is not a model that cudacnn exported"
        raise InputError(f"{file} {problem}: remove it, or choose another name")
    encoded = encode_weights(model.checkpoint, model.network.parameters, file)
    return encoded, "The weights alone, in PyTorch's names and layouts"


def _onnx(model: Model, file: Path) -> tuple[bytes, str]:
    require_replaceable(file, ONNX_PRODUCER, "a model that cudacnn exported")
    exported = export.to_onnx(
        model.network, model.checkpoint.arrays, model.transform, model.classes
    )
    images = {"random": export.random_images(model.preprocessing)}
    try:
        images = {"real": export.real_images(model)} | images
    except (Failure, OSError) as error:
        say(f"checking on random images only: {error}")
    difference = export.largest_difference(exported, model, np.concatenate([*images.values()]))
    counts = " and ".join(f"{len(each)} {kind}" for kind, each in images.items())
    agreement = f"the largest difference in a probability is {difference:.1e}, on {counts} images"
    if not difference <= export.TOLERANCE:
        raise Failure(f"ONNX Runtime disagrees with the model, so nothing was written: {agreement}")
    return exported, f"Under ONNX Runtime, {agreement}"
