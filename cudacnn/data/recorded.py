"""Lists a run's photos from its own record, where today's rules would read them differently.

The record has each split's digests in order, and a fingerprint of those with their labels and
weights. The digests find the photos, whatever is made of their folders now. Then each source of
labels is tried, a level of folders or a column of a table, until one gives the fingerprint.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from cudacnn.data.dataset import DataSplit, Layout
from cudacnn.data.folders import in_name_order
from cudacnn.data.labellings import Labelling, labellings_of
from cudacnn.data.options import DataOptions
from cudacnn.data.samples import SPLITS, TRAIN
from cudacnn.data.sources import Stored, store_unlabelled
from cudacnn.data.splits.run_images import RunImages


def recorded_photos(
    options: DataOptions,
    layout: Layout,
    classes: Sequence[str],
    fingerprint: Mapping[str, str],
    images: RunImages,
) -> Stored | None:
    """The run's photos in its splits and order. None unless some split's labels are confirmed."""
    if not options.paths:
        return None
    root = Path(options.paths[0]).absolute()
    labellings, weights = labellings_of(root, options, classes)
    if not (paths := in_name_order({path for each in labellings for path, _ in each})):
        return None
    stored = store_unlabelled(root, paths, layout)
    assert stored.samples.paths is not None and stored.thumbnails is not None
    row_of = {path: row for row, path in enumerate(stored.samples.paths)}
    index_of = {name: index for index, name in enumerate(classes)}
    every_weight = np.array([weights.get(path, 1) for path in stored.samples.paths], np.float32)

    def as_split(labelling: Labelling, digests: np.ndarray, weighted: bool) -> DataSplit:
        listed = np.array([(row_of[p], index_of[c]) for p, c in labelling if p in row_of], np.int32)
        rows, labels = listed.reshape(-1, 2).T
        own = _in_recorded_order(stored.digests[rows], digests)
        rows, labels = rows[own], labels[own]
        used = every_weight[rows] if weighted else None
        return DataSplit(stored.images, rows, labels, used, digests=stored.digests[rows])

    found: dict[int, tuple[Labelling, DataSplit]] = {}
    for split, name in enumerate(SPLITS):
        ways = [False, True] if weights and split == TRAIN else [False]
        for labelling, weighted in product(labellings, ways):
            part = as_split(labelling, images.own(split), weighted)
            if part.fingerprint(layout) == fingerprint.get(name):
                found[split] = labelling, part
                break
    if not found:
        return None
    # A split that has changed since is labelled as a confirmed one is.
    usual = found[min(found)][0]
    parts = [
        found[split][1] if split in found else as_split(usual, images.own(split), False)
        for split in range(len(SPLITS))
    ]
    whole = DataSplit.joined(parts)
    samples = replace(
        stored.samples.select(whole.rows),
        labels=np.array(classes, object)[whole.labels],
        splits=np.repeat(np.arange(len(SPLITS)), list(map(len, parts))),
        weights=None if parts[TRAIN].weights is None else every_weight[whole.rows],
        classes=tuple(classes),
        origins=dict.fromkeys(range(len(SPLITS)), "the run's record"),
        notes=["labels: as when the run began, which is not how a new run would read this data"],
    )
    rows, thumbnails = stored.rows[whole.rows], stored.thumbnails[whole.rows]
    return Stored(samples, stored.images, layout, whole.digests, rows, thumbnails)


def _in_recorded_order(listed: np.ndarray, recorded: np.ndarray) -> np.ndarray:
    """The position in `listed` of each recorded digest that it has. Of copies, the next one."""
    places = defaultdict(list)
    for at, digest in enumerate(listed.tolist()):
        places[digest].append(at)
    found = [-1]
    for copies in filter(None, map(places.get, recorded.tolist())):
        found.append(next((at for at in copies if at > found[-1]), copies[0]))
    return np.array(found[1:], int)
