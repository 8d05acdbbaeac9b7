"""The one decoder that training, testing and prediction share."""

import os
import stat
import struct
from pathlib import Path

import numpy as np

from cudacnn.data.arrays import DAMAGE
from cudacnn.data.dataset import Layout
from cudacnn.data.folders import ARRAY_SUFFIX
from cudacnn.data.limits import MAX_FILE_BYTES, MAX_PIXELS
from cudacnn.data.pixels import check_pixels, conform, resize
from cudacnn.data.samples import spelt_out
from cudacnn.errors import InputError

TIFF_MAGICS = (b"II", b"MM")
ORIENTATION_TAG = 0x0112


def prepare(image: str | os.PathLike[str] | np.ndarray, preprocessing: Layout) -> np.ndarray:
    """A file, or an array of RGB or grey pixels, as training stores it: D x H x W x C."""
    if not isinstance(image, str | os.PathLike | np.ndarray):
        kind = type(image).__name__
        raise InputError(f"an image must be a path or a NumPy array of pixels, not `{kind}`")
    depth, height, width, _ = preprocessing.shape
    try:
        if isinstance(image, np.ndarray):
            pixels = _as_volume(image, depth)
        elif Path(image).suffix == ARRAY_SUFFIX:
            pixels = _as_volume(_saved_array(Path(image)), depth)
        elif depth > 1:
            raise InputError(f"this model labels volumes: save each as a {ARRAY_SUFFIX} file")
        else:
            pixels = decode(Path(image))[None]
        return conform(resize(pixels, (height, width), preprocessing.fit), preprocessing)
    except InputError as error:
        name = "the image array" if isinstance(image, np.ndarray) else spelt_out(str(image))
        raise InputError(f"{name}: {error}") from None


def _saved_array(path: Path) -> np.ndarray:
    try:  # mapped, so that a header cannot claim more than the file holds
        return np.array(np.lib.format.open_memmap(path, "r"))
    except DAMAGE as error:
        raise InputError(f"not a readable array ({error})") from None


def _as_volume(pixels: np.ndarray, depth: int) -> np.ndarray:
    check_pixels(pixels)
    if pixels.ndim == 2:
        return pixels[None, ..., None]
    if pixels.ndim == 3:
        return pixels[None] if depth == 1 else pixels[..., None]
    if pixels.ndim == 4:
        return pixels
    raise InputError(f"its shape is {pixels.shape}, not HxW, HxWxC or DxHxWxC")


def decode(path: Path) -> np.ndarray:
    """H x W x C at full depth: upright, opaque, and RGB unless every pixel is grey."""
    import cv2

    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    encoded = _read(path)
    try:
        # UNCHANGED is the only mode that keeps alpha, and it leaves the rotation to us.
        pixels, kinds, blocks = cv2.imdecodeWithMetadata(
            np.frombuffer(encoded, np.uint8), flags=cv2.IMREAD_UNCHANGED
        )
    except cv2.error as error:
        if error.code == cv2.Error.StsNoMem:
            raise InputError("too large to decode in the free memory") from None
        if "CV_IO_MAX_IMAGE" in str(error):
            raise InputError(f"past the limit of {MAX_PIXELS:,} pixels") from None
        pixels = None
    if pixels is None:
        raise InputError("damaged, or not in an image format that OpenCV reads")
    pixels = np.atleast_3d(pixels)
    if pixels.shape[0] * pixels.shape[1] > MAX_PIXELS:
        raise InputError(f"past the limit of {MAX_PIXELS:,} pixels")
    check_pixels(pixels)
    is_tiff = encoded.startswith(TIFF_MAGICS)
    if pixels.shape[2] in (2, 4):
        pixels = _on_white(pixels, premultiplied=is_tiff and pixels.dtype == np.uint8)
    if pixels.shape[2] == 3:
        grey = _is_grey(pixels[::16, ::16]) and _is_grey(pixels)
        pixels = pixels[..., :1] if grey else np.dstack([pixels[..., c] for c in (2, 1, 0)])
    for kind, block in zip(np.ravel(kinds), blocks, strict=True):
        if kind == cv2.IMAGE_METADATA_EXIF and not is_tiff:  # TIFFs arrive upright
            pixels = _upright(pixels, _orientation(block.tobytes()))
    return np.ascontiguousarray(pixels)


def _read(path: Path) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise InputError("not a file")
        if status.st_size == 0:
            raise InputError("the file is empty")
        if status.st_size > MAX_FILE_BYTES:
            raise InputError(f"past the limit of {MAX_FILE_BYTES:,} bytes")
        return path.read_bytes()
    except OSError as error:
        raise InputError(error.strerror) from None


def _is_grey(pixels: np.ndarray) -> bool:
    return all(np.array_equal(pixels[..., 0], pixels[..., c]) for c in (1, 2))


def _on_white(pixels: np.ndarray, premultiplied: bool) -> np.ndarray:
    floating = pixels.dtype.kind == "f"
    white = 1 if floating else np.iinfo(pixels.dtype).max
    opaque = pixels[..., :-1].copy()
    for top in range(0, len(pixels), 64):  # in bands, so that the floats stay small
        colour, alpha = opaque[top : top + 64], pixels[top : top + 64, :, -1:] / np.float32(white)
        blend = (colour if premultiplied else colour * alpha) + (1 - alpha) * white
        colour[:] = blend if floating else blend.round().clip(max=white)
    return opaque


def _orientation(exif: bytes) -> int:
    exif = exif.removeprefix(b"Exif\0\0")
    order = "<" if exif.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(f"{order}I", exif, 4)
        (entries,) = struct.unpack_from(f"{order}H", exif, directory)
        for entry in range(entries):
            tag, _, _, value = struct.unpack_from(f"{order}HHIH", exif, directory + 2 + 12 * entry)
            if tag == ORIENTATION_TAG:
                return int(value)
    except struct.error:
        pass  # viewers, too, show a photo with broken EXIF as it is stored
    return 1


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return pixels[::-1] if orientation in (3, 4, 7, 8) else pixels
