"""Reads the file formats of the published benchmarks: MNIST's idx and CIFAR's binary records."""

import gzip
import math
import re
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from cudacnn.data.arrays import Arrays, Part, join, reading_file
from cudacnn.data.limits import check_claim
from cudacnn.data.parallel import parallel_map
from cudacnn.data.samples import SPLIT_SPELLINGS, TEST, TRAIN, Samples, origins_of
from cudacnn.data.unpacked import unpacked_once
from cudacnn.errors import InputError

IDX_IMAGES = re.compile(r"(?:^|[-_])(train|val|test|t10k)[-_]images[-._]idx\d[-\w]*(\.gz)?$")
IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
CIFAR_BATCH = re.compile(r"(data_batch_\d+|test_batch|train|test)\.bin")
CIFAR_NAMES = ("batches.meta.txt", "fine_label_names.txt")  # of CIFAR-10 and of CIFAR-100
CIFAR_PIXELS = 3 * 32 * 32
CIFAR_PIECE = 500  # images that a thread converts at once
GZIP = b"\x1f\x8b"


def read_published(files: Sequence[Path], layout: str) -> Arrays | None:
    """Reads the idx or CIFAR files among those of one folder, or returns None if there are none."""
    if idx := [file for file in files if IDX_IMAGES.search(file.name)]:
        inputs = [file for file in files if "idx" in file.name and file.is_file()]
        return unpacked_once(inputs, layout, lambda: _read_idx_set(idx, layout))
    if batches := [file for file in files if CIFAR_BATCH.fullmatch(file.name)]:
        names = [file for file in files if file.name in CIFAR_NAMES and file.is_file()]
        return unpacked_once(batches + names, None, lambda: _read_cifar(batches))
    return None


def _read_idx_set(files: Sequence[Path], layout: str) -> Arrays:
    parts = []
    for prefix in ("train", "val", "test", "t10k"):
        matching = [file for file in files if re.search(f"{prefix}[-_]images", file.name)]
        if not matching:
            continue
        if len({file.name.partition("images")[0] for file in matching}) > 1:
            names = ", ".join(file.name for file in matching)
            raise InputError(f"{files[0].parent} holds several data sets ({names}); keep one there")
        file = matching[0]  # where both are present, the unzipped copy sorts first
        pattern = file.name.partition("images")[0] + "labels?idx*"
        labels = min(filter(Path.is_file, file.parent.glob(pattern)), default=None)
        if labels is None:
            raise InputError(f"{file} has no labels beside it: no file matches {pattern}")
        split = SPLIT_SPELLINGS.get(prefix, TEST)
        parts.append(Part(file.name, split, _read_idx(file), _read_idx(labels)))
    images, samples = join(files[0].parent, parts, layout)
    if layout == "auto" and files[0].name.lower().startswith("emnist"):
        images = np.ascontiguousarray(images.swapaxes(2, 3))
        samples.notes.append("images: turned upright, since EMNIST stores them transposed")
    return images, replace(samples, published=True)


def _read_idx(path: Path) -> np.ndarray:
    with reading_file(path), path.open("rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(GZIP) else raw
        zero, kind, rank = struct.unpack(">HBB", file.read(4))
        if zero or kind not in IDX_TYPES:
            raise ValueError("it does not begin as an idx file does")
        shape = struct.unpack(f">{rank}I", file.read(4 * rank))
        dtype = np.dtype(IDX_TYPES[kind])
        size = math.prod(shape) * dtype.itemsize
        check_claim(path, size)
        body = file.read(size + 1)  # reaching the end makes gzip verify its checksum
        if len(body) != size:
            found = "more" if len(body) > size else f"only {len(body):,}"
            raise ValueError(f"its header promises {size:,} bytes, but it holds {found}")
        return np.frombuffer(body, dtype).reshape(shape)


def _read_cifar(batches: Sequence[Path]) -> Arrays:
    folder = batches[0].parent
    is_cifar100 = "batch" not in batches[0].name
    record = CIFAR_PIXELS + (2 if is_cifar100 else 1)  # CIFAR-100 puts a coarse label first
    sizes = [batch.stat().st_size for batch in batches]
    for batch, size in zip(batches, sizes, strict=True):
        check_claim(batch, size)
        if size == 0 or size % record:
            raise InputError(f"{batch} is cut short: CIFAR records have {record} bytes each")
    counts = [size // record for size in sizes]
    images = np.empty((sum(counts), 1, 32, 32, 3), np.uint8)
    pieces = []
    for batch, share in zip(batches, np.split(images, np.cumsum(counts)[:-1]), strict=True):
        records = np.memmap(batch, np.uint8, "r").reshape(len(share), -1)
        for start in range(0, len(share), CIFAR_PIECE):
            part = slice(start, start + CIFAR_PIECE)
            pieces.append((batch, records[part], share[part]))
    labels = list(parallel_map(lambda piece: _cifar_records(*piece, is_cifar100), pieces))
    split_of = {batch.name: TEST if "test" in batch.name else TRAIN for batch in batches}
    splits = np.repeat(list(split_of.values()), counts)
    names = folder / CIFAR_NAMES[is_cifar100]
    with reading_file(names):
        classes = tuple(names.read_text("utf-8-sig").split()) if names.is_file() else None
    origins = origins_of((split, name) for name, split in split_of.items())
    samples = Samples(np.concatenate(labels), splits, classes=classes, origins=origins)
    return images, replace(samples, published=True)


def _cifar_records(
    batch: Path, records: np.ndarray, images: np.ndarray, is_cifar100: bool
) -> np.ndarray:
    """Fills `images`, and returns their labels."""
    labels = np.array(records[:, -CIFAR_PIXELS - 1], np.int64)
    if labels.max() >= (100 if is_cifar100 else 10):
        raise InputError(f"{batch} is not a CIFAR file: it has the label {labels.max()}")
    planes = records[:, -CIFAR_PIXELS:].reshape(-1, 3, 1, 32, 32)
    for channel in range(3):  # several times quicker than one transposing copy
        images[..., channel] = planes[:, channel]
    return labels
