"""What a user should know about a data set before trusting a score on it."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from cudacnn.data.options import DataOptions
from cudacnn.data.samples import SPLITS, TEST, TRAIN, VALIDATION, Samples

IMBALANCE = 3  # the largest class over the smallest
EXAMPLES = 5


def review(
    samples: Samples,
    labels: np.ndarray,
    classes: Sequence[str],
    digests: np.ndarray,
    options: DataOptions,
) -> Iterator[str]:
    yield from _class_findings(
        np.bincount(labels[samples.splits == TRAIN], None, len(classes)), classes
    )
    yield from _conflicts(samples, labels, classes, digests)
    yield from _leaks(samples, digests)
    for split, share in ((VALIDATION, options.validation), (TEST, options.test)):
        if share and split not in samples.splits:
            yield f"There is no {SPLITS[split]} split: too few images or groups to hold any out"


def some(names: Sequence[str], count: int | None = None) -> str:
    more = (count or len(names)) - EXAMPLES
    return ", ".join(names[:EXAMPLES]) + (f" and {more:,} more" if more > 0 else "")


def _name(samples: Samples, at: int) -> str:
    return f"image {at}" if samples.paths is None else samples.paths[at]


def _class_findings(counts: np.ndarray, classes: Sequence[str]) -> Iterator[str]:
    if unseen := [classes[label] for label in np.flatnonzero(counts == 0).tolist()]:
        yield f"No training images for these classes: {some(unseen)}"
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
            yield f"These are separate classes, though spelt almost alike: {some(names)}"


def _conflicts(
    samples: Samples, labels: np.ndarray, classes: Sequence[str], digests: np.ndarray
) -> Iterator[str]:
    order = np.lexsort((labels, digests))
    clashes = np.flatnonzero((np.diff(digests[order]) == 0) & (np.diff(labels[order]) != 0))
    pairs = [
        " = ".join(f"{_name(samples, at)} ({classes[labels[at]]})" for at in order[i : i + 2])
        for i in clashes
    ]
    if samples.paths is not None:
        yield from (f"The same image is in two classes: {pair}" for pair in pairs)
    elif pairs:
        yield f"The same image is in two classes: {some(pairs)}"


def _leaks(samples: Samples, digests: np.ndarray) -> Iterator[str]:
    for first, second in combinations(range(len(SPLITS)), 2):
        here, there = samples.splits == first, samples.splits == second
        leaked = np.flatnonzero(there)[np.isin(digests[there], digests[here])]
        if len(leaked):
            names = some([_name(samples, at) for at in leaked[:EXAMPLES]], len(leaked))
            yield (
                f"Leak: the {SPLITS[second]} split shares {len(leaked):,} of its {there.sum():,} "
                f"images with the {SPLITS[first]} split, which flatters its score: {names}"
            )
        if samples.groups is not None and (
            shared := sorted(set(samples.groups[here]) & set(samples.groups[there]) - {""})
        ):
            yield f"Leak: {SPLITS[first]} and {SPLITS[second]} share the groups {some(shared)}"
