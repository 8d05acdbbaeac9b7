import pickle
import zipfile

import numpy as np
import pytest

from cudacnn.data.options import DataOptions
from cudacnn.data.samples import TEST, TRAIN, VALIDATION
from cudacnn.data.sources import open_source
from tests.data.files import idx_bytes, load, noise, save_idx, save_npz
from tests.data.layouts.trees import offered_options, refusal

IMAGES, LABELS = noise(6, 5, 7), np.arange(6) % 3


@pytest.mark.parametrize(
    "keys", [("x_{}", "y_{}"), ("X_{}", "Y_{}"), ("{}_x", "{}_y"), ("{}_data", "{}_labels")]
)
def test_other_names_for_the_arrays(tmp_path, keys):
    arrays = {"mean": np.zeros(1)}
    for shift, split in enumerate(("test", "train", "val")):
        arrays |= {keys[0].format(split): IMAGES + shift, keys[1].format(split): LABELS}
    source = open_source(save_npz(tmp_path, **arrays))
    assert source.samples.splits.tolist() == [TRAIN] * 6 + [VALIDATION] * 6 + [TEST] * 6
    assert np.array_equal(source.arrays[12:, 0, :, :, 0], IMAGES)
    assert source.samples.notes == ["ignored arrays: mean"]


@pytest.mark.parametrize("kind", ["U", "S"])
def test_text_labels_are_matched_across_splits(tmp_path, kind):
    train, test = np.array(["cow", "ant", "bee"] * 2, kind), np.array(["cow"], kind)
    path = save_npz(
        tmp_path, x_train=IMAGES, y_train=train, x_test=noise(1, 5, 7, seed=1), y_test=test
    )
    data = load(path, validation=0)
    assert data.classes == ("ant", "bee", "cow")
    assert (data.train.labels.tolist(), data.test.labels.tolist()) == ([2, 0, 1] * 2, [2])


def test_it_asks_whether_a_placeholder_among_text_labels_is_a_class(tmp_path):
    path = save_npz(tmp_path, x=IMAGES, y=np.array(["-1", "0", "1"])[LABELS])
    without, _ = offered_options(refusal(path))
    source = open_source(path, DataOptions(**without))
    assert source.samples.classes == ("0", "1")
    assert np.array_equal(source.arrays[:, 0, :, :, 0], IMAGES[LABELS > 0])


def test_one_hot_labels_and_no_split(tmp_path):
    path = save_npz(tmp_path, images=IMAGES, labels=np.eye(3)[LABELS])
    assert np.array_equal(open_source(path).samples.labels, LABELS)


def test_a_cube_is_a_volume_unless_data_layout_says_otherwise(tmp_path):
    path = save_npz(tmp_path, train_images=noise(6, 8, 8, 8), train_labels=LABELS[:, None])
    volumes, bands = open_source(path), open_source(path, DataOptions(layout="NHWC"))
    assert (volumes.arrays.shape, bands.arrays.shape) == ((6, 8, 8, 8, 1), (6, 1, 8, 8, 8))
    assert "as volumes; data.layout=NHWC" in volumes.samples.notes[0]
    assert "8 channels; data.layout=NDHW" in bands.samples.notes[0]


def test_channels_first(tmp_path):
    images = noise(6, 8, 8, 3)
    path = save_npz(tmp_path, x=images.transpose(0, 3, 1, 2), y=LABELS)
    assert "data.layout=NCHW" in refusal(path)
    assert np.array_equal(open_source(path, DataOptions(layout="NCHW")).arrays[:, 0], images)
    assert "but data.layout is NHW" in refusal(path, layout="NHW")


@pytest.mark.parametrize(("layout", "upright"), [("auto", True), ("plain", False)])
def test_emnist_is_turned_upright(tmp_path, layout, upright):
    stored = IMAGES.swapaxes(1, 2)
    (tmp_path / "emnist-letters-train-images-idx3-ubyte").write_bytes(idx_bytes(stored))
    (tmp_path / "emnist-letters-train-labels-idx1-ubyte").write_bytes(
        idx_bytes(LABELS.astype("u1"))
    )
    arrays = open_source(tmp_path, DataOptions(layout=layout)).arrays
    assert np.array_equal(arrays[:, 0, :, :, 0], IMAGES if upright else stored)


def test_idx_files_where_torchvision_leaves_them(tmp_path):
    (tmp_path / "MNIST").mkdir()
    save_idx(tmp_path / "MNIST/raw")
    assert len(open_source(tmp_path).arrays) == 26


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("data/train-00000-of-00001.parquet", b"PAR1", "is a Parquet file"),
        ("cifar-10-batches-py/data_batch_1", pickle.dumps({}, 2), "`dataset: cifar10`"),
        ("cifar-100-python/train", pickle.dumps({}, 2), "`dataset: cifar100`"),
        ("train.p", pickle.dumps({}), "is a pickle"),
        ("photos.tar.gz", b"\x1f\x8b", "unpack it"),
        ("labels.xlsx", b"PK\3\4", "CSV UTF-8"),
        ("pcam.h5", b"\x89HDF", "is an HDF5 file"),
    ],
)
def test_other_formats_are_named_with_the_way_out(tmp_path, name, content, message):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(content)
    assert message in refusal(tmp_path / name)
    assert message in refusal(tmp_path)


def test_a_zip_is_not_taken_for_an_npz(tmp_path):
    with zipfile.ZipFile(tmp_path / "archive.zip", "w") as archive:
        archive.writestr("cat/1.jpg", b"")
    assert "is a zip archive, not an .npz file; unpack it" in refusal(tmp_path / "archive.zip")
    assert "unpack it" in refusal(tmp_path)
