"""Which value is white, in a training set and in the images that its model is given."""

import cv2
import numpy as np
import pytest
from PIL import Image

from cudacnn.data import Preprocessing
from cudacnn.data.dataset import Layout
from cudacnn.data.preprocessing.preparation import prepare
from cudacnn.data.preprocessing.storage import Request
from cudacnn.data.sources import open_source, store
from cudacnn.errors import InputError
from tests.data.decode.pictures import UNITS
from tests.data.files import load, load_unsplit, noise, pixels_of, save_npz, save_photo

IMAGES, LABELS = noise(12, 8, 10, 3), np.arange(12) % 2


def trained_on(folder, images, **options):
    return load_unsplit(save_npz(folder, train_images=images, train_labels=LABELS), **options)


def save_photos(folder, images, suffix=".png"):
    for number, image in enumerate(images):
        (folder / str(number % 2)).mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(folder / str(number % 2) / f"{number:02}{suffix}"), image[..., ::-1])
    return folder


def stored_for(preprocessing, folder):
    return store(open_source(folder), Request.exactly(preprocessing.layout)).images


@pytest.mark.parametrize("trained", UNITS)
def test_a_model_converts_what_it_is_given_or_refuses_it(tmp_path, trained):
    data = trained_on(tmp_path, UNITS[trained](IMAGES))
    layout, expected = data.preprocessing, pixels_of(data.train)[0]
    accepted = set()
    for given, convert in UNITS.items():
        try:
            prepared = prepare(convert(IMAGES[0]), layout)
        except InputError as error:
            assert "trained on" in str(error)
        else:
            if np.abs(prepared - expected.astype(float)).max() <= 0.01 * layout.full_scale:
                accepted.add(given)
            else:  # only where one image cannot show that its units differ
                assert given != "bytes" and given != trained
                assert (given, trained) not in {
                    ("signed", "unit"), ("signed", "bytes"), ("floats to 255", "unit"),
                    ("floats to 255", "signed"), ("unit", "floats to 255"), ("16-bit", "unit"),
                    ("standardised", "bytes"), ("standardised", "signed"), ("CT", "bytes"),
                }  # fmt: skip
    assert trained in accepted
    assert ("bytes" in accepted) == (trained not in ("standardised", "CT"))


@pytest.mark.parametrize("trained", ["bytes", "unit", "signed", "floats to 255", "12-bit"])
def test_brightness_never_changes_an_images_white(tmp_path, trained):
    layout = trained_on(tmp_path, UNITS[trained](IMAGES)).preprocessing
    levels = np.array([200, 300, 4000, 4200, 15000 if trained == "12-bit" else 60000])
    seen = [prepare(np.full((8, 10), level, np.uint16), layout).max() for level in levels]
    white = 4095 if trained == "12-bit" else 65535
    expected = layout.black + levels / white * (layout.full_scale - layout.black)
    assert seen == pytest.approx(expected, abs=0.5 if layout.dtype == "uint8" else 1e-3)


def test_photos_are_padded_as_the_training_floats_were(tmp_path):
    data = trained_on(tmp_path, UNITS["signed"](IMAGES), size=10, fit="pad")
    photos = stored_for(data.preprocessing, save_photos(tmp_path / "new", IMAGES))
    assert np.allclose(photos[0], pixels_of(data.train)[0], atol=1e-6)


def test_a_set_in_other_units_is_refused_rather_than_skipped(tmp_path):
    layout = trained_on(tmp_path, UNITS["standardised"](IMAGES)).preprocessing
    with pytest.raises(InputError, match=r"00\.png: the model was trained on values from -1\.5"):
        stored_for(layout, save_photos(tmp_path / "new", IMAGES))


def test_a_model_without_a_recorded_range():
    shared = {"shape": (1, 8, 10, 3), "dtype": "float32", "full_scale": 1.0, "fit": "crop"}
    unit = Preprocessing(**shared, mean=(0.4,) * 3, std=(0.3,) * 3)
    assert np.allclose(prepare(IMAGES[0], unit)[0], IMAGES[0] / 255)
    signed = Preprocessing(**shared, mean=(0.1,) * 3, std=(0.5,) * 3, unbounded=True)
    assert prepare(UNITS["signed"](IMAGES[0]), signed).min() < -0.9
    with pytest.raises(InputError, match="values outside 0 to 1"):
        prepare(IMAGES[0], signed)


