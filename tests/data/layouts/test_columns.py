import numpy as np
import pytest

from cudacnn.config import parse_config
from cudacnn.data.samples import TEST, TRAIN, VALIDATION
from tests.data.layouts.trees import (
    CLASSES,
    build,
    listed_for_model,
    offered_options,
    refusal,
    samples_at,
    touch,
)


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
        ({"partition": [0, 1, 2, 3]}, [TRAIN] * 4),
    ],
)
def test_split_columns(tmp_path, columns, splits):
    table = write_table(tmp_path, {"label": CLASSES} | columns)
    assert samples_at(table).splits.tolist() == splits * 3
    for options in {"columns": {"split": None}}, {"layout": "plain"}:
        assert not samples_at(table, **options).splits.any()


@pytest.mark.parametrize("heading", ["split", "partition"])
def test_it_asks_what_numbered_splits_stand_for(tmp_path, heading):
    table = write_table(tmp_path, {"label": CLASSES, heading: [0, 0, 0, 2, 2, 1]})
    by_size, ignored = offered_options(refusal(table))
    assert samples_at(table, **by_size).splits.tolist() == [0, 0, 0, TEST, TEST, VALIDATION] * 2
    assert not samples_at(table, **ignored).splits.any()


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


@pytest.mark.parametrize(("heading", "is_group"), [("animal_id", 1), ("MRN", 1), ("camera", 0)])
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


def test_it_asks_before_it_takes_a_group_for_the_label(tmp_path):
    table = write_table(tmp_path, {"subject": CLASSES})
    [offer] = offered_options(refusal(table))
    assert samples_at(table, **offer).labels.tolist() == list(CLASSES) * 4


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
    assert "data.columns.label=b gives ant, bee, cow" in refusal(tmp_path)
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
        ({"ant": ["x", ""], "bee": ["", "X"]}, "ant, bee are one-hot columns, write 1 and 0"),
        ({"ant": "yn", "bee": "ny", "site": "abc"}, "If ant, bee are one-hot columns"),
        ({"labels": ["scab", "rust", "scab rust"]}, "'scab rust' is a list"),
        ({"labels": ["scab", "rust", "scab, rust"]}, "'scab, rust' is a list"),
        ({"Finding Labels": ["Mass|Edema", "No Finding"]}, "'Mass|Edema' is a list"),
        ({"label": ["cat", "dog", "cat_dog"]}, "'cat_dog' is a list"),
        ({"target": ["16 0", "7"]}, "'16 0' is a list"),
        ({"label": ["['a', 'b']", "['a']"]}, "is a list"),
        ({"label": ["cat\tdog", "cat"]}, "has a tab"),
        ({"tags": TAGS}, "is a list"),
        ({"labels": ["clear road", "clear water", "haze road", "haze water"]}, "is a list"),
        ({"genre": ["action comedy", "drama", "action drama", "comedy horror"]}, "is a list"),
        ({"tags": ["sea sun", "sea palm", "snow"]}, "is a list"),
        ({"kind": ["cat,dog", "cat,bird", "fish"]}, "is a list"),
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
        ["A310", "Cessna 172", "Cessna 208", "Falcon 900"],
        ["golden eagle", "bald eagle", "golden retriever", "labrador retriever"],
        ["red_shirt", "blue_shirt", "red_dress", "blue_dress"],
        ["10", "50", "255"],
        ["-1", "1"],
        ["A+", "A-", "B+", "AB+"],
        ["0,5", "1,5", "1"],
        ["0.5", "1.0", "1.5"],
        ["None", "mild"],
        [str(number) for number in range(24)],
    ],
)
def test_labels_that_only_look_so(tmp_path, labels):
    assert set(samples_at(write_table(tmp_path, {"label": labels}, rows=24)).labels) == set(labels)


@pytest.mark.parametrize("cell", ["", "unlabeled"])
def test_rows_without_a_label_are_skipped(tmp_path, cell):
    table = write_table(tmp_path, {"label": ["a", "b", cell]}, rows=3)
    assert samples_at(table).skipped == samples_at(tmp_path).skipped
    [(where, why)] = samples_at(table).skipped
    assert "2.jpg" in where and why == f"the label is {cell or 'empty'}"


@pytest.mark.parametrize(
    "cell", ["NA", "#N/A", "#REF!", "null", "None", "??", "no label", "untagged", "-1", "255", "99"]
)
def test_it_asks_whether_a_placeholder_is_a_class(tmp_path, cell):
    table = write_table(tmp_path, {"label": ["0", "1", cell]})
    without, kept = offered_options(refusal(table))
    assert set(samples_at(table, **without).labels) == {"0", "1"}
    assert set(samples_at(table, **kept).labels) == {"0", "1", cell}
    assert len(listed_for_model(table, ["0", "1"])) == 8
    assert len(listed_for_model(table, ["0", "1", cell])) == 12


def test_skipping_one_label_does_not_answer_for_another(tmp_path):
    table = write_table(tmp_path, {"label": ["a", "b", "NA", "junk"]})
    without, kept = offered_options(refusal(table, skip=["junk"]))
    assert set(samples_at(table, **without).labels) == {"a", "b"}
    assert set(samples_at(table, skip=["junk"], **kept).labels) == {"a", "b", "NA"}


def test_it_asks_about_a_sentinel_among_an_arrays_labels(tmp_path):
    np.savez(tmp_path / "set.npz", x=np.zeros((6, 4, 4), "u1"), y=[0, 1, 255] * 2)
    without, kept = offered_options(refusal(tmp_path))
    assert samples_at(tmp_path, **without).labels.tolist() == [0, 1] * 2
    assert samples_at(tmp_path, **kept).labels.tolist() == [0, 1, 255] * 2


