"""Adds the photos of `data.unlabelled` to a data set, for a teacher to label."""

from functools import partial
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from cudacnn.data.dataset import Dataset, DataSplit, read_rows
from cudacnn.data.digests import are_among
from cudacnn.data.folders import find_images, is_image_name
from cudacnn.data.inventory import Inventory
from cudacnn.data.samples import SPLITS, TRAIN, escape_non_utf8
from cudacnn.data.sources import Stored, store_unlabelled
from cudacnn.data.splits import groups
from cudacnn.data.splits.identities import Identities, identify
from cudacnn.data.splits.run_images import RunImages
from cudacnn.data.summary import reading_findings
from cudacnn.errors import InputError


def with_unlabelled(dataset: Dataset, data: Inventory, splits: np.ndarray) -> Dataset:
    """Adds the photos, except for copies of held-out images. `splits` is for `data`'s samples.

    A batch draws from one array, so the labelled images are stored again, with the new ones.
    """
    folder = Path(data.options.unlabelled or "").absolute()
    new, labelled_rows = _stored_together(data, folder)
    held_out = np.flatnonzero(splits != TRAIN)
    found = _identities(data, held_out, new)
    is_leak = found.copies[len(held_out) :] < len(held_out)  # a group is named by its first image
    is_first = groups.equal_values(new.digests) == np.arange(len(new.digests))
    kept = np.flatnonzero(~is_leak & is_first & ~are_among(new.digests, data.stored.digests))
    if not len(kept):
        raise InputError(f"data.unlabelled: each photo in {folder} is a copy of a labelled one")

    assert new.samples.paths is not None
    no_label = -1 if data.labels.ndim == 1 else False
    split = DataSplit(
        new.images,
        new.rows[kept],
        np.full((len(kept), *data.labels.shape[1:]), no_label, data.labels.dtype),
        paths=new.samples.paths[kept].tolist(),
        digests=new.digests[kept],
    )
    record = RunImages.from_tensors(dataset.record)
    record = record.having_seen(split.digests, found.hashes[len(held_out) + kept])
    findings = reading_findings(new.samples)
    if is_leak.any():
        findings.append(f"Left out {is_leak.sum():,} unlabelled copies of held-out images")
    moved = {
        name: replace(each, images=new.images, rows=labelled_rows[splits == number])
        for number, name in enumerate(SPLITS)
        if (each := dataset.splits.get(name))
    }
    summary = escape_non_utf8(f"unlabelled: {len(kept):,} photos in {folder}")
    return replace(
        dataset,
        **moved,
        unlabelled=split,
        fingerprint=dataset.fingerprint | {"unlabelled": split.fingerprint(data.stored.layout)},
        findings=(*dataset.findings, *findings),
        summary=(*dataset.summary, summary),
        record=record.tensors(),
    )


def _stored_together(data: Inventory, folder: Path) -> tuple[Stored, np.ndarray]:
    """The folder's photos, in an array that has `data`'s images too, and the rows of those."""
    photos = [str(path) for path in find_images([folder]) if is_image_name(path.name)]
    if not photos:
        raise InputError(f"data.unlabelled: {folder} holds no photos")
    own = [] if data.stored.samples.paths is None else data.stored.samples.paths.tolist()
    both = store_unlabelled(folder, own + photos, data.stored.layout)
    assert both.thumbnails is not None
    if np.count_nonzero(both.rows < len(own)) < len(own):
        raise InputError(f"{data.source.path} changed while it was read")
    if len(both.rows) == len(own):
        file, why = both.samples.skipped[0]
        raise InputError(f"data.unlabelled: no photo in {folder} can be read; {file}: {why}")
    images, rows, labelled_rows = both.images, both.rows[len(own) :], both.rows[: len(own)]
    if not own:  # the data is arrays, which are in memory
        images = np.concatenate([data.stored.images, both.images])
        rows, labelled_rows = rows + len(data.stored.images), data.stored.rows
    rest = np.arange(len(own), len(both.digests))
    samples, thumbnails = both.samples.select(rest), both.thumbnails[len(own) :]
    return Stored(samples, images, both.layout, both.digests[rest], rows, thumbnails), labelled_rows


def _identities(data: Inventory, held_out: np.ndarray, new: Stored) -> Identities:
    """Finds copies among the held-out images and then the new ones, whatever their classes."""
    assert new.thumbnails is not None
    thumbnails = data.thumbnails_before(held_out, partial(read_rows, new.thumbnails))
    digests = np.concatenate([data.stored.digests[held_out], new.digests])
    return identify(digests, np.zeros(len(digests), np.int32), thumbnails, data.options.near_copies)
