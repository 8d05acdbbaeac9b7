"""Converts the original's `checkPoint.txt`, a flat list of numbers, to a checkpoint."""

import math
import re
from pathlib import Path

import numpy as np

from cudacnn.convert.conversion import Conversion
from cudacnn.convert.graph import execution_order
from cudacnn.convert.network import WEIGHTED
from cudacnn.convert.syntax import read_text
from cudacnn.data.splits.run_images import RunImages
from cudacnn.errors import InputError
from cudacnn.layers import Network
from cudacnn.layers.dense import FC, Linear
from cudacnn.layers.joining import Branch, Combine
from cudacnn.runs.checkpoint import Progress, Record, encode

MAX_BYTES = 1 << 30
INTERLEAVED = ("CONVCFM", "CONV", "NIN", "LOCAL")  # each filter is followed by its own bias


def convert_checkpoint(conversion: Conversion, path: Path) -> tuple[bytes, list[str]]:
    """The checkpoint's content, and notes on what it does and does not carry over."""
    config, data = conversion.config, conversion.data
    for layer in conversion.layers.values():
        if layer.kind == "SOFTMAX" and layer.block.whole("NUM_CLASSES") != len(data.classes):
            problem = f"the data has {len(data.classes)} classes, so this head's weights do not fit"
            raise layer.block.error("NUM_CLASSES", problem)
    numbers, wanted = _read_numbers(path), conversion.network.parameter_count
    if len(numbers) != wanted:
        images = "x".join(map(str, conversion.network.shape[1:3]))
        raise InputError(
            f"{path} holds {len(numbers):,} numbers, but the network has {wanted:,} parameters on "
            f"images of {images}: it is cut short, or belongs to another config or data set"
        )
    arrays = _unpack(conversion, numbers)
    _fold_dropout(conversion.network, arrays)
    record = Record(
        name=config.name,
        source=config.source,
        config=config.to_yaml(),
        overrides=[],
        classes=data.classes,
        preprocessing=data.original_preprocessing,
        fingerprint={},
        optimizers={},
        progress=Progress(),
    )
    return encode(record, arrays | RunImages.unknown().tensors()), _notes(conversion)


def _read_numbers(path: Path) -> np.ndarray:
    words = (found[0] for found in re.finditer(r"\S+", read_text(path, MAX_BYTES)))
    try:
        with np.errstate(over="ignore"):
            numbers = np.fromiter(map(float, words), np.float32)
    except ValueError as error:
        raise InputError(f"{path} should hold only numbers: {str(error)[:100]}") from None
    if len(broken := np.flatnonzero(~np.isfinite(numbers))):
        raise InputError(f"{path}: number {broken[0] + 1:,} is not finite, so that run diverged")
    return numbers


def _unpack(conversion: Conversion, numbers: np.ndarray) -> dict[str, np.ndarray]:
    arrays = {}
    for name in execution_order(conversion.layers):
        if (kind := conversion.layers[name].kind) not in WEIGHTED:
            continue
        weight, bias = (conversion.network.parameters[f"{name}.{r}"] for r in ("weight", "bias"))
        own, numbers = np.split(numbers, [weight.count + bias.count])
        rows = own.reshape(bias.count if kind in INTERLEAVED else 1, -1)
        weights, biases = np.hsplit(rows, [weight.count // len(rows)])
        arrays[weight.name] = weights.reshape(weight.shape)
        arrays[bias.name] = biases.reshape(bias.shape)
    return arrays


def _fold_dropout(network: Network, arrays: dict[str, np.ndarray]) -> None:
    """Folds dropout's test-time factor into the weights of the layers that read an FC's output.

    The original scales that output by 1 - dropout after its activation.
    """
    scales: dict[str, np.ndarray] = {}
    for layer in network.layers:
        if isinstance(layer, Linear | Branch | Combine):
            incoming = np.concatenate(
                [
                    scales.get(name, np.ones(math.prod(network.shapes[name])))
                    for name in layer.inputs
                ]
            )
            if isinstance(layer, Linear):
                arrays[f"{layer.name}.weight"] *= incoming
            else:
                scales[layer.name] = incoming
        if isinstance(layer, FC):
            scales[layer.name] = np.full(network.shapes[layer.name][-1], 1 - layer.dropout)


def _notes(conversion: Conversion) -> list[str]:
    data = conversion.data
    notes = [
        f"pixels v enter as {data.scaling.formula}, as in the original's {data.reader} reader; "
        "--scaling names another",
        "max pooling is exact here, while the original's missed some maxima, so answers can differ",
        "the YAML describes the network as it was trained, defects included; to train it afresh as "
        "it was written, convert without --checkpoint",
    ]
    if data.scaling.mean is None:
        notes.append("the mean image was never saved, so each channel's mean stands in for it")
    if data.reader == "cifar10":
        notes.append("they expect inputs in the hundreds, so train on from them at a low rate")
    if data.reader == "chinese":
        notes.append("classes are taken in name order; the original's order was never saved")
    if any(isinstance(layer, FC) and layer.dropout for layer in conversion.network.layers):
        notes.append("dropout's test-time factor is folded into the weights that follow it")
    notes.append("there is no training state to resume; `train.weights=` starts a run from them")
    return [f"weights: {note}" for note in notes]
