import pytest

from cudacnn.config import parse_config
from cudacnn.data.samples import TEST, TRAIN, VALIDATION
from tests.data.layouts.trees import CLASSES, build, listed_for_model, refusal, samples_at, touch


def write_table(root, columns, rows=12):
    """Each column's cells are repeated to fill it."""
    columns = {"file": [f"{n}.jpg" for n in range(rows)]} | columns
    lines = [[f'"{cells[n % len(cells)]}"' for cells in columns.values()] for n in range(rows)]
    (root / "table.csv").write_text("\n".join(map(",".join, [columns, *lines])))
    touch(root, "|".join(set(columns["file"])), ["any"])
    return root / "table.csv"


@pytest.mark.parametrize(
    ("columns", "splits"),
    [
        ({"data set": ["train", "valid", "test", ""]}, [TRAIN, VALIDATION, TEST, TRAIN]),
        ({"Usage": ["Training", "PublicTest"]}, [TRAIN, TEST] * 2),
        ({"used for": ["train", "holdout"]}, [TRAIN, TEST] * 2),
        ({"is_valid": [False, False, False, True]}, [TRAIN] * 3 + [VALIDATION]),
        ({"is_training_image": [1, 0]}, [TRAIN, TEST] * 2),
        ({"train": [1, 0]}, [TRAIN, TEST] * 2),
        ({"is_val": [0, 1, 0, 0], "is_test": [0, 0, 1, 0]}, [TRAIN, VALIDATION, TEST, TRAIN]),
        ({"is_valid": [True, True, True, False]}, [TRAIN] * 4),
        ({"dataset": ["vienna", "sydney"]}, [TRAIN] * 4),
        ({"arm": ["test", "control"]}, [TRAIN] * 4),
        ({"seen from": ["train", "bus"]}, [TRAIN] * 4),
        ({"fold": [0, 1]}, [TRAIN] * 4),
        ({"partition": [0, 0, 0, 1]}, [TRAIN] * 3 + [TEST]),
        ({"data_split": [1, 0, 1, 1]}, [TRAIN, TEST, TRAIN, TRAIN]),
        ({"partition": [0, 1, 2, 3]}, [TRAIN] * 4),
    ],
)
def test_split_columns(tmp_path, columns, splits):
    table = write_table(tmp_path, {"label": CLASSES} | columns)
    assert samples_at(table).splits.tolist() == splits * 3
    for options in {"columns": {"split": None}}, {"layout": "plain"}:
        assert not samples_at(table, **options).splits.any()


@pytest.mark.parametrize("heading", ["split", "partition"])
def test_numbered_splits_are_read_only_where_their_counts_show_which_is_which(tmp_path, heading):
    table = write_table(tmp_path, {"label": CLASSES, heading: [0, 0, 0, 0, 1, 2]})
    samples = samples_at(table)
    assert samples.splits.tolist() == ([TRAIN] * 4 + [VALIDATION, TEST]) * 2
    assert samples.origins[TEST] == f"2 in column {heading} of table.csv"
    for numbers in [0, 1], [0, 1, 2, 2, 2, 2]:
        table = write_table(tmp_path, {"label": CLASSES, heading: numbers})
        assert "data.columns.split" in refusal(table)


@pytest.mark.parametrize(
    "heading", ["patient_id", "Patient", "subjectID", "lesion_id", "StudyInstanceUID", "case no."]
)
def test_group_columns(tmp_path, heading):
    table = write_table(tmp_path, {"label": CLASSES, heading: ["a", "b", "NA", ""]})
    assert samples_at(table).groups.tolist() == ["a", "b", "", ""] * 3
    assert samples_at(table, columns={"group": None}).groups is None


@pytest.mark.parametrize(
    "columns",
    [{"fold": [0, 1]}, {"url": [f"photos/{n}" for n in range(24)]}],
)
def test_the_only_column_left_is_not_always_the_label(tmp_path, columns):
    assert "which column is the label" in refusal(write_table(tmp_path, columns, rows=24))


@pytest.mark.parametrize(("heading", "is_group"), [("animal_id", 1), ("MRN", 1), ("animal", 0)])
def test_other_identifiers_group_rows(tmp_path, heading, is_group):
    table = write_table(tmp_path, {"label": CLASSES, heading: range(10)})
    assert (samples_at(table).groups is not None) == is_group


def test_the_widest_group_wins(tmp_path):
    table = write_table(tmp_path, {"lesion_id": range(6), "patient_id": "ab", "dx": CLASSES})
    assert samples_at(table).groups.tolist() == ["a", "b"] * 6


@pytest.mark.parametrize(
    "columns", [{"patient_age": "56"}, {"lesion": ["flat", "raised"]}, {"subject": "xyz"}]
)
def test_columns_that_are_no_groups(tmp_path, columns):
    assert samples_at(write_table(tmp_path, {"label": CLASSES} | columns)).groups is None


def test_a_subject_is_the_label_where_there_is_no_other(tmp_path):
    table = write_table(tmp_path, {"subject": CLASSES})
    assert samples_at(table).labels.tolist() == list(CLASSES) * 4


