"""Opens a data set, and stores its images in one array."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from cudacnn.data.dataset import Layout
from cudacnn.data.digests import digests_of
from cudacnn.data.options import DataOptions
from cudacnn.data.preprocessing.storage import Request, store_arrays
from cudacnn.data.samples import TRAIN, Samples


class Source(Struct, frozen=True):
    """A data set that is listed, but not yet brought to a layout."""

    path: Path
    samples: Samples
    arrays: np.ndarray | None = None  # None for photos

    def select(self, kept: np.ndarray) -> "Source":
        arrays = None if self.arrays is None else self.arrays[kept]
        return Source(self.path, self.samples.select(kept), arrays)


class Stored(Struct, frozen=True):
    """The readable samples, each with a row of `images`."""

    samples: Samples
    images: np.ndarray
    layout: Layout
    digests: np.ndarray
    rows: np.ndarray  # each sample's, since unreadable photos leave gaps in `images`
    thumbnails: np.ndarray | None = None  # of photos, for finding near-copies


def open_source(
    path: Path, options: DataOptions | None = None, known: Iterable[str] = ()
) -> Source:
    """Lists the data at a path. `known` are an earlier run's classes, which answer questions."""
    from cudacnn.data.layouts.detect import list_training_data  # `predict` starts without it

    arrays, samples = list_training_data(path, options or DataOptions(), frozenset(known))
    return Source(path, samples, arrays)


def open_test_source(path: Path, trained_on: DataOptions, classes: Iterable[str]) -> Source:
    """Lists other data for a model that has those classes and that `data:` section."""
    from cudacnn.data.layouts.detect import list_test_data

    arrays, samples = list_test_data(path, trained_on, frozenset(classes))
    return Source(path, samples, arrays)


def store(source: Source, request: Request) -> Stored:
    """Brings the source's images to one layout. Unreadable photos are skipped."""
    if source.arrays is None:
        return _store_photos(source, request)
    if (digests := source.samples.digests) is None:
        digests = digests_of(source.arrays)
    images, layout = store_arrays(source.arrays, request)
    return Stored(source.samples, images, layout, digests, np.arange(len(images)))


def store_unlabelled(root: Path, paths: Sequence[str], layout: Layout) -> Stored:
    """Stores photos that have no labels or splits yet, in a given layout."""
    labels, splits = np.full(len(paths), "", object), np.full(len(paths), TRAIN)
    samples = Samples(labels, splits, paths=np.array(paths, object))
    return store(Source(root, samples), Request.exactly(layout))


def store_as_trained(source: Source, request: Request, trained: Layout | None) -> Stored:
    """Like `store`, but a model's own data keeps that model's fit and white."""
    stored = store(source, request)
    if trained is None:
        return stored
    if request.fit == "auto" and stored.layout.fit != trained.fit:
        stored = store(source, replace(request, fit=trained.fit))
    if (stored.layout.shape, stored.layout.fit) != (trained.shape, trained.fit):
        return stored  # the config or the data has changed, which is for the caller to judge
    if (stored.layout.dtype, stored.layout.full_scale) == (trained.dtype, trained.full_scale):
        return replace(stored, layout=trained)
    return store(source, Request.exactly(trained))


def _store_photos(source: Source, request: Request) -> Stored:
    from cudacnn.data.preprocessing.photos import load_photos  # arrays need no decoders

    assert source.samples.paths is not None
    paths = source.samples.paths.tolist()
    photos = load_photos(source.path, paths, request)
    readable = source.samples.select(photos.rows)
    skipped = readable.skipped + [(paths[at], why) for at, why in photos.problems.items()]
    lost = sorted(source.samples.label_names - readable.label_names)
    findings = [f"Left out the class {name}: none of its images can be read" for name in lost]
    readable = replace(readable, skipped=skipped, findings=readable.findings + findings)
    digests = photos.records["digest"].copy()
    layout = photos.target.layout
    return Stored(readable, photos.images, layout, digests, photos.rows, photos.thumbnails)
