"""Brings pixels to a layout's size, channels and range, for training and prediction alike."""

import math

import numpy as np

from cudacnn.data.dataset import Fit, Layout
from cudacnn.data.shrinking import shrink
from cudacnn.errors import InputError

LUMA = (0.299, 0.587, 0.114)
OPENCV_TYPES = "BHf"  # uint8, uint16 and float32, which all of its functions take
MIN_SHARE_KEPT = 0.5  # of a typical image by the centre crop, below which `fit: auto` pads


def check_pixels(pixels: np.ndarray) -> None:
    if pixels.dtype.kind not in "buif":
        raise InputError(f"pixels must be numbers, not {pixels.dtype}")
    if pixels.size == 0:
        raise InputError(f"there are no pixels in an array of shape {pixels.shape}")
    if pixels.dtype.kind == "f":
        largest = float(np.finfo(np.float32).max)
        if not -largest <= float(pixels.min()) <= float(pixels.max()) <= largest:
            raise InputError("some pixels are NaN or infinite")


def automatic_fit(sizes: np.ndarray, size: tuple[int, int]) -> Fit:
    """Chooses how images of those heights and widths (N x 2) are brought to `size`."""
    tall, wide = sizes[:, 0] * float(size[1]), sizes[:, 1] * float(size[0])
    kept = np.minimum(tall, wide) / np.maximum(tall, wide)
    return "pad" if len(kept) and np.median(kept) < MIN_SHARE_KEPT else "crop"


def to_layout(images: np.ndarray, layout: Layout, white: float | None) -> np.ndarray:
    """Resizes and converts ... x D x H x W x C. `white` is None if it is in the layout's units."""
    size = layout.shape[1:3]
    if white and layout.black:  # padding is zero in the layout's units, so convert first
        return resize(conform(images, layout, white), size, layout.fit)
    return conform(resize(images, size, layout.fit), layout, white)


def resize(images: np.ndarray, size: tuple[int, int], fit: Fit) -> np.ndarray:
    """Takes ... x H x W x C to another height and width, about its centre."""
    *leading, height, width, channels = images.shape
    if (height, width) == size:
        return images
    if images.dtype == np.bool_:
        images = images.astype(np.float32)
    scales = size[0] / height, size[1] / width
    source = target = np.s_[:, :]
    if fit == "crop":
        source = _centre((height, width), size[0] / max(scales), size[1] / max(scales))
    elif fit == "pad":
        target = _centre(size, height * min(scales), width * min(scales))
    if math.prod(leading) == 1 and fit != "pad":
        image = images.reshape(height, width, channels)
        return _resampled(image[source], size).reshape(*leading, *size, channels)
    resized = np.zeros((*leading, *size, channels), images.dtype)
    for index in np.ndindex(*leading):
        new = resized[index][target]
        new[:] = _resampled(images[index][source], new.shape[:2])
    return resized


def _resampled(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    import cv2

    height, width, channels = image.shape
    if channels > 4:  # the most that OpenCV averages at once
        groups = np.split(image, range(4, channels, 4), axis=2)
        return np.dstack([_resampled(group, size) for group in groups])
    if image.dtype.char not in OPENCV_TYPES or not image.dtype.isnative:
        floats = _resampled(image.astype(np.float32), size)
        return (floats if image.dtype.kind == "f" else floats.round()).astype(image.dtype)
    if size[0] * size[1] < height * width:
        return shrink(image, size)
    return cv2.resize(image, size[::-1], interpolation=cv2.INTER_LINEAR).reshape(*size, channels)


def _centre(whole: tuple[int, int], height: float, width: float) -> tuple[slice, slice]:
    rows, columns = max(1, round(height)), max(1, round(width))
    top, left = (whole[0] - rows) // 2, (whole[1] - columns) // 2
    return slice(top, top + rows), slice(left, left + columns)


def check_channels(channels: int, wanted: int) -> None:
    if channels != wanted and {channels, wanted} != {1, 3}:
        raise InputError(f"images of {channels} channels cannot be converted to {wanted}")


def conform(images: np.ndarray, layout: Layout, white: float | None) -> np.ndarray:
    """Gives ... x D x H x W x C the layout's channels, type and range."""
    depth, channels = images.shape[-4], images.shape[-1]
    wanted = layout.shape[3]
    if depth != layout.shape[0]:
        raise InputError(f"the images are {depth} slices deep, not {layout.shape[0]}")
    check_channels(channels, wanted)
    if channels > wanted:
        red, green, blue = (images[..., c, None] * np.float32(LUMA[c]) for c in range(3))
        images = red + green + blue
    black = layout.black or 0
    if white and (black, layout.full_scale) != (0, white):
        images = images * np.float32((layout.full_scale - black) / white) + np.float32(black)
    if layout.dtype != "float32" and images.dtype != layout.dtype:
        images = images.astype(np.float32).round().clip(0, np.iinfo(layout.dtype).max)
    images = np.ascontiguousarray(images, layout.dtype)
    return images.repeat(3, axis=-1) if channels < wanted else images
