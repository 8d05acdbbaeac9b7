"""Checks arrays of images and of labels, and joins their splits, whatever file held them."""

import os
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cudacnn.data.limits import MAX_IMAGES
from cudacnn.data.pixels import check_pixels
from cudacnn.data.samples import ONE_LABEL, Samples, class_name
from cudacnn.errors import InputError

# The values of `data.layout` for arrays: images, depth, height, width and channels.
AXES = ("NHW", "NHWC", "NCHW", "NDHW", "NDHWC", "NCDHW")
MAX_COLOURS = 4
# What the standard library's decompressors and NumPy's header parser raise on broken bytes.
DECODING_ERRORS = (
    OSError, EOFError, ValueError, TypeError, SyntaxError, RuntimeError, OverflowError,
    struct.error, zlib.error, zipfile.BadZipFile, tokenize.TokenError,
)  # fmt: skip

Arrays = tuple[np.ndarray, Samples]  # N x D x H x W x C, and what is known of each


class Part(NamedTuple):
    """One split's images and labels, as a file stores them."""

    name: str
    split: int
    images: np.ndarray
    labels: np.ndarray


@contextmanager
def reading_file(path: Path) -> Iterator[None]:
    """Turns the errors of decoding a damaged file into one that names the file."""
    try:
        yield
    except DECODING_ERRORS as error:
        raise InputError(f"cannot read {path}: {error}") from None


def join(path: Path, parts: Sequence[Part], layout: str, multilabel: bool = False) -> Arrays:
    """Checks the splits of a file, and concatenates them. `layout` is `data.layout`."""
    if layout not in ("auto", "plain", *AXES):
        raise InputError(f"data.layout is `{layout}`, but arrays take auto or {', '.join(AXES)}")
    images, labels = [], []
    for part in parts:
        try:
            check_pixels(part.images)
            axes = _axes(part.images.shape, layout)
            images.append(_as_volumes(part.images, axes))
            labels.append(_labels(part.labels, multilabel))
            if len(images[-1]) != len(labels[-1]):
                counts = f"{len(images[-1]):,} images but {len(labels[-1]):,} labels"
                raise InputError(f"there are {counts}")
        except InputError as error:
            raise InputError(f"{path}, {part.name}: {error}") from None
    if len(shapes := {each.shape[1:] for each in images}) > 1:
        raise InputError(f"{path}: the splits' images differ in shape: {sorted(shapes)}")
    if len({each.dtype.kind.replace("u", "i") for each in images}) > 1:
        types = ", ".join(str(each.dtype) for each in images)
        raise InputError(f"{path}: the splits' pixels differ in type ({types}); save them alike")
    if len({each.dtype.kind for each in labels}) > 1:
        raise InputError(f"{path}: some splits' labels are text and others' are numbers")
    if len(shapes := {each.shape[1:] for each in labels}) > 1:
        raise InputError(f"{path}: the splits' labels differ in shape: {sorted(shapes)}")
    all_labels, classes = np.concatenate(labels), None
    if all_labels.dtype.kind == "U":
        names, all_labels = np.unique(all_labels, return_inverse=True)
        classes = tuple(names.tolist())
    return np.concatenate(images), Samples(
        all_labels,
        np.repeat([part.split for part in parts], [len(each) for each in labels]),
        classes=classes,
        origins={part.split: part.name for part in parts},
        notes=list(_shape_notes(parts[-1].images.shape, axes)),
    )


def _axes(shape: tuple[int, ...], layout: str) -> str:
    if layout in AXES:
        if len(layout) != len(shape):
            raise InputError(f"the images' shape is {shape}, but data.layout is {layout}")
        return layout
    if len(shape) not in (3, 4, 5):
        raise InputError(f"the images' shape is {shape}, not NxHxW, NxHxWxC or NxDxHxWxC")
    if len(shape) != 4:
        return "NHW" if len(shape) == 3 else "NDHWC"
    if shape[1] in (1, 3) and shape[2] == shape[3] > MAX_COLOURS:
        raise InputError(f"the shape {shape} has channels first; if so, set data.layout=NCHW")
    is_cube = shape[1] == shape[2] == shape[3] > MAX_COLOURS
    return "NDHW" if is_cube and layout == "auto" else "NHWC"


def _shape_notes(shape: tuple[int, ...], axes: str) -> Iterator[str]:
    """Says how four axes were read, since they may be volumes or images of many channels."""
    if axes in ("NHWC", "NDHW") and shape[3] > MAX_COLOURS:
        readings = {"NDHW": "volumes", "NHWC": f"images of {shape[3]} channels"}
        chosen = readings.pop(axes)
        for other, reading in readings.items():
            size = "x".join(map(str, shape[1:]))
            yield f"shape: {size} is read as {chosen}; data.layout={other} reads it as {reading}"


def _as_volumes(images: np.ndarray, axes: str) -> np.ndarray:
    absent = "".join(axis for axis in "DC" if axis not in axes)
    expanded = images.reshape(images.shape + (1,) * len(absent))
    return expanded.transpose([(axes + absent).index(axis) for axis in "NDHWC"])


def _labels(labels: np.ndarray, multilabel: bool) -> np.ndarray:
    """Checks the labels, and gives int64, text or, for several labels, rows of booleans."""
    if labels.ndim not in (1, 2):
        raise InputError(f"the labels' shape is {labels.shape}, not N, Nx1 or one-hot")
    if len(labels) > MAX_IMAGES:
        raise InputError(f"there are {len(labels):,} labels; the limit is {MAX_IMAGES:,}")
    if labels.dtype.kind not in "buifSU":
        raise InputError(f"labels must be integers or text, not {labels.dtype}")
    if labels.shape[1:] not in ((), (1,)):
        if labels.dtype.kind in "SU" or not np.isin(labels, (0, 1)).all():
            raise InputError(f"the labels' shape is {labels.shape}, but they are not all 0 or 1")
        return labels == 1 if multilabel else _from_one_hot(labels)
    if labels.dtype.kind in "SU":
        return _text_labels(labels.ravel())
    values = labels.ravel().astype(np.float64)
    is_whole = values == values.round()
    if (wrong := ~(is_whole & (values >= 0) & (values < 2**53))).any():
        first = wrong.argmax()
        rule = "not be negative" if is_whole[first] else "be classes, not continuous values"
        raise InputError(f"label {first} is {labels.flat[first]}; labels must {rule}")
    return values.astype(np.int64)


def _text_labels(labels: np.ndarray) -> np.ndarray:
    distinct, inverse = np.unique(labels, return_inverse=True)
    names = [class_name(os.fsdecode(name)) for name in distinct.tolist()]
    if "" in names:
        raise InputError(f"label {(inverse == names.index('')).argmax()} is empty")
    return np.array(names, str)[inverse]


def _from_one_hot(labels: np.ndarray) -> np.ndarray:
    counts = (labels == 1).sum(1)
    if (wrong := counts != 1).any():
        first = counts.argmax() if counts.max() > 1 else wrong.argmax()
        raise InputError(f"image {first} has {counts[first]} labels, but {ONE_LABEL}")
    return labels.argmax(1).astype(np.int64)
