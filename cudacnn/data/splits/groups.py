"""Groups as arrays: each image holds the position of its group's first member."""

import numpy as np


def equal_values(values: np.ndarray) -> np.ndarray:
    """The groups of images that have the same value."""
    numbers = np.unique(values, return_inverse=True)[1]  # `return_index` takes a slower sort
    return lowest(numbers, np.arange(len(values)))


def joined(groups: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The connected components once each a[i] is linked to b[i]: union-find, on whole arrays."""
    groups = groups.copy()
    while (apart := groups[a] != groups[b]).any():
        a, b = a[apart], b[apart]
        np.minimum.at(groups, np.maximum(groups[a], groups[b]), np.minimum(groups[a], groups[b]))
        while (groups[groups] != groups).any():
            groups = groups[groups]
    return groups


def merged(groups: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Images are together if any chain through either grouping links them."""
    return joined(groups, np.arange(len(others)), others)


def lowest(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each image, the lowest value in its group."""
    least = np.empty_like(values)
    least[groups] = values
    np.minimum.at(least, groups, values)
    return least[groups]


def sizes(groups: np.ndarray) -> np.ndarray:
    """For each image, the number of images in its group."""
    return np.bincount(groups)[groups]


def members(keys: np.ndarray) -> list[np.ndarray]:
    """The positions that hold each key, in the order of the keys."""
    if not len(keys):
        return []
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.unique(keys[order], return_index=True)[1][1:])
