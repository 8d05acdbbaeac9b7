"""Decodes with OpenCV, which is the quickest at the common formats."""

import contextlib
import struct

import numpy as np

from cudacnn.data.decode.photo import ORIENTATION_TAG, TOO_MANY_PIXELS, check_size, upright
from cudacnn.data.pixels import OPENCV_TYPES
from cudacnn.errors import InputError


class Undecodable(InputError):
    """OpenCV gives no reason, and running out of memory can be one."""

    def __init__(self) -> None:
        super().__init__("damaged or cut short")


def read_with_opencv(encoded: bytes, reduction: int = 1, apply_exif: bool = True) -> np.ndarray:
    """H x W x C in RGB order, with any alpha last. A JPEG can be reduced by 2, 4 or 8."""
    import cv2

    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    flags = cv2.IMREAD_UNCHANGED  # the only mode that keeps alpha; it leaves the rotation to us
    if reduction > 1:
        flags = getattr(cv2, f"IMREAD_REDUCED_COLOR_{reduction}") | cv2.IMREAD_IGNORE_ORIENTATION
    try:
        pixels, kinds, blocks = cv2.imdecodeWithMetadata(
            np.frombuffer(encoded, np.uint8), flags=flags
        )
    except cv2.error as error:
        if error.code == cv2.Error.StsNoMem:
            raise MemoryError from None
        if "CV_IO_MAX_IMAGE" in str(error):
            raise InputError(TOO_MANY_PIXELS) from None
        pixels = None
    if pixels is None:
        raise Undecodable
    pixels = np.atleast_3d(pixels)
    check_size(*pixels.shape[:2])  # OpenCV has no limit if the program imported it before us
    if (channels := pixels.shape[2]) >= 3:
        if pixels.dtype.char in OPENCV_TYPES:
            cv2.cvtColor(
                pixels, cv2.COLOR_BGR2RGB if channels == 3 else cv2.COLOR_BGRA2RGBA, pixels
            )
        else:
            pixels = pixels[..., [2, 1, 0, 3][:channels]]
    for kind, block in zip(np.ravel(kinds), blocks, strict=True) if blocks else ():
        if kind == cv2.IMAGE_METADATA_EXIF and apply_exif:
            pixels = upright(pixels, _orientation(block.tobytes()))
    return pixels


def _orientation(exif: bytes) -> int:
    """Reads just this tag: Pillow would warn of every flaw in the others."""
    exif = exif.removeprefix(b"Exif\0\0")
    order = "<" if exif.startswith(b"II") else ">"
    with contextlib.suppress(struct.error):  # viewers also show such a photo as it is stored
        (directory,) = struct.unpack_from(f"{order}I", exif, 4)
        (entries,) = struct.unpack_from(f"{order}H", exif, directory)
        for entry in range(entries):
            tag, _, _, value = struct.unpack_from(f"{order}HHIH", exif, directory + 2 + 12 * entry)
            if tag == ORIENTATION_TAG:
                return int(value)
    return 1