def test_only_sample_weight_weights_the_loss_unasked(tmp_path):
    table = write_table(tmp_path, {"label": "ab", "Weight": [14, 205]})
    same, weighted = offered_options(refusal(table))
    assert samples_at(table, **same).weights is None
    assert samples_at(table, **weighted).weights.tolist() == [14, 205] * 6
    table = write_table(tmp_path, {"label": "ab", "sample_weight": [1, 3], "weight_g": [14, 205]})
    assert samples_at(table).weights.tolist() == [1, 3] * 6


def test_names_of_several_words_are_kept_whole_if_the_user_says_so(tmp_path):
    cards = [f"{rank} of {suit}" for rank in range(2, 8) for suit in ("clubs", "hearts")]
    table = write_table(tmp_path, {"label": cards})
    assert offered_options(refusal(table)) == [{"multilabel": True}, {"multilabel": False}]
    assert samples_at(table, multilabel=False).labels.tolist() == cards


@pytest.mark.parametrize(
    "columns",
    [
        {"labels": ["a", "b a", "", "c b"]},
        {"labels": ["a", "b|a", "", "c | b"]},
        {"labels": ["a", "b, a", "", "c,b"]},
        {"labels": ["['a']", "['b', 'a']", "[]", "['c' 'b']"]},
        *({"labels": ["a", f"b{joiner}a", "", f"c{joiner}b"]} for joiner in ("+", "/", " and ")),
        {"label": ["a", "b", "", "c"], "label2": ["", "a", "", "b"]},
        {"class_1": ["a", "b", "", "c"], "class_2": ["", "a", "", "b"]},
        {"a": [1, 1, 0, 0], "b": [0, 1, 0, 1], "c": [0, 0, 0, 1]},
        {"file": [f"{n}.jpg" for n in (0, 1, 1, 2, 3, 3)], "label": ["a", *"ba", "", *"cb"]},
    ],
)
def test_several_labels(tmp_path, columns):
    table = write_table(tmp_path, columns, rows=max(map(len, columns.values())))
    for path in table, tmp_path:
        assert {"multilabel": True} in offered_options(refusal(path))
        samples = samples_at(path, multilabel=True)
        assert samples.classes == ("a", "b", "c") and not samples.skipped
        assert samples.labels.tolist() == [[1, 0, 0], [1, 1, 0], [0, 0, 0], [0, 1, 1]]


def test_one_hot_columns_may_have_names_that_other_columns_have(tmp_path):
    columns = {"date": [1, 0, 0], "person": [0, 1, 0], "train": [0, 0, 1], "fold": [0, 1]}
    assert set(samples_at(write_table(tmp_path, columns)).labels) == {"date", "person", "train"}


def test_data_skip_leaves_out_a_folder_that_a_table_lists(tmp_path):
    write_table(tmp_path, {"file": ["a/1.jpg", "a/2.jpg", "b/3.jpg"], "label": CLASSES}, rows=3)
    assert samples_at(tmp_path, skip=["b"]).labels.tolist() == ["ant", "bee"]


def test_a_list_with_a_separator_keeps_the_spaces_in_its_names(tmp_path):
    table = write_table(tmp_path, {"labels": ["polar bear;seal", "polar bear"]})
    assert samples_at(table, multilabel=True).classes == ("polar bear", "seal")


def test_a_tables_many_folders_are_held_out_whole(tmp_path):
    files = [f"patient{n // 2}/visit{n % 2}/1.jpg" for n in range(24)]
    table = write_table(tmp_path, {"file": files, "label": "aabb"}, rows=24)
    assert samples_at(table).groups.tolist() == [f"patient{n // 2}" for n in range(24)]
    assert samples_at(table, columns={"group": None}).groups is None


def test_a_non_breaking_space_in_a_label_is_a_space(tmp_path):
    table = write_table(tmp_path, {"label": ["big cat", "big\xa0cat", "dog"]})
    assert set(samples_at(table).labels) == {"big cat", "dog"}


def test_data_classes_names_the_numbers_in_lists_of_labels(tmp_path):
    table = write_table(tmp_path, {"labels": ["0 2", "2"]}, rows=2)
    samples = samples_at(table, multilabel=True, classes=list(CLASSES))
    assert (samples.classes, samples.labels.tolist()) == (CLASSES, [[1, 0, 1], [0, 0, 1]])


def test_splits_that_name_their_photos_alike_do_not_share_labels(tmp_path):
    touch(tmp_path, "train/{i}.jpg|test/{i}.jpg")
    table = tmp_path / "table.csv"
    table.write_text("file,label,split\n0.jpg,a,train\n1.jpg,b,train\n0.jpg,b,test\n1.jpg,a,test")
    assert samples_at(table).labels.tolist() == ["a", "b", "b", "a"]
    table.write_text(table.read_text().replace("a,train", "a|b,train"))
    assert samples_at(table, multilabel=True).labels.tolist() == [[1, 1], [0, 1], [0, 1], [1, 0]]


def test_a_photo_whose_rows_are_in_two_splits_has_the_labels_of_both(tmp_path):
    columns = {"file": ["0.jpg", "0.jpg", "1.jpg"], "label": "abb", "split": ["test", "train"]}
    samples = samples_at(write_table(tmp_path, columns, rows=3), multilabel=True)
    assert (samples.labels.tolist(), samples.splits.tolist()) == ([[1, 1], [0, 1]], [TRAIN, TEST])
