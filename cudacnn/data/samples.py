"""What a data set says about its images, whichever format it came in."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import compress

import numpy as np
from msgspec import Struct, field
from msgspec.structs import asdict, replace

SPLITS = ("train", "validation", "test")
TRAIN, VALIDATION, TEST = range(3)
SPLIT_SPELLINGS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}
EXAMPLES = 5  # names in a message
ONE_LABEL = "each image must have one label, unless you add the key data.multilabel=true"
Skipped = tuple[str, str]  # a file or a table's row, and why it is not used


class Samples(Struct, frozen=True):
    """All that is known of a set's images but their pixels. Each array has a row for each."""

    # Class names for photos, and integers for array data. Where an image may have several labels,
    # a boolean for each of the `classes`.
    labels: np.ndarray
    splits: np.ndarray  # TRAIN, unless the data says otherwise
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None  # "" for a sample in no group
    paths: np.ndarray | None = None
    digests: np.ndarray | None = None  # of array data, where the cache has them
    sources: np.ndarray | None = None  # which of several in `data.path` it came from
    classes: tuple[str, ...] | None = None  # the name of each integer label, where known
    published: bool = False  # a benchmark in its own file format: idx or CIFAR
    origins: dict[int, str] = field(default_factory=dict)  # where each given split came from
    notes: list[str] = field(default_factory=list)  # how the data was read, such as its columns
    skipped: list[Skipped] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)  # what may be wrong with the data

    @property
    def label_names(self) -> set[str]:
        """The labels that some photo has."""
        if self.labels.ndim == 1:
            return set(self.labels)
        return set(compress(self.classes or (), self.labels.sum(0)))

    def has_own(self, split: int) -> np.ndarray:
        """Whether each sample's source sets images aside for that split itself."""
        if self.sources is None:
            return np.full(len(self.splits), split in self.splits)
        return np.isin(self.sources, self.sources[self.splits == split])

    def name(self, at: int) -> str:
        return f"image {at}" if self.paths is None else escape_non_utf8(self.paths[at])

    def select(self, kept: np.ndarray) -> "Samples":
        columns = {name: v for name, v in asdict(self).items() if isinstance(v, np.ndarray)}
        return replace(self, **{name: column[kept] for name, column in columns.items()})


def abridged(names: Sequence[str], count: int | None = None) -> str:
    """The first few of `count` names, for a message."""
    more = (count or len(names)) - EXAMPLES
    return ", ".join(names[:EXAMPLES]) + (f" and {more:,} more" if more > 0 else "")


def origins_of(sources: Iterable[tuple[int, str]]) -> dict[int, str]:
    """`Samples.origins`, from pairs of a split and a file or folder that gave some of it."""
    names = defaultdict(list)
    for split, name in dict.fromkeys(sources):
        names[split].append(name)
    return {split: abridged(each) for split, each in names.items()}


def escape_non_utf8(text: str) -> str:
    """Escapes the bytes of a file name that are not UTF-8, so that it can be printed."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def class_name(text: str) -> str:
    """Strips a name and normalises it to NFC, since macOS stores accents apart from letters."""
    return unicodedata.normalize("NFC", escape_non_utf8(text)).strip()
