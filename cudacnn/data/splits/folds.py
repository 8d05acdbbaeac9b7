"""Divides images into the folds of a cross-validation: stratified, with each group in one fold."""

import numpy as np

from cudacnn.data.classes import rarest_labels, with_unlabelled_class
from cudacnn.data.splits.groups import members


def assign_folds(labels: np.ndarray, keys: np.ndarray, folds: int) -> np.ndarray:
    """Each image's fold, from 0. A group's images share a hash key, which also orders the draw.

    Groups are placed first, largest first, and single images then even out each class.
    """
    if labels.ndim == 2:
        return _assign_rarest_first(labels, keys, folds)
    assigned = np.empty(len(labels), int)
    totals = np.bincount(labels)
    counts, fold_sizes = np.zeros((len(totals), folds), int), np.zeros(folds, int)

    def place(images: np.ndarray, into: np.ndarray) -> None:
        assigned[images] = into
        np.add.at(counts, (labels[images], into), 1)
        np.add.at(fold_sizes, into, 1)

    _, group_of, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    grouped, single = np.flatnonzero(sizes[group_of] > 1), np.flatnonzero(sizes[group_of] == 1)
    for group in sorted(members(keys[grouped]), key=len, reverse=True):
        classes, own = np.unique(labels[grouped[group]], return_counts=True)
        fold = _emptiest(counts[classes], own, totals[classes], fold_sizes)
        place(grouped[group], np.full(len(group), fold))

    single = single[np.argsort(keys[single])]
    for of_class in members(labels[single]):
        images, order = single[of_class], np.argsort(fold_sizes, kind="stable")
        # Row i holds the count that each fold would reach with i more; take the lowest.
        reached = counts[labels[images[0]], order] + np.arange(len(images))[:, None]
        place(images, order[np.argsort(reached, axis=None, kind="stable")[: len(images)] % folds])
    return assigned


def _assign_rarest_first(labels: np.ndarray, keys: np.ndarray, folds: int) -> np.ndarray:
    """Assigns images with several labels. Among groups of one size, rare labels go first."""
    flags, assigned = with_unlabelled_class(labels), np.empty(len(labels), int)
    totals = flags.sum(0)
    counts, fold_sizes = np.zeros((len(totals), folds), int), np.zeros(folds, int)
    rarity = totals[rarest_labels(labels)]
    for group in sorted(members(keys), key=lambda group: (-len(group), rarity[group].min())):
        own = flags[group].sum(0)
        classes = np.flatnonzero(own)
        fold = _emptiest(counts[classes], own[classes], totals[classes], fold_sizes)
        assigned[group] = fold
        counts[:, fold] += own
        fold_sizes[fold] += len(group)
    return assigned


def _emptiest(counts: np.ndarray, own: np.ndarray, totals: np.ndarray, sizes: np.ndarray) -> int:
    """The fold in which a group adds least to the squared shares of its classes, or the smaller.

    `counts` is those classes x folds, and `own` has the group's images of each.
    """
    cost = (counts * (own / totals**2)[:, None]).sum(0)
    return int(np.lexsort((sizes, cost))[0])
