"""`train` and `test` take the images that `predict` takes, and one label or several for each."""

import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cudacnn
from cudacnn.errors import InputError
from tests import tiny

pytestmark = pytest.mark.usefixtures("empty_folder")
IMAGES, LABELS = tiny.stripes(60, 0)
NAMES = np.array(["a, b", "=c", "猫 1"])[LABELS].tolist()
CONFIG = {
    "data": {"size": [10, 8]},
    "network": tiny.NETWORK,
    "train": {"epochs": 3, "batch_size": 8},
    "report": False,
}


def mixed_forms():
    def form(number, pixels):
        pixels = pixels.repeat(1 + number % 3, 0).repeat(1 + number % 3, 1)
        (picture := Image.fromarray(pixels)).save(path := Path(f"{number}.png"))
        turned = Image.fromarray(np.rot90(pixels))
        turned.getexif()[0x0112] = 6
        files = path, str(path), path.read_bytes(), io.BytesIO(path.read_bytes())
        return [*files, picture, picture.quantize(), turned, pixels][number % 8]

    return [form(number, pixels) for number, pixels in enumerate(IMAGES)]


def test_any_form_of_any_size_trains_and_tests():
    run = cudacnn.train(CONFIG, images=mixed_forms(), labels=NAMES)
    model = cudacnn.load(run)
    assert [answer.label for answer in model.predict(IMAGES)] == NAMES
    answers = model.predict(mixed_forms())
    loss = -np.mean([np.log(a.probabilities[name]) for a, name in zip(answers, NAMES, strict=True)])
    result = model.test(images=iter(mixed_forms()), labels=iter(NAMES))
    assert (result["images"], result["loss"]) == (60, pytest.approx(loss, rel=1e-4))
    assert model.test()["accuracy"] == 1
    tiny.assert_identical(run, cudacnn.train(CONFIG, images=mixed_forms(), labels=NAMES))
    assert len([*Path("Result").glob("images-*")]) == 1


def test_a_table_calls_images_from_memory_by_their_numbers():
    model = cudacnn.load(cudacnn.train(CONFIG, images=IMAGES, labels=NAMES))
    model.test(images=mixed_forms()[:5], labels=NAMES[:5], csv="t.csv")
    rows = Path("t.csv").read_text("utf-8-sig").splitlines()[1:]
    files = [str(Path(f"{number}.png").absolute()) for number in (0, 1)]
    assert {row.split(",")[0] for row in rows} == {*files, "image 2", "image 3", "image 4"}
    with pytest.raises(InputError, match="is empty"):
        model.test(images=[], labels=[])


def test_tensors_are_predicted_as_arrays_are():
    class Tensor:
        def __init__(self, pixels):
            self.pixels = pixels

        def __array__(self, dtype=None, copy=None):
            return self.pixels

    model = cudacnn.load(cudacnn.train(CONFIG, images=IMAGES, labels=NAMES))
    expected = model.predict(IMAGES)
    assert model.predict(Tensor(IMAGES)) == model.predict(map(Tensor, IMAGES)) == expected


def test_a_folders_label_goes_to_each_of_its_images():
    folders = sorted(tiny.save_photos(Path("photos"), 60, 0).iterdir())
    model = cudacnn.load(cudacnn.train(CONFIG, images=folders, labels=[7, 8, 9]))
    assert [answer.label for answer in model.predict(IMAGES)] == [str(7 + n) for n in LABELS]


def test_floats_of_several_sizes_keep_their_values():
    images = [(each / 255).astype(np.float32).repeat(1 + n % 2, 0) for n, each in enumerate(IMAGES)]
    model = cudacnn.load(cudacnn.train(CONFIG, "data.fit=stretch", images=images, labels=LABELS))
    assert model.preprocessing.dtype == "float32"
    assert [answer.label for answer in model.predict(IMAGES / 255)] == [*map(str, LABELS)]


@pytest.mark.parametrize("as_image", [np.asarray, Image.fromarray])
def test_lists_of_labels_need_the_key_and_may_be_empty(as_image):
    rng = np.random.default_rng(0)
    marks, pixels = rng.random((90, 3)) < 0.4, rng.integers(0, 60, (90, 10, 8, 3), np.uint8)
    pixels += 190 * marks[:, None, None].astype(np.uint8)
    images = [*map(as_image, pixels)]
    lists = [np.array(["x", "y", "z"])[row].tolist() for row in marks]
    with pytest.raises(InputError, match="multilabel"):
        cudacnn.train(CONFIG, images=images, labels=lists)
    assert not [*Path("Result").iterdir()]
    settings = {
        "data.multilabel": True,
        "data.near_copies": False,
        "network": [{"type": "SoftMax"}],
    }
    model = cudacnn.load(cudacnn.train(CONFIG, settings, images=images, labels=lists))
    assert [answer.labels for answer in model.predict(images)] == lists and [] in lists
    for spelling in lists, [*map(set, lists)], marks, marks.astype(int).tolist():
        result = model.test(images=images, labels=spelling)
        assert (result["images"], result["f1"], result["mean_average_precision"]) == (90, 1, 1)
    unlabelled = pixels[~marks.any(1)]
    assert model.test(images=unlabelled, labels=[[]] * len(unlabelled))["accuracy"] == 1
