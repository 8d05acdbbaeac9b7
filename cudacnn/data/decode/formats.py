"""Tells a file's format from its first bytes, and gives it to a library that reads it rightly.

Each library is imported only when a file needs it.
"""

import contextlib
import io
import os
import re
import stat
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from cudacnn.data.decode.memory import OutOfMemory, within_memory
from cudacnn.data.decode.opencv import Undecodable, read_with_opencv
from cudacnn.data.decode.orientation import ORIENTATION_TAG, upright
from cudacnn.data.decode.photo import Photo, check_size, on_white
from cudacnn.data.limits import MAX_FILE_BYTES
from cudacnn.data.pixels import check_pixels
from cudacnn.data.samples import escape_non_utf8
from cudacnn.errors import InputError
from cudacnn.kernels.host import free_bytes

if TYPE_CHECKING:
    from PIL.Image import Image

JPEG, PNG = b"\xff\xd8\xff", b"\x89PNG"
SMALL_FILE_BYTES = 2**17  # reading such a file's header would cost a large part of decoding it
BYTES_PER_PIXEL = 12  # a generous estimate of the memory that decoding and resizing take
UNKNOWN_SIZE_BYTES = 12_000_000 * BYTES_PER_PIXEL  # the least assumed without reading a header
MIN_REDUCED_PIXELS = 4_000_000  # smaller JPEGs are always decoded in full
OVERSAMPLING = 3  # a reduced JPEG stays this many times larger than the size that is wanted
PNM_MAXIMUM = re.compile(rb"P[2356](?:(?:\s|#[^\r\n]*+)++(\d++)){3}|P7\s.*?MAXVAL\s+(\d+)", re.S)

# Paths may be plain strings, since pathlib would add a tenth to the time that a small photo takes.
Source = str | os.PathLike[str] | bytes
Result = TypeVar("Result")


def decode(
    source: Source, finish: Callable[[Photo], Result], shrink_to: int | None = None
) -> Result:
    """Passes the photo to `finish`, which should shrink it while its memory is still reserved.

    A photo whose pixels are all grey has one channel. With `shrink_to`, the longest side that the
    caller needs, a large JPEG is decoded at a fraction of its size.
    """
    try:
        size = len(source) if isinstance(source, bytes) else _file_size(source)
        memory, reduction = _plan(source, size, shrink_to) if size > SMALL_FILE_BYTES else (0, 1)
        try:
            return within_memory(lambda: finish(_read(source, reduction)), memory)
        except Undecodable:  # the libraries can report a failed allocation as they do damage
            if _plan(source, size, shrink_to)[0] > free_bytes():
                raise MemoryError from None
            raise
    except OSError as error:
        raise InputError(error.strerror) from None
    except MemoryError:
        name = "an image" if isinstance(source, bytes) else escape_non_utf8(str(source))
        raise OutOfMemory(f"there is not enough free memory to decode {name}") from None


def _file_size(path: str | os.PathLike[str]) -> int:
    status = os.stat(path)  # noqa: PTH116
    if not stat.S_ISREG(status.st_mode):
        raise InputError("not a file")
    if status.st_size > MAX_FILE_BYTES:
        raise InputError(f"past the limit of {MAX_FILE_BYTES:,} bytes")
    return status.st_size


def _open(source: Source) -> io.BytesIO | io.FileIO:
    return io.BytesIO(source) if isinstance(source, bytes) else io.FileIO(source)


