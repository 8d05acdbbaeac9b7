"""Turns probabilities into labels, by class weights and by thresholds from held-out images."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct

from cudacnn.config.document import suggestion
from cudacnn.config.schema import VoteMode
from cudacnn.errors import InputError
from cudacnn.inference.metrics import Curve, wilson_interval
from cudacnn.inference.predictor import Predictor, class_orders
from cudacnn.inference.voting import VoteTotals
from cudacnn.system.console import counted

Metric = Literal["recall", "precision"]
Targets = Mapping[object, float] | Sequence[str] | str | None  # by class, or as CLASS=FIGURE

LEAST_POSITIVES = 3  # a label with fewer held-out images keeps its default threshold
RAMP, LEAD = 16, 0.05  # see `with_weighted_winner`


class Threshold(NamedTuple):
    """One class's threshold, and what it does on the held-out images."""

    metric: Metric
    target: float
    probability: float
    recall: float
    precision: float
    images: int  # that the metric is a share of

    @property
    def too_few_images(self) -> bool:
        return self.images < images_needed(self.target)


def images_needed(target: float) -> float:
    """With fewer, even a perfect record is no proof of the target, at 95% confidence."""
    return math.ceil(math.log(0.05) / math.log(target)) if target < 1 else math.inf


def with_weighted_winner(probabilities: np.ndarray, class_weights: np.ndarray) -> np.ndarray:
    """Makes the class with the highest probability times weight the likeliest, just.

    Other probabilities hardly change, so they stay honest. A class that nearly wins rises steeply,
    since a jump would let rounding change a probability by a lot. LEAD breaks the tie at the top.
    """
    if (class_weights == 1).all():
        return probabilities
    plain, weighted = (
        each / each.max(1, keepdims=True) for each in (probabilities, probabilities * class_weights)
    )
    raised = (1 - LEAD) * np.maximum(plain, weighted**RAMP) + LEAD * weighted
    return raised / raised.sum(1, keepdims=True)


class Decision(Struct, frozen=True):
    """A rule from probabilities to labels."""

    thresholds: np.ndarray  # for each class, or NaN where it has none
    multilabel: bool
    chosen: dict[str, Threshold]  # those that were asked for, by class
    class_weights: np.ndarray

    def __call__(self, probabilities: np.ndarray) -> np.ndarray:
        """Each image's class or, in a multi-label model, whether it has each label.

        A class that reaches its threshold beats those without one, which beat those that miss.
        """
        reached = probabilities >= self.thresholds
        if self.multilabel:
            return reached
        if np.isnan(self.thresholds).all():
            return probabilities.argmax(1)
        ranks = reached.astype(int) - (probabilities < self.thresholds)
        return np.where(ranks == ranks.max(1, keepdims=True), probabilities, -1).argmax(1)

    def probabilities(self, totals: VoteTotals, mode: VoteMode = "soft") -> np.ndarray:
        """Those that the user sees. Class weights act after a vote, which would wash them out.

        Thresholds were chosen on probabilities, so they cannot apply to a count of votes.
        """
        has_thresholds = mode == "hard" and not np.isnan(self.thresholds).all()
        scores = totals.scores("soft" if has_thresholds else mode)
        return with_weighted_winner(scores, self.class_weights)

    @property
    def notes(self) -> Iterator[str]:
        for name, each in self.chosen.items():
            low, high = wilson_interval(getattr(each, each.metric), each.images)
            yield (
                f"`{name}` is decided by a threshold of {each.probability:.4g}. On held-out images "
                f"that gives a recall of {each.recall:.1%} and a precision of {each.precision:.1%} "
                f"(95% interval of the {each.metric}: {low:.1%} to {high:.1%})"
            )
            if each.too_few_images:
                needed = images_needed(each.target)
                yield (
                    f"That rests on {counted(each.images, 'image')}, too few to promise a "
                    f"{each.metric} of {100 * each.target:g}%"
                    + (f", which takes at least {needed:,}" if needed < math.inf else "")
                )


def decision_for(
    models: Sequence[Predictor], recall: Targets = None, precision: Targets = None
) -> Decision:
    classes, multilabel, orders = models[0].classes, models[0].multilabel, class_orders(models)
    pairs = list(zip(models, orders, strict=True))
    own = np.array([model.thresholds[order] for model, order in pairs], float)
    class_weights = np.mean([model.class_weights[order] for model, order in pairs], 0)
    with np.errstate(invalid="ignore"):  # a class may have no threshold in any model
        thresholds = np.nansum(own, 0) / np.isfinite(own).sum(0)
    chosen: dict[str, Threshold] = {}
    wanted: dict[Metric, Targets] = {"recall": recall, "precision": precision}
    for metric, targets in wanted.items():
        for name, target in _parsed(metric, targets, classes):
            if name in chosen:
                raise InputError(f"`{name}` has one threshold, so give it one recall or precision")
            chosen[name] = _choose(name, _held_out_curve(models, name), metric, target)
            thresholds[classes.index(name)] = chosen[name].probability
    return Decision(thresholds, multilabel, chosen, class_weights)


