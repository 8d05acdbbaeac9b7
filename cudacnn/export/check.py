"""Compares an export, run by ONNX Runtime, with the model that it came from."""

import os
from typing import TYPE_CHECKING

import numpy as np

from cudacnn.data import Preprocessing, load_dataset, prepare
from cudacnn.data.download import REMOTES, folder_of
from cudacnn.errors import Failure
from cudacnn.export.model import INPUT, OUTPUT
from cudacnn.inference.model import Model
from cudacnn.inference.voting import VoteTotals

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

TOLERANCE = 1e-3  # in a probability; both sides sum in float32, in different orders
REAL_IMAGES, RANDOM_IMAGES, BATCH = 32, 4, 8


def real_images(model: Model) -> np.ndarray:
    """A spread of the training images, as stored. Raises Failure or OSError if they have gone."""
    options = model.config.data
    if not options.path and options.dataset in REMOTES and not folder_of(options.dataset).is_dir():
        raise Failure(f"{options.dataset} is not on this machine")
    split = load_dataset(options).train
    chosen = split.spread(REAL_IMAGES)
    return np.stack([prepare(each, model.preprocessing) for each in split.read(split.rows[chosen])])


def random_images(numbers: Preprocessing) -> np.ndarray:
    """Noise with the data's mean and spread, as stored."""
    noise = np.random.default_rng(0).standard_normal((RANDOM_IMAGES, *numbers.shape))
    pixels = (noise * numbers.std + numbers.mean) * numbers.full_scale
    if numbers.dtype != "float32":
        pixels = pixels.clip(0, numbers.full_scale)
    return pixels.astype(numbers.dtype)


def open_session(exported: bytes) -> "InferenceSession":
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # its builds report home by default
    try:
        import onnxruntime
    except ImportError:
        advice = "run `pip install onnxruntime`, or use a Python that it supports"
        raise Failure(f"ONNX files are checked and run by ONNX Runtime: {advice}") from None
    return onnxruntime.InferenceSession(exported, providers=["CPUExecutionProvider"])


def largest_difference(exported: bytes, model: Model, stored: np.ndarray) -> float:
    """The largest difference in any probability, over the images whose outputs are finite."""
    logits = np.stack(model.activations(stored, ())).reshape(-1, len(stored), len(model.classes))
    expected = VoteTotals.of(logits, np.ones(len(logits))).probabilities
    if not (defined := np.isfinite(expected).all(1)).any():
        raise Failure(f"{model.checkpoint.path} gives outputs that are not finite")
    images = np.moveaxis(stored, -1, 1).astype(np.float32) / model.preprocessing.full_scale
    session = open_session(exported)
    images = images.reshape(-1, *session.get_inputs()[0].shape[1:])
    batches = np.split(images, range(BATCH, len(images), BATCH))
    actual = np.concatenate([session.run([OUTPUT], {INPUT: batch})[0] for batch in batches])
    return float(np.abs(actual - expected)[defined].max())