def _plan(source: Source, size: int, shrink_to: int | None) -> tuple[int, int]:
    """The memory that decoding will take, and the factor by which to reduce the photo."""
    from PIL.JpegImagePlugin import JpegImageFile
    from PIL.PngImagePlugin import PngImageFile

    with io.BufferedReader(_open(source)) as file:
        start = file.read(12)
        file.seek(0)
        with contextlib.suppress(Exception):  # the decoder will say what is wrong with the header
            if start.startswith(PNG):
                width, height = PngImageFile(file).size
                return size + width * height * BYTES_PER_PIXEL, 1
            if start.startswith(JPEG):
                header = JpegImageFile(file)
                pixels, reduction = header.width * header.height, 1
                if shrink_to and pixels >= MIN_REDUCED_PIXELS:
                    most = min(header.size) / (OVERSAMPLING * shrink_to)
                    reduction = next((factor for factor in (8, 4, 2) if factor <= most), 1)
                # A progressive JPEG keeps every coefficient in memory, whatever the reduction.
                kept = pixels if header.info.get("progressive") else pixels // reduction**2
                return size + kept * BYTES_PER_PIXEL, reduction
        if start.startswith((JPEG, PNG)):
            return size, 1
    compresses_well = start[4:8] == b"ftyp" or start.startswith(b"RIFF")  # HEIC, AVIF and WebP
    return max(size * (100 if compresses_well else 10), UNKNOWN_SIZE_BYTES), 1


def _read(source: Source, reduction: int) -> Photo:
    with _open(source) as file:
        encoded = file.read()
    if not encoded:
        raise InputError("the file is empty")
    try:
        if encoded.startswith(JPEG):
            photo = _jpeg(encoded, reduction)
        else:
            read = next((read for start, read in READERS if start.match(encoded)), _other)
            photo = read(encoded)
    except (InputError, MemoryError, ImportError):
        raise
    except Exception as error:  # these libraries raise errors of every kind on broken files
        raise Undecodable from error
    check_pixels(photo.pixels)
    return photo._replace(pixels=np.ascontiguousarray(_without_redundant_colour(photo.pixels)))


