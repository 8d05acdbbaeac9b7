"""What every reader produces: labelled images, and the rule that prepared them."""

import hashlib
import json
import mmap
from collections.abc import Sequence
from typing import Literal, Self

import numpy as np
from msgspec import Struct, field
from msgspec.json import decode
from msgspec.structs import asdict

Fit = Literal["crop", "pad", "stretch"]
StoredType = Literal["uint8", "uint16", "float32"]
MAPPED_ROWS = 32  # read between unmappings; touching one row can map megabytes around it


class Layout(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How images are stored."""

    shape: tuple[int, int, int, int]  # depth (1 for images), height, width, channels
    dtype: StoredType
    full_scale: float  # the stored value of white: 255, 4095 for 12-bit data, 1 for unit floats
    fit: Fit
    # The training set's lowest and highest values. None for 8-bit data that is not dim,
    # and where they were not recorded.
    value_range: tuple[float, float] | None = None
    dimmest: float | None = None  # the lowest peak of any training image that declares no white
    white_by_peak: bool = False  # whether a 16-bit image is scaled by its own peak
    unbounded: bool = False  # without a `value_range`: whether its floats leave 0 to white

    @classmethod
    def from_json(cls, text: str) -> Self:
        return decode(text, type=cls)

    def to_json(self, *names: str) -> str:
        """Encodes the fields with those names, or else all the fields."""
        fields = {name: getattr(self, name) for name in names} or asdict(self)
        return json.dumps(fields, separators=(",", ":"), allow_nan=False)

    @property
    def black(self) -> float | None:
        """The stored value of black. None for data that has none, such as standardised floats."""
        if self.dtype != "float32" or self.value_range is None:
            return None if self.unbounded else 0
        low, high = (value / self.full_scale for value in self.value_range)
        if high > 1.25:  # the margins allow for the overshoot of resampling
            return None
        if low >= -0.05:
            return 0
        return -1 if self.full_scale == 1 and -1.1 <= low <= -0.8 else None


class Preprocessing(Layout, frozen=True, kw_only=True):
    """All that it takes to feed a new image to a trained model. Checkpoints store it as JSON.

    The network sees (stored / full_scale - mean) / std.
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @property
    def layout(self) -> Layout:
        return Layout(**{name: getattr(self, name) for name in Layout.__struct_fields__})


class DataSplit(Struct, frozen=True):
    """The samples of one split. Sample i is `images[rows[i]]`, so splits share one array."""

    images: np.ndarray  # N x D x H x W x C, perhaps memory-mapped
    rows: np.ndarray
    labels: np.ndarray  # positions in the classes; with `data.multilabel`, samples x classes flags
    weights: np.ndarray | None = None  # of each sample in the loss
    paths: Sequence[str] | None = None
    # Of each sample's pixels before any preparation.
    digests: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))
    # Samples that must stay in one fold share a number: copies, frames, or a patient's photos.
    groups: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @staticmethod
    def joined(parts: Sequence["DataSplit"]) -> "DataSplit":
        """Concatenates splits that share one array of images. Their weights are dropped."""
        groups = [part.groups for part in parts if part.groups is not None]
        return DataSplit(
            parts[0].images,
            np.concatenate([part.rows for part in parts]),
            np.concatenate([part.labels for part in parts]),
            paths=[path for part in parts for path in part.paths or ()] or None,
            digests=np.concatenate([part.digests for part in parts]),
            groups=np.concatenate(groups) if len(groups) == len(parts) else None,
        )

    def read(self, rows: np.ndarray) -> np.ndarray:
        """Copies those rows of `images` into memory."""
        return read_rows(self.images, rows)

    def spread(self, most: int) -> np.ndarray:
        """The positions of that many samples, evenly spaced."""
        return np.linspace(0, len(self) - 1, min(most, len(self))).astype(int)

    def fingerprint(self, layout: Layout) -> str:
        """A digest of the split's pixels, labels, weights and order."""
        storage = layout.to_json("shape", "dtype", "full_scale", "fit")
        digest = hashlib.sha256(storage.encode())
        for column in (self.digests, self.labels, self.weights):
            if column is not None:
                digest.update(column.tobytes())
        return digest.hexdigest()[:16]

    def select(self, samples: np.ndarray) -> "DataSplit":
        """The samples that a mask or an array of positions picks."""
        kept = np.arange(len(self))[samples]
        return DataSplit(
            self.images,
            self.rows[kept],
            self.labels[kept],
            None if self.weights is None else self.weights[kept],
            None if self.paths is None else [self.paths[i] for i in kept],
            self.digests[kept],
            None if self.groups is None else self.groups[kept],
        )


class Dataset(Struct, frozen=True):
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    train: DataSplit
    validation: DataSplit | None
    test: DataSplit | None
    fingerprint: dict[str, str]  # of each split
    findings: tuple[str, ...] = ()  # for the user: skipped files, empty classes, leaks, imbalance
    summary: tuple[str, ...] = ()  # how the data was understood: its classes, columns and splits
    skipped: Sequence[tuple[str, str]] = ()  # each file or row that is not used, and why
    copies: Sequence[Sequence[str]] = ()  # the names in each group of copies and near-copies
    record: dict[str, np.ndarray] = field(default_factory=dict)  # of the splits, for checkpoints
    test_is_carved: bool = False  # from the training images, since the data has none of its own
    unlabelled: DataSplit | None = None  # of `data.unlabelled`; each label is -1, or no flags
    soft_targets: np.ndarray | None = None  # a teacher's probabilities for the training images

    @property
    def splits(self) -> dict[str, DataSplit]:
        """The splits that have images, by name."""
        named = {"train": self.train, "validation": self.validation, "test": self.test}
        return {name: split for name, split in named.items() if split}


def is_mapped(images: np.ndarray) -> bool:
    return isinstance(images.base, mmap.mmap)


def read_rows(images: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Copies rows into memory, and then unmaps the pages of a memory-mapped array."""
    if not (isinstance(images.base, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED")):
        return np.take(np.asarray(images), rows, axis=0)
    copy = np.empty((len(rows), *images.shape[1:]), images.dtype)
    for start in range(0, len(rows), MAPPED_ROWS):
        part = slice(start, start + MAPPED_ROWS)
        copy[part] = np.asarray(images)[rows[part]]
        # The pages stay in the system's cache, but no longer count as this process's memory.
        images.base.madvise(mmap.MADV_DONTNEED)
    return copy
