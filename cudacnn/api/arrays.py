"""Saves arrays in memory as the .npz file that the data loader reads."""

import contextlib
import hashlib
import secrets
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cudacnn.errors import Failure, InputError


class LabelledArrays(NamedTuple):
    images: np.ndarray
    labels: np.ndarray

    @staticmethod
    def of(images: ArrayLike | None, labels: ArrayLike | None) -> "LabelledArrays":
        if images is None or labels is None:
            raise InputError("images= and labels= must be given together")
        try:
            pixels = np.asarray(images)
        except ValueError:
            raise InputError("the images differ in size; resize them, or use files") from None
        if pixels.dtype.kind not in "buif":
            raise InputError(f"images= takes an array of pixels, not of {pixels.dtype}")
        return LabelledArrays(pixels, _labels(labels))

    def digest(self) -> str:
        total = hashlib.sha1(usedforsecurity=False)
        for array in self:
            total.update(repr((array.shape, array.dtype)).encode())
            total.update(np.ascontiguousarray(array).data)
        return total.hexdigest()[:12]

    def save(self, file: Path) -> None:
        """Atomically, since parallel trials may save the same arrays."""
        partial = file.with_name(f".{secrets.token_hex(8)}.npz")
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            np.savez(partial, train_images=self.images, train_labels=self.labels)
            partial.replace(file)
        except OSError as error:
            raise Failure(f"cannot write {file}: {error.strerror}") from None
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()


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
