"""Keeps the photos of one folder in one split, since it may be one patient's or one scene's."""

import os
from collections import Counter
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from cudacnn.data.samples import SPLITS, TRAIN, Samples, abridged

LEAST_FOLDERS = 6  # at one level of a table's paths, for them to be taken for groups


def with_groups(
    samples: Samples, folders: np.ndarray, other_key: str = "a data.layout without GROUP"
) -> Samples:
    """Makes each sample's folder its group, and notes that `other_key` would mix them."""
    if not (names := sorted(set(folders) - {""})):
        return samples
    note = (
        f"groups: the folders {abridged(names)} are each kept in one split; {other_key} mixes them"
    )
    return replace(samples, groups=folders, notes=[*samples.notes, note])


def grouped_by_folder(samples: Samples) -> Samples:
    """Groups a table's photos by the first level of folders that divides the classes up."""
    assert samples.paths is not None
    homes = [path.rpartition(os.sep)[0] for path in samples.paths]
    rows = zip(homes, samples.labels, samples.splits.tolist(), strict=True)
    training = {(home, label) for home, label, split in rows if split == TRAIN}
    steps = {home: Path(home).parts for home in {home for home, _ in training}}
    for level in range(max(map(len, steps.values()), default=0)):
        names = {home: "".join(each[level : level + 1]) for home, each in steps.items()}
        spans = Counter(label for _, label in {(names[home], label) for home, label in training})
        # With several labels, each combination is rare, so one folder for each proves nothing.
        typical = np.max if isinstance(samples.labels[0], tuple) else np.median
        if len(set(names.values())) >= LEAST_FOLDERS and typical([*spans.values()]) >= len(SPLITS):
            folders = np.array([names.get(home, "") for home in homes], object)
            return with_groups(samples, folders, "data.columns.group=null")
    return samples
