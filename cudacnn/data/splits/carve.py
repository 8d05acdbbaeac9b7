"""Holds out validation and test images: stratified, seeded, and with each group on one side."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from cudacnn.data.classes import class_counts, with_unlabelled_class
from cudacnn.data.options import DataOptions
from cudacnn.data.samples import TEST, TRAIN, VALIDATION
from cudacnn.data.splits.folds import assign_folds
from cudacnn.data.splits.groups import lowest, members
from cudacnn.errors import InputError


def carve(
    splits: np.ndarray,
    has_own: Mapping[int, np.ndarray],
    labels: np.ndarray,
    digests: np.ndarray,
    groups: np.ndarray,
    earlier_uses: np.ndarray,
    options: DataOptions,
) -> np.ndarray:
    """Fills each split from the training images whose source has none of its own.

    An image is not held out for a later split than the one in `earlier_uses`, which is what the
    starting weights used its group for. The draw depends on pixels, not on names or places.
    """
    splits, keys = splits.copy(), _group_keys(digests, groups, options.seed)
    test, validation = (
        0 if has_own[split].all() else share
        for split, share in ((TEST, options.test), (VALIDATION, options.validation))
    )
    strata = labels if labels.ndim == 1 else with_unlabelled_class(labels)
    classes = len(class_counts(strata))
    # The test split goes first, so that the validation share cannot change it.
    for split, share in ((TEST, test), (VALIDATION, validation)):
        if not share or (split == VALIDATION and options.folds):
            continue
        # A group that reaches into a source with its own split stays with that one's training.
        pool = np.flatnonzero(
            (splits == TRAIN) & lowest(groups, ~has_own[split] | (splits != TRAIN))
        )
        totals = class_counts(strata[pool], classes)
        quotas = (totals * share + 0.5).astype(int)
        if labels.ndim == 2:  # a label's threshold and score need an image, however rare it is
            quotas = np.maximum(quotas, totals > (2 if split == TEST else 1))
        quotas = np.minimum(quotas, np.maximum(totals - 1, 0))
        if split == TEST:  # where few images are unseen, validation must get its part of them
            unseen = class_counts(strata[pool[earlier_uses[pool] > TRAIN]], classes)
            part = test / (test + validation * (1 - test))
            quotas = np.minimum(quotas, np.ceil(unseen * part).astype(int))
        pool = pool[earlier_uses[pool] >= split]
        hold_out = _hold_out if labels.ndim == 1 else _hold_out_rarest_first
        splits[pool[hold_out(strata[pool], keys[pool], quotas.tolist(), totals.tolist())]] = split
    if options.folds:
        pool = np.flatnonzero((splits == TRAIN) & (earlier_uses >= VALIDATION))
        if (count := len(np.unique(keys[pool]))) < options.folds:
            what = "groups of images" if count < len(pool) else "images"
            which = " that the starting weights have not seen" * (TRAIN in earlier_uses)
            raise InputError(f"{options.folds} folds need more than the {count} {what}{which}")
        folds = assign_folds(labels[pool], keys[pool], options.folds)
        splits[pool[folds + 1 == (options.fold or 1)]] = VALIDATION
    return splits


def _group_keys(digests: np.ndarray, groups: np.ndarray, seed: int) -> np.ndarray:
    """A seeded hash key for each image, the same throughout a group."""
    keys = _mixed(digests + np.uint64(seed))
    least = lowest(groups, keys)
    # Mixed again, or large groups, whose lowest key is lower, would always be drawn first.
    return np.where(lowest(groups, keys == least), least, _mixed(least))


def _mixed(keys: np.ndarray) -> np.ndarray:
    """A one-to-one hash, so that distinct keys stay distinct."""
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 0x9E3779B97F4A7C15):
        keys = (keys ^ (keys >> np.uint64(31))) * np.uint64(multiplier)
    return keys


def _hold_out(
    labels: np.ndarray, keys: np.ndarray, quotas: list[int], totals: list[int]
) -> np.ndarray:
    """Draws whole groups, in the order of their keys, while they bring classes nearer their quotas.

    Every class keeps at least one of its `totals` for training.
    """
    order = np.argsort(keys, kind="stable")
    _, starts, sizes = np.unique(keys[order], return_index=True, return_counts=True)
    taken = [0] * len(totals)
    short = {label for label, quota in enumerate(quotas) if quota}
    held = np.zeros(len(labels), bool)
    if len(starts) == len(labels):  # no groups, so each class simply gives its first images
        for of_class in (order[each] for each in members(labels[order])):
            held[of_class[: quotas[labels[of_class[0]]]]] = True
        return held

    def members_of(group: int) -> tuple[np.ndarray, Counter[int]]:
        images = order[starts[group] : starts[group] + sizes[group]]
        return images, Counter(labels[images].tolist())

    def take(images: np.ndarray, counts: Counter[int]) -> None:
        if all(taken[label] + n < totals[label] for label, n in counts.items()):
            held[images] = True
            for label, n in counts.items():
                taken[label] += n
                if taken[label] >= quotas[label]:
                    short.discard(label)

    for group in range(len(starts)):
        if not short:
            return held
        images, counts = members_of(group)
        gaps = [(quotas[label] - taken[label], n) for label, n in counts.items()]
        if sum(abs(gap - n) - abs(gap) for gap, n in gaps) < 0:
            take(images, counts)
    # Where every group overshoots, the smallest is still better than no image of the class.
    for group in np.argsort(sizes, kind="stable").tolist():
        images, counts = members_of(group)
        if any(quotas[label] and not taken[label] for label in counts):
            take(images, counts)
    return held


def _hold_out_rarest_first(
    flags: np.ndarray, keys: np.ndarray, quotas: list[int], totals: list[int]
) -> np.ndarray:
    """`_hold_out` for several labels an image, by iterative stratification.

    The rarest label draws first, since its images also count towards the commoner ones' quotas.
    """
    groups, group_of = members(keys), np.unique(keys, return_inverse=True)[1]
    taken, held = np.zeros(len(totals), int), np.zeros(len(flags), bool)
    per_image = 1 / np.maximum(totals, 1)

    def take(images: np.ndarray) -> None:
        counts = flags[images].sum(0)
        if ((taken + counts < totals) | (counts == 0)).all():
            held[images] = True
            taken[:] += counts

    for label in np.argsort(totals, kind="stable"):
        offers, counts = np.unique(group_of[flags[:, label] & ~held], return_counts=True)
        for group in offers:
            if (gaps := quotas - taken)[label] <= 0:
                break
            # Missing a quota by one image matters more for a rare label.
            if (abs(gaps - flags[groups[group]].sum(0)) - abs(gaps)) @ per_image < 0:
                take(groups[group])
        for group in offers[np.argsort(counts, kind="stable")]:
            if taken[label] or not quotas[label]:
                break
            take(groups[group])
    return held
