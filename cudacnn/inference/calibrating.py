"""Fits a trained model's calibration, as its run ends."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from cudacnn.config import Config
from cudacnn.data import Dataset, DataSplit
from cudacnn.inference import novelty
from cudacnn.inference.model import Model, Outputs
from cudacnn.inference.pixel_statistics import pixel_statistics
from cudacnn.inference.thresholds import best_f1_thresholds
from cudacnn.inference.voting import VoteTotals
from cudacnn.runs.calibration import Calibration, Gaussian, HeldOutPredictions

TRAINING_IMAGES = 1024  # for the class means
MOST_CLASS_MEANS = 128  # more classes share one, since each mean adds to every prediction's time
MOST_HELD_OUT_IMAGES, MOST_HELD_OUT_VALUES = 20_000, 1 << 22  # a checkpoint keeps them
CLEAR_NOVELTY = 1.5  # leaving out every image over 1 would narrow the limits
MOST_FITTED_VALUES = 1 << 20
TEMPERATURES = (1 / 128, 16)
PRIOR_SCALE = 0.25  # of the log temperature's Laplace prior


def calibrate(
    model: Model, dataset: Dataset, known: Mapping[str, Outputs] | None = None
) -> dict[str, np.ndarray]:
    """Sets `model.calibration`, and returns the tensors to add to its checkpoint.

    `known` spares the pass over a split, by giving the outputs for all of its images. Those under
    `train` must come from frozen features, with logits that are out of fold.
    """
    known, classes = known or {}, len(model.classes)
    frozen = "train" in known

    def outputs(name: str, positions: np.ndarray) -> Outputs:
        split = dataset.splits[name]
        if name in known:
            return Outputs(known[name].logits[..., positions, :], known[name].features[positions])
        return model.outputs(split.images, split.rows[positions])

    def described(split: DataSplit, positions: np.ndarray, found: Outputs) -> list[np.ndarray]:
        pixels = pixel_statistics(split.images, split.rows[positions], model.preprocessing)
        return novelty.descriptors(found.features, pixels, split.images.shape[-1])

    room = max(min(MOST_HELD_OUT_IMAGES, MOST_HELD_OUT_VALUES // classes), 1)
    held_out: list[tuple[DataSplit, np.ndarray]] = []
    genuine = None
    if validation := dataset.validation:
        found = outputs("validation", positions := validation.spread(room))
        held_out.append((validation.select(positions), found.logits))
        genuine, room = described(validation, positions, found), room - len(positions)
    if frozen and room:
        positions = dataset.train.spread(room)
        held_out.append((dataset.train.select(positions), known["train"].logits[..., positions, :]))

    has_means = not model.multilabel and classes <= MOST_CLASS_MEANS
    groups = dataset.train.labels if has_means else np.zeros(len(dataset.train), int)
    labelled = np.arange(len(groups)) < len(groups) - len(dataset.unlabelled or ())
    positions = _balanced_sample(2 * groups + labelled)  # each class, with and without labels
    training = described(dataset.train, positions, outputs("train", positions))

    def fitted_on(kept: np.ndarray) -> tuple[Gaussian, ...]:
        sample = novelty.Sample([each[kept] for each in training], groups[positions[kept]])
        return novelty.fit_gaussians(sample, genuine, bool(model.config.train.weights), frozen)

    gaussians = fitted_on(kept := labelled[positions])
    if not kept.all():  # a student's unlabelled photos count too, except the strangers among them
        gaussians = fitted_on(kept | (novelty.Novelty(gaussians)(training) < CLEAR_NOVELTY))
    expected = 1.0 if frozen else _expected_temperature(model.config)
    calibration = _from_held_out(held_out, expected) if held_out else Calibration()
    tensors = replace(calibration, gaussians=gaussians).tensors()
    model.calibration = Calibration.from_tensors(tensors)  # rounded, as it is saved
    return tensors


def _balanced_sample(groups: np.ndarray) -> np.ndarray:
    """The positions of as many images of each group, evenly spaced, or of all that it has."""
    order, counts = groups.argsort(kind="stable"), np.unique(groups, return_counts=True)[1]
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


def _from_held_out(parts: list[tuple[DataSplit, np.ndarray]], expected: float) -> Calibration:
    """From the images of each part and their logits, and the temperature's prior value."""
    split = DataSplit.joined([split for split, _ in parts])
    multilabel = split.labels.ndim == 2
    logits = np.concatenate([each.reshape(-1, *each.shape[-2:]) for _, each in parts], axis=1)
    fitted = split.spread(math.ceil(MOST_FITTED_VALUES / logits[:, 0].size))
    temperature = expected * fit_temperature(logits[:, fitted] / expected, split.labels[fitted])
    probabilities = _probabilities(logits / temperature, multilabel).astype(np.float32)
    thresholds = best_f1_thresholds(probabilities, split.labels) if multilabel else 0.5
    held_out = HeldOutPredictions(probabilities, split.labels, split.digests)
    return Calibration(temperature, thresholds, held_out=held_out)


def fit_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """The most probable temperature for heads x images x classes logits, by golden-section search.

    A few dozen images misjudge it by more than most models are off. Under a Laplace prior it stays
    at 1 unless they clearly disagree, and follows them closely when they do.

    As in Platt scaling, n labels count as right with probability (n + 1) / (n + 2). Otherwise, a
    few images without a mistake would leave the model certain.
    """
    multilabel, doubt, logits = labels.ndim == 2, 1 / (labels.size + 2), logits.astype(float)
    classes = np.arange(logits.shape[2])

    def right_and_wrong(logits: np.ndarray) -> list[np.ndarray]:  # 1 - right would round to 0
        if multilabel:
            return [_probabilities(np.where(to, logits, -logits), True) for to in (labels, ~labels)]
        found, is_label = _probabilities(logits, False), labels[:, None] == classes
        return [found[is_label], found.sum(1, where=~is_label)]

    def loss(log_temperature: float) -> float:
        right, wrong = np.log(np.add(right_and_wrong(logits / math.exp(log_temperature)), 1e-300))
        return abs(log_temperature) / PRIOR_SCALE - ((1 - doubt) * right + doubt * wrong).sum()

    ratio = (math.sqrt(5) - 1) / 2
    # The search moves `far` in towards `near`, or swaps them, and reuses the loss at `inner`.
    far, near = map(math.log, TEMPERATURES)
    least = loss(inner := far + ratio * (near - far))
    while abs(near - far) > 0.02:
        if (value := loss(trial := near + ratio * (far - near))) < least:
            near, inner, least = inner, trial, value
        else:
            far, near = near, trial
    return math.exp(inner)


def _probabilities(logits: np.ndarray, multilabel: bool) -> np.ndarray:
    return VoteTotals.of(logits, np.ones(len(logits)), multilabel).probabilities
