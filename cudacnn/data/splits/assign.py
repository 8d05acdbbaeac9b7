"""Gives each image its split: afresh for a new run, or as a resumed run had them."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from cudacnn.data.digests import are_among
from cudacnn.data.options import DataOptions
from cudacnn.data.samples import TEST, TRAIN, VALIDATION, Samples
from cudacnn.data.splits import groups
from cudacnn.data.splits.carve import carve
from cudacnn.data.splits.identities import Identities
from cudacnn.data.splits.run_images import LEFT_OUT, RunImages

# A group with this share of its class, and this many images, is one long video.
LONG_SHARE, LONG_IMAGES = 0.7, 30
CLIPS = 10


def new_splits(
    samples: Samples,
    labels: np.ndarray,
    images: Identities,
    together: np.ndarray,
    earlier_uses: np.ndarray,
    options: DataOptions,
) -> np.ndarray:
    """Each image's split in a new run.

    `together` holds the groups of `related_images`. `earlier_uses` is what the run that the weights
    come from did with each image.
    """
    splits = samples.splits.copy()
    is_copy = groups.lowest(images.copies, splits) == TRAIN
    was_seen = groups.lowest(images.copies, earlier_uses) < splits
    # A published benchmark's scores are comparable only on its whole splits, duplicates and all.
    unfit = was_seen & ~is_copy if samples.published else was_seen | is_copy
    splits[unfit & (splits != TRAIN)] = LEFT_OUT

    uses = groups.lowest(together, earlier_uses)
    has_own = {
        split: replace(samples, splits=splits).has_own(split) for split in (VALIDATION, TEST)
    }
    return carve(splits, has_own, labels, images.digests, together, uses, options)


def related_images(samples: Samples, labels: np.ndarray, images: Identities) -> np.ndarray:
    """The groups that are never divided: copies, runs of frames, and the data's own groups."""
    together = groups.merged(_clips(images.copies, labels), images.duplicates)
    if samples.groups is None:
        return together
    named = groups.equal_values(samples.groups)
    return groups.merged(together, np.where(samples.groups == "", together, named))


def restored_splits(given: Samples, digests: np.ndarray, run: RunImages) -> np.ndarray:
    """Each image's split in a resumed run. New images stay put, so fingerprints show them."""
    splits, pool = given.splits.copy(), given.splits == TRAIN
    splits[~pool & are_among(digests, run.left_out)] = LEFT_OUT
    carved = pool & ~replace(given, splits=splits).has_own(VALIDATION)
    splits[carved & are_among(digests, run.held_out(VALIDATION))] = VALIDATION
    splits[pool & are_among(digests, run.test) & ~are_among(digests, run.seen)] = TEST
    return splits


def next_fold(
    given: Samples,
    labels: np.ndarray,
    digests: np.ndarray,
    together: np.ndarray,
    earlier_uses: np.ndarray,
    earlier_folds: Sequence[RunImages],
    options: DataOptions,
) -> np.ndarray:
    """Keeps those folds' test split, and validates on a share of what none of them did."""
    assert options.folds
    splits = restored_splits(given, digests, earlier_folds[0])
    splits[splits == VALIDATION] = TRAIN
    validated = np.concatenate([fold.held_out(VALIDATION) for fold in earlier_folds])
    uses = np.where(are_among(digests, validated), TRAIN, earlier_uses)
    rest = options.model_copy(update={"folds": options.folds - len(earlier_folds), "fold": 1})
    has_own = {TEST: np.ones(len(splits), bool), VALIDATION: np.zeros(len(splits), bool)}
    return carve(splits, has_own, labels, digests, together, uses, rest)


def long_videos(copies: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Marks the images of groups that are most of their class, and so cannot be held out whole."""
    sizes = groups.sizes(copies)
    return (sizes >= LONG_IMAGES) & (sizes > LONG_SHARE * np.bincount(labels)[labels])


def _clips(copies: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Cuts each long video into runs of frames, which is the least flattering way to divide it."""
    clips, frames = copies.copy(), np.flatnonzero(long_videos(copies, labels))
    for video in groups.members(copies[frames]):
        for clip in np.array_split(frames[video], CLIPS):
            clips[clip] = clip[0]
    return clips