def _parsed(metric: str, targets: Targets, classes: Sequence[str]) -> Iterator[tuple[str, float]]:
    given = targets.items() if isinstance(targets, Mapping) else targets or ()
    for each in given if isinstance(targets, Mapping | list | tuple | None) else [targets]:
        name, figure = each if isinstance(each, tuple) else str(each).rpartition("=")[::2]
        try:
            target = float(figure)
        except (TypeError, ValueError):
            target = math.nan
        if name == "" or not 0 < target <= 1:
            problem = f"{metric} takes a class and a figure above 0 and at most 1"
            raise InputError(f"{problem}, such as {classes[0]}=0.95, not `{each}`")
        if str(name) not in classes:
            raise InputError(f"this model has no class `{name}`{suggestion(str(name), classes)}")
        yield str(name), target


def _held_out_curve(models: Sequence[Predictor], name: str) -> Curve:
    """An image's probability is the mean over the models that held it out, as in their vote."""
    parts = []
    for model in models:
        if not (held_out := model.calibration.held_out):
            raise InputError(
                f"{model.path} has no predictions on held-out images to choose a threshold on; "
                "if its run has a validation split, `cudacnn train --resume RUN calibrate=true` "
                "adds them"
            )
        index, labels = model.classes.index(name), held_out.labels
        is_positive = labels[:, index] if model.multilabel else labels == index
        parts.append((held_out.digests, held_out.probabilities[:, index], is_positive))
    digests, probabilities, positives = map(np.concatenate, zip(*parts, strict=True))
    _, first, image = np.unique(digests, return_index=True, return_inverse=True)
    if not positives[first].any():
        raise InputError(f"no held-out image is of `{name}`, so no threshold can be chosen for it")
    return Curve.of(np.bincount(image, probabilities) / np.bincount(image), positives[first])


def _choose(name: str, curve: Curve, metric: Metric, target: float) -> Threshold:
    """The threshold that reaches the target, and does best by the other metric."""
    positives = int(curve.hits[-1])
    if metric == "recall":
        # A new image scores below the k-th lowest of n with probability k / (n + 1).
        needed = min(math.ceil(target * (positives + 1) - 1e-9), positives)
        false_alarms = curve.taken - curve.hits
        at = np.flatnonzero(false_alarms == false_alarms[curve.hits >= needed][0])[-1]
    elif (reaching := curve.precision >= target).any():
        at = (curve.hits * reaching).argmax()
    else:
        problem = f"no threshold gives `{name}` a precision of {100 * target:g}% on held-out images"
        raise InputError(f"{problem}; the most is {curve.precision.max():.1%}")
    images = positives if metric == "recall" else int(curve.taken[at])
    threshold = _threshold_at(curve, at)
    if metric == "recall" and images < images_needed(target) and threshold > 0.5:
        # A few easy images must not make a class harder to find than it was without a threshold.
        at, threshold = np.flatnonzero(curve.probabilities >= 0.5)[-1], 0.5
    figures = float(curve.recall[at]), float(curve.precision[at])
    return Threshold(metric, target, threshold, *figures, images)


def _threshold_at(curve: Curve, at: int) -> float:
    """Halfway, in log-odds, from the lowest probability that is taken to the highest left."""
    if at + 1 == len(curve.probabilities):
        return float(curve.probabilities[at]) / 2
    pair = curve.probabilities[at : at + 2].astype(float)
    odds = math.sqrt(np.prod(pair.clip(1e-30) / (1 - pair).clip(1e-8)))
    return min(odds / (1 + odds), float(pair[0]))


def best_f1_thresholds(
    probabilities: np.ndarray, labels: np.ndarray, defaults: np.ndarray
) -> np.ndarray:
    """For each label. Its default is kept unless another threshold gives a better F1."""
    thresholds = defaults.copy()
    for index in np.flatnonzero(labels.sum(0) >= LEAST_POSITIVES):
        curve = Curve.of(probabilities[:, index], labels[:, index])
        f1 = 2 * curve.hits / (curve.taken + curve.hits[-1])
        if f1.max() > [0, *f1[curve.probabilities >= defaults[index]]][-1]:
            thresholds[index] = _threshold_at(curve, int(f1.argmax()))
    return thresholds
