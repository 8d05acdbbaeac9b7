"""Holds out validation and test images: stratified, seeded, and with relatives on one side."""

from collections import Counter

import numpy as np

from cudacnn.data.options import DataOptions
from cudacnn.data.samples import TEST, TRAIN, VALIDATION, Samples


def carve(
    samples: Samples, labels: np.ndarray, digests: np.ndarray, options: DataOptions
) -> np.ndarray:
    """Each sample's split. An image's lot depends on its pixels, not on its name or its place."""
    splits = samples.splits.copy()
    families = _families(_lots(digests, options.seed), samples.groups)
    # The test split goes first, so that the validation share cannot change it.
    for split, share in ((TEST, options.test), (VALIDATION, options.validation)):
        if share and split not in splits:
            pool = np.flatnonzero(splits == TRAIN)
            splits[pool[_hold_out(labels[pool], families[pool], share)]] = split
    return splits


def _lots(digests: np.ndarray, seed: int) -> np.ndarray:
    """A seeded one-to-one scramble, so that only duplicates draw the same lot."""
    lots = digests + np.uint64(seed)
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 0x9E3779B97F4A7C15):
        lots = (lots ^ (lots >> np.uint64(31))) * np.uint64(multiplier)
    return lots


def _families(lots: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """One lot for all the samples that any chain of duplicates and groups links."""
    if groups is None:
        return lots
    parents = {lot: lot for lot in lots.tolist()}

    def root(lot: int) -> int:
        while parents[lot] != lot:
            parents[lot] = parents[parents[lot]]
            lot = parents[lot]
        return lot

    members: dict[str, int] = {}
    for lot, group in zip(lots.tolist(), groups, strict=True):
        if group:
            low, high = sorted((root(lot), root(members.setdefault(group, lot))))
            parents[high] = low
    # Scrambled again, or large families, whose lowest lot is lower, would always be drawn first.
    return _lots(np.array([root(lot) for lot in lots.tolist()], np.uint64), 0)


def _hold_out(labels: np.ndarray, families: np.ndarray, share: float) -> np.ndarray:
    """Draws whole families, in the order of their lots, while they bring classes nearer a quota."""
    order = np.argsort(families, kind="stable")
    _, starts, sizes = np.unique(families[order], return_index=True, return_counts=True)
    totals = np.bincount(labels).tolist()
    quotas = [min(int(total * share + 0.5), max(total - 1, 0)) for total in totals]
    taken = [0] * len(totals)
    short = {label for label, quota in enumerate(quotas) if quota}
    held = np.zeros(len(labels), bool)

    def census(family: int) -> tuple[np.ndarray, Counter[int]]:
        members = order[starts[family] : starts[family] + sizes[family]]
        return members, Counter(labels[members].tolist())

    def take(members: np.ndarray, counts: Counter[int]) -> None:
        if all(taken[label] + n < totals[label] for label, n in counts.items()):
            held[members] = True
            for label, n in counts.items():
                taken[label] += n
                if taken[label] >= quotas[label]:
                    short.discard(label)

    for family in range(len(starts)):
        if not short:
            return held
        members, counts = census(family)
        gaps = [(quotas[label] - taken[label], n) for label, n in counts.items()]
        if sum(abs(gap - n) - abs(gap) for gap, n in gaps) < 0:
            take(members, counts)
    # Where every family overshoots, the smallest is still better than no image of the class.
    for family in np.argsort(sizes, kind="stable").tolist():
        members, counts = census(family)
        if any(quotas[label] and not taken[label] for label in counts):
            take(members, counts)
    return held
