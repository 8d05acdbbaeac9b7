"""`data.path` as a list of folders."""

import shutil

import pytest

from cudacnn.data.held_out import load_held_out
from cudacnn.data.load import load_dataset
from cudacnn.data.options import DataOptions
from cudacnn.data.provenance import Provenance
from cudacnn.errors import InputError
from tests.data.files import noise, save_folder, save_npz


def options_for(*paths):
    return DataOptions(path=[str(path) for path in paths])


def classes_in(data, split):
    return {data.classes[label] for label in split.labels}


def test_classes_are_merged_by_name_and_a_photo_is_listed_once(tmp_path):
    old = save_folder(tmp_path / "old", {"ant": 10, "bee": 10})
    new = save_folder(tmp_path / "new", {"bee": 10, "cow": 10}, seed=1)
    lone = save_folder(tmp_path / "lone", {"dog": 10}, seed=2)
    data = load_dataset(options_for(old, new, lone, old))
    assert data.classes == ("ant", "bee", "cow", "dog")
    assert [len(split) for split in data.splits.values()] == [40, 5, 5]


def test_a_folder_without_splits_of_its_own_is_still_scored(tmp_path):
    counts = {"train": 10, "val": 2, "test": 3}
    split = {f"{name}/{label}": n for name, n in counts.items() for label in ("ant", "bee")}
    old = save_folder(tmp_path / "old", split)
    new = save_folder(tmp_path / "new", {"cow": 20}, seed=1)
    shutil.copytree(old / "train/ant", new / "ant")  # these must not be held out from `new`
    options = options_for(old, new)
    data = load_dataset(options)
    assert classes_in(data, data.validation) == classes_in(data, data.test) == {"ant", "bee", "cow"}
    assert (len(data.validation), len(data.test)) == (4 + 2, 6 + 2)
    assert not {*data.train.digests} & {*data.validation.digests, *data.test.digests}

    run = Provenance.of(options, data)
    assert load_dataset(options, resumed=run).fingerprint == data.fingerprint
    assert load_held_out(run, data.classes).split.paths == data.test.paths


def test_arrays_are_refused(tmp_path):
    arrays = save_npz(tmp_path, x=noise(4, 6, 8), y=[0, 1, 0, 1])
    with pytest.raises(InputError, match="takes only photos"):
        load_dataset(options_for(save_folder(tmp_path / "photos", {"a": 1, "b": 1}), arrays))


def test_a_table_of_several_labels_joins_class_folders(tmp_path):
    folders = save_folder(tmp_path / "folders", {"ant": 1, "cow": 1})
    table = save_folder(tmp_path / "table", {"all": 2}, seed=1) / "labels.csv"
    table.write_text("path,label\nall/0.png,ant|bee\nall/1.png,bee")
    options = DataOptions(path=[str(folders), str(table)], multilabel=True, validation=0, test=0)
    data = load_dataset(options)
    assert data.classes == ("ant", "bee", "cow")
    assert data.train.labels.tolist() == [[1, 0, 0], [0, 0, 1], [1, 1, 0], [0, 1, 0]]
