"""One picture, in the forms that the decoder's tests save and expect back."""

import numpy as np

from cudacnn.data.dataset import Layout
from cudacnn.data.decode import decode
from cudacnn.data.preprocessing.preparation import prepare

ROWS, COLUMNS = np.indices((40, 56))
RGB = np.dstack([4 * COLUMNS, 6 * ROWS, 255 - 2 * (ROWS + COLUMNS)]).astype(np.uint8)
GREY = RGB[..., :1]
ALPHA = (5 * ROWS + COLUMNS).astype(np.uint8)[..., None]
# The ways in which people keep the same 8-bit pixels.
UNITS = {
    "bytes": lambda x: x,
    "unit": lambda x: x / np.float32(255),
    "signed": lambda x: x / np.float32(127.5) - 1,
    "floats to 255": lambda x: x + np.float32(0.25),
    "standardised": lambda x: (x - np.float32(100)) / 60,
    "12-bit": lambda x: x * np.uint16(16),
    "16-bit": lambda x: x * np.uint16(257),
    "bytes in 16 bits": lambda x: x.astype(np.uint16),
    "CT": lambda x: x * np.int16(12) - 1024,
}


def deep(pixels, white=65535):
    return (pixels / 255 * white).round().astype(np.uint16)


def blended(pixels):
    return pixels * (ALPHA / 255) + (255.0 - ALPHA)


def layout(height, width, channels=3, fit="crop"):
    return Layout(shape=(1, height, width, channels), dtype="uint8", full_scale=255, fit=fit)


def decoded(source):
    return decode(source, lambda photo: photo.pixels)


def assert_reads_as(source, expected, tolerance=1):
    """As an 8-bit model sees it. The size must be right without any resizing."""
    assert decoded(source).shape == expected.shape
    seen = prepare(source, layout(*expected.shape))[0]
    assert np.abs(seen - expected.astype(float)).max() <= tolerance
