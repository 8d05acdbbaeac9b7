"""What a user should know about the classes and labels of a data set."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from cudacnn.data.classes import class_counts
from cudacnn.data.samples import TRAIN, Samples, abridged
from cudacnn.data.splits import groups
from cudacnn.data.splits.identities import Identities

IMBALANCE = 3  # the largest class over the smallest


def review(
    samples: Samples, labels: np.ndarray, classes: Sequence[str], images: Identities
) -> Iterator[str]:
    """Yields a line for each empty, rare or misspelt class, and each image that is in two."""
    yield from _class_findings(class_counts(labels[samples.splits == TRAIN], len(classes)), classes)
    if labels.ndim == 1:
        yield from _conflicts(samples, labels, classes, images)


def _class_findings(counts: np.ndarray, classes: Sequence[str]) -> Iterator[str]:
    if unseen := [classes[label] for label in np.flatnonzero(counts == 0).tolist()]:
        yield f"No training images for these classes: {abridged(unseen)}"
    most, least = int(counts.argmax()), int(np.where(counts, counts, np.inf).argmin())
    if counts[most] >= IMBALANCE * counts[least]:
        yield (
            f"The classes are imbalanced: {classes[most]} has {counts[most]:,} training images "
            f"and {classes[least]} has {counts[least]:,}"
        )
    spellings = defaultdict(list)
    for name in classes:
        plain = unicodedata.normalize("NFKC", name).casefold().removesuffix(".0").rstrip(".")
        spellings[" ".join(plain.replace("_", " ").split())].append(name)
    for names in spellings.values():
        if len(names) > 1:
            yield f"These are separate classes, though spelt almost alike: {abridged(names)}"


def _conflicts(
    samples: Samples, labels: np.ndarray, classes: Sequence[str], images: Identities
) -> Iterator[str]:
    digests, repeated = images.digests, np.flatnonzero(groups.sizes(images.duplicates) > 1)
    order = repeated[np.lexsort((labels[repeated], digests[repeated]))]
    clashes = np.flatnonzero((np.diff(digests[order]) == 0) & (np.diff(labels[order]) != 0))
    pairs = [
        " = ".join(f"{samples.name(at)} ({classes[labels[at]]})" for at in order[i : i + 2])
        for i in clashes
    ]
    if samples.paths is not None:
        yield from (f"The same image is in two classes: {pair}" for pair in pairs)
    elif pairs:
        yield f"The same image is in two classes: {abridged(pairs)}"
