"""A data set as it is read, before any image is held out."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from cudacnn.data.classes import classes_of, label_indices
from cudacnn.data.dataset import DataSplit, Layout, read_rows
from cudacnn.data.download import QUICKSTART, REMOTES, fetch, folder_of
from cudacnn.data.merging import merged
from cudacnn.data.options import DataOptions
from cudacnn.data.preprocessing.storage import Request
from cudacnn.data.samples import TRAIN, VALIDATION
from cudacnn.data.sources import Source, Stored, open_source, store_as_trained
from cudacnn.data.splits.assign import related_images
from cudacnn.data.splits.groups import equal_values
from cudacnn.data.splits.identities import Identities, identify
from cudacnn.data.splits.near_copies import Thumbnails
from cudacnn.data.splits.thumbnails import SIDE, thumbnail
from cudacnn.errors import InputError

SMALLEST_SEARCHED = 12  # pixels a side; smaller arrays have no detail to recognise a copy by

# Called at most once: with None before a download, or with the listed data before its photos are
# decoded and searched for near-copies.
BeforeSlowWork = Callable[[Source | None], object]


class Inventory(Struct, frozen=True, dict=True):
    source: Source
    stored: Stored
    classes: tuple[str, ...]
    options: DataOptions

    @functools.cached_property
    def labels(self) -> np.ndarray:
        return self.labels_of(np.arange(len(self.stored.digests)), self.classes)

    def labels_of(self, rows: np.ndarray, classes: Sequence[str]) -> np.ndarray:
        """Those samples' labels in the form of `DataSplit.labels`, numbered by `classes`."""
        labels = label_indices(self.stored.samples.select(rows), classes)
        if labels.ndim == 2 or not self.options.multilabel:
            return labels
        # An image that is in several class folders has all of their labels.
        first_copies = equal_values(self.stored.digests[rows])
        flags = np.zeros((len(labels), len(classes)), bool)
        flags[first_copies, labels] = True
        return flags[first_copies]

    @property
    def search_classes(self) -> np.ndarray:
        """The classes within which copies are looked for. With several labels, there is one."""
        return np.zeros(len(self.labels), np.int32) if self.options.multilabel else self.labels

    @functools.cached_property
    def identities(self) -> Identities:
        """The images' digests and copies. A curated benchmark is not searched for near-copies."""
        arrays = self.source.arrays
        is_tiny = arrays is not None and max(arrays.shape[2:4]) < SMALLEST_SEARCHED
        read = None if self.stored.samples.published or is_tiny else self.thumbnails
        return identify(self.stored.digests, self.search_classes, read, self.options.near_copies)

    @functools.cached_property
    def groups(self) -> np.ndarray:
        return related_images(self.stored.samples, self.search_classes, self.identities)

    def thumbnails(self, rows: np.ndarray) -> np.ndarray:
        return read_rows(self._thumbnails, rows)

    def thumbnails_before(self, own: np.ndarray, others: Thumbnails) -> Thumbnails:
        """Reads the thumbnails of those samples and then of other images, as one set."""

        def read(rows: np.ndarray) -> np.ndarray:
            pixels, is_own = np.empty((len(rows), SIDE, SIDE), np.uint8), rows < len(own)
            pixels[is_own] = self.thumbnails(own[rows[is_own]])
            pixels[~is_own] = others(rows[~is_own] - len(own))
            return pixels

        return read

    @functools.cached_property
    def _thumbnails(self) -> np.ndarray:
        if self.stored.thumbnails is not None:
            return self.stored.thumbnails
        assert self.source.arrays is not None
        return np.stack([thumbnail(volume[len(volume) // 2]) for volume in self.source.arrays])

    def labels_among(self, classes: Sequence[str]) -> np.ndarray:
        """The labels as positions in another list of classes, or -1. Not for several labels."""
        positions = {name: at for at, name in enumerate(classes)}
        return np.array([positions.get(name, -1) for name in self.classes], np.int32)[self.labels]

    def split(self, rows: np.ndarray, weighted: bool = False) -> DataSplit:
        samples = self.stored.samples.select(rows)
        return DataSplit(
            self.stored.images,
            self.stored.rows[rows],
            self.labels[rows],
            samples.weights if weighted else None,
            None if samples.paths is None else samples.paths.tolist(),
            self.stored.digests[rows],
        )


def read_inventory(
    options: DataOptions,
    trained: Layout | None = None,
    before_slow_work: BeforeSlowWork = lambda source: None,
    known: Sequence[str] = (),
) -> Inventory:
    """Lists and stores the data.

    `trained` is the layout of a run on this data, whose `known` classes answer any question.
    """
    source = _open(options, before_slow_work, known)
    if not source.samples.published:
        before_slow_work(source)
    request = Request(options.height_width, options.fit, options.channels)
    stored = store_as_trained(source, request, trained)
    if options.folds:
        stored = _with_validation_in_training(stored, options)
    if TRAIN not in stored.samples.splits:
        raise InputError(f"{source.path} has no training images")
    return Inventory(source, stored, classes_of(stored.samples), options)


def _with_validation_in_training(stored: Stored, options: DataOptions) -> Stored:
    """Moves the data's own validation split into training, so that folds are drawn from both."""
    samples = stored.samples
    splits = np.where(samples.splits == VALIDATION, TRAIN, samples.splits)
    origins = samples.origins | {VALIDATION: f"fold {options.fold or 1} of {options.folds}"}
    if own := samples.origins.get(VALIDATION):
        origins[TRAIN] = f"{origins.get(TRAIN, 'the data')} and {own}"
    return replace(stored, samples=replace(samples, splits=splits, origins=origins))


@contextmanager
def explaining_memory_errors() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise InputError(
            "the data does not fit in memory; lower data.size, or keep the images as files, "
            "which are streamed from the disk"
        ) from None


def _open(options: DataOptions, before_slow_work: BeforeSlowWork, known: Sequence[str]) -> Source:
    if options.paths:
        return merged([open_source(Path(path), options, known) for path in options.paths])
    if options.dataset is None:
        raise InputError(
            "the config names no data; add data.path=FOLDER to the command, or set data.dataset"
        )
    if options.dataset == "quickstart":
        source = open_source(QUICKSTART, options)
    else:
        if not folder_of(options.dataset).is_dir():
            before_slow_work(None)
        names = options.classes or list(REMOTES[options.dataset].classes or ())
        source = open_source(fetch(options.dataset), options.model_copy(update={"classes": names}))
    return replace(source, samples=replace(source.samples, published=True))
