"""Reads the formats that hold pixels as arrays: idx, CIFAR's binary records and .npz."""

import gzip
import math
import re
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from cudacnn.data.limits import MAX_IMAGES, check_claim
from cudacnn.data.pixels import check_pixels
from cudacnn.data.samples import SPLIT_SPELLINGS, TEST, TRAIN, Samples
from cudacnn.errors import InputError

IDX_IMAGES = re.compile(r"(?:^|[-_])(train|val|test|t10k)[-_]images[-._]idx\d[-\w]*(\.gz)?$")
IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
CIFAR_BATCH = re.compile(r"(data_batch_\d+|test_batch|train|test)\.bin")
CIFAR_PIXELS = 3 * 32 * 32
NPZ_KEY = re.compile(rf"({'|'.join(SPLIT_SPELLINGS)})_(images|labels)|train_weights|classes")
# What the standard library's decompressors and NumPy's header parser raise on broken bytes.
DAMAGE = (
    OSError, EOFError, ValueError, TypeError, SyntaxError, RuntimeError, OverflowError,
    struct.error, zlib.error, zipfile.BadZipFile, tokenize.TokenError,
)  # fmt: skip

Arrays = tuple[np.ndarray, Samples]  # N x D x H x W x C, and what is known of each
Part = tuple[int, np.ndarray, np.ndarray]  # a split, its images and its labels


def read_arrays(path: Path) -> Arrays | None:
    """None where the path holds none of these formats."""
    if path.is_file():
        with path.open("rb") as file:
            return _read_npz(path) if file.read(2) == b"PK" else None
    files = sorted(file for file in path.iterdir() if not file.name.startswith("."))
    if idx := [file for file in files if IDX_IMAGES.search(file.name) and file.is_file()]:
        return _read_idx_set(idx)
    if batches := [file for file in files if CIFAR_BATCH.fullmatch(file.name)]:
        return _read_cifar(batches)
    return None


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except DAMAGE as error:
        raise InputError(f"cannot read {path}: {error}") from None


def _read_idx_set(files: Sequence[Path]) -> Arrays:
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
        parts.append(_part(f"{file} and {labels.name}", split, _idx(file), _idx(labels)))
    images, samples = _join(files[0].parent, parts)
    return images, replace(samples, published=True)


