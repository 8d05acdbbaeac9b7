import subprocess
import sys

import numpy as np
import pytest

from cudacnn.data.held_out import load_held_out, load_labelled
from cudacnn.data.load import load_dataset
from cudacnn.data.options import DataOptions
from cudacnn.data.preprocessing.preparation import prepare
from cudacnn.errors import InputError
from tests.data.files import (
    cifar_bytes,
    load,
    load_unsplit,
    noise,
    pixels_of,
    provenance_of,
    save_idx,
    save_npz,
)

LABELS = np.arange(20) % 2


def test_importing_loads_no_heavy_library():
    code = "import sys, cudacnn.data; print({'cv2', 'pooch', 'tqdm'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_quickstart():
    data = load_dataset(DataOptions(dataset="quickstart"))
    assert (len(data.train), len(data.validation), len(data.test)) == (4500, 500, 1000)
    assert data.classes[data.train.labels[0]] == "Ankle boot"
    assert data.findings == ()


def test_no_data_named():
    with pytest.raises(InputError, match=r"data\.path"):
        load_dataset(DataOptions())


@pytest.mark.parametrize("zipped", [False, True])
def test_idx(tmp_path, zipped):
    data = load(save_idx(tmp_path, zipped), validation=0, dataset="quickstart")
    assert np.array_equal(pixels_of(data.train)[:, 0, :, :, 0], noise(20, 5, 4))
    assert data.classes == ("0", "1")
    assert data.test.labels.tolist() == [0, 1] * 3
    assert data.validation is None


@pytest.mark.parametrize(
    ("train", "test", "names", "coarse"),
    [
        ("data_batch_1.bin", "test_batch.bin", "batches.meta.txt", []),
        ("train.bin", "test.bin", "fine_label_names.txt", [np.full(20, 7)]),
    ],
)
def test_cifar_inside_its_download_folder(tmp_path, train, test, names, coarse):
    folder = tmp_path / "cifar"
    folder.mkdir()
    images = noise(20, 32, 32, 3)
    (folder / train).write_bytes(cifar_bytes(images, *coarse, LABELS))
    (folder / test).write_bytes(cifar_bytes(255 - images, *coarse, 1 - LABELS))
    (folder / names).write_text("cat\ndog\n\n")
    data = load(tmp_path, validation=0)
    assert data.classes == ("cat", "dog")
    assert np.array_equal(pixels_of(data.train)[:, 0], images)
    assert np.array_equal(data.test.labels, 1 - LABELS)


@pytest.mark.parametrize(
    ("convert", "dtype", "full_scale"),
    [
        (lambda x: x > 99, "uint8", 255),
        (lambda x: x.astype(np.int64), "uint8", 255),
        (lambda x: x.astype(">u2") * 16, "uint16", 4095),
        (lambda x: x.astype(np.int16) * 8 - 1024, "float32", 4095),
        (lambda x: x / 255, "float32", 1),
        (lambda x: x.astype(np.float16), "float32", 255),
    ],
)
@pytest.mark.parametrize("shape", [(6, 8), (6, 8, 5), (3, 6, 8, 2)])
def test_npz_keeps_its_values_and_prepare_agrees(tmp_path, convert, dtype, full_scale, shape):
    images = convert(noise(20, *shape))
    path = save_npz(tmp_path, train_images=images, train_labels=LABELS[:, None])
    data = load_unsplit(path)
    assert (data.preprocessing.dtype, data.preprocessing.full_scale) == (dtype, full_scale)
    expected = images * 255 if images.dtype == bool else images
    assert np.allclose(pixels_of(data.train).reshape(images.shape), expected)
    small = load_unsplit(path, size=[4, 3])
    assert np.array_equal(prepare(images[7], small.preprocessing), pixels_of(small.train)[7])


def test_sparse_labels_are_matched_by_name(tmp_path):
    labels = np.array([1, 2, 10] * 4, np.uint16)
    data = load(save_npz(tmp_path, train_images=noise(12, 4, 4), train_labels=labels))
    assert data.classes == ("1", "2", "10")
    other = save_npz(tmp_path, test_images=noise(2, 8, 8, 3), test_labels=[10, 2])
    split = load_labelled(other, provenance_of(data), data.classes).split
    assert split.labels.tolist() == [2, 1]
    assert pixels_of(split).shape == (2, 1, 4, 4, 1)
    with pytest.raises(InputError, match="unknown class 10"):
        load_labelled(other, provenance_of(data), ("1", "2"))


