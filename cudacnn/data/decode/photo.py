"""A decoded image, and the steps that every format shares."""

from typing import NamedTuple

import numpy as np

from cudacnn.data.limits import MAX_PIXELS
from cudacnn.errors import InputError

BLEND_ROWS = 64  # blended at a time, so that the temporary floats stay small
TOO_MANY_PIXELS = f"past the limit of {MAX_PIXELS:,} pixels"


class Photo(NamedTuple):
    """Upright, opaque pixels at the file's own depth: H x W x C, or pages x H x W x C.

    `white` is the level that the file declares, such as a PGM's maximum. It is None where only
    the pixels' type is known: a 16-bit file may hold 12-bit data.

    `rare_orientation` is one that came from XMP, or from a big-endian LONG in EXIF. Checkpoints
    know such a photo by its pixels as they are stored, since cudacnn 0.2 did not turn it.
    """

    pixels: np.ndarray
    white: float | None = None
    rare_orientation: int = 1


def check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise InputError(TOO_MANY_PIXELS)


def largest_level(dtype: np.dtype) -> float:
    return np.iinfo(dtype).max if dtype.kind in "iu" else 1


def on_white(pixels: np.ndarray, white: float | None, premultiplied: bool = False) -> np.ndarray:
    """Blends ... x H x W x C, whose last channel is alpha, onto a white background."""
    white = white or largest_level(pixels.dtype)
    opaque = pixels[..., :-1].copy()
    for top in range(0, pixels.shape[-3], BLEND_ROWS):
        rows = np.s_[..., top : top + BLEND_ROWS, :, :]
        colour, alpha = opaque[rows], pixels[rows][..., -1:] / np.float32(white)
        blend = (colour if premultiplied else colour * alpha) + (1 - alpha) * white
        colour[:] = blend if pixels.dtype.kind == "f" else blend.round().clip(max=white)
    return opaque
