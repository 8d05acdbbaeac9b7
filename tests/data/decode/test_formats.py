import io
import struct
import subprocess
import sys
from itertools import product
from pathlib import Path
from zlib import compress, crc32

import cv2
import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from cudacnn.data.digests import digest_of
from cudacnn.data.preprocessing.preparation import prepare
from cudacnn.errors import InputError
from tests.data.decode.pictures import (
    ALPHA,
    GREY,
    RGB,
    assert_reads_as,
    blended,
    decoded,
    deep,
    layout,
)
from tests.data.files import load_unsplit, noise, save_folder, save_photo

HERE = Path(__file__).parent


def encoded(pixels, kind, orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["jpeg", "png", "webp", "tiff", "avif"])
def test_exif_rotation(kind, orientation):
    content = encoded(RGB, kind, orientation)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(content))))
    assert expected.shape[0] == RGB.shape[orientation > 4]
    assert_reads_as(content, expected, 3)


def with_rare_orientation(kind, place, orientation):
    xmp = f'<x:xmpmeta><rdf:Description tiff:Orientation="{orientation}"/></x:xmpmeta>'
    (text := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", xmp)
    if place == "xmp":
        return encoded(RGB, kind, xmp=xmp.encode(), pnginfo=text, tiffinfo={700: xmp.encode()})
    directory = struct.pack(">IHHHIII", 8, 1, 0x0112, 4, 1, orientation, 0)
    return encoded(RGB, kind, exif=b"Exif\0\0MM\0*" + directory)


@pytest.mark.parametrize("orientation", [2, 6, 7])
@pytest.mark.parametrize(
    ("kind", "place"),
    [*product(["jpeg", "png", "webp"], ["xmp", "long"]), ("tiff", "xmp")],
)
def test_rare_orientations_are_applied_but_keep_the_digest(tmp_path, kind, place, orientation):
    content = with_rare_orientation(kind, place, orientation)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(content))))
    as_stored = decoded(encoded(RGB, kind))
    assert not np.array_equal(decoded(content), as_stored)
    assert_reads_as(content, expected, 3)
    (save_folder(tmp_path, {"a": 1, "b": 1}) / f"a/turned.{kind}").write_bytes(content)
    assert digest_of(as_stored) in load_unsplit(tmp_path, size=8).train.digests


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")  # pytest discards the decoder's own filter
def test_broken_exif_leaves_a_photo_as_it_is_stored():
    for exif in b"Exif\0\0nonsense", b"Exif\0\0II*\0\x08\0\0\0\x09\0\x12":
        assert np.array_equal(
            decoded(encoded(RGB, "jpeg", exif=exif)), decoded(encoded(RGB, "jpeg"))
        )


def test_heic_without_its_package_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    with pytest.raises(InputError, match="need the pi-heif package"):
        decoded(HERE / "plain.heic")


@pytest.mark.parametrize(
    "name",
    [
        *("1.png", "L.png", "LA.png", "P.png", "RGBA.png", "L.jpg", "CMYK.jpg", "P.gif"),
        *("1.bmp", "P.bmp", "RGB.bmp", "RGBA.webp", "RGBA.avif", "RGBA.jp2", "1.pbm", "RGB.ppm"),
        *("1.tiff", "LA.tiff", "P.tiff", "PA.tiff", "RGBA.tiff", "CMYK.tiff", "YCbCr.tiff"),
    ],
)
def test_colour_modes_look_as_they_do_on_white(tmp_path, name):
    Image.fromarray(np.dstack([RGB, ALPHA])).convert(name.split(".")[0]).save(tmp_path / name)
    # Pillow cannot read back its own YCbCr.
    opened = Image.fromarray(RGB) if name == "YCbCr.tiff" else Image.open(tmp_path / name)
    opened = opened.convert("RGBA")
    expected = Image.alpha_composite(Image.new("RGBA", opened.size, "white"), opened)
    prepared = prepare(tmp_path / name, layout(*RGB.shape))[0]
    assert np.abs(prepared - np.asarray(expected, int)[..., :3]).max() <= 3


@pytest.mark.parametrize("name", ["plain", "turned", "ten_bits", "transparent"])
def test_heic(name):
    """pi-heif cannot encode, so pillow-heif made these files from RGB and ALPHA."""
    expected = {"turned": np.rot90(RGB, -1), "transparent": blended(RGB)}.get(name, RGB)
    assert_reads_as(HERE / f"{name}.heic", expected, 6)


@pytest.mark.parametrize("bits", [10, 12])
@pytest.mark.parametrize("has_alpha", [False, True])
def test_deep_avif_and_jpeg2000(bits, has_alpha):
    pixels = deep(np.dstack([RGB, ALPHA]) if has_alpha else RGB, 2**bits - 1)
    expected = blended(RGB) if has_alpha else RGB
    assert_reads_as(imagecodecs.avif_encode(pixels, level=100, bitspersample=bits), expected)
    assert_reads_as(imagecodecs.jpeg2k_encode(pixels, bitspersample=bits), expected)


