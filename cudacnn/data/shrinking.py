"""Shrinks images by averaging areas, exactly as `cv2.INTER_AREA` does.

That call takes longer than decoding a JPEG. So a process that has many photos to shrink loads a
compiled kernel, which gives the same pixels several times sooner.
"""

import functools
from collections.abc import Callable

import numpy as np

from cudacnn.kernels.host import free_bytes

COMPILED_AFTER = 2**27  # values; OpenCV takes about as long over these as the kernel does to load
SMALLEST_COMPILED = 2**15  # values; on a smaller image, calling the kernel costs what it saves
LLVM_BYTES = 2**30  # of address space, which loading it may take

Shrink = Callable[[np.ndarray, tuple[int, int]], np.ndarray]

_values_so_far = 0


def shrink(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Takes H x W x C, with at most 4 channels, to that height and width."""
    global _values_so_far
    (height, width, channels), (rows, columns) = image.shape, size
    # OpenCV has other arithmetic for whole factors, and for a side that grows.
    is_usual = height >= rows and width >= columns and (height % rows or width % columns)
    is_bytes = image.dtype == np.uint8 and image.strides[1:] == (channels, 1)
    if is_usual and is_bytes and image.size >= SMALLEST_COMPILED:
        _values_so_far += image.size
        if _values_so_far > COMPILED_AFTER:
            return _quickest()(image, size)
    return with_opencv(image, size)


def with_opencv(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    import cv2

    return cv2.resize(image, size[::-1], interpolation=cv2.INTER_AREA).reshape(*size, -1)


@functools.cache
def _quickest() -> Shrink:
    """Loads the kernel, unless this build of OpenCV rounds differently, as one with FMAs would."""
    if free_bytes() < LLVM_BYTES:
        return with_opencv
    from cudacnn.kernels.cpu.input.area import shrink_by_area

    image, size = np.random.default_rng(0).integers(0, 256, (150, 150, 3), np.uint8), (125, 90)
    agrees = np.array_equal(shrink_by_area(image, size), with_opencv(image, size))
    return shrink_by_area if agrees else with_opencv
