"""Divides images into the folds of a cross-validation: stratified, with each group in one fold."""

import numpy as np

from cudacnn.data.splits.groups import members


def assign_folds(labels: np.ndarray, keys: np.ndarray, folds: int) -> np.ndarray:
    """Each image's fold, from 0. A group's images share a hash key, which also orders the draw.

    Groups are placed first, largest first, and single images then even out each class.
    """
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
        # How much each fold would add to the squared shares of the group's classes.
        cost = (counts[classes] * (own / totals[classes] ** 2)[:, None]).sum(0)
        place(grouped[group], np.full(len(group), np.lexsort((fold_sizes, cost))[0]))

    single = single[np.argsort(keys[single])]
    for of_class in members(labels[single]):
        images, order = single[of_class], np.argsort(fold_sizes, kind="stable")
        # Row i holds the count that each fold would reach with i more; take the lowest.
        reached = counts[labels[images[0]], order] + np.arange(len(images))[:, None]
        place(images, order[np.argsort(reached, axis=None, kind="stable")[: len(images)] % folds])
    return assigned