@pytest.mark.parametrize("maximum", [100, 255, 1023, 4095, 65535])
@pytest.mark.parametrize("magic", ["P2", "P3", "P5", "P6"])
def test_pnm_maximum(magic, maximum):
    expected = GREY if magic in ("P2", "P5") else RGB
    levels = deep(expected, maximum)
    body = levels.astype(">u2" if maximum > 255 else "u1").tobytes()
    if magic in ("P2", "P3"):
        body = " ".join(map(str, levels.ravel())).encode() + b"\n"
    assert_reads_as(f"{magic}\n# 1 2 3\n56 40\n{maximum}\n".encode() + body, expected, 2)


def bitfields_bmp(bits, masks, pixels):
    body = pixels[::-1].astype(f"<u{bits // 8}").tobytes()
    header = struct.pack("<IiiHHIIiiII3I", 40, 56, 40, 1, bits, 3, len(body), 0, 0, 0, 0, *masks)
    return struct.pack("<2sI4xI", b"BM", 66 + len(body), 66) + header + body


def test_bmp_masks():
    red, green, blue = RGB.astype(int).transpose(2, 0, 1)
    assert_reads_as(bitfields_bmp(32, (0xFF0000, 0xFF00, 0xFF), red << 16 | green << 8 | blue), RGB)
    packed = red >> 3 << 11 | green >> 2 << 5 | blue >> 3
    assert_reads_as(bitfields_bmp(16, (0xF800, 0x7E0, 0x1F), packed), RGB, 8)
    assert_reads_as(
        cv2.imencode(".bmp", np.dstack([RGB[..., ::-1], ALPHA]))[1].tobytes(), blended(RGB)
    )


@pytest.mark.parametrize("scale", [1, 257])
def test_a_grey_pngs_transparent_level(scale):
    pixels = GREY[..., 0] if scale == 1 else deep(GREY[..., 0])
    assert_reads_as(encoded(pixels, "png", transparency=8 * scale), np.where(GREY == 8, 255, GREY))


def test_a_transparent_level_of_fewer_than_8_bits():
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", crc32(content))

    header = b"IHDR" + struct.pack(">IIB4x", 4, 1, 2)  # 4 x 1 grey pixels of 2 bits
    chunks = header, b"tRNS\0\1", b"IDAT" + compress(bytes([0, 0b00_01_10_11])), b"IEND"
    content = b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))
    assert decoded(content).ravel().tolist() == [0, 255, 170, 255]


def test_trailing_bytes_are_ignored():
    content = encoded(RGB, "jpeg")
    assert np.array_equal(decoded(content + b"trailer"), decoded(content))


@pytest.mark.parametrize("kind", ["jpeg", "png", "tiff", "bmp", "webp", "avif", "ppm", "heic"])
def test_truncation_is_named(tmp_path, kind):
    content = (HERE / "plain.heic").read_bytes() if kind == "heic" else encoded(RGB, kind)
    (tmp_path / "a.jpg").write_bytes(content[: len(content) * 3 // 4])
    with pytest.raises(InputError, match=r"a\.jpg: damaged or cut short"):
        prepare(tmp_path / "a.jpg", layout(4, 4))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: imagecodecs.jpeg8_encode(deep(RGB, 4095), bitspersample=12), "a 12-bit JPEG"),
        (lambda: imagecodecs.jpeg2k_encode(GREY[..., 0] >> 4, bitspersample=4), "a 4-bit JPEG 2"),
        (lambda: imagecodecs.jpegxl_encode(RGB), "not in an image format"),
        (lambda: bitfields_bmp(32, (0x3FF00000, 0xFFC00, 0x3FF), GREY), "bitfields.*as PNG"),
        (lambda: b"<html>404</html>", "not in an image format"),
        (lambda: b"", "empty"),
    ],
)
def test_what_cannot_be_read_is_not_called_damaged(content, cause):
    with pytest.raises(InputError, match=cause):
        decoded(content())


def test_a_jpeg_needs_no_other_formats_library(tmp_path):
    path = save_photo(tmp_path / "a.jpg", noise(300, 300, 3))
    code = (
        "import sys, pathlib; from cudacnn.data.decode import decode; "
        "decode(pathlib.Path(sys.argv[1]), len); "
        "print({'tifffile', 'pi_heif', 'imagecodecs'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, path], text=True) == "set()\n"


def test_open_files_are_read_from_their_start(tmp_path):
    path, wanted = save_photo(tmp_path / "a.png", RGB), layout(*RGB.shape)
    (upload := io.BytesIO()).write(path.read_bytes())
    with path.open("rb") as file:
        for image in file, file, upload:
            assert np.array_equal(prepare(image, wanted)[0], RGB)
    with pytest.raises(InputError, match="closed file"):
        prepare(file, wanted)
    with path.open() as text, pytest.raises(InputError, match="open as text"):
        prepare(text, wanted)


def test_an_asynchronous_upload_is_not_called_damaged():
    class Upload:
        async def read(self, size=-1):
            return encoded(RGB, "png")

    with pytest.raises(InputError, match="await read"):
        prepare(Upload(), layout(4, 4))
