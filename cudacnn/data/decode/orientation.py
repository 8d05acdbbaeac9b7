"""Turns photos upright, by the orientation in their EXIF or XMP metadata."""

import warnings

import numpy as np

from cudacnn.data.decode.photo import Photo

ORIENTATION_TAG = 0x0112  # the same in EXIF and TIFF
BIG_ENDIAN_LONG = b"\x01\x12\0\4\0\0\0\1"  # that tag, its type and its count
INVERSES = {6: 8, 8: 6}  # the other orientations undo themselves

# Cameras write many flawed tags, and Pillow would warn of each.
warnings.filterwarnings("ignore", category=UserWarning, module="PIL.TiffImagePlugin")


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Applies an EXIF orientation to ... x H x W x C."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(-3, -2)
    if orientation in (2, 3, 6, 7):
        pixels = np.flip(pixels, -2)
    return np.flip(pixels, -3) if orientation in (3, 4, 7, 8) else pixels


def oriented(photo: Photo, exif: bytes | None, xmp: bytes | None) -> Photo:
    """The photo as Pillow would show it, given those blocks of its metadata."""
    from_exif = _orientation(exif=exif) if exif else None
    orientation = (_orientation(xmp=xmp) if xmp and from_exif is None else from_exif) or 1
    is_rare = from_exif is None or BIG_ENDIAN_LONG in (exif or b"")
    return Photo(upright(photo.pixels, orientation), photo.white, orientation if is_rare else 1)


def identifying_pixels(photo: Photo) -> np.ndarray:
    """The pixels whose digest names the photo in checkpoints; see `Photo.rare_orientation`."""
    return upright(photo.pixels, INVERSES.get(photo.rare_orientation, photo.rare_orientation))


def _orientation(**metadata: bytes) -> int | None:
    from PIL import Image

    image = Image.Image()
    image.info.update(metadata)
    try:
        orientation = image.getexif().get(ORIENTATION_TAG)
    except Exception:  # of many kinds; viewers also show such a photo as it is stored
        return None
    return orientation if isinstance(orientation, int) else None
