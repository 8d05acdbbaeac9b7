"""Prepares new images for a trained model, as its training images were."""

import os
from collections.abc import Sequence
from contextlib import suppress
from inspect import iscoroutine
from typing import IO, TYPE_CHECKING, TypeAlias, cast

import numpy as np

from cudacnn.data.arrays import DECODING_ERRORS
from cudacnn.data.dataset import Layout
from cudacnn.data.decode import Photo, decode, from_pillow, on_white
from cudacnn.data.folders import ARRAY_SUFFIX
from cudacnn.data.pixels import check_pixels, to_layout
from cudacnn.data.preprocessing.levels import white_for
from cudacnn.data.samples import escape_non_utf8
from cudacnn.errors import InputError

if TYPE_CHECKING:
    import PIL.Image

# A path, an open file, a file's contents, or grey, RGB or RGBA pixels.
Image: TypeAlias = "str | os.PathLike[str] | IO[bytes] | bytes | np.ndarray | PIL.Image.Image"


def prepare(image: Image, layout: Layout) -> np.ndarray:
    """The image as training would store it: D x H x W x C."""
    return prepare_for(image, [layout])[0]


def prepare_for(image: Image, layouts: Sequence[Layout]) -> list[np.ndarray]:
    """Decodes the image once for several models."""

    def finish(photo: Photo) -> list[np.ndarray]:
        return [_stored(photo, layout, isinstance(image, np.ndarray)) for layout in layouts]

    longest_side = max(max(layout.shape[1:3]) for layout in layouts)
    is_path = isinstance(image, str | os.PathLike)
    try:
        if isinstance(image, bytes | bytearray):
            return decode(bytes(image), finish, longest_side)
        if isinstance(image, str | os.PathLike):
            if not os.fspath(image).endswith(ARRAY_SUFFIX):
                return decode(image, finish, longest_side)
        elif hasattr(image, "read"):
            return decode(file_contents(cast(IO[bytes], image)), finish, longest_side)
        return finish(in_memory(image))
    except InputError as error:
        name = escape_non_utf8(str(image)) if is_path else f"the {type(image).__name__} image"
        raise InputError(f"{name}: {error}") from None


def file_contents(file: IO[bytes]) -> bytes:
    """Reads from the start, as Pillow does, since an upload is often left at its end."""
    try:
        if not isinstance(start := file.read(0), bytes):
            if iscoroutine(start):
                start.close()
                raise InputError("its read() is asynchronous; give the bytes of `await read()`")
            raise InputError('the file is open as text; open it with "rb"')
        with suppress(AttributeError, OSError):  # a stream
            file.seek(0)
        return file.read()
    except (OSError, ValueError) as error:
        raise InputError(f"cannot be read ({error})") from None


def in_memory(image: object) -> Photo:
    if isinstance(image, np.ndarray):
        return Photo(image)
    import PIL.Image

    try:
        if isinstance(image, PIL.Image.Image):
            return from_pillow(image)
        if isinstance(image, str | os.PathLike):
            # Mapped, so that a header cannot claim more than the file holds.
            return Photo(np.array(np.lib.format.open_memmap(image, "r")))
    except DECODING_ERRORS as error:
        raise InputError(f"cannot be read ({error})") from None
    raise InputError("an image must be a path, a file or its bytes, a PIL image or a NumPy array")


def _stored(photo: Photo, layout: Layout, may_have_alpha: bool) -> np.ndarray:
    check_pixels(photo.pixels)
    pixels = _as_volume(photo.pixels, layout.shape[0])
    has_alpha = may_have_alpha and pixels.shape[-1] == 4 and layout.shape[3] in (1, 3)
    white = white_for(layout, pixels[None], photo.white)
    if has_alpha:
        pixels = on_white(pixels, white or layout.full_scale)
    return to_layout(pixels, layout, white)


def _as_volume(pixels: np.ndarray, depth: int) -> np.ndarray:
    if pixels.ndim == 2:
        pixels = pixels[None, ..., None]
    elif pixels.ndim == 3:
        pixels = pixels[..., None] if len(pixels) == depth > 1 else pixels[None]
    elif pixels.ndim != 4:
        raise InputError(f"its shape is {pixels.shape}, not HxW, HxWxC or DxHxWxC")
    if len(pixels) != depth:
        wanted = "single images"
        if depth > 1:
            wanted = f"volumes of {depth} slices, each a {ARRAY_SUFFIX} file or a TIFF's pages"
        raise InputError(f"it has {len(pixels)} page(s), but this model labels {wanted}")
    return pixels
