"""Where either a table or the folders could give the classes, neither is silently chosen."""

import zipfile

import pytest

from tests.data.layouts.trees import (
    CLASSES,
    FOLDERS,
    NUMBERS,
    build,
    listed,
    listed_for_model,
    offered_options,
    refusal,
    samples_at,
)


@pytest.mark.parametrize(
    "table", [("file,author", "{c}/{i}.jpg,me{i}"), ("file,category", "ant/0.jpg,blurred")]
)
def test_a_table_that_may_be_notes_shows_both_readings(tmp_path, table):
    right = build(tmp_path, train=FOLDERS)
    rows = sorted({table[1].format(c=c, i=i) for c in CLASSES for i in range(4)})
    (tmp_path / "notes.csv").write_text("\n".join([table[0], *rows]))
    by_table, *_, by_folders = offered_options(refusal(tmp_path))
    assert listed(tmp_path, **by_folders) == right
    labels = samples_at(tmp_path / by_table.pop("path", ""), **by_table).labels
    assert set(labels) == {row.split(",")[1] for row in rows}


def test_a_column_of_numbers_does_not_silently_replace_numbered_folders(tmp_path):
    build(
        tmp_path, [*NUMBERS, "3"], train=FOLDERS, tables={"t.csv": ("file,blur", "{c}/{i}.jpg,{i}")}
    )
    offers = offered_options(refusal(tmp_path))
    assert {"columns": {"label": "blur"}} in offers and {"layout": "CLASS"} in offers


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (("file,kind,camera", "north/{n}.jpg,{c},x{i}"), "which column is the label"),
        (("file,label", "north/{n}.jpg,"), "the column label is empty"),
        (("file,label", "x{n},\0{c}"), "UTF-8"),
        (("file,grade,camera", "north/{n}.jpg,{k},{n}"), "which column is the label"),
        (("", ""), "is empty"),
        (("file,label", ""), "has no row"),
        (("image_id,label", "lost{n},{c}"), "has no row"),
    ],
)
def test_a_faulty_table_does_not_leave_the_folders_as_the_classes(tmp_path, table, message):
    build(tmp_path, train="north/{n}.jpg|south/x{n}.jpg", tables={"labels.csv": table})
    assert message in refusal(tmp_path)


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("data.txt", ("", "north/{n}.jpg {c}|south/x{n}.jpg {c}")),
        ("info.csv", ("file,grade,camera", "north/{n}.jpg,{k},a|south/x{n}.jpg,{k},b")),
        ("ticks.csv", ("file,ant,bee", "north/{n}.jpg,x,|south/x{n}.jpg,,x")),
        ("ones.csv", ("file,ant,bee", "north/{n}.jpg,1,|south/x{n}.jpg,,1")),
        ("all.json", ("{", '"north/{n}.jpg": "{c}",')),
        ("answers.csv", ("path,label,probability", "north/{n}.jpg,{c},0.9")),
        ("data.csv", ("image_id,label", "lost{n},{c}")),
        ("labels.json", ("{", '"north/{n}.jpg": "{c}",')),
    ],
)
def test_labels_under_other_names_do_not_leave_the_folders_as_the_classes(tmp_path, name, table):
    build(tmp_path, train="north/{n}.jpg|south/x{n}.jpg", tables={name: table})
    assert {"layout": "CLASS"} in offered_options(refusal(tmp_path))


def test_a_workbook_of_labels_does_not_leave_the_folders_as_the_classes(tmp_path):
    right = build(tmp_path, train=FOLDERS, unused="labels.xlsx")
    [by_folders] = offered_options(refusal(tmp_path))
    assert listed(tmp_path, **by_folders) == listed_for_model(tmp_path) == right


def test_a_workbook_that_names_the_photos_is_not_ignored(tmp_path):
    build(tmp_path, train="north/n{n}.jpg|south/s{n}.jpg")
    with zipfile.ZipFile(tmp_path / "survey.xlsx", "w", zipfile.ZIP_DEFLATED) as workbook:
        workbook.writestr("xl/sharedStrings.xml", "<t>n1.jpg</t><t>ant</t><t>s2.jpg</t><t>bee</t>")
    assert "survey.xlsx cannot be read" in refusal(tmp_path)


def test_a_pattern_keeps_a_lists_split(tmp_path):
    photos = {"train": "{c}/{c}1/{i}.jpg|{c}/{c}2/{i}.jpg", "test": "{c}/{c}3/{i}.jpg"}
    right = build(tmp_path, tables={"test.txt": ("", "{c}/{c}3/{i}.jpg {k}")}, **photos)
    assert listed(tmp_path, layout="CLASS/GROUP") == listed(tmp_path, layout="CLASS") == right
    assert len(set(samples_at(tmp_path, layout="CLASS/GROUP").groups)) == 9
    assert samples_at(tmp_path, layout="CLASS").groups is None
    assert "kept in one split" in samples_at(tmp_path, layout="CLASS/GROUP").notes[-1]


def test_a_pattern_keeps_the_photos_that_a_table_omits(tmp_path):
    tables = {"train.csv": ("file,label", "ant/{i}.jpg,blurred")}
    right = build(tmp_path, train=FOLDERS, tables=tables)
    assert sorted(set(listed(tmp_path, layout="CLASS"))) == right


def test_a_table_that_repeats_the_folders_does_not_mix_their_subfolders(tmp_path):
    tables = {"t.csv": ("file,label", "a{n}.jpg,{c}|b{n}.jpg,{c}")}
    build(tmp_path, train="{c}/{c}1/a{n}.jpg|{c}/{c}2/b{n}.jpg", tables=tables)
    assert {"layout": "CLASS/GROUP"} in offered_options(refusal(tmp_path))