@pytest.mark.parametrize("everywhere", [False, True])
@pytest.mark.parametrize(("units", "hot", "white"), [("12-bit", 65535, 4095), ("unit", 9e3, 1)])
def test_a_hot_pixel_does_not_set_a_sets_white(tmp_path, units, hot, white, everywhere):
    images = UNITS[units](IMAGES)
    images[slice(None) if everywhere else 5, 2, 3] = hot
    assert trained_on(tmp_path, images).preprocessing.full_scale == white
    photos = save_photos(tmp_path / "photos", images, ".tif")
    assert load(photos, size=16).preprocessing.full_scale == white


def test_a_set_takes_the_white_that_its_files_declare(tmp_path):
    (tmp_path / "a").mkdir()
    dark = np.full(80, 200, ">u2").tobytes()
    (tmp_path / "a/0.pgm").write_bytes(b"P5 10 8 1023\n" + dark)
    save_photo(tmp_path / "b/0.png", np.full((8, 10), 255, np.uint8))
    data = load_unsplit(tmp_path)
    assert data.preprocessing.full_scale == 1023
    assert pixels_of(data.train)[:, 0, 0, 0, 0].tolist() == [200, 1023]


def test_one_dark_deep_photo_among_others_stays_dark(tmp_path):
    save_photos(tmp_path, [*IMAGES[:3], np.full((8, 10, 3), 4000, np.uint16)])
    data = load_unsplit(tmp_path)
    assert pixels_of(data.train)[-1].max() / data.preprocessing.full_scale == 4000 / 65535


@pytest.mark.parametrize("units", ["bytes", "unit", "16-bit"])
def test_rgba_arrays_and_pillow_images_match_their_files(tmp_path, units):
    layout, rgba = trained_on(tmp_path, IMAGES).preprocessing, noise(8, 10, 4)
    path = save_photo(tmp_path / "a.png", rgba)
    for image in UNITS[units](rgba), Image.open(path), path.read_bytes():
        assert np.abs(prepare(image, layout) - prepare(path, layout).astype(int)).max() <= 1


DEEP = IMAGES.astype(np.uint16)


@pytest.mark.parametrize(
    ("trained", "given"),
    [
        pytest.param(IMAGES, DEEP, id="8 bits saved as 16, for 8 bits"),
        pytest.param(IMAGES, DEEP * 16, id="12 bits for 8"),
        pytest.param(IMAGES, IMAGES / 255 / 255, id="divided twice, for 8 bits"),
        pytest.param(IMAGES // 16, IMAGES, id="8 bits for 4"),
        pytest.param(DEEP * 16, DEEP * 257, id="16 bits for 12"),
        pytest.param(DEEP * 16, DEEP, id="8 bits saved as 16, for 12 bits"),
        pytest.param(DEEP * 257, DEEP * 16, id="12 bits for 16"),
        pytest.param(DEEP + 28000, DEEP * 16, id="12 bits for a thermal camera's"),
        pytest.param(np.float32(IMAGES / 255), IMAGES / 255 / 255, id="divided twice, for floats"),
        pytest.param(np.float32(IMAGES / 255), DEEP, id="8 bits saved as 16, for floats"),
    ],
)
def test_images_far_outside_the_training_range_are_refused(tmp_path, trained, given):
    photos = load_unsplit(save_photos(tmp_path / "photos", trained, ".tif"))
    for layout in trained_on(tmp_path, trained).preprocessing, photos.preprocessing:
        for image in trained:
            prepare(image, layout)
        with pytest.raises(InputError, match="far from what the model was trained on"):
            prepare(given[0], layout)


def test_dim_images_are_taken_where_their_units_are_plain(tmp_path):
    dim = IMAGES[0] // 32
    assert np.array_equal(prepare(dim, trained_on(tmp_path, IMAGES).preprocessing)[0], dim)
    exposures = DEEP * np.uint16([1, *[257] * 11])[:, None, None, None]
    layout = trained_on(tmp_path, exposures).preprocessing
    assert np.array_equal(prepare(DEEP[5], layout)[0], DEEP[5])


@pytest.mark.parametrize("white", [255, 4095, 65535])
def test_a_model_of_version_one_scales_a_deep_image_by_its_peak(white):
    layout = Layout(
        shape=(1, 8, 10, 3), dtype="uint8", full_scale=255, fit="crop", white_by_peak=True
    )
    image = (IMAGES[0] * (white / 255)).round().astype(np.uint16)
    assert np.array_equal(prepare(image, layout)[0], IMAGES[0])
