"""What a data set says about its images, whichever format it came in."""

import unicodedata
from dataclasses import dataclass, field, replace

import numpy as np

SPLITS = ("train", "validation", "test")
TRAIN, VALIDATION, TEST = range(3)
SPLIT_SPELLINGS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}


@dataclass(frozen=True)
class Samples:
    """Each array has one entry a sample."""

    labels: np.ndarray  # class names for photos; integers for array data
    splits: np.ndarray  # TRAIN, unless the data says otherwise
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None  # "" for a sample in no group
    paths: np.ndarray | None = None
    classes: tuple[str, ...] | None = None  # the name of each integer label, where known
    findings: list[str] = field(default_factory=list)

    def select(self, kept: np.ndarray) -> "Samples":
        columns = {name: v for name, v in vars(self).items() if isinstance(v, np.ndarray)}
        return replace(self, **{name: column[kept] for name, column in columns.items()})


def spelt_out(text: str) -> str:
    """Spells out the bytes of a file name that is not UTF-8."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def class_name(text: str) -> str:
    """One spelling on every system: macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", spelt_out(text)).strip()
