"""Fits the temperature and the bias that turn a network's logits into honest probabilities.

A few dozen held-out images misjudge both by more than most models are off. So each has a Laplace
prior, under which it stays put unless they clearly disagree, and follows them closely when they do.
"""

import math
from collections.abc import Callable

import numpy as np

from cudacnn.inference.voting import VoteTotals

TEMPERATURES, BIAS_FACTORS = (1 / 128, 16), (-0.5, 2)  # the ranges that are searched
PRIOR_SCALE = 0.25  # of the log temperature, and of the bias's factor
TOLERANCE, MOST_ROUNDS = 0.02, 6


def prior_shift(labels: np.ndarray, weights: np.ndarray, classes: int) -> np.ndarray:
    """What the images' weights add to each class's logit, in a model that fits them exactly."""
    with np.errstate(divide="ignore", invalid="ignore"):  # a class may have no weight at all
        if labels.ndim == 2:
            inside, outside = (weights @ each / each.sum(0) for each in (labels, ~labels))
        else:
            inside = np.bincount(labels, weights, classes) / np.bincount(labels, None, classes)
            outside = inside[inside > 0].min()
        return np.nan_to_num(np.log(inside / outside), posinf=0, neginf=0).round(6)


def fit_temperature(logits: np.ndarray, labels: np.ndarray, bias: np.ndarray | float = 0) -> float:
    """The best divisor of logits of heads x images x classes, to which `bias` is then added."""

    def loss(log_temperature: float) -> float:
        scaled = logits.astype(float) / math.exp(log_temperature) + bias
        return abs(log_temperature) / PRIOR_SCALE + _log_loss(scaled, labels)

    return math.exp(_minimum(loss, *map(math.log, TEMPERATURES)))


def fit_scaling(
    logits: np.ndarray, labels: np.ndarray, shift: np.ndarray, expected: float
) -> tuple[float, np.ndarray]:
    """The temperature, and the bias that undoes as much of the `prior_shift` as the logits have.

    `expected` is the share of it that they usually have. The two are fitted in turn.
    """

    def loss(trial: float) -> float:
        scaled = logits.astype(float) / temperature - trial * shift
        return abs(trial - expected) / PRIOR_SCALE + _log_loss(scaled, labels)

    factor = expected
    for _ in range(MOST_ROUNDS):
        temperature = fit_temperature(logits, labels, -factor * shift)
        if not shift.any() or abs((better := _minimum(loss, *BIAS_FACTORS)) - factor) < TOLERANCE:
            break
        factor = better
    return temperature, -factor * shift


def mean_probabilities(logits: np.ndarray, multilabel: bool) -> np.ndarray:
    """The heads' mean probabilities, from logits of heads x images x classes."""
    return VoteTotals.of(logits, np.ones(len(logits)), multilabel).probabilities


def _log_loss(logits: np.ndarray, labels: np.ndarray) -> float:
    """The summed loss, in which each of n labels is right with probability (n + 1) / (n + 2).

    That is Platt's rule. Without it, a few images without a mistake would leave the model certain.
    """
    # The probability of a wrong label is computed too, since 1 - right would round to 0.
    if labels.ndim == 2:
        signed = np.where(labels, logits, -logits)
        right, wrong = mean_probabilities(signed, True), mean_probabilities(-signed, True)
    else:
        found = mean_probabilities(logits, False)
        is_label = labels[:, None] == np.arange(logits.shape[2])
        right, wrong = found[is_label], found.sum(1, where=~is_label)
    doubt = 1 / (labels.size + 2)
    return -float(((1 - doubt) * np.log(right + 1e-300) + doubt * np.log(wrong + 1e-300)).sum())


def _minimum(loss: Callable[[float], float], far: float, near: float) -> float:
    """Finds where the loss is least between those two ends, by golden-section search."""
    ratio = (math.sqrt(5) - 1) / 2
    least = loss(inner := far + ratio * (near - far))
    while abs(near - far) > TOLERANCE:
        if (value := loss(trial := near + ratio * (far - near))) < least:
            near, inner, least = inner, trial, value
        else:
            far, near = near, trial
    return inner
