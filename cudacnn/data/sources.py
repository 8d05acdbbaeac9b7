"""Tells a data set's format from its contents, and reads it."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from cudacnn.data.arrays import read_arrays
from cudacnn.data.dataset import Layout, digest_of
from cudacnn.data.folders import list_folder, visible_entries
from cudacnn.data.photos import load_photos
from cudacnn.data.samples import Samples
from cudacnn.data.storage import Request, store_arrays
from cudacnn.data.table import list_table
from cudacnn.errors import InputError

EXPECTED = (
    "a folder of photos for each class, a CSV of paths and labels, an .npz file, "
    "or a folder of idx or binary CIFAR files"
)


@dataclass(frozen=True)
class Source:
    """A data set that is listed, but not yet brought to a layout."""

    path: Path
    samples: Samples
    arrays: np.ndarray | None = None  # None for photos

    def select(self, kept: np.ndarray) -> "Source":
        arrays = None if self.arrays is None else self.arrays[kept]
        return Source(self.path, self.samples.select(kept), arrays)


@dataclass(frozen=True)
class Stored:
    """The readable samples, each with a row of `images`."""

    samples: Samples
    images: np.ndarray
    layout: Layout
    digests: np.ndarray
    thumbnails: np.ndarray | None = None  # of photos, for finding near-copies


def open_source(path: Path) -> Source:
    try:
        source = _open(path)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from None
    if len(source.samples.labels) == 0:
        raise InputError(f"found no labelled images in {path}; it should be {EXPECTED}")
    return source


def _open(path: Path) -> Source:
    if arrays := read_arrays(path):
        return Source(path, arrays[1], arrays[0])
    if path.is_file():
        return Source(path, list_table(path))
    samples = list_folder(path)
    if len(set(samples.labels)) < 2:
        # Perhaps the data set is one step further in, as an unpacked download leaves it.
        entries = [Path(entry) for entry in visible_entries(path)]
        files = [e for e in entries if e.suffix.lower() in (".csv", ".tsv", ".npz") and e.is_file()]
        if len(files) == 1:
            return _open(files[0])
        if len(files) > 1:
            names = ", ".join(file.name for file in files)
            raise InputError(f"{path} holds several data files ({names}); give the path of one")
        folders = [entry for entry in entries if entry.is_dir()]
        if len(folders) == 1 and (arrays := read_arrays(folders[0])):
            return Source(path, arrays[1], arrays[0])
    return Source(path, samples)


def store(source: Source, request: Request) -> Stored:
    if source.arrays is None:
        return _store_photos(source, request)
    digests = np.fromiter(map(digest_of, source.arrays), np.uint64, len(source.arrays))
    images, layout = store_arrays(source.arrays, request)
    return Stored(source.samples, images, layout, digests)


def store_as_trained(source: Source, request: Request, trained: Layout | None) -> Stored:
    """A model's own data keeps that model's fit and white, whatever would be chosen today."""
    stored = store(source, request)
    if not trained or stored.layout.shape != trained.shape:
        return stored
    if stored.layout.model_copy(update={"value_range": trained.value_range}) == trained:
        return replace(stored, layout=trained)
    return (
        store(source, Request.exactly(trained)) if request.fit in ("auto", trained.fit) else stored
    )


def _store_photos(source: Source, request: Request) -> Stored:
    assert source.samples.paths is not None
    paths = source.samples.paths.tolist()
    photos = load_photos(source.path, paths, request)
    readable = source.samples.select(np.delete(np.arange(len(paths)), list(photos.problems)))
    findings = [f"Skipped {paths[at]}: {why}" for at, why in photos.problems.items()]
    lost = sorted(set(source.samples.labels) - set(readable.labels))
    findings += [f"Left out the class {name}: none of its images can be read" for name in lost]
    readable = replace(readable, findings=readable.findings + findings)
    digests = photos.records["digest"].copy()
    return Stored(readable, photos.images, photos.layout, digests, photos.thumbnails)
