import io
import subprocess
import sys

import cv2
import numpy as np
import pytest
import tifffile
from msgspec.structs import replace
from PIL import Image, ImageOps

from cudacnn.data.dataset import Layout
from cudacnn.data.preprocessing.preparation import prepare
from cudacnn.errors import InputError
from tests.data.decode.pictures import ALPHA, GREY, RGB, assert_reads_as, blended, decoded, deep
from tests.data.files import load, pixels_of

BANDS = np.dstack([RGB, RGB[::-1], RGB[:, ::-1], RGB // 2, GREY])
STORAGES = [
    {},
    {"compression": "lzw", "rowsperstrip": 7},
    {"compression": "zlib", "predictor": True, "tile": (16, 16), "byteorder": ">"},
    {"compression": "zstd", "bigtiff": True},
]


def tiff(pixels, planar=False, **options):
    """From H x W x C."""
    if pixels.shape[-1] == 1:
        pixels = pixels[..., 0]
    elif planar:
        pixels, options["planarconfig"] = np.moveaxis(pixels, -1, 0), "separate"
    elif not options.get("imagej"):
        options["planarconfig"] = "contig"
    return stack(pixels, **options)


def stack(pixels, **options):
    tifffile.imwrite(file := io.BytesIO(), pixels, **options)
    return file.getvalue()


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"])
@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize(
    ("photometric", "bands"),
    [*(("minisblack", n) for n in (1, 2, 3, 4, 13)), ("rgb", 3), ("rgb", 4)],
)
def test_every_band_keeps_its_values(photometric, bands, planar, dtype):
    pixels = (BANDS[..., :bands] // 2 - np.int16(0 if dtype[0] == "u" else 20)).astype(dtype)
    extra = ["unspecified"] * (bands - (3 if photometric == "rgb" else 1))
    for storage in STORAGES:
        content = tiff(pixels, planar, photometric=photometric, extrasamples=extra, **storage)
        np.testing.assert_array_equal(decoded(content), pixels, str(storage), strict=True)


@pytest.mark.parametrize("convert", [np.asarray, deep, lambda pixels: pixels / np.float32(255)])
@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("alpha", ["unassalpha", "assocalpha"])
@pytest.mark.parametrize("photometric", ["minisblack", "rgb"])
def test_true_alpha_is_blended(photometric, alpha, planar, convert):
    colour = RGB if photometric == "rgb" else GREY
    stored = colour if alpha == "unassalpha" else (colour * (ALPHA / 255)).round().astype("u1")
    pixels = convert(np.dstack([stored, ALPHA]))
    assert_reads_as(
        tiff(pixels, planar, photometric=photometric, extrasamples=[alpha]), blended(colour)
    )


def test_alpha_beside_a_band_and_alpha_without_its_tag():
    pixels = np.dstack([RGB, GREY, ALPHA])
    content = tiff(pixels, photometric="rgb", extrasamples=["unspecified", "unassalpha"])
    assert_reads_as(content, blended(pixels[..., :4]))
    untagged = cv2.imencode(".tif", deep(np.dstack([RGB[..., ::-1], ALPHA])))[1]
    assert_reads_as(untagged.tobytes(), blended(RGB))


@pytest.mark.parametrize("convert", [np.asarray, deep])
@pytest.mark.parametrize("planar", [False, True])
def test_inverted_grey_and_cmyk(convert, planar):
    assert_reads_as(tiff(convert(255 - GREY), photometric="miniswhite"), GREY)
    inks = convert(np.dstack([255 - RGB, 255 - ALPHA]))
    assert_reads_as(tiff(inks, planar, photometric="separated"), RGB * (ALPHA / 255))


def test_a_deep_palette():
    colours = np.zeros((3, 65536), np.uint16)
    colours[:, 1000:1056] = deep(RGB[9]).T
    indices = np.tile(np.arange(1000, 1056, dtype=np.uint16), (40, 1))[..., None]
    assert_reads_as(tiff(indices, photometric="palette", colormap=colours), RGB[[9] * 40])


def test_jpeg_and_fax_compression():
    assert_reads_as(tiff(RGB, photometric="rgb", compression="jpeg"), RGB, 8)
    Image.fromarray(GREY[..., 0] > 99).save(fax := io.BytesIO(), "tiff", compression="group4")
    assert_reads_as(fax.getvalue(), (GREY > 99) * 255)


@pytest.mark.parametrize("bits", [2, 4, 10, 12])
@pytest.mark.parametrize("bands", [1, 2])
def test_packed_samples_have_their_declared_white(bits, bands):
    levels = deep(BANDS[..., :bands], 2**bits - 1).astype("u1" if bits < 8 else "u2")
    content = tiff(levels, photometric="minisblack", bitspersample=bits)
    assert_reads_as(content, levels / (2**bits - 1) * 255)


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("storage", STORAGES[1:3])
def test_orientation_in_strips_and_tiles(orientation, storage):
    image = Image.fromarray(RGB)
    image.getexif()[0x0112] = orientation
    expected = np.asarray(ImageOps.exif_transpose(image))
    options = {"photometric": "rgb", "extratags": [(0x0112, "H", 1, orientation)], **storage}
    for pixels, planar in (RGB, False), (RGB, True), (deep(RGB), False), (deep(RGB), True):
        assert_reads_as(tiff(pixels, planar, **options), expected)


@pytest.mark.parametrize("flavour", ["imagej", "ome"])
def test_channels_that_are_kept_as_pages(flavour):
    planes = np.moveaxis(BANDS[..., :5], -1, 0)
    content = stack(planes, metadata={"axes": "CYX"}, **{flavour: True})
    assert np.array_equal(decoded(content), BANDS[..., :5])


def test_a_thumbnail_is_not_a_page():
    for first, second in (0, 1), (1, 0):
        with tifffile.TiffWriter(file := io.BytesIO()) as writer:
            for reduced in first, second:
                writer.write(RGB[::3, ::4] if reduced else RGB, subfiletype=reduced, metadata=None)
        assert_reads_as(file.getvalue(), RGB)


def test_pages_are_a_volume_or_are_refused(tmp_path):
    pages = np.moveaxis(BANDS[..., :5], -1, 0)
    (tmp_path / "a").mkdir()
    (path := tmp_path / "a/stack.tif").write_bytes(stack(pages, photometric="minisblack"))
    volume = Layout(shape=(5, 40, 56, 1), dtype="uint8", full_scale=255, fit="crop")
    assert np.array_equal(prepare(path, volume)[..., 0], pages)
    with pytest.raises(InputError, match="5 page"):
        prepare(path, replace(volume, shape=(1, 40, 56, 1)))
    with pytest.raises(InputError, match=r"stack\.tif: a TIFF of 5 pages"):
        load(tmp_path)
    Image.fromarray(RGB).save(path, save_all=True, append_images=[Image.fromarray(RGB[:9])])
    with pytest.raises(InputError, match="a TIFF of 2 pages"):
        decoded(path)


def test_a_colour_space_that_cannot_be_converted_is_named():
    with pytest.raises(InputError, match="16 bits in the colour space CIELAB"):
        decoded(tiff(deep(RGB), photometric="cielab"))


def test_a_set_keeps_its_bands_as_channels(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "0.tif").write_bytes(tiff(deep(BANDS), True, photometric="minisblack"))
    assert np.array_equal(pixels_of(load(tmp_path).train)[0, 0], deep(BANDS))
    with pytest.raises(InputError, match=r"13 channels.*data\.channels=null"):
        load(tmp_path, channels=3)
    Image.fromarray(RGB).save(tmp_path / "b/1.png")
    with pytest.raises(InputError, match=r"1\.png: .* 3 channels .*0\.tif has 13"):
        load(tmp_path)


WITHOUT_IMAGECODECS = """
import pathlib, sys
sys.modules["imagecodecs"] = None
from cudacnn.data.decode import decode
for path in sys.argv[1:]:
    try:
        print(decode(pathlib.Path(path), lambda photo: photo.pixels.shape))
    except Exception as error:
        print(error)
"""


def test_only_unusual_compressed_files_need_imagecodecs(tmp_path):
    grey, cure = {"photometric": "minisblack"}, "pip install 'cudacnn[tiff]'"
    cases = [
        (tiff(deep(RGB), compression="lzw"), "(40, 56, 3)"),
        (tiff(RGB, compression="jpeg"), "(40, 56, 3)"),
        (tiff(deep(BANDS), True, compression="zlib", predictor=True, **grey), "(40, 56, 13)"),
        (tiff(deep(BANDS), compression="lzw", **grey), cure),
        (tiff(BANDS / 255, compression="zlib", predictor=True, **grey), cure),
        (tiff(BANDS, compression="zstd", **grey), cure),
        (tiff(deep(BANDS, 4095), bitspersample=12, **grey), cure),
    ]
    for number, (content, _) in enumerate(cases):
        (tmp_path / str(number)).write_bytes(content)
    command = [sys.executable, "-c", WITHOUT_IMAGECODECS, *sorted(tmp_path.iterdir())]
    lines = subprocess.check_output(command, text=True).splitlines()
    for line, (_, expected) in zip(lines, cases, strict=True):
        assert line.endswith(expected)
