"""Saves the images and labels of a Python call as a data set that the loader reads.

Arrays of one shape become an .npz file. Anything else that `predict` takes becomes a table of paths
and labels, beside a file for each image that had none.
"""

import contextlib
import csv
import hashlib
import io
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence, Set
from itertools import compress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from cudacnn.data import find_images
from cudacnn.data.folders import ARRAY_SUFFIX
from cudacnn.data.parallel import parallel_map
from cudacnn.data.preprocessing.preparation import Image, file_contents, in_memory
from cudacnn.errors import Failure, InputError

Images: TypeAlias = "ArrayLike | Iterable[Image]"
Labels: TypeAlias = "ArrayLike | Iterable[object]"
TABLE = "labels.csv"


@contextlib.contextmanager
def saved(
    images: "Images | None", labels: "Labels | None", folder: Path, classes: Sequence[str] = ()
) -> Iterator[Path]:
    """Yields the data's path. Its name is a digest, so that trials on the same images share it.

    `classes` are those of a multi-label model that is to be tested. If the block refuses the data,
    it is removed again.
    """
    if images is None or labels is None:
        raise InputError("images= and labels= must be given together")
    values, names = _labels_and_classes(labels, classes)
    if not len(each := _listed(images)):
        raise InputError("images= is empty")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=folder) as drafts:
            if isinstance(each, np.ndarray):
                draft = _write_arrays(Path(drafts), each, values, names)
            else:
                draft = _write_files(Path(drafts), each, _label_lists(values, names))
            is_new = not (path := folder / draft.name).exists()
            with contextlib.suppress(OSError):  # a parallel trial has just saved the same
                draft.rename(path)
    except OSError as error:
        raise Failure(f"cannot write in {folder}: {error.strerror}") from None
    data, what = (path, "the arrays") if path.is_file() else (path / TABLE, "the images")
    try:
        yield data
    except InputError as error:
        if is_new:
            (shutil.rmtree if path.is_dir() else os.unlink)(path)
        raise InputError(str(error).replace(str(data), what)) from None


def given_name(data: Path, file: str) -> str:
    """What to call a file that the saved `data` lists: an image from memory has only its number."""
    is_saved = Path(file).parent == data.parent
    return f"image {Path(file).name.partition('-')[0]}" if is_saved else file


def _listed(images: Any) -> np.ndarray | list[Any]:
    """One array of pixels, if the images are arrays of one shape, or else a list of them."""
    if hasattr(images, "__array__") and (pixels := np.asarray(images)).dtype.kind in "buif":
        return np.atleast_1d(pixels)
    if isinstance(images, str | bytes) or not isinstance(images, Iterable):
        raise InputError("images= takes an array or a list of images, with a label for each")
    each = [np.asarray(x) if isinstance(x, list) or hasattr(x, "__array__") else x for x in images]
    shapes = {x.shape if isinstance(x, np.ndarray) and x.ndim else None for x in each}
    return np.stack(each) if len(shapes) == 1 and None not in shapes else each


def _write_arrays(folder: Path, images: np.ndarray, labels: np.ndarray, names: list[str]) -> Path:
    arrays = {"train_images": images, "train_labels": labels}
    arrays |= {"classes": np.array(names)} if names else {}
    digest = hashlib.sha1(usedforsecurity=False)
    for array in arrays.values():
        digest.update(repr((array.shape, array.dtype)).encode())
        digest.update(np.ascontiguousarray(array).data)
    with (file := folder / f"arrays-{digest.hexdigest()[:12]}.npz").open("wb") as opened:
        np.savez(opened, **arrays)  # type: ignore[arg-type]
    return file


def _write_files(parent: Path, images: list[Any], labels: list[list[str]]) -> Path:
    """Writes a folder with a table of each image's labels. A folder's label goes to all in it."""
    if len(images) != len(labels):
        raise InputError(f"there are {len(images):,} images but {len(labels):,} labels")
    (folder := parent / "images").mkdir()

    def files_of(number: int) -> list[str]:
        image = images[number]
        if isinstance(image, str | os.PathLike) and not os.fspath(image).endswith(ARRAY_SUFFIX):
            if not Path(image).exists():
                raise InputError(f"image {number}: {image} does not exist")
            return [str(Path(path).absolute()) for path in find_images([image])]
        try:
            content, suffix = _encoded(image)
        except InputError as error:
            raise InputError(f"image {number}: {error}") from None
        name = f"{number}-{hashlib.sha1(content, usedforsecurity=False).hexdigest()[:12]}{suffix}"
        (folder / name).write_bytes(content)
        return [name]

    rows = [
        (file, label)
        for files, own in zip(parallel_map(files_of, range(len(images))), labels, strict=True)
        for file in files
        for label in own or [""]
    ]
    csv.writer(text := io.StringIO()).writerows([("path", "label"), *rows])
    (folder / TABLE).write_bytes(table := text.getvalue().encode(errors="surrogateescape"))
    digest = hashlib.sha1(table, usedforsecurity=False).hexdigest()[:12]
    return folder.rename(parent / f"images-{digest}")


