"""Decodes TIFF. tifffile reads every file's tags, and the samples of all but plain pictures.

OpenCV's libtiff decodes plain pictures, since it has LZW, JPEG and fax compression and the YCbCr
and Lab conversions built in. tifffile needs the large imagecodecs package for those codecs.
"""

import contextlib
import io
import logging
import math

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, SAMPLEFORMAT, TiffPage, TiffPageSeries

from cudacnn.data.decode.opencv import Undecodable, read_with_opencv
from cudacnn.data.decode.orientation import ORIENTATION_TAG, oriented, upright
from cudacnn.data.decode.photo import Photo, check_size, largest_level, on_white
from cudacnn.data.limits import MAX_PIXELS
from cudacnn.errors import InputError

BAND_AXES = "CES"  # tifffile's letters for channels, wavelengths and a pixel's samples
MAX_VALUES = 4 * MAX_PIXELS
COLOUR_SAMPLES: dict[int, int] = {
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.PALETTE: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.YCBCR: 3,
    PHOTOMETRIC.CIELAB: 3,
    PHOTOMETRIC.SEPARATED: 4,
}

# Without a handler, Python prints tifffile's remarks on odd tags, once for every file.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def read_tiff(encoded: bytes) -> Photo:
    with tifffile.TiffFile(io.BytesIO(encoded)) as tiff:
        image = _main_image(tiff)
        page = image.keyframe
        check_size(page.imagelength, page.imagewidth)
        if image.size > MAX_VALUES:
            raise InputError(f"past the limit of {MAX_VALUES:,} values in its bands and pages")
        xmp = None if ORIENTATION_TAG in page.tags else page.tags.valueof("XMP")
        photo = _decoded(encoded, image)
        return oriented(photo, None, xmp.encode() if isinstance(xmp, str) else xmp)


def _decoded(encoded: bytes, image: TiffPage | TiffPageSeries) -> Photo:
    page = image.keyframe
    if image.size == page.size and page.index == 0 and _is_plain(page):
        with contextlib.suppress(Undecodable):  # OpenCV lacks some codecs and sample types
            return _plain_picture(encoded, page)
    pixels, white = _to_colour(_as_pages(_samples(image), image.axes), page)
    pixels = upright(pixels, page.tags.valueof(ORIENTATION_TAG, 1))
    return Photo(pixels[0] if len(pixels) == 1 else pixels, white)


def _main_image(tiff: tifffile.TiffFile) -> TiffPage | TiffPageSeries:
    """The file's one image, apart from its thumbnails, masks and a pyramid's smaller levels."""
    if len(tiff.pages) == 1 and not tiff.is_imagej:
        return tiff.pages.first
    images = [s for s in tiff.series if not (s.keyframe.is_reduced or s.keyframe.is_mask)]
    if len(images) > 1:
        pages = sum(map(len, images))
        raise InputError(f"a TIFF of {pages} pages; save each page as a file of its own")
    return (images or tiff.series)[0]


def _alpha(page: TiffPage) -> int | None:
    """The index of the alpha sample. Other extra samples are bands, such as infrared."""
    colours = page.samplesperpixel - len(page.extrasamples)
    if page.photometric == PHOTOMETRIC.RGB and colours == 4:
        return 3  # OpenCV writes RGBA without the ExtraSamples tag
    kinds = enumerate(page.extrasamples, colours)
    return next((index for index, kind in kinds if kind != EXTRASAMPLE.UNSPECIFIED), None)


def _is_plain(page: TiffPage) -> bool:
    """Whether OpenCV reads it rightly. For others it returns wrong pixels, with no error."""
    is_rgba = page.photometric == PHOTOMETRIC.RGB and _alpha(page) == 3
    samples = page.samplesperpixel
    if samples - is_rgba != COLOUR_SAMPLES.get(page.photometric) or page.imagedepth > 1:
        return False
    if page.is_tiled and page.tags.valueof(ORIENTATION_TAG, 1) != 1:
        return False  # it mirrors each tile on its own
    if page.bitspersample in (1, 4, 8) and page.sampleformat == SAMPLEFORMAT.UINT:
        return True
    interleaved = samples == 1 or page.planarconfig == PLANARCONFIG.CONTIG
    return interleaved and page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)


