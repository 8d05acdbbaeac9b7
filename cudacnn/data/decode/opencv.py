"""Decodes with OpenCV, which is the quickest at the common formats."""

import numpy as np

from cudacnn.data.decode.orientation import oriented
from cudacnn.data.decode.photo import TOO_MANY_PIXELS, Photo, check_size
from cudacnn.data.pixels import OPENCV_TYPES
from cudacnn.errors import InputError


class Undecodable(InputError):
    """A decoder failed and gave no reason: the file is damaged, or memory ran out."""

    def __init__(self) -> None:
        super().__init__("damaged or cut short")


def read_with_opencv(encoded: bytes, reduction: int = 1, turn_upright: bool = True) -> Photo:
    """Decodes to H x W x C in RGB order, with any alpha last. `reduction` shrinks a JPEG."""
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
    if not (blocks and turn_upright):
        return Photo(pixels)
    metadata = dict(zip(np.ravel(kinds).tolist(), map(np.ndarray.tobytes, blocks), strict=True))
    exif, xmp = metadata.get(cv2.IMAGE_METADATA_EXIF), metadata.get(cv2.IMAGE_METADATA_XMP)
    return oriented(Photo(pixels), exif, xmp)
