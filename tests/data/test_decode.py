import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from cudacnn.data import decode as decoding
from cudacnn.data import prepare
from cudacnn.data.dataset import Layout
from cudacnn.errors import InputError
from tests.data.files import noise, save_photo


def decode(path):
    return decoding.decode(path, lambda photo: photo.pixels)


def layout(height, width, channels=3, fit="crop"):
    return Layout(shape=(1, height, width, channels), dtype="uint8", full_scale=255, fit=fit)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
def test_exif_rotation(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = save_photo(tmp_path / f"a.{suffix}", noise(6, 10, 3), exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(path)), int)
    assert np.abs(decode(path) - expected).max() <= 2


@pytest.mark.parametrize(
    "name",
    [
        *("1.png", "L.png", "LA.png", "P.png", "RGBA.png", "L.jpg", "CMYK.jpg"),
        *("P.gif", "RGB.bmp", "RGBA.webp", "RGBA.tiff", "CMYK.tiff"),
    ],
)
def test_colour_modes_look_as_they_do_on_white(tmp_path, name):
    Image.fromarray(noise(6, 10, 4)).convert(name.split(".")[0]).save(tmp_path / name)
    opened = Image.open(tmp_path / name).convert("RGBA")
    expected = Image.alpha_composite(Image.new("RGBA", opened.size, "white"), opened)
    prepared = prepare(tmp_path / name, layout(6, 10))[0]
    assert np.abs(prepared - np.asarray(expected, int)[..., :3]).max() <= 2


def test_trailing_bytes_are_read_and_truncation_is_named(tmp_path):
    path = save_photo(tmp_path / "a.jpg", noise(32, 32, 3))
    clean, content = decode(path), path.read_bytes()
    path.write_bytes(content + b"trailer")
    assert np.array_equal(decode(path), clean)
    path.write_bytes(content[:-300])
    with pytest.raises(InputError, match=r"a\.jpg: damaged"):
        prepare(path, layout(4, 4))


@pytest.mark.parametrize(("peak", "expected"), [(4000, 16), (4200, 16), (65535, 255)])
def test_deep_photo_for_an_8_bit_model(tmp_path, peak, expected):
    cv2.imwrite(str(tmp_path / "a.png"), np.array([[0, 771, peak]], np.uint16))
    assert prepare(tmp_path / "a.png", layout(1, 3, 1)).ravel().tolist() == [0, 3, expected]


@pytest.mark.parametrize(
    ("fit", "expected"),
    [
        ("crop", [[20, 30], [20, 30]]),
        ("stretch", [[15, 35], [15, 35]]),
        ("pad", [[15, 35], [0, 0]]),
    ],
)
def test_fit(fit, expected):
    image = np.array([[10, 20, 30, 40]] * 2, np.uint8)
    assert prepare(image, layout(2, 2, 1, fit))[0, ..., 0].tolist() == expected


def test_colour_becomes_grey_by_luma():
    image = noise(5, 5, 3)
    expected = np.asarray(Image.fromarray(image).convert("L"), int)
    assert np.abs(prepare(image, layout(5, 5, 1))[0, ..., 0] - expected).max() <= 1
