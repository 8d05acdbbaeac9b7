"""Brings pixels to a layout: `conform(resize(images))`, for training and prediction alike."""

import numpy as np

from cudacnn.data.dataset import Fit, Layout, StoredType
from cudacnn.errors import InputError

LUMA = (0.299, 0.587, 0.114)
UNIT_FLOAT_PEAK = 16  # standardised floats stay below this, and floats that count to 255 do not


def check_pixels(pixels: np.ndarray) -> None:
    if pixels.dtype.kind not in "buif":
        raise InputError(f"pixels must be numbers, not {pixels.dtype}")
    if pixels.size == 0:
        raise InputError(f"there are no pixels in an array of shape {pixels.shape}")
    if pixels.dtype.kind == "f":
        largest = float(np.finfo(np.float32).max)
        if not -largest <= float(pixels.min()) <= float(pixels.max()) <= largest:
            raise InputError("some pixels are NaN or infinite")


def storage_for(floating: bool, low: float, high: float) -> tuple[StoredType, float]:
    """The narrowest type that keeps these values, and the value of white among them."""
    peak = max(-low, high)
    white = next((white for white in (255.0, 4095.0, 65535.0) if peak <= white), peak)
    if floating or low < 0 or high > 65535:
        return "float32", 1.0 if floating and peak <= UNIT_FLOAT_PEAK else white
    return "uint8" if white == 255 else "uint16", white


def storage_of(pixels: np.ndarray) -> tuple[StoredType, float]:
    if pixels.dtype in (np.uint8, np.bool_):
        return "uint8", 255.0
    return storage_for(pixels.dtype.kind == "f", float(pixels.min()), float(pixels.max()))


def resize(images: np.ndarray, size: tuple[int, int], fit: Fit) -> np.ndarray:
    """Takes ... x H x W x C to another height and width, about its centre."""
    *leading, height, width, channels = images.shape
    if (height, width) == size:
        return images
    import cv2

    if images.dtype == np.bool_:
        images = images * np.uint8(255)
    scales = size[0] / height, size[1] / width
    source = _centre((height, width), np.divide(size, max(scales)) if fit == "crop" else None)
    target = _centre(size, np.multiply((height, width), min(scales)) if fit == "pad" else None)
    resized = np.zeros((*leading, *size, channels), images.dtype)
    native = images.dtype in (np.uint8, np.uint16, np.float32)
    for index in np.ndindex(*leading):
        old, new = images[index][source], resized[index][target]
        shrinking = new.shape[0] * new.shape[1] < old.shape[0] * old.shape[1]
        method = cv2.INTER_AREA if shrinking else cv2.INTER_LINEAR
        for first in range(0, channels, 4):  # OpenCV averages at most four channels at once
            part = old[..., first : first + 4].astype(old.dtype if native else "f4", copy=False)
            part = np.atleast_3d(cv2.resize(part, new.shape[1::-1], interpolation=method))
            new[..., first : first + 4] = part if native or old.dtype.kind == "f" else part.round()
    return resized


def _centre(whole: tuple[int, int], part: np.ndarray | None) -> tuple[slice, ...]:
    lengths = whole if part is None else [max(1, round(length)) for length in part]
    return tuple(slice((w - n) // 2, (w + n) // 2) for w, n in zip(whole, lengths, strict=True))


def conform(images: np.ndarray, layout: Layout) -> np.ndarray:
    """Gives ... x D x H x W x C the layout's channels, type and range."""
    depth, channels = images.shape[-4], images.shape[-1]
    wanted = layout.shape[3]
    if depth != layout.shape[0]:
        raise InputError(f"the images are {depth} slices deep, not {layout.shape[0]}")
    if channels != wanted and {channels, wanted} != {1, 3}:
        raise InputError(f"images of {channels} channels cannot be converted to {wanted}")
    gain = layout.full_scale / _white(images, layout)
    if channels > wanted:
        red, green, blue = (images[..., c, None] * np.float32(LUMA[c]) for c in range(3))
        images = red + green + blue
    if gain != 1:
        images = images * np.float32(gain)
    if layout.dtype != "float32" and images.dtype != layout.dtype:
        images = images.astype(np.float32).round().clip(0, np.iinfo(layout.dtype).max)
    images = np.ascontiguousarray(images, layout.dtype)
    return images.repeat(3, axis=-1) if channels < wanted else images


def _white(images: np.ndarray, layout: Layout) -> float:
    if images.dtype == np.bool_:
        return 1
    if images.dtype == np.uint8:
        return 255
    # Wide pixels given to a wide layout are in its units already, however dark this image is.
    wide = layout.dtype != "uint8" and layout.full_scale > 1
    same_units = layout.dtype == "float32" if images.dtype.kind == "f" else wide
    return layout.full_scale if same_units else storage_of(images)[1]
