"""Turns probabilities into labels, by class weights and by thresholds from held-out images."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from cudacnn.config.document import suggestion
from cudacnn.config.schema import VoteMode
from cudacnn.errors import InputError
from cudacnn.inference.metrics import Curve, Scores, wilson_interval
from cudacnn.inference.predictor import Predictor, class_orders
from cudacnn.inference.voting import VoteTotals
from cudacnn.system.console import counted

Metric = Literal["recall", "precision"]
Targets = Mapping[object, float] | Sequence[str] | str | None  # by class, or as CLASS=FIGURE

LEAST_POSITIVES = 3  # a label with fewer held-out images keeps its default threshold
RAMP, LEAD = 16, 0.05  # see `with_weighted_winner`


class Threshold(NamedTuple):
    """One class's threshold, and what it does on the held-out images beside any others."""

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
    """The fewest images on which a perfect record proves the target, at 95% confidence."""
    return math.ceil(math.log(0.05) / math.log(target)) if target < 1 else math.inf


def divisors(thresholds: np.ndarray) -> np.ndarray:
    """What each class's probability is divided by, before the classes are compared."""
    return np.nan_to_num(thresholds, nan=1).clip(1e-30)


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

    @property
    def has_thresholds(self) -> bool:
        return not np.isnan(self.thresholds).all()

    def __call__(self, probabilities: np.ndarray) -> np.ndarray:
        """Each image's class or, in a multi-label model, whether it has each label.

        A class that reaches its threshold beats those without one, which beat those that miss.
        Among those that reach theirs, the highest multiple of its threshold wins.
        """
        reached = probabilities >= self.thresholds
        if self.multilabel:
            return reached
        if not self.has_thresholds:
            return probabilities.argmax(1)
        ranks = reached.astype(int) - (probabilities < self.thresholds)
        return (probabilities / divisors(self.thresholds) + 2 * ranks).argmax(1)

    def probabilities(self, totals: VoteTotals, mode: VoteMode = "soft") -> np.ndarray:
        """The probabilities to show. Class weights act after a vote, which would wash them out.

        Thresholds were chosen on probabilities, so they cannot apply to a count of votes.
        """
        scores = totals.scores("soft" if mode == "hard" and self.has_thresholds else mode)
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
            if getattr(each, each.metric) < each.target:
                yield (
                    f"That is short of {100 * each.target:g}%, because the thresholds compete for "
                    "images. Ask for fewer of them, or for lower figures"
                )
            elif each.too_few_images:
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
    wanted: dict[str, tuple[Metric, float]] = {}
    asked: dict[Metric, Targets] = {"recall": recall, "precision": precision}
    for metric, targets in asked.items():
        for name, target in _parsed(metric, targets, classes):
            if name in wanted:
                raise InputError(f"`{name}` has one threshold, so give it one recall or precision")
            wanted[name] = metric, target
    decision = Decision(thresholds, multilabel, {}, class_weights)
    return _with_targets(decision, wanted, classes, *_held_out(pairs)) if wanted else decision


def _with_targets(
    decision: Decision,
    wanted: Mapping[str, tuple[Metric, float]],
    classes: Sequence[str],
    probabilities: np.ndarray,
    labels: np.ndarray,
) -> Decision:
    """Chooses each class's threshold alone, and then scores them together."""
    thresholds, chosen = decision.thresholds.copy(), {}
    for name, (metric, target) in wanted.items():
        at = classes.index(name)
        is_positive = labels[:, at] if decision.multilabel else labels == at
        if not is_positive.any():
            problem = f"no held-out image is of `{name}`"
            raise InputError(f"{problem}, so no threshold can be chosen for it")
        curve = Curve.of(probabilities[:, at], is_positive)
        if metric == "recall":
            thresholds[at] = _for_recall(curve, target, usual=np.fmin(thresholds[at], 0.5))
        else:
            thresholds[at] = _for_precision(curve, target, name)
    decision = replace(decision, thresholds=thresholds)
    scores = Scores.of(probabilities, labels, decision(probabilities))
    for name, (metric, target) in wanted.items():
        at = classes.index(name)
        images = (scores.support if metric == "recall" else scores.predicted)[at]
        recall, precision = np.nan_to_num([scores.recall[at], scores.precision[at]]).tolist()
        threshold = float(thresholds[at])
        chosen[name] = Threshold(metric, target, threshold, recall, precision, int(images))
    return replace(decision, chosen=chosen)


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


def _held_out(models: Sequence[tuple[Predictor, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Pools the held-out probabilities and labels of models, each with its `class_orders`.

    An image's probabilities are the mean over the models that held it out, as in their vote.
    """
    parts = []
    for model, order in models:
        held_out = model.held_out_predictions()
        labels = held_out.labels[:, order] if model.multilabel else order.argsort()[held_out.labels]
        parts.append((held_out.digests, held_out.probabilities[:, order], labels))
    digests, probabilities, labels = map(np.concatenate, zip(*parts, strict=True))
    _, first, image = np.unique(digests, return_index=True, return_inverse=True)
    totals = np.zeros((len(first), probabilities.shape[1]))
    np.add.at(totals, image, probabilities)
    return totals / np.bincount(image)[:, None], labels[first]


def _for_recall(curve: Curve, target: float, usual: float) -> float:
    """The most precise threshold that reaches the target."""
    positives, false_alarms = int(curve.hits[-1]), curve.taken - curve.hits
    # A new image scores below the k-th lowest of n with probability k / (n + 1).
    needed = min(math.ceil(target * (positives + 1) - 1e-9), positives)
    at = np.flatnonzero(false_alarms == false_alarms[curve.hits >= needed][0])[-1]
    threshold = _threshold_at(curve, at)
    # A few easy images must not make a class harder to find than it usually is.
    return min(threshold, usual) if positives < images_needed(target) else threshold


def _for_precision(curve: Curve, target: float, name: str) -> float:
    """The threshold with the most recall that reaches the target."""
    if not (reaching := curve.precision >= target).any():
        problem = f"no threshold gives `{name}` a precision of {100 * target:g}% on held-out images"
        raise InputError(f"{problem}; the most is {curve.precision.max():.1%}")
    return _threshold_at(curve, int((curve.hits * reaching).argmax()))


def _threshold_at(curve: Curve, at: int) -> float:
    """The threshold midway, in log-odds, between that point of the curve and the next."""
    if at + 1 == len(curve.probabilities):
        return float(curve.probabilities[at]) / 2
    pair = curve.probabilities[at : at + 2].astype(float)
    odds = math.sqrt(np.prod(pair.clip(1e-30) / (1 - pair).clip(1e-8)))
    return min(odds / (1 + odds), float(pair[0]))


def best_f1_thresholds(
    probabilities: np.ndarray, labels: np.ndarray, defaults: np.ndarray
) -> np.ndarray:
    """Each label's threshold: its default, unless another gives a better F1."""
    thresholds = defaults.copy()
    for index in np.flatnonzero(labels.sum(0) >= LEAST_POSITIVES):
        curve = Curve.of(probabilities[:, index], labels[:, index])
        f1 = 2 * curve.hits / (curve.taken + curve.hits[-1])
        if f1.max() > [0, *f1[curve.probabilities >= defaults[index]]][-1]:
            thresholds[index] = _threshold_at(curve, int(f1.argmax()))
    return thresholds
