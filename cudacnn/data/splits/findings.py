"""What a user should know about a data set's splits before trusting a score on them."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from cudacnn.data.options import DataOptions
from cudacnn.data.samples import EXAMPLES, SPLITS, TEST, TRAIN, VALIDATION, Samples, abridged
from cudacnn.data.splits import groups
from cudacnn.data.splits.assign import long_videos
from cudacnn.data.splits.identities import Identities
from cudacnn.data.splits.run_images import LEFT_OUT
from cudacnn.system.console import counted


def copy_groups(samples: Samples, copies: np.ndarray) -> list[list[str]]:
    """The names in each group of two or more, largest first."""
    grouped = np.flatnonzero(groups.sizes(copies) > 1)
    found = sorted(groups.members(copies[grouped]), key=len, reverse=True)
    return [[samples.name(at) for at in grouped[members]] for members in found]


def review_splits(
    given: Samples,
    splits: np.ndarray,
    labels: np.ndarray,
    images: Identities,
    earlier_uses: np.ndarray,
    options: DataOptions,
    learners: str,
) -> Iterator[str]:
    """Yields a line for each leak, set of copies or missing split.

    `given` has the data's own splits, and `splits` the run's. `learners` had `earlier_uses`.
    """
    yield from _copies(given, splits, labels, images.copies)
    for split in VALIDATION, TEST:
        offered = given.splits == split
        if (left_out := offered & (splits == LEFT_OUT)).any():
            yield (
                f"Left out {left_out.sum():,} of the {offered.sum():,} {SPLITS[split]} images, "
                f"as copies of training images: {_examples(given, left_out)}"
            )
    if seen := int((earlier_uses[given.splits == TRAIN] == TRAIN).sum()):
        yield f"The {learners} were trained on {seen:,} of the images; those are not held out"
    yield from _leaks(given, splits, images.copies)
    reason = "too few images or groups" + (f" that the {learners} have not seen" * bool(seen))
    for split, share in ((VALIDATION, options.validation), (TEST, options.test)):
        if share and split not in splits:
            yield f"There is no {SPLITS[split]} split: {reason} to hold any out"


def _copies(
    given: Samples, splits: np.ndarray, labels: np.ndarray, copies: np.ndarray
) -> Iterator[str]:
    pool = given.splits == TRAIN
    if given.published or (splits[pool] == TRAIN).all():
        return
    videos = long_videos(copies, labels) & pool
    sizes = np.bincount(copies[pool & ~videos])
    if (sizes := sizes[sizes > 1]).size:
        yield (
            f"{sizes.sum():,} images are copies, near-copies or neighbouring frames. "
            f"They form {counted(len(sizes), 'group')}, and no group is split"
        )
    if videos.any():
        yield (
            f"{videos.sum():,} images are frames of one scene that is most of their class. Runs "
            f"of them are held out, so the score says little of new scenes: "
            f"{_examples(given, videos)}"
        )


def _leaks(samples: Samples, splits: np.ndarray, copies: np.ndarray) -> Iterator[str]:
    for first, second in combinations(range(len(SPLITS)), 2):
        here, there = splits == first, splits == second
        leaked = there & (samples.splits == second) & ~groups.lowest(copies, ~here)
        if leaked.any():
            yield (
                f"Leak: the {SPLITS[second]} split shares {leaked.sum():,} of its {there.sum():,} "
                f"images with the {SPLITS[first]} split, which flatters its score: "
                f"{_examples(samples, leaked)}"
            )
        if samples.groups is not None and (
            shared := sorted(set(samples.groups[here]) & set(samples.groups[there]) - {""})
        ):
            yield f"Leak: {SPLITS[first]} and {SPLITS[second]} share the groups {abridged(shared)}"


def _examples(samples: Samples, marked: np.ndarray) -> str:
    rows = np.flatnonzero(marked)
    return abridged([samples.name(at) for at in rows[:EXAMPLES]], len(rows))
