"""Digests of images' exact pixels, by which runs and checkpoints recognise them."""

import hashlib

import numpy as np

from cudacnn.data.cache import cached_arrays
from cudacnn.data.parallel import parallel_map

CACHED_FROM = 5000  # images
PIECE_BYTES = 1 << 22


def digest_of(image: np.ndarray) -> int:
    digest = hashlib.sha1(np.ascontiguousarray(image).data, usedforsecurity=False).digest()
    return int.from_bytes(digest[:8])


def digest_each(images: np.ndarray) -> np.ndarray:
    return np.fromiter(map(digest_of, images), np.uint64, len(images))


def digests_of(images: np.ndarray) -> np.ndarray:
    """Each image's digest. Those of many images are cached, since hashing them is bound by the GIL.

    The cache's key hashes the same bytes, but in large pieces, which every core can share.
    """
    if len(images) < CACHED_FROM:
        return digest_each(images)
    pieces = np.array_split(images, min(images.nbytes // PIECE_BYTES + 1, len(images)))
    key = repr((len(images), [*parallel_map(digest_of, pieces)])).encode()
    return cached_arrays("digests", key, lambda: {"digests": digest_each(images)})["digests"]


def are_among(digests: np.ndarray, known: np.ndarray) -> np.ndarray:
    """As `np.isin`, which takes several times as long over 64-bit hashes."""
    known, order = np.sort(known), np.argsort(digests)
    found, ascending = np.empty(len(digests), bool), digests[order]
    found[order] = known.searchsorted(ascending, "right") > known.searchsorted(ascending)
    return found
