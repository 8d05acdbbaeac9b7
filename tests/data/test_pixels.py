import numpy as np
import pytest
from PIL import Image

from cudacnn.data.preprocessing import photos
from cudacnn.data.preprocessing.preparation import prepare
from tests.data.decode.pictures import layout
from tests.data.files import (
    assert_prepare_agrees,
    load,
    load_unsplit,
    noise,
    save_npz,
    save_photo,
)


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


@pytest.mark.parametrize(
    ("shapes", "options", "fit"),
    [
        ([(10, 21)] * 3 + [(10, 10)] * 2, {"size": 8}, "pad"),
        ([(30, 10)] * 4, {"size": 8}, "pad"),
        ([(10, 10)] * 4, {"size": [4, 12]}, "pad"),
        ([(10, 90)] * 2 + [(10, 10)] * 3, {"size": 8}, "crop"),
        ([(10, 20)] * 4, {"size": 8}, "crop"),
        ([(10, 30)] * 4, {"size": [4, 8]}, "crop"),
        ([(10, 30)] * 4, {"size": 8, "fit": "crop"}, "crop"),
        ([(10, 30)] * 4, {}, "crop"),
    ],
)
@pytest.mark.parametrize("sampled", [1, 9])
def test_a_set_is_padded_if_a_crop_would_drop_most_of_it(
    tmp_path, monkeypatch, shapes, options, fit, sampled
):
    monkeypatch.setattr(photos, "SAMPLED", sampled)  # a sample of one guesses wrongly
    for number, shape in enumerate(reversed(shapes) if fit == "pad" else shapes):
        save_photo(tmp_path / f"{number % 2}/{number}.png", noise(*shape, seed=number))
    data = load_unsplit(tmp_path, **options)
    assert data.preprocessing.fit == fit
    assert any("padded" in finding for finding in data.findings) == (fit == "pad")
    assert_prepare_agrees(data.train, data.preprocessing)


def test_wide_arrays_are_padded_too(tmp_path):
    path = save_npz(tmp_path, train_images=noise(4, 6, 40), train_labels=[0, 1, 0, 1])
    assert load(path, size=8).preprocessing.fit == "pad"