def _without_redundant_colour(pixels: np.ndarray) -> np.ndarray:
    """Replaces three equal channels with one."""
    if pixels.shape[-1] != 3:
        return pixels
    middle = pixels[tuple(length // 2 for length in pixels.shape[:-1])]
    if len(set(middle.tolist())) > 1:  # settles most colour photos at once
        return pixels
    for part in pixels[..., ::16, ::16, :], pixels:
        if not all(np.array_equal(part[..., 0], part[..., channel]) for channel in (1, 2)):
            return pixels
    return pixels[..., :1]


def _opaque(photo: Photo, white: float | None = None, premultiplied: bool = False) -> Photo:
    has_alpha = photo.pixels.shape[2] in (2, 4)
    pixels = on_white(photo.pixels, white, premultiplied) if has_alpha else photo.pixels
    return photo._replace(pixels=pixels, white=white)


def _white_of_depth(bits: int) -> int | None:
    return 2**bits - 1 if bits < 16 else None


def from_pillow(image: "Image") -> Photo:
    """Converts a Pillow image to the upright, opaque pixels that its file would give."""
    if image.mode.startswith(("I", "F")):
        pixels = np.asarray(image)
    else:
        pixels = np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
    pixels = upright(np.atleast_3d(pixels), image.getexif().get(ORIENTATION_TAG, 1))
    return Photo(_without_redundant_colour(_opaque(Photo(pixels)).pixels))


def _jpeg(encoded: bytes, reduction: int) -> Photo:
    try:
        return read_with_opencv(encoded, reduction)
    except Undecodable:
        from PIL.JpegImagePlugin import JpegImageFile

        try:
            JpegImageFile(io.BytesIO(encoded))
        except SyntaxError as error:
            if bits := re.search(r"\d+-bit", str(error)):
                raise InputError(f"a {bits[0]} JPEG; save it as PNG or TIFF") from None
        raise


def _png(encoded: bytes) -> Photo:
    """Reads a PNG, and whitens the level that a grey one may declare transparent.

    OpenCV ignores that level. Pillow reports it, but applies it rightly only at 1 and 8 bits.
    """
    photo = read_with_opencv(encoded)
    if photo.pixels.shape[2] == 1 and b"tRNS" in encoded:
        from PIL.PngImagePlugin import PngImageFile

        if (level := PngImageFile(io.BytesIO(encoded)).info.get("transparency")) is not None:
            white, bits = np.iinfo(photo.pixels.dtype).max, encoded[24]
            photo.pixels[photo.pixels == level * white // (2**bits - 1)] = white
    return _opaque(photo)


def _tiff(encoded: bytes) -> Photo:
    from cudacnn.data.decode.tiff import read_tiff

    return read_tiff(encoded)


def _bmp(encoded: bytes) -> Photo:
    """Reads a BMP with Pillow, since OpenCV takes the unused byte of a 32-bit pixel for alpha."""
    from PIL.BmpImagePlugin import BmpImageFile

    try:
        image = BmpImageFile(io.BytesIO(encoded))
    except OSError as error:
        if str(error).startswith("Unsupported"):
            raise InputError(f"{error}; save it as PNG") from None
        raise
    check_size(image.height, image.width)
    return from_pillow(image)


def _heif(encoded: bytes) -> Photo:
    """Reads HEIC or AVIF, which share a container. OpenCV decodes AVIF, since pi-heif cannot."""
    try:
        import pi_heif
    except ModuleNotFoundError:
        cure = "install it, use a Python that it supports, or save the photos as JPEG or PNG"
        raise InputError(f"HEIC and AVIF photos need the pi-heif package: {cure}") from None

    image = pi_heif.open_heif(encoded, convert_hdr_to_8bit=False, hdr_to_16bit=False)
    check_size(*image.size)
    brands = encoded[8 : int.from_bytes(encoded[:4])]
    if b"avif" in brands or b"avis" in brands:
        from PIL.AvifImagePlugin import AvifImageFile

        # Pillow reports the container's rotation and mirroring, which OpenCV ignores.
        orientation = AvifImageFile(io.BytesIO(encoded)).getexif().get(ORIENTATION_TAG, 1)
        pixels = upright(read_with_opencv(encoded, turn_upright=False).pixels, orientation)
    else:
        pixels = np.atleast_3d(np.array(image))
    white = _white_of_depth(image.info["bit_depth"])
    return _opaque(Photo(pixels), white, image.premultiplied_alpha)


def _pnm(encoded: bytes) -> Photo:
    photo, header = read_with_opencv(encoded), PNM_MAXIMUM.match(encoded)
    maximum = int(header[1] or header[2]) if header else 255
    if encoded.startswith((b"P2", b"P3")):
        maximum = max(maximum, 255)  # OpenCV scales the text forms up to 8 bits
    return _opaque(photo, None if maximum == 65535 else maximum)


def _jpeg2000(encoded: bytes) -> Photo:
    bits = (encoded[encoded.index(b"\xff\x4f\xff\x51") + 42] & 0x7F) + 1  # in the SIZ marker
    if not 8 <= bits <= 16:
        raise InputError(f"a {bits}-bit JPEG 2000 file; save it as PNG or TIFF")
    return _opaque(read_with_opencv(encoded), _white_of_depth(bits))


def _webp_or_gif(encoded: bytes) -> Photo:
    return _opaque(read_with_opencv(encoded))


def _other(encoded: bytes) -> Photo:
    try:
        return _opaque(read_with_opencv(encoded))
    except Undecodable:
        raise InputError("not in an image format that cudacnn reads") from None


READERS: list[tuple[re.Pattern[bytes], Callable[[bytes], Photo]]] = [
    (re.compile(signature, re.S), read)
    for signature, read in (
        (PNG, _png),
        (rb"II[*+]\0|MM\0[*+]", _tiff),
        (rb"BM", _bmp),
        (rb"....ftyp(hei|hev|avi|mif|msf)", _heif),
        (rb"P[1-7]\s", _pnm),
        (rb"....jP  |\xff\x4f\xff\x51", _jpeg2000),
        (rb"RIFF....WEBP|GIF8", _webp_or_gif),
    )
]
