import os
import unicodedata

import numpy as np
import pytest

from cudacnn.data import find_images
from cudacnn.data.held_out import load_labelled
from cudacnn.errors import InputError
from tests.data.files import (
    assert_prepare_agrees,
    load,
    load_unsplit,
    noise,
    pixels_of,
    provenance_of,
    save_folder,
    save_photo,
)


def test_a_folder_as_people_keep_it(tmp_path):
    decomposed = unicodedata.normalize("NFD", "고양이")
    save_folder(tmp_path, {decomposed: 2, "test": 2, ".git": 1, "__MACOSX": 1})
    (tmp_path / "empty").mkdir()
    for name in ("Thumbs.db", "._0.png", "page.jpg", "notes.txt"):
        (tmp_path / "test" / name).write_text("<html>")
    (tmp_path / "test/zero.png").touch()
    (tmp_path / "test/twin.png").write_bytes((tmp_path / decomposed / "0.png").read_bytes())
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    data = load_unsplit(tmp_path)
    assert data.classes == ("test", "고양이")
    assert len(data.train) == 5
    assert len(data.findings) == 5
    for name in ("empty", "page.jpg", "notes.txt", "zero.png", "twin.png"):
        assert name in "".join(data.findings)
    assert before == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}


def test_names_that_are_not_utf8(tmp_path):
    latin = os.fsdecode(b"caf\xe9")
    save_folder(tmp_path, {latin: 2, "tea": 2})
    (tmp_path / latin / f"{latin}.png").touch()
    data = load_unsplit(tmp_path)
    assert data.classes == ("caf\\xe9", "tea")
    assert b"caf\\xe9.png" in data.findings[0].encode()
    assert_prepare_agrees(data.train, data.preprocessing)


@pytest.mark.parametrize("fit", ["crop", "pad", "stretch"])
def test_mixed_sizes_channels_and_depths(tmp_path, fit):
    save_photo(tmp_path / "a/colour.jpg", noise(30, 20, 3))
    save_photo(tmp_path / "a/white.png", np.full((5, 9), 255, np.uint8))
    save_photo(tmp_path / "b/deep.png", noise(9, 30).astype(np.uint16) * 16)
    save_photo(tmp_path / "b/dark.png", noise(9, 9).astype(np.uint16))
    with pytest.raises(InputError, match=r"20x30.*9x5.*data\.size"):
        load(tmp_path)
    data = load_unsplit(tmp_path, size=[8, 6], fit=fit)
    assert (data.preprocessing.shape, data.preprocessing.full_scale) == ((1, 8, 6, 3), 4095)
    _, white, dark, _ = pixels_of(data.train)
    assert white.max() == 4095 and dark.max() <= 255
    assert_prepare_agrees(data.train, data.preprocessing)


def test_grey_photos_stay_grey_and_as_stored(tmp_path):
    save_photo(tmp_path / "a/0.png", noise(5, 7))
    save_photo(tmp_path / "b/0.png", noise(5, 7, 1, seed=1).repeat(3, axis=2))
    assert load(tmp_path).preprocessing.shape == (1, 5, 7, 1)
    data = load(tmp_path, channels=3)
    assert_prepare_agrees(data.train, data.preprocessing)


def test_classes_are_matched_by_name(tmp_path):
    data = load(save_folder(tmp_path / "train", {"ant": 2, "bee": 2, "cow": 2}))
    other = save_folder(tmp_path / "other", {"cow": 2}, seed=1)
    (other / "cow/seen.png").write_bytes((tmp_path / "train/cow/0.png").read_bytes())
    found = load_labelled(other, provenance_of(data), data.classes)
    split = found.split
    assert split.labels.tolist() == [2, 2, 2]
    seen = split.select(found.seen)
    assert seen.paths == [str(other / "cow/seen.png")]
    with pytest.raises(InputError, match="unknown class dog"):
        load_labelled(save_folder(other, {"dog": 1}), provenance_of(data), data.classes)


def test_an_unlabelled_test_folder_is_skipped(tmp_path):
    data = load(save_folder(tmp_path, {"train/a": 10, "train/b": 10, "test": 1}))
    assert len(data.test) == 2
    assert "in no class folder" in data.findings[0]


def test_train_and_test_are_not_taken_for_classes(tmp_path):
    with pytest.raises(InputError, match="no labelled images"):
        load(save_folder(tmp_path, {"train": 2, "test": 2}))


def test_camera_sized_photos_need_a_size(tmp_path):
    save_photo(tmp_path / "a/0.jpg", np.zeros((2000, 3000), np.uint8))
    with pytest.raises(InputError, match=r"3000x2000. Set data\.size"):
        load(tmp_path)


def test_find_images(tmp_path):
    save_folder(tmp_path, {"b/deep": 1, "a": 2, ".hidden": 1})
    (tmp_path / "a/notes.txt").touch()
    (tmp_path / "a/loop").symlink_to(tmp_path)
    found = [path.relative_to(tmp_path).as_posix() for path in find_images([tmp_path])]
    assert found == ["a/0.png", "a/1.png", "b/deep/0.png"]
    with pytest.raises(InputError, match="absent"):
        find_images([tmp_path / "absent"])


def test_a_name_in_data_skip_that_matches_nothing_is_reported(tmp_path):
    data = load_unsplit(save_folder(tmp_path, {"a": 2, "b": 2, "c": 1}), skip=["c", "d"])
    assert data.classes == ("a", "b")
    assert data.findings[-1] == "data.skip names d, but no label or folder is called that"