def _encoded(image: Any) -> tuple[bytes, str]:
    """A file's contents and its suffix, with no loss. The decoder goes by the contents alone."""
    import cv2

    if isinstance(image, bytes | bytearray):
        return bytes(image), ".jpg"
    if hasattr(image, "read"):
        return file_contents(image), ".jpg"
    pixels = np.atleast_3d(in_memory(image).pixels)
    order = {1: [0], 3: [2, 1, 0], 4: [2, 1, 0, 3]}.get(pixels.shape[-1])  # OpenCV's
    if pixels.ndim != 3 or not order or not pixels.size or pixels.dtype.kind not in "uif":
        kind = f"an array of {pixels.dtype} and shape {pixels.shape}"
        raise InputError(f"images that differ in size must be grey, RGB or RGBA, and not {kind}")
    if pixels.dtype.name in ("uint8", "uint16"):
        return cv2.imencode(".png", pixels[..., order])[1].tobytes(), ".png"
    import tifffile

    photometric = "minisblack" if len(order) == 1 else "rgb"
    tifffile.imwrite(file := io.BytesIO(), pixels, photometric=photometric)
    return file.getvalue(), ".tif"


def _labels_and_classes(labels: Any, classes: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """Lists or sets of labels become rows of booleans, with the names of their columns."""
    if not hasattr(labels, "__array__") and isinstance(labels, Iterable):
        labels = list(labels)
    rows = np.asarray(labels).tolist() if hasattr(labels, "__array__") else labels
    if isinstance(rows, list) and _are_lists_of_labels(rows):
        sets = [{*map(str, row if _is_several(row) else [row])} for row in rows]
        names = [*classes, *sorted(set[str]().union(*sets).difference(classes))]
        return np.array([[name in own for name in names] for own in sets], bool), names
    values = _labels(labels)
    return values, list(classes) if values.shape[1:] == (len(classes),) else []


def _is_several(label: object) -> bool:
    return isinstance(label, list | tuple | Set) or getattr(label, "ndim", 0) == 1


def _are_lists_of_labels(rows: list[Any]) -> bool:
    """Whether each row names its labels, rather than holding just one or marking them 0 and 1."""
    if not all(map(_is_several, rows)):
        return any(map(_is_several, rows))
    widths = {len(row) for row in rows}
    if len(widths) > 1 or 0 in widths or any(isinstance(row, Set) for row in rows):
        return True
    values = np.asarray(rows)
    return widths != {1} and values.dtype.kind not in "bf" and not np.isin(values, (0, 1)).all()


def _label_lists(labels: np.ndarray, names: list[str]) -> list[list[str]]:
    if labels.ndim == 2 and labels.shape[1] > 1 and not np.isin(labels, (0, 1)).all():
        raise InputError(f"the labels' shape is {labels.shape}, but they are not all 0 or 1")
    if labels.ndim == 2 and (names or labels.shape[1] > 1):
        names = names or [*map(str, range(labels.shape[1]))]
        return [[*compress(names, row)] for row in labels.tolist()]
    if labels.dtype.kind == "f" and (labels != labels.round()).any():
        raise InputError("labels must be classes, not continuous values")
    whole = labels.astype(np.int64) if labels.dtype.kind == "f" else labels
    return [[str(label)] for label in whole.ravel().tolist()]


def _labels(labels: ArrayLike) -> np.ndarray:
    """Class numbers and one-hot rows stay as they are. Any other label is named by its text."""
    values = np.asarray(labels)
    if values.dtype.kind not in "biuf":
        values = np.asarray(labels, object)  # NumPy would spell a NaN among strings as "nan"
        if missing := [at for at, value in enumerate(values.flat) if _is_missing(value)]:
            raise InputError(f"label {missing[0]} is missing")
        names = np.array([str(value) for value in values.flat]).reshape(values.shape)
        is_number = [isinstance(value, int | float | np.number) for value in values.flat]
        return _labels(values.tolist()) if values.size and all(is_number) else names
    if values.size == len(np.atleast_1d(values)):
        if values.dtype.kind == "b":
            return values.astype(str)
        if (values < 0).any() and (values == values.round()).all():
            return values.astype(np.int64).astype(str)
    return values


def _is_missing(value: object) -> bool:
    """None, NaN, or pandas' NA and NaT."""
    return value is None or (not isinstance(value, str) and str(value) in ("nan", "<NA>", "NaT"))