def _idx(path: Path) -> np.ndarray:
    with _reading(path), path.open("rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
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
    hundred = "batch" not in batches[0].name
    record = CIFAR_PIXELS + (2 if hundred else 1)  # CIFAR-100 puts a coarse label first
    sizes = [batch.stat().st_size for batch in batches]
    for batch, size in zip(batches, sizes, strict=True):
        check_claim(batch, size)
        if size == 0 or size % record:
            raise InputError(f"{batch} is cut short: CIFAR records have {record} bytes each")
    counts = [size // record for size in sizes]
    images = np.empty((sum(counts), 1, 32, 32, 3), np.uint8)
    with ThreadPoolExecutor() as pool:
        shares = np.split(images, np.cumsum(counts)[:-1])
        labels = list(pool.map(partial(_cifar_batch, hundred), batches, shares))
    splits = np.repeat([TEST if "test" in batch.name else TRAIN for batch in batches], counts)
    names = folder / ("fine_label_names.txt" if hundred else "batches.meta.txt")
    with _reading(names):
        classes = tuple(names.read_text("utf-8-sig").split()) if names.is_file() else None
    return images, Samples(np.concatenate(labels), splits, classes=classes, published=True)


def _cifar_batch(hundred: bool, batch: Path, images: np.ndarray) -> np.ndarray:
    """Fills `images`, and returns their labels."""
    records = np.memmap(batch, np.uint8, "r").reshape(len(images), -1)
    labels = np.array(records[:, -CIFAR_PIXELS - 1], np.int64)
    if labels.max() >= (100 if hundred else 10):
        raise InputError(f"{batch} is not a CIFAR file: it has the label {labels.max()}")
    planes = records[:, -CIFAR_PIXELS:].reshape(-1, 3, 1, 32, 32)
    for channel in range(3):  # several times quicker than one transposing copy
        images[..., channel] = planes[:, channel]
    return labels


def _read_npz(path: Path) -> Arrays:
    arrays = _npz_members(path)
    parts = []
    for prefix, split in SPLIT_SPELLINGS.items():
        keys = f"{prefix}_images", f"{prefix}_labels"
        if (keys[0] in arrays) != (keys[1] in arrays):
            raise InputError(f"{path} must have both {keys[0]} and {keys[1]}, or neither")
        if keys[0] in arrays and any(arrays[key].size for key in keys):
            where = f"{path}, {keys[0]} and {keys[1]}"
            parts.append(_part(where, split, arrays[keys[0]], arrays[keys[1]]))
    if not parts:
        raise InputError(f"{path} holds no images")
    images, samples = _join(path, parts)
    weights = None
    if (given := arrays.get("train_weights")) is not None:
        training = samples.splits == TRAIN
        if given.size != training.sum():
            raise InputError(f"{path} has {given.size} train_weights for {training.sum()} images")
        if given.dtype.kind not in "buif" or not np.all((given >= 0) & (given < np.float32(1e30))):
            raise InputError(f"{path}: train_weights must be finite numbers, none negative")
        weights = np.ones(len(images), np.float32)
        weights[training] = given.ravel()
    with _reading(path):
        names = (
            tuple(arrays["classes"].astype(str).ravel().tolist()) if "classes" in arrays else None
        )
    return images, Samples(samples.labels, samples.splits, weights, classes=names)


def _npz_members(path: Path) -> dict[str, np.ndarray]:
    with _reading(path), zipfile.ZipFile(path) as archive:
        members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
        wanted = {key: info for key, info in members.items() if NPZ_KEY.fullmatch(key)}
        if not any(key.endswith("_images") for key in wanted):
            raise InputError(
                f"{path} holds {', '.join(list(members)[:8]) or 'nothing'}, but an .npz needs "
                "train_images and train_labels. Unpack other archives, and save sheets as CSV."
            )
        check_claim(path, sum(info.file_size for info in wanted.values()))
        return {key: _npy(archive, info) for key, info in wanted.items()}


def _npy(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{member.filename} is not compressed as NumPy does it")
    with archive.open(member) as file:
        first_version = npy.read_magic(file) == (1, 0)
        header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
        shape, _, dtype = header(file)
        if dtype.hasobject:
            raise ValueError(f"{member.filename} holds Python objects, which are never unpickled")
        if math.prod(shape) * max(1, dtype.itemsize) > member.file_size:
            raise ValueError(f"{member.filename} claims the shape {shape}, but holds less")
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


def _part(where: str, split: int, images: np.ndarray, labels: np.ndarray) -> Part:
    try:
        images, labels = _volumes(images), _integers(labels)
        if len(images) != len(labels):
            raise InputError(f"there are {len(images):,} images but {len(labels):,} labels")
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    return split, images, labels


def _volumes(images: np.ndarray) -> np.ndarray:
    check_pixels(images)
    shape = images.shape
    if len(shape) not in (3, 4, 5):
        raise InputError(f"the images' shape is {shape}, not NxHxW, NxHxWxC or NxDxHxWxC")
    if len(shape) == 4 and shape[1] in (1, 3) and shape[2] == shape[3] > 4:
        raise InputError(f"the shape {shape} has channels first; save transpose(0, 2, 3, 1) of it")
    return np.expand_dims(images, {3: (1, 4), 4: (1,), 5: ()}[len(shape)])


def _integers(labels: np.ndarray) -> np.ndarray:
    if labels.ndim == 0 or labels.shape[1:] not in ((), (1,)):
        raise InputError(f"the labels' shape is {labels.shape}, not N or Nx1: one class an image")
    if len(labels) > MAX_IMAGES:
        raise InputError(f"there are {len(labels):,} labels; the limit is {MAX_IMAGES:,}")
    if labels.dtype.kind not in "buif":
        raise InputError(f"labels must be integers, not {labels.dtype}")
    values = labels.ravel().astype(np.float64)
    wrong = ~((values >= 0) & (values < 2**53) & (values == values.round()))
    if wrong.any():
        first = wrong.argmax()
        raise InputError(
            f"label {first} is {labels.flat[first]}; labels must be whole and not negative"
        )
    return values.astype(np.int64)


def _join(path: Path, parts: Sequence[Part]) -> Arrays:
    splits, images, labels = zip(*parts, strict=True)
    if len(shapes := {part.shape[1:] for part in images}) > 1:
        raise InputError(f"{path}: the splits' images differ in shape: {sorted(shapes)}")
    if len({part.dtype.kind.replace("u", "i") for part in images}) > 1:
        types = ", ".join(str(part.dtype) for part in images)
        raise InputError(f"{path}: the splits' pixels differ in type ({types}); save them alike")
    counts = [len(part) for part in labels]
    return np.concatenate(images), Samples(np.concatenate(labels), np.repeat(splits, counts))
