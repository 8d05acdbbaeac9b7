import pytest

from cudacnn.errors import InputError
from tests.data.files import load_unsplit, save_folder


def load_table(folder, text, encoding="utf-8"):
    save_folder(folder, {"img": 4})
    (folder / "labels.csv").write_bytes(text.encode(encoding))
    return load_unsplit(folder / "labels.csv")


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nimg/0.png,thé\nimg/1.png,cat\n",
        "img/0.png,thé\nimg/1.png,cat",
        "\ufeffLabel;File name;Notes\r\nthé;img\\0.png;a, b\r\n;;\r\ncat;img\\1.png;\r\n",
        'My photos,\n\nid,breed\n"img/0.png", thé \nimg/1.png,cat\n',
        "sep=\t\nimage\tclass\nimg/0.png\tthé\nimg/1.png\tcat\n",
        ",path,label\n0,img/0.png,thé\n1,img/1.png,cat\n",
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    data = load_table(tmp_path, text)
    assert data.train.paths == [str(tmp_path / f"img/{number}.png") for number in (0, 1)]
    assert [data.classes[label] for label in data.train.labels] == ["thé", "cat"]
    assert data.findings == ()


@pytest.mark.parametrize("first, second, alike", [
    ("cat", "CAT", True),
    ("cat", "cat.", True),
    ("cat", "\uff43\uff41\uff54", True),  # full-width letters
    ("big cat", "big_cat", True),
    ("big cat", "big  cat", True),
    ("1", "1.0", True),
    ("1", "10", False),
])  # fmt: skip
def test_labels_spelt_almost_alike_are_named(tmp_path, first, second, alike):
    data = load_table(tmp_path, f"path,label\nimg/0.png,{first}\nimg/1.png,{second}")
    assert [first in finding and second in finding for finding in data.findings] == [True] * alike


def test_optional_columns_and_skipped_rows(tmp_path):
    data = load_table(
        tmp_path,
        "path;label;sample_weight;split;group\nimg/gone.png;a;9\nimg/0.png;a;0,5;;ann\n"
        "img/1.png;b;;Train\nimg/2.png;b;3;test;ann\nimg/3.png;",
    )
    assert data.train.weights.tolist() == [0.5, 1]
    assert data.test.labels.tolist() == [1]
    for word, finding in zip(("line 6", "gone.png", "groups ann"), data.findings, strict=True):
        assert word in finding


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,x,y\nimg/0.png,a,b", "which column is the label"),
        ("path,label\nimg/0.png,\nimg/1.png,", "the column label is empty"),
        ("", "is empty"),
        ("path,label\nimg/0.png,a,b", "line 2 has more cells"),
        ('path,label\nimg/0.png,"a\nimg/1.png,b', "never closed"),
        ("path,label,split\nimg/0.png,a,spare", "line 2: the split is 'spare'"),
        ("path,label,sample_weight\nimg/0.png,a,nan", "line 2: the weight"),
        ("path;label;sample_weight\nimg/0.png;a;1,250", "ambiguous"),
        ("path,label\nelsewhere/0.png,a", "none of the 1 photos"),
        ("path,label\nimg/0.png,thé", "CSV UTF-8"),
    ],
)
def test_wrong_tables(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_table(tmp_path, text, "cp1252")
