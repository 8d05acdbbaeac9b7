"""How the images of a set are recognised, among themselves and against an earlier run's."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from cudacnn.data.cache import cached
from cudacnn.data.splits import groups, hashes
from cudacnn.data.splits.near_copies import Thumbnails, find_near_copies

SEARCH_VERSION = 1  # raise it when the search would group or hash images differently
CACHED_FROM = 200  # images; fewer are searched again in a moment
FILE = "found.npz"
PIECE = 1024  # thumbnails hashed at once


@dataclass(frozen=True)
class Identities:
    """Each array has a row for each image."""

    digests: np.ndarray  # of its exact pixels
    hashes: np.ndarray  # perceptual; zeros where there is none
    copies: np.ndarray  # its group of identical images and near-copies; see `groups`


def identify(digests: np.ndarray, labels: np.ndarray, read: Thumbnails | None) -> Identities:
    """Without thumbnails to read, only identical images are recognised."""
    duplicates = groups.equal_values(digests)
    if read is None:
        return Identities(digests, np.zeros((len(digests), hashes.BYTES), np.uint8), duplicates)
    search = _search if len(digests) < CACHED_FROM else _cached_search
    perceptual, near_copies = search(digests, labels, read)
    return Identities(digests, perceptual, groups.merged(duplicates, near_copies))


def _search(
    digests: np.ndarray, labels: np.ndarray, read: Thumbnails
) -> tuple[np.ndarray, np.ndarray]:
    pieces = np.array_split(np.arange(len(digests)), len(digests) // PIECE + 1)
    perceptual = np.concatenate([hashes.perceptual_hashes(read(rows)) for rows in pieces])
    return perceptual, find_near_copies(read, labels)


def _cached_search(
    digests: np.ndarray, labels: np.ndarray, read: Thumbnails
) -> tuple[np.ndarray, np.ndarray]:
    def open_entry(folder: Path) -> tuple[np.ndarray, np.ndarray] | None:
        with suppress(OSError, ValueError, EOFError, BadZipFile), np.load(folder / FILE) as saved:
            return saved["hashes"], saved["copies"]
        return None

    def build(folder: Path, outdated: object) -> None:
        perceptual, copies = _search(digests, labels, read)
        np.savez(folder / FILE, hashes=perceptual, copies=copies)

    key = hashlib.sha256(bytes([SEARCH_VERSION]) + digests.tobytes() + labels.tobytes())
    return cached("copies", key.hexdigest()[:24], open_entry, lambda found: True, build)
