"""What every reader produces: labelled images, and the rule that prepared them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from cudacnn.layers.options import Options


class Preprocessing(Options):
    """All that it takes to feed a new image to a trained model. Checkpoints store it as JSON.

    The network sees (stored / full_scale - mean) / std.
    """

    shape: tuple[int, int, int, int]  # depth (1 for images), height, width, channels
    dtype: Literal["uint8", "uint16", "float32"]
    full_scale: float  # the stored value of white: 255, 4095 for 12-bit data, 1 for floats
    fit: Literal["crop", "pad", "stretch"]
    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True)
class Split:
    """Sample i is `images[rows[i]]`, so splits share one array and carving copies nothing."""

    images: np.ndarray  # N x D x H x W x C, perhaps memory-mapped
    rows: np.ndarray
    labels: np.ndarray
    weights: np.ndarray | None = None  # of each sample in the loss
    paths: Sequence[str] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, rows: np.ndarray) -> np.ndarray:
        """Those rows of `images`, in memory."""
        return self.images[rows]


@dataclass(frozen=True)
class Dataset:
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    train: Split
    validation: Split | None
    test: Split | None
    fingerprint: dict[str, str]  # a digest of each split's pixels, labels, weights and order
    findings: tuple[str, ...] = ()  # for the user: skipped files, empty classes, leaks, imbalance