def test_data_columns_names_them_outright(tmp_path):
    columns = {"label": "xy", "Kind": CLASSES, "farm": "ab", "w": [2], "part": ["train", "test"]}
    table = write_table(tmp_path, columns | {"thumbnail": ["t.jpg"], "weight": ["70 kg"]})
    given = {"path": "file", "label": "kind", "group": "farm", "weight": "w", "split": "part"}
    samples = samples_at(table, columns=given)
    assert samples.labels.tolist() == list(CLASSES) * 4
    assert (samples.groups[1], samples.weights[1], samples.splits[1]) == ("b", 2, TEST)
    assert samples.notes == [
        "columns of table.csv: path: file, label: Kind, group: farm, split: part, weight: w; "
        "ignored: label, thumbnail, weight"
    ]
    assert "has only the columns file, label, Kind" in refusal(table, columns={"label": "sort"})


def test_a_null_column_survives_in_the_saved_config():
    config = parse_config("data: {columns: {group: null, label: 2}}\nnetwork: resnet18")
    columns = parse_config(config.to_yaml()).data.columns
    assert columns.model_dump(exclude_unset=True) == {"group": None, "label": "2"}


def test_a_models_classes_find_the_label_column(tmp_path):
    right = build(tmp_path, train="{n}.jpg", tables={"t.csv": ("file,a,b", "{n}.jpg,x{i},{c}")})
    assert "data.columns.label to one of these: a (x0), b (ant)" in refusal(tmp_path)
    assert listed_for_model(tmp_path / "t.csv") == right


def test_data_classes_names_a_lists_numbers(tmp_path):
    right = build(tmp_path, train="{n}.jpg", tables={"t.txt": ("", "{n}.jpg {k}")})
    assert samples_at(tmp_path, classes=list(CLASSES)).labels[-1] == "cow"
    assert listed_for_model(tmp_path, classes=list(CLASSES)) == right
    assert "cover only 0 to 1" in refusal(tmp_path, classes=["a", "b"])


TAGS = ["clear primary", "haze primary"]
TAGS += [f"{tag} {more}" for tag in TAGS for more in ("road", "water", "farm", "mine", "burn")]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"ant": [1], "bee": [0, 1]}, "line 3 has several labels (ant, bee)"),
        ({"ant": [1, 0, 0], "bee": [0, 1, 0]}, "8 rows have a 1 in none of ant, bee"),
        ({"labels": ["scab", "rust", "scab rust"]}, "'scab rust' is a list"),
        ({"labels": ["scab", "rust", "scab, rust"]}, "'scab, rust' is a list"),
        ({"Finding Labels": ["Mass|Edema", "No Finding"]}, "'Mass|Edema' is a list"),
        ({"target": ["16 0", "7"]}, "'16 0' is a list"),
        ({"label": ["['a', 'b']", "['a']"]}, "is a list"),
        ({"label": ["cat\tdog", "cat"]}, "has a tab"),
        ({"tags": TAGS}, "is a list"),
        ({"file": ["a.jpg", "b.jpg"], "label": CLASSES}, "2 images have several labels"),
        ({"target": [n / 7 for n in range(24)]}, "continuous"),
        ({"target": [f"{n},25" for n in range(24)]}, "continuous"),
        ({"age": range(24)}, "continuous"),
    ],
)
def test_labels_that_are_not_one_class_an_image(tmp_path, columns, message):
    table = write_table(tmp_path, columns, rows=24)
    assert message in refusal(table)
    assert message in refusal(tmp_path)


@pytest.mark.parametrize(
    "labels",
    [
        ["bear", "polar bear", "hot dog", "dog"],
        ["tench, Tinca tinca", "T-shirt/top", "salt & pepper"],
        [f"{rank} of {suit}" for rank in range(2, 8) for suit in ("clubs", "hearts")],
        ["0.5", "1.0", "1.5"],
        ["None", "mild"],
        [str(number) for number in range(24)],
    ],
)
def test_labels_that_only_look_so(tmp_path, labels):
    assert set(samples_at(write_table(tmp_path, {"label": labels}, rows=24)).labels) == set(labels)


@pytest.mark.parametrize(
    ("cell", "why"),
    [
        ("", "the label is empty"),
        ("NA", "the label is NA"),
        ("unlabeled", "the label is unlabeled"),
    ],
)
def test_rows_without_a_label_are_skipped(tmp_path, cell, why):
    table = write_table(tmp_path, {"label": ["a", "b", cell]}, rows=3)
    assert samples_at(table).skipped == samples_at(tmp_path).skipped
    assert samples_at(table).skipped == [(f"{table}, line 4 (2.jpg)", why)]


def test_a_non_breaking_space_in_a_label_is_a_space(tmp_path):
    table = write_table(tmp_path, {"label": ["big cat", "big\xa0cat", "dog"]})
    assert set(samples_at(table).labels) == {"big cat", "dog"}
