"""Fits a trained model's calibration, as its run ends."""

import math
from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from cudacnn.config import Config
from cudacnn.data import Dataset, DataSplit
from cudacnn.inference import novelty
from cudacnn.inference.model import Model, Outputs
from cudacnn.inference.novelty_fitting import Network, Sample, fit_gaussians
from cudacnn.inference.pixel_statistics import pixel_statistics
from cudacnn.inference.scaling import fit_scaling, mean_probabilities, prior_shift
from cudacnn.inference.thresholds import best_f1_thresholds, with_weighted_winner
from cudacnn.runs.calibration import Calibration, Gaussian, HeldOutPredictions

TRAINING_IMAGES = 1024  # for the class means
MOST_CLASS_MEANS = 128  # more classes share one, since each mean adds to every prediction's time
MOST_HELD_OUT_IMAGES, MOST_HELD_OUT_VALUES = 20_000, 1 << 22  # a checkpoint keeps them
# An unlabelled photo of this novelty is a stranger. A bound of 1 would also leave out the unusual
# genuine ones, and so narrow the limits.
CLEAR_NOVELTY = 1.5
MOST_FITTED_VALUES = 1 << 20  # logits, which the search for a temperature reads many times
# A weighted class wins against one that is at most this many times as likely. With its whole
# weight, most answers of a rare class would be wrong.
MOST_CLASS_WEIGHT = 3
# The share of the `prior_shift` that steps give the logits. The probe's have all of it,
# but a network memorises a rare class's few images, whatever they weigh.
SHIFT_LEARNED = 0.4


def calibrate(
    model: Model, dataset: Dataset, weights: np.ndarray, known: Mapping[str, Outputs] | None = None
) -> dict[str, np.ndarray]:
    """Sets `model.calibration`, and returns the tensors to add to its checkpoint.

    `weights` says how much each training image counted. `known` spares the pass over a split, by
    giving the outputs for all of its images. Those under `train` must come from the linear probe,
    with logits that are out of fold.
    """
    known, classes = known or {}, len(model.classes)
    out_of_fold = known.get("train")
    room = max(min(MOST_HELD_OUT_IMAGES, MOST_HELD_OUT_VALUES // classes), 1)
    held_out: list[tuple[DataSplit, np.ndarray]] = []
    genuine = None
    if validation := dataset.validation:
        positions = validation.spread(room)
        logits, genuine = _measured(model, validation, positions, known.get("validation"))
        held_out.append((validation.select(positions), logits))
        room -= len(positions)
    if out_of_fold and room:
        positions = dataset.train.spread(room)
        held_out.append((dataset.train.select(positions), out_of_fold.logits[positions]))

    shift = prior_shift(dataset.train.labels, weights, classes)
    calibration = _fit_probabilities(model.config, held_out, shift, is_probe=bool(out_of_fold))
    gaussians = _fit_novelty(model, dataset, genuine, out_of_fold)
    tensors = replace(calibration, gaussians=gaussians).tensors()
    model.calibration = Calibration.from_tensors(tensors)  # rounded, as it is saved
    return tensors


def _measured(
    model: Model, split: DataSplit, positions: np.ndarray, known: Outputs | None
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The logits of the images at those positions, and their descriptors for `unknown`."""
    rows = split.rows[positions]
    logits, features = (x[positions] for x in known) if known else model.outputs(split.images, rows)
    pixels = pixel_statistics(split.images, rows, model.preprocessing)
    return logits, novelty.descriptors(features, pixels, split.images.shape[-1])


def _fit_novelty(
    model: Model, dataset: Dataset, genuine: list[np.ndarray] | None, probed: Outputs | None
) -> tuple[Gaussian, ...]:
    """Fits the Gaussians for `unknown` on a sample of the training images.

    `genuine` describes the validation images. `probed` has the training images' frozen features.
    """
    train, options = dataset.train, model.config.train
    has_means = not model.multilabel and len(model.classes) <= MOST_CLASS_MEANS
    classes = train.labels if has_means else np.zeros(len(train), int)
    groups = train.digests if train.groups is None else train.groups
    labelled = np.arange(len(train)) < len(train) - len(dataset.unlabelled or ())
    positions = _balanced_sample(2 * classes + labelled)  # each class, with and without labels
    described = _measured(model, train, positions, probed)[1]
    # A student trains all its layers for so long that they are like a new network's.
    is_tuned = options.weights and not options.teacher
    network: Network = "frozen" if probed else "fine-tuned" if is_tuned else "new"

    def fitted_on(kept: np.ndarray) -> tuple[Gaussian, ...]:
        at = positions[kept]
        sample = Sample([each[kept] for each in described], classes[at], groups[at])
        return fit_gaussians(sample, genuine, network)

    gaussians = fitted_on(kept := labelled[positions])
    if kept.all():
        return gaussians
    # A student's unlabelled photos count too, except the strangers among them.
    return fitted_on(kept | (novelty.Novelty(gaussians)(described) < CLEAR_NOVELTY))


def _balanced_sample(strata: np.ndarray) -> np.ndarray:
    """The positions of as many images of each stratum, evenly spaced, or of all that it has."""
    order, counts = strata.argsort(kind="stable"), np.unique(strata, return_counts=True)[1]
    most = TRAINING_IMAGES // len(counts)
    picks = [
        start + np.linspace(0, count - 1, min(count, most)).astype(int)
        for start, count in zip(counts.cumsum() - counts, counts, strict=True)
    ]
    return np.sort(order[np.concatenate(picks)])


def _expected_temperature(config: Config) -> float:
    """Soft targets leave a network underconfident, by a factor that varies little between runs."""
    is_softened = config.train.teacher and not config.data.multilabel
    return (0.7 if is_softened else 1) * math.exp(-3 * config.train.label_smoothing)


def _fit_probabilities(
    config: Config, parts: list[tuple[DataSplit, np.ndarray]], shift: np.ndarray, is_probe: bool
) -> Calibration:
    """Fits the scaling and the thresholds on held-out splits, each given with its logits."""
    multilabel = config.data.multilabel
    expected, learned = (1.0, 1.0) if is_probe else (_expected_temperature(config), SHIFT_LEARNED)
    class_weights = np.exp(shift).clip(1, MOST_CLASS_WEIGHT)
    thresholds = 1 / (1 + class_weights)
    if multilabel:  # labels do not compete, so their weights act through the thresholds alone
        class_weights = np.ones(len(shift))
    if not parts:
        return Calibration(expected, -learned * shift, class_weights, thresholds)

    split = DataSplit.joined([split for split, _ in parts])
    logits = np.concatenate([each.reshape(-1, *each.shape[-2:]) for _, each in parts], axis=1)
    fitted = split.spread(math.ceil(MOST_FITTED_VALUES / logits[:, 0].size))
    factor, bias = fit_scaling(logits[:, fitted] / expected, split.labels[fitted], shift, learned)
    calibration = Calibration(expected * factor, bias, class_weights)
    probabilities = mean_probabilities(calibration.scaled(logits), multilabel)
    probabilities = with_weighted_winner(probabilities, class_weights).astype(np.float32)
    if multilabel:
        thresholds = best_f1_thresholds(probabilities, split.labels, thresholds)
    held_out = HeldOutPredictions(probabilities, split.labels, split.digests)
    return replace(calibration, thresholds=thresholds, held_out=held_out)
