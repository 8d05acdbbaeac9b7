"""Writes a model in the format that the file's name asks for."""

from pathlib import Path
from typing import get_args

import numpy as np
from msgspec import Struct

from cudacnn.errors import Failure, InputError
from cudacnn.export import check
from cudacnn.export.graph import WeightType
from cudacnn.export.model import Answering, to_onnx
from cudacnn.export.runtime import ExportedModel, open_session
from cudacnn.inference.model import Model
from cudacnn.inference.thresholds import Decision
from cudacnn.runs.checkpoint import Checkpoint
from cudacnn.runs.weights import encode_weights, holds_exported_weights, link_to
from cudacnn.system.console import counted, quantity, say
from cudacnn.system.devices import open_device
from cudacnn.system.files import replace_file, require_place, require_replaceable

ONNX_PRODUCER = b"\x12\x07cudacnn"  # producer_name, as ONNX encodes it
MOST_LOST = 0.01  # of accuracy, to smaller weights


class ExportOptions(Struct, frozen=True):
    """The options of `cudacnn export`."""

    decide: Decision
    weights: WeightType = "fp32"
    unknown: bool = False
    data: Path | None = None  # on which to check smaller weights

    def __post_init__(self) -> None:
        if self.weights not in get_args(WeightType):
            raise InputError(f"the weights must be fp32, fp16 or int8, not `{self.weights}`")
        if self.data and self.weights == "fp32":
            raise InputError("--data has no effect without --weights int8 or fp16")


def export_checkpoint(checkpoint: Checkpoint, file: Path, options: ExportOptions) -> str:
    """Checks and writes the file, and returns a line that describes it."""
    if (write := {".onnx": _onnx, ".safetensors": _weights}.get(file.suffix.lower())) is None:
        raise InputError(f"{file} must name a file that ends in .onnx or .safetensors")
    backend = open_device("cpu", checkpoint.config.train)  # a GPU's bf16 would blur the check
    content, remark = write(Model(checkpoint, backend), file, options)
    replace_file(file, content)
    return f"{file}: {quantity(len(content), 'B')}. {remark}"


def _weights(model: Model, file: Path, options: ExportOptions) -> tuple[bytes, str]:
    if options.weights != "fp32" or options.unknown or options.decide.chosen:
        raise InputError(f"{file} would hold only float32 weights; those options need FILE.onnx")
    require_place(file)
    if file.exists() and file.stat().st_size and not holds_exported_weights(file):
        problem = "exists and is not a model that cudacnn exported"
        raise InputError(f"{file} {problem}: remove it, or choose another name")
    encoded = encode_weights(model.checkpoint, model.network.parameters, file)
    return encoded, "The weights alone, in PyTorch's names and layouts"


def _onnx(model: Model, file: Path, options: ExportOptions) -> tuple[bytes, str]:
    require_replaceable(file, ONNX_PRODUCER, "a model that cudacnn exported")
    if options.unknown and not model.calibration.gaussians:
        cure = "`cudacnn train --resume RUN calibrate=true` adds that"
        raise InputError(f"{model.path} cannot flag unknown images; {cure}")
    if options.unknown and model.unknown_warning:
        say(model.unknown_warning)
    answering = Answering(
        model.classes,
        options.decide.thresholds,
        model.calibration,
        model.multilabel,
        model.head_input if options.unknown else None,
        link_to(model.checkpoint, file),
    )

    def exported(weights: WeightType) -> tuple[bytes, ExportedModel]:
        arrays = model.checkpoint.arrays
        content = to_onnx(model.network, arrays, model.transform, answering, weights)
        return content, ExportedModel(file, open_session(content))

    content, full = exported("fp32")
    agreement = _require_agreement(full, model)
    if options.weights == "fp32":
        return content, f"Under ONNX Runtime, {agreement}"
    content, small = exported(options.weights)
    return content, _require_accuracy(model, full, small, options)


def _require_agreement(exported: ExportedModel, model: Model) -> str:
    images = {"random": check.random_images(model.preprocessing)}
    try:
        images = {"real": check.training_sample(model, check.REAL_IMAGES)[0]} | images
    except (Failure, OSError) as error:
        say(f"checking on random images only: {error}")
    difference = check.largest_difference(exported, model, np.concatenate([*images.values()]))
    counts = " and ".join(f"{len(each)} {kind}" for kind, each in images.items())
    agreement = f"the largest difference in a probability is {difference:.1e}, on {counts} images"
    if not difference <= check.TOLERANCE:
        raise Failure(f"ONNX Runtime disagrees with the model, so nothing was written: {agreement}")
    return agreement


def _require_accuracy(
    model: Model, full: ExportedModel, small: ExportedModel, options: ExportOptions
) -> str:
    changes = []
    for kind, (before, after) in check.compared_scores(model, [full, small], options.data).items():
        images = len(before.labels)
        changed = (before.predictions != after.predictions).reshape(images, -1).any(1).sum()
        changes.append(
            f"On {counted(images, f'{kind} image')}, {options.weights} weights change "
            f"{counted(changed, 'answer')}, and the accuracy goes from {before.accuracy:.2%} to "
            f"{after.accuracy:.2%}"
        )
        if round(before.accuracy - after.accuracy, 9) > MOST_LOST:
            cure = "; try --weights fp16" if options.weights == "int8" else ""
            if images < check.ENOUGH_IMAGES:
                cure += ". One image is over a point here, so name more with --data"
            raise Failure(f"{changes[-1]}. That costs over a point, so nothing was written{cure}")
        if kind == "training":
            changes.append("Those understate a loss, so name more held-out images with --data")
    return ". ".join(changes)
