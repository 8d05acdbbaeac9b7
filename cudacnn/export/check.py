"""Compares an export, run by ONNX Runtime, with the model that it came from."""

from pathlib import Path

import numpy as np

from cudacnn.data import Preprocessing, load_dataset, prepare
from cudacnn.data.download import REMOTES, folder_of
from cudacnn.data.samples import TEST, VALIDATION
from cudacnn.errors import Failure, InputError
from cudacnn.export.runtime import ExportedModel
from cudacnn.inference.ensemble import EnsembleEvaluation
from cudacnn.inference.metrics import Scores
from cudacnn.inference.model import Model

TOLERANCE = 1e-3  # in a probability; both sides sum in float32, in different orders
NOVELTY_TOLERANCE = 0.01  # relative
REAL_IMAGES, RANDOM_IMAGES = 32, 4
ENOUGH_IMAGES = 100  # to see a point of accuracy


def real_images(model: Model) -> np.ndarray:
    """A spread of the training images, as stored. Raises Failure or OSError if they have gone."""
    options = model.config.data
    if not options.path and options.dataset in REMOTES and not folder_of(options.dataset).is_dir():
        raise Failure(f"{options.dataset} is not on this machine")
    split = load_dataset(options, resumed=model.checkpoint.provenance).train
    chosen = split.spread(REAL_IMAGES)
    return np.stack([prepare(each, model.preprocessing) for each in split.read(split.rows[chosen])])


def random_images(numbers: Preprocessing) -> np.ndarray:
    """Noise with the data's mean and spread, as stored."""
    noise = np.random.default_rng(0).standard_normal((RANDOM_IMAGES, *numbers.shape))
    pixels = (noise * numbers.std + numbers.mean) * numbers.full_scale
    if numbers.dtype != "float32":
        pixels = pixels.clip(0, numbers.full_scale)
    return pixels.astype(numbers.dtype)


def largest_difference(exported: ExportedModel, model: Model, stored: np.ndarray) -> float:
    """The largest difference in any probability, over the images whose outputs are finite."""
    logits = np.stack(model.activations(stored, ()), 1).reshape(len(stored), -1)
    if not len(rows := np.flatnonzero(np.isfinite(logits).all(1))):
        raise Failure(f"{model.path} gives outputs that are not finite")
    actual, expected = (each.answers(stored, rows, quiet=True) for each in (exported, model))
    agrees = np.allclose(actual.novelty, expected.novelty, NOVELTY_TOLERANCE, NOVELTY_TOLERANCE)
    if actual.novelty.any() and not agrees:
        raise Failure("ONNX Runtime disagrees with the model about which images are unknown")
    return float(np.abs(actual.totals.probabilities - expected.totals.probabilities).max())


def held_out_scores(models: list[ExportedModel], data: Path | None) -> list[Scores]:
    """On `data`, or on the validation split. The test split is added only if that is too small."""
    if data:
        evaluation = EnsembleEvaluation(models, data)
        if evaluation.seen.all():
            raise InputError(f"the model was trained on every image of {data}; name other images")
        return [scores.select(~evaluation.seen) for scores in evaluation.scores("soft").each]
    images, parts = models[0].provenance.images, []
    splits = [VALIDATION] if len(images.held_out(VALIDATION)) else []
    if len(images.held_out(VALIDATION)) < ENOUGH_IMAGES and (len(images.test) or not splits):
        splits.append(TEST)
    for split in splits:
        parts.append(EnsembleEvaluation(models, None, split=split).scores("soft").each)
    return [*map(Scores.joined, zip(*parts, strict=True))]