def test_scoring_a_split_set_leaves_out_its_training_images(tmp_path):
    data = load(save_idx(tmp_path), classes=["odd", "even"])
    found = load_labelled(tmp_path, provenance_of(data), data.classes)
    split, findings = found.split, found.findings
    assert np.array_equal(split.digests, data.test.digests)
    assert np.array_equal(split.labels, data.test.labels)
    assert "only its test split" in findings[0]


def test_the_test_split_is_prepared_as_the_model_expects(tmp_path):
    path = save_npz(tmp_path, train_images=noise(20, 8, 8), train_labels=LABELS)
    model = load(path, size=4, channels=3)
    split = load_held_out(provenance_of(model, path=path), ("1", "0")).split
    assert np.array_equal(pixels_of(split), pixels_of(model.test))
    assert np.array_equal(split.labels, 1 - model.test.labels)
    with pytest.raises(InputError, match="no test split"):
        load_held_out(provenance_of(load(path, test=0), path=path, test=0), model.classes)


def test_statistics_come_from_training_images_alone(tmp_path):
    images = noise(20, 4, 4, 3)
    images[..., 2] = 9
    data = load(save_npz(tmp_path, train_images=images, train_labels=LABELS))
    train = pixels_of(data.train).reshape(-1, 3) / 255
    assert np.allclose(data.preprocessing.mean, train.mean(0))
    assert np.allclose(data.preprocessing.std, [*train.std(0)[:2], 1])
    given = load(tmp_path, normalize={"mean": 0.5, "std": [1.0, 2.0, 3.0]}).preprocessing
    assert (given.mean, given.std) == ((0.5,) * 3, (1, 2, 3))
    with pytest.raises(InputError, match=r"data\.normalize"):
        load(tmp_path, normalize={"mean": [0.5, 0.5], "std": 1.0})


def test_weights_follow_their_images_and_the_fingerprint_sees_every_change(tmp_path):
    arrays = {
        "train_images": noise(20, 4, 4),
        "train_labels": LABELS,
        "train_weights": np.arange(20),
    }
    data = load(save_npz(tmp_path, **arrays))
    assert np.array_equal(data.train.weights, data.train.rows)
    assert data.validation.weights is None
    assert load(tmp_path).fingerprint == data.fingerprint
    for key, array in arrays.items():
        changed = load(save_npz(tmp_path, **{**arrays, key: array[::-1]}))
        assert changed.fingerprint["train"] != data.fingerprint["train"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train_images": np.full((20, 4, 4), np.nan)}, "NaN"),
        ({"train_images": noise(20, 3, 8, 8)}, "channels first"),
        ({"train_images": noise(20, 16)}, "not NxHxW"),
        ({"train_labels": LABELS - 1}, "label 0 is -1"),
        ({"train_labels": LABELS / 2}, "label 1 is 0.5"),
        ({"train_labels": LABELS[1:]}, "20 images but 19 labels"),
        ({"train_labels": np.tri(20)}, "image 19 has 20 labels, but .* one label"),
        ({"train_labels": LABELS * 0}, "two classes"),
        ({"train_labels": LABELS.astype(object)}, "never unpickled"),
        ({"train_weights": -LABELS}, "none negative"),
        ({"train_weights": LABELS * 0}, "weight 0"),
        ({"train_weights": LABELS[1:]}, "19 train_weights"),
        ({"test_images": noise(20, 4, 4)}, "test_labels"),
        ({"test_images": noise(20, 5, 5), "test_labels": LABELS}, "differ in shape"),
        ({"test_images": noise(20, 4, 4) / 255, "test_labels": LABELS}, "differ in type"),
        ({"classes": ["a", "b"], "train_labels": LABELS + 1}, "cover only 0 to 1"),
    ],
)
def test_wrong_npz(tmp_path, change, message):
    arrays = {"train_images": noise(20, 4, 4), "train_labels": LABELS, **change}
    with pytest.raises(InputError, match=message):
        load(save_npz(tmp_path, **arrays))
