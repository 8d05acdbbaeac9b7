"""`data.unlabelled`, and what a teacher has seen."""

import shutil

import numpy as np
import pytest
from PIL import Image

from cudacnn.data.held_out import load_labelled
from cudacnn.data.load import load_dataset
from cudacnn.data.options import DataOptions
from cudacnn.data.provenance import Provenance
from cudacnn.errors import InputError
from tests.data import files
from tests.data.files import load, load_unsplit, noise, pixels_of, save_folder, save_npz
from tests.data.scenes import save_scenes


def test_copies_of_held_out_photos_are_left_out(tmp_path):
    own = save_scenes(tmp_path / "own", range(20))
    plain = load(own, size=8)
    extra = save_scenes(own / "extra", range(20, 26))  # a folder inside the data is not a class
    shutil.copy(plain.train.paths[0], extra / "trained.png")
    shutil.copy(plain.validation.paths[0], extra / "validated.png")
    Image.open(plain.test.paths[0]).save(extra / "tested.jpg", quality=80)
    options = DataOptions(path=str(own), size=8, unlabelled=str(extra))
    data = load_dataset(options)
    assert data.classes == plain.classes and data.fingerprint.items() > plain.fingerprint.items()
    assert len(data.unlabelled) == 6 and "Left out 2 unlabelled copies" in data.findings[-1]
    for split in *data.splits.values(), data.unlabelled:
        assert split.images is data.train.images
        files.assert_prepare_agrees(split, data.preprocessing)

    run = Provenance.of(options, data)
    resumed = load_dataset(options, resumed=run)
    assert resumed.fingerprint == data.fingerprint
    assert all(np.array_equal(resumed.record[name], data.record[name]) for name in data.record)
    later = save_scenes(tmp_path / "later", range(24, 30))
    assert load_labelled(later, run, data.classes).seen.sum() == 2


def test_photos_join_arrays(tmp_path):
    images = noise(20, 6, 8, 3, seed=9)
    path = save_npz(tmp_path, x=images, y=np.arange(20) % 2)
    data = load(path, unlabelled=str(save_folder(tmp_path / "extra", {"any": 3})))
    assert np.array_equal(pixels_of(data.test)[:, 0], images[data.test.rows])
    assert np.array_equal(
        pixels_of(data.unlabelled)[2, 0], Image.open(tmp_path / "extra/any/2.png")
    )
    assert data.unlabelled.labels.tolist() == [-1] * 3


def test_a_folder_with_nothing_new_is_refused(tmp_path):
    own = save_folder(tmp_path / "own", {"a": 3, "b": 3})
    with pytest.raises(InputError, match="is a copy of a labelled one"):
        load(own, unlabelled=str(shutil.copytree(own, tmp_path / "copy")))


def test_a_folder_of_unreadable_files_is_refused_with_the_cause(tmp_path):
    (tmp_path / "pages").mkdir()
    (tmp_path / "pages/a.jpg").write_text("<html>")
    photos = save_folder(tmp_path / "own", {"a": 3, "b": 3})
    for data in photos, save_npz(tmp_path, x=noise(20, 6, 8, 3), y=np.arange(20) % 2):
        with pytest.raises(InputError, match=r"can be read; .*a\.jpg: not in an image format"):
            load(data, unlabelled=str(tmp_path / "pages"))


def test_what_a_teacher_saw_is_not_held_out_and_enters_the_record(tmp_path):
    first = load_unsplit(save_folder(tmp_path / "first", {"a": 20, "b": 20}))
    both = save_folder(tmp_path / "both", {"a": 30, "b": 15})
    data = load_dataset(DataOptions(path=str(both)), teacher=files.provenance_of(first))
    assert len(data.test) and not {*data.test.digests} & {*first.train.digests}
    assert {*data.record["data:train"]} > {*first.train.digests}
