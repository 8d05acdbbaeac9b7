"""Small grey pictures of whole images, from which copies are recognised."""

import numpy as np

SIDE = 32
OVERSAMPLING = 8  # this many pixels a side are enough to average into each of the thumbnail's
LARGE = 4 * SIDE


def thumbnail(pixels: np.ndarray) -> np.ndarray:
    """SIDE x SIDE uint8, from H x W x C pixels of any type, as they are before any resizing.

    It does not depend on `data.size` or `data.fit`, so neither moves an image to another split.
    """
    import cv2

    if pixels.dtype == np.uint8 and pixels.shape[2] in (1, 3) and min(pixels.shape[:2]) >= LARGE:
        # OpenCV averages areas several times faster when the sides divide evenly.
        sides = [min(length // SIDE, OVERSAMPLING) * SIDE for length in pixels.shape[1::-1]]
        grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) if pixels.shape[2] == 3 else pixels
        grey = cv2.resize(grey, sides).astype(np.float32)
    else:
        rows, columns = (max(length // (SIDE * OVERSAMPLING), 1) for length in pixels.shape[:2])
        sampled = pixels[::rows, ::columns].astype(np.float32)
        grey = (
            cv2.cvtColor(sampled, cv2.COLOR_RGB2GRAY) if pixels.shape[2] == 3 else sampled.mean(2)
        )
    method = cv2.INTER_AREA if min(grey.shape) >= SIDE else cv2.INTER_LINEAR
    small = cv2.resize(grey, (SIDE, SIDE), interpolation=method)
    return cv2.normalize(small, small, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)
