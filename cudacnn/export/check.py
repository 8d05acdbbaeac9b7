"""Compares an export, run by ONNX Runtime, with the model that it came from."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cudacnn.data import Preprocessing
from cudacnn.data.digests import are_among
from cudacnn.data.download import REMOTES, folder_of
from cudacnn.data.load import load_dataset
from cudacnn.data.preprocessing.preparation import prepare
from cudacnn.data.samples import VALIDATION
from cudacnn.errors import Failure, InputError
from cudacnn.export.runtime import ExportedModel
from cudacnn.inference.ensemble import EnsembleEvaluation
from cudacnn.inference.metrics import Scores
from cudacnn.inference.model import Model
from cudacnn.inference.thresholds import decision_for

TOLERANCE = 1e-3  # in a probability; both sides sum in float32, in different orders
NOVELTY_TOLERANCE = 0.01  # relative
REAL_IMAGES, RANDOM_IMAGES = 32, 4
ENOUGH_IMAGES = 100  # to see a point of accuracy
TRAINING_IMAGES = 200  # are scored too, if fewer than that are held out


def training_sample(model: Model, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Some training images, as stored, and their labels. Raises Failure or OSError if gone."""
    options = model.config.data
    if not options.path and options.dataset in REMOTES and not folder_of(options.dataset).is_dir():
        raise Failure(f"{options.dataset} is not on this machine")
    dataset = load_dataset(options.model_copy(update={"unlabelled": None}), model.provenance)
    if dataset.classes != model.classes:
        raise Failure("the model's data now has other classes")
    split = dataset.train.select(dataset.train.spread(count))
    images = [prepare(each, model.preprocessing) for each in split.read(split.rows)]
    return np.stack(images), split.labels


def random_images(numbers: Preprocessing) -> np.ndarray:
    """Noise with the data's mean and spread, as stored."""
    noise = np.random.default_rng(0).standard_normal((RANDOM_IMAGES, *numbers.shape))
    pixels = (noise * numbers.std + numbers.mean) * numbers.full_scale
    if numbers.dtype != "float32":
        pixels = pixels.clip(0, numbers.full_scale)
    return pixels.astype(numbers.dtype)


def largest_difference(exported: ExportedModel, model: Model, stored: np.ndarray) -> float:
    """The largest difference in any probability. Raises Failure if the novelties differ."""
    rows = np.arange(len(stored))
    actual, expected = (each.answers(stored, rows, quiet=True) for each in (exported, model))
    agrees = np.allclose(actual.novelty, expected.novelty, NOVELTY_TOLERANCE, NOVELTY_TOLERANCE)
    if actual.novelty.any() and not agrees:
        raise Failure("ONNX Runtime disagrees with the model about which images are unknown")
    probabilities = decision_for([model]).probabilities(expected.totals)
    return float(np.abs(actual.totals.probabilities - probabilities).max())


def compared_scores(
    model: Model, exports: Sequence[ExportedModel], data: Path | None
) -> dict[str, list[Scores]]:
    """Each export's scores, by kind of image. The test split chooses nothing, so it is left out."""
    run = model.provenance
    if data:
        evaluation = EnsembleEvaluation(exports, data)
        new = ~evaluation.seen & ~are_among(evaluation.splits[0].digests, run.images.test)
        if not new.any():
            problem = f"every image of {data} is in the run's own splits, or a copy of one there"
            raise InputError(f"{problem}; name other images")
        return {"held-out": [scores.select(new) for scores in evaluation.scores("soft").each]}
    found, held_out = {}, 0
    if "validation" in run.fingerprint:
        evaluation = EnsembleEvaluation(exports, None, split=VALIDATION)
        found["held-out"], held_out = evaluation.scores("soft").each, len(evaluation.seen)
    if held_out < ENOUGH_IMAGES:  # they understate a loss, but show a large one
        try:
            images, labels = training_sample(model, TRAINING_IMAGES)
        except (Failure, OSError) as error:
            raise InputError(f"{error}; name images to check the weights on with --data") from None
        decide, rows = decision_for(exports), np.arange(len(images))
        answers = (export.answers(images, rows).totals.probabilities for export in exports)
        found["training"] = [Scores.of(each, labels, decide(each)) for each in answers]
    return found
