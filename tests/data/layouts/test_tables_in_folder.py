"""How the tables in a folder are matched to its photos, and what is said when they cannot be."""

from tests.data.layouts.trees import (
    FOLDERS,
    NUMBERS,
    answers,
    build,
    listed,
    listed_for_model,
    offered_options,
    one_hot,
    refusal,
    samples_at,
)


def test_a_table_of_patients_groups_the_class_folders(tmp_path):
    tables = {"info.csv": ("file,Patient ID", "{c}/{i}.jpg,P{i}")}
    right = build(tmp_path, train=FOLDERS, tables=tables)
    assert listed(tmp_path) == right
    assert samples_at(tmp_path).groups.tolist() == ["P0", "P1", "P2", "P3"] * 3


def test_labels_in_another_format_are_named(tmp_path):
    build(tmp_path, train="jpg/image_{n}.jpg", unused="imagelabels.mat")
    assert "imagelabels.mat cannot be read" in refusal(tmp_path)


def test_one_hot_columns_with_units_totals_and_slips(tmp_path):
    right, table = build(tmp_path, train="{n}.jpg"), tmp_path / "t.csv"
    one_hot(tmp_path, "t.csv", "file,ant,bee,cow\n,(y/n),(y/n),(y/n)", "{n}.jpg")
    table.write_text(table.read_text() + "\nTotal,4,4,4")
    assert listed(tmp_path) == right
    table.write_text(table.read_text().replace("3.jpg,1", "3.jpg,#REF!"))
    assert "line 6: a one-hot cell is '#REF!'" in refusal(tmp_path)


def test_tables_that_disagree(tmp_path):
    tables = {"a.csv": ("path,label", "{n}.jpg,{c}"), "b.csv": ("path,label", "{n}.jpg,x{i}")}
    right = build(tmp_path, train="{n}.jpg", tables=tables)
    assert "disagree about the label" in refusal(tmp_path)
    assert listed(tmp_path / "a.csv") == right


def test_two_folders_of_the_same_names_need_data_images(tmp_path):
    tables = {"labels.csv": ("id,label", "x{n},{c}")}
    right = build(tmp_path, train="large/x{n}.jpg", unused="small/x{n}.jpg", tables=tables)
    for path in tmp_path, tmp_path / "labels.csv":
        assert "data.images" in refusal(path)
        assert listed(path, images=str(tmp_path / "large")) == right


def test_photos_outside_the_tables_folder(tmp_path):
    tables = {"csv/labels.csv": ("id,label", "x{n},{c}")}
    right, images = build(tmp_path, train="jpg/x{n}.jpg", tables=tables), str(tmp_path / "jpg")
    for path in tmp_path / "csv", tmp_path / "csv/labels.csv":
        assert "data.images" in refusal(path)
        assert listed(path, images=images) == listed_for_model(path, images=images) == right


def test_a_list_without_a_header_names_its_columns_by_number(tmp_path):
    tables = {
        "annotations/trainval.txt": ("", "a_{n} {k} 1 {i}"),
        "annotations/test.txt": ("", "b_{n} {k} 2 {i}"),
    }
    photos = {"train": "images/a_{n}.jpg", "test": "images/b_{n}.jpg"}
    right = build(tmp_path, NUMBERS, "annotations/trimaps/a_{n}.png", tables, **photos)
    assert "data.columns.label=2 gives 0, 1, 2" in refusal(tmp_path)
    assert "data.images" in refusal(tmp_path, columns={"label": "2"})
    assert listed(tmp_path, columns={"label": "2"}, images=str(tmp_path / "images")) == right


def test_it_asks_whether_a_lists_numbers_belong_to_its_names(tmp_path):
    planes = ("Boeing 737", "Boeing 747", "Cessna 172")
    right = build(tmp_path, planes, train="{n}.jpg", tables={"train.txt": ("", "{n}.jpg {c}")})
    assert offered_options(refusal(tmp_path)) and right in answers(tmp_path)
    assert listed_for_model(tmp_path, planes) == right


def test_a_lists_names_may_end_in_a_splits_word(tmp_path):
    names = ("blood test", "steam train")
    right = build(tmp_path, names, train="{n}.jpg", tables={"all.txt": ("", "{n}.jpg {c}")})
    assert right in answers(tmp_path)


def test_keys_for_tables_are_refused_without_one(tmp_path):
    build(tmp_path, train=FOLDERS)
    assert "need a table" in refusal(tmp_path, columns={"group": "patient"})
