"""How the images of a set are recognised, among themselves and against an earlier run's."""

import numpy as np
from msgspec import Struct

from cudacnn.data.cache import cached_arrays
from cudacnn.data.splits import groups, hashes
from cudacnn.data.splits.near_copies import PIECE, Thumbnails, find_near_copies

SEARCH_VERSION = 2  # raise it when the search would group or hash images differently


class Identities(Struct, frozen=True):
    """What identifies each image of a set, and its copies. Each array has a row for each."""

    digests: np.ndarray  # of its exact pixels
    hashes: np.ndarray  # perceptual; zeros where there is none
    duplicates: np.ndarray  # its group of identical images; see `groups`
    copies: np.ndarray  # its group of identical images and near-copies


def identify(
    digests: np.ndarray, labels: np.ndarray, read: Thumbnails | None, near_copies: bool
) -> Identities:
    """Hashes the images and groups their copies. Only identical ones are grouped without `read`."""
    duplicates = groups.equal_values(digests)
    if read is None:
        no_hashes = np.zeros((len(digests), hashes.BYTES), np.uint8)
        return Identities(digests, no_hashes, duplicates, duplicates)
    key = bytes([SEARCH_VERSION, near_copies]) + digests.tobytes() + labels.tobytes()
    found = cached_arrays("copies", key, lambda: _search(labels, read, near_copies))
    copies = groups.merged(duplicates, found["copies"])
    return Identities(digests, found["hashes"], duplicates, copies)


def _search(labels: np.ndarray, read: Thumbnails, near_copies: bool) -> dict[str, np.ndarray]:
    everything = np.arange(len(labels))
    pieces = np.array_split(everything, len(labels) // PIECE + 1)
    perceptual = np.concatenate([hashes.perceptual_hashes(read(rows)) for rows in pieces])
    copies = find_near_copies(read, labels) if near_copies else everything
    return {"hashes": perceptual, "copies": copies}
