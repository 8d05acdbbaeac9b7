"""Keeps a benchmark's images in the cache as they were read, so that later runs only map them."""

import ast
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
from msgspec.structs import asdict, replace

from cudacnn.data.arrays import Arrays
from cudacnn.data.cache import CannotWrite, cached, entry_name
from cudacnn.data.digests import digest_each
from cudacnn.data.integrity import file_state
from cudacnn.data.samples import Samples

UNPACKED_VERSION = 1  # raise it when the same files would give other images or Samples
CACHED_FROM_BYTES = 2**20  # smaller files are read in a moment
IMAGES, FIELDS = "images.npy", "fields.txt"


def unpacked_once(files: Sequence[Path], settings: object, read: Callable[[], Arrays]) -> Arrays:
    """Caches `read()`, which may depend only on `files` and `settings`, with its digests."""
    states = [file_state(file) for file in files]
    if sum(size for size, *_ in states) < CACHED_FROM_BYTES:
        return read()
    read = cache(read)

    def build(folder: Path, outdated: object) -> None:
        images, samples = read()
        np.save(folder / IMAGES, images)
        fields = asdict(replace(samples, digests=digest_each(images)))
        for name in [name for name, value in fields.items() if isinstance(value, np.ndarray)]:
            np.save(folder / f"{name}.npy", fields.pop(name))
        (folder / FIELDS).write_text(ascii((states, fields)))

    name = entry_name(ascii((UNPACKED_VERSION, files, settings)).encode())
    with suppress(CannotWrite):  # the images fit in memory, so a full disk only costs time
        return cached("unpacked", name, _open, lambda entry: entry[0] == states, build)[1]
    return read()


def _open(folder: Path) -> tuple[list[tuple[int, int, int]], Arrays]:
    states, fields = ast.literal_eval((folder / FIELDS).read_text())
    columns = {file.stem: np.load(file) for file in folder.glob("*.npy") if file.name != IMAGES}
    images = np.asarray(np.load(folder / IMAGES, "r"))
    return states, (images, Samples(**fields, **columns))