def _plain_picture(encoded: bytes, page: TiffPage) -> Photo:
    pixels = read_with_opencv(encoded, turn_upright=False).pixels  # it turns TIFFs upright itself
    if pixels.shape[2] == 4:
        premultiplied = pixels.dtype == np.uint8 or EXTRASAMPLE.ASSOCALPHA in page.extrasamples
        pixels = on_white(pixels, None, premultiplied)  # libtiff premultiplies 8-bit samples
    is_widened = pixels.dtype == np.uint16 and page.bitspersample != 16
    return Photo(pixels, 65535 if is_widened else None)


def _samples(image: TiffPage | TiffPageSeries) -> np.ndarray:
    page = image.keyframe
    try:
        return image.asarray(maxworkers=1)
    except (ValueError, ImportError, NotImplementedError) as error:
        if isinstance(error, ImportError) or "'imagecodecs'" in str(error):
            cure = "pip install 'cudacnn[tiff]'"
            raise InputError(f"this kind of TIFF needs the imagecodecs package: {cure}") from None
        if isinstance(error, NotImplementedError) or (
            page.compression not in tifffile.TIFF.DECOMPRESSORS
        ):
            raise InputError(f"a kind of TIFF that cannot be read ({error})") from None
        raise


def _as_pages(samples: np.ndarray, axes: str) -> np.ndarray:
    """Reorders any axes to pages x H x W x C."""
    height, width = (samples.shape[axes.index(axis)] for axis in "YX")
    bands = [index for index, axis in enumerate(axes) if axis in BAND_AXES]
    last = [axes.index("Y"), axes.index("X"), *bands]
    channels = math.prod(samples.shape[index] for index in bands)
    return np.moveaxis(samples, last, range(-len(last), 0)).reshape(-1, height, width, channels)


def _to_colour(pixels: np.ndarray, page: TiffPage) -> tuple[np.ndarray, float | None]:
    """Converts to grey or RGB, followed by any other bands. Also returns the declared white."""
    kind, alpha, bits = page.photometric, _alpha(page), page.bitspersample
    if pixels.dtype == np.bool_:
        pixels, bits = pixels * np.uint8(255), 8
    is_packed = page.sampleformat == SAMPLEFORMAT.UINT and bits in range(2, 16)
    declared = 2**bits - 1 if is_packed else None
    white = declared or largest_level(pixels.dtype)
    is_rgb = kind == PHOTOMETRIC.RGB or (kind == PHOTOMETRIC.YCBCR and _is_jpeg_colour(page))
    opacity = None
    if alpha is not None:
        opacity, pixels = pixels[..., alpha, None], np.delete(pixels, alpha, -1)
    if kind == PHOTOMETRIC.MINISWHITE:
        pixels = white - pixels
    elif kind == PHOTOMETRIC.PALETTE and pixels.shape[-1] == 1 and page.colormap is not None:
        pixels = (page.colormap.T / 65535 * white).round().astype(pixels.dtype)[pixels[..., 0]]
    elif kind == PHOTOMETRIC.SEPARATED and pixels.shape[-1] == 4:
        light = white - pixels
        pixels = (light[..., :3] * (light[..., 3:] / np.float32(white))).astype(pixels.dtype)
    elif kind != PHOTOMETRIC.MINISBLACK and not is_rgb:
        name = getattr(kind, "name", kind)
        raise InputError(
            f"a TIFF of {bits} bits in the colour space {name}; save it as RGB or grey"
        )
    if opacity is not None:
        premultiplied = EXTRASAMPLE.ASSOCALPHA in page.extrasamples
        pixels = on_white(np.concatenate([pixels, opacity], -1), white, premultiplied)
    return pixels, declared


def _is_jpeg_colour(page: TiffPage) -> bool:
    """Whether the JPEG codec has already converted the page from YCbCr to RGB."""
    return page.compression in (6, 7) and page.planarconfig == PLANARCONFIG.CONTIG
