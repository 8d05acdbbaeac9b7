import zipfile

import pytest

from tests.data.layouts.trees import (
    CLASSES,
    answers,
    build,
    listed,
    listed_for_model,
    offered_options,
    refusal,
    samples_at,
)

FOLDERS, NUMBERS = "{c}/{i}.jpg", ("0", "1", "2")
ONE_HOT = {"ant": "1,0,0", "bee": "0,1,0", "cow": "0,0,1"}


def one_hot(root, name, header, path, ones=ONE_HOT):
    rows = [f"{path.format(n=n)},{ones[CLASSES[n // 4]]}" for n in range(12)]
    (root / name).write_text("\n".join([header, *rows]))


LAYOUTS = {
    "aptos": {
        "train": "train_images/a{n}.png",
        "unused": "test_images/b{n}.png",
        "tables": {
            "train.csv": ("id_code,diagnosis", "a{n},{c}"),
            "test.csv": ("id_code", "b{n}"),
            "sample_submission.csv": ("id_code,diagnosis", "b{n},ant"),
        },
    },
    "train and test number their photos alike": {
        "train": "train/train/{n}.png",
        "unused": "test/test/{n}.png",
        "tables": {
            "trainLabels.csv": ("id,label", "{n},{c}"),
            "sampleSubmission.csv": ("id,label", "{n},ant"),
        },
    },
    "and both are labelled": {
        "train": "train/{n}.png",
        "test": "test/{n}.png",
        "tables": {
            "Training_set.csv": ("filename,label", "{n}.png,{c}"),
            "Testing_set.csv": ("filename,label", "{n}.png,{c}"),
        },
    },
    "validation rows among the training photos": {
        "train": "train/a{n}.png",
        "validation": "train/b{n}.png",
        "tables": {"train.csv": ("", "a{n}.png,{c}"), "val.csv": ("", "b{n}.png,{c}")},
    },
    "ham10000": {
        "train": "HAM10000_images_part_1/ISIC_{n}.jpg|HAM10000_images_part_2/ISIC_9{n}0.jpg",
        "unused": "HAM10000_segmentations/ISIC_{n}_segmentation.png",
        "tables": {
            "HAM10000_metadata.csv": (
                "lesion_id,image_id,dx,dx_type,age,sex",
                "HAM_{n},ISIC_{n},{c},histo,{n}5.0,male|HAM_{n},ISIC_9{n}0,{c},histo,,female",
            ),
            "hmnist_8_8_L.csv": ("pixel0000,pixel0001,label", "{n},{i},{k}"),
        },
    },
    "lost leading zeros": {
        "train": "images/000{n}.jpg",
        "tables": {"labels.csv": ("id;class", "{n};{c}")},
    },
    "paths from another machine": {
        "train": "train/{c}/{i}.jpg",
        "test": "test/{c}/{i}.jpg",
        "tables": {
            "all.csv": ("file,label", "/in/x/train/{c}/{i}.jpg,{c}|C:\\x\\test\\{c}\\{i}.jpg,{c}")
        },
    },
    "splits in the paths": {
        "train": "train/{n}.jpg",
        "validation": "valid/{n}.jpg",
        "tables": {"labels.csv": ("path,label", "train/{n}.jpg,{c}|valid/{n}.jpg,{c}")},
    },
    "table wins over folders": {
        "train": "north/{n}.jpg|south/{n}.jpg",
        "unused": "south/spare{n}.jpg",
        "tables": {"survey.csv": ("path,species", "north/{n}.jpg,{c}|south/{n}.jpg,{c}")},
    },
    "a column repeats the folders": {
        "train": "north/{n}.jpg|south/{n}.jpg",
        "tables": {
            "t.csv": ("path,site,species", "north/{n}.jpg,north,{c}|south/{n}.jpg,south,{c}")
        },
    },
    "a table in each source's folder": {
        "train": "north/{n}.jpg|south/{n}.jpg",
        "tables": {
            f"{site}/labels.csv": ("file,label", "{n}.jpg,{c}") for site in ("north", "south")
        },
    },
    "a list in each source's folder": {
        "train": "north/a{n}.jpg|south/b{n}.jpg",
        "tables": {
            "north/labels.txt": ("", "a{n}.jpg {c}"),
            "south/labels.txt": ("", "b{n}.jpg {c}"),
        },
    },
    "another suffix": {
        "train": "north/a{n}.jpg|south/b{n}.jpg",
        "tables": {"info.dat": ("file,label", "a{n}.jpg,{c}|b{n}.jpg,{c}")},
    },
    "a backup of the table": {
        "train": "{n}.jpg",
        "tables": {"t.csv": ("file,label", "{n}.jpg,{c}"), "t.csv~": ("file,label", "{n}.jpg,x")},
    },
    "boxes beside each photo": {
        "train": FOLDERS,
        "tables": {f"ant/{i}.txt": ("", "{i} 0.5 0.{k} 0.1 0.1") for i in range(4)},
    },
    "a list with a header": {
        "train": "a{n}.jpg",
        "test": "b{n}.jpg",
        "tables": {"t.txt": ("image label split", "a{n}.jpg {c} train|b{n}.jpg {c} test")},
    },
    "numbers under another heading": {
        "train": "train/10{n}.jpg",
        "unused": "test/{n}.jpg",
        "tables": {
            "train.csv": ("GalaxyID,kind,fold", "10{n},{c},{i}"),
            "test.csv": ("GalaxyID,label", "{n},"),
        },
    },
    "blank splits": {
        "train": "a{n}.jpg|b{n}.jpg",
        "test": "c{n}.jpg",
        "tables": {
            "t.csv": ("path,label,set", "a{n}.jpg,{c},train|b{n}.jpg,{c},|c{n}.jpg,{c},test")
        },
    },
    "paths that go up": {
        "train": "images/{c}/a{i}.jpg",
        "test": "images/{c}/b{i}.jpg",
        "tables": {"lists/test.txt": ("", "../images/{c}/b{i}.jpg")},
    },
    "table in its own folder": {
        "train": "set/images/x{n}.jpg",
        "tables": {"set/annotations/all.tsv": ("image\tclass\tnotes", "x{n}.jpg\t{c}\tok")},
    },
    "hugging face": {
        "train": "train/{n}.png",
        "test": "test/{n}.png",
        "tables": {
            "train/metadata.csv": ("file_name,label", "{n}.png,{c}"),
            "test/metadata.jsonl": ("", '{{"file_name": "{n}.png", "label": "{c}"}}'),
        },
    },
    "tiny imagenet": {
        "train": "train/{c}/images/{c}_{i}.JPEG",
        "validation": "val/images/val_{n}.JPEG",
        "unused": "test/images/test_{n}.JPEG",
        "tables": {
            "val/val_annotations.txt": ("", "val_{n}.JPEG\t{c}\t0\t1\t{n}\t62"),
            "train/ant/ant_boxes.txt": ("", "ant_{i}.JPEG\t0\t1\t{n}\t62"),
            "words.txt": ("", "{c}\tan animal"),
        },
    },
    "food-101": {
        "train": "food/images/{c}/1{i}.jpg",
        "test": "food/images/{c}/2{i}.jpg",
        "tables": {
            "food/meta/train.txt": ("", "{c}/1{i}"),
            "food/meta/test.txt": ("", "{c}/2{i}"),
            "food/meta/classes.txt": ("", "{c}"),
        },
    },
    "only a list of test photos": {
        "train": "{c}/a{i}.jpg",
        "test": "{c}/b{i}.jpg",
        "tables": {"test.txt": ("", "{c}/b{i}.jpg")},
    },
    "names that end in numbers": {
        "train": "{n}.jpg",
        "classes": ("A310", "Cessna 172", "Cessna 208"),
        "tables": {"train.txt": ("", "{n}.jpg {c}")},
    },
    "a table that lists most of the photos in class folders": {
        "train": "{c}/a{i}.jpg|{c}/b{i}.jpg|{c}/c{i}.jpg",
        "tables": {"t.csv": ("path,label", "{c}/a{i}.jpg,{c}|{c}/b{i}.jpg,{c}")},
    },
    "gtsrb": {
        "train": "Train/{c}/{n}.png",
        "test": "Test/{n}.png",
        "unused": "Meta/{k}.png",
        "classes": NUMBERS,
        "tables": {
            "Train.csv": ("Width,Height,Roi.X1,ClassId,Path", "27,26,5,{k},Train/{c}/{n}.png"),
            "Test.csv": ("Width,Height,Roi.X1,ClassId,Path", "27,26,5,{k},Test/{n}.png"),
            "Meta.csv": ("Path,ClassId,ShapeId", "Meta/{k}.png,{k},1"),
        },
    },
    "gtsrb as published": {
        "train": "Final_Training/Images/{c}/{i}.ppm",
        "test": "Final_Test/Images/t{n}.ppm",
        "classes": ("00000", "00001", "00002"),
        "tables": {"GT-final_test.csv": ("Filename;Width;ClassId", "t{n}.ppm;53;{k}")},
    },
    "numbers that stand for the folders": {
        "train": "{c}/a{i}.jpg",
        "validation": "{c}/b{i}.jpg",
        "tables": {"train.txt": ("", "{c}/a{i}.jpg {k}"), "val.txt": ("", "{c}/b{i}.jpg {k}")},
    },
    "spaces in paths and labels": {
        "train": "my photos/no {n}.png",
        "classes": ("polar bear", "bear"),
        "tables": {"list.txt": ("# file label", "my photos/no {n}.png {c}")},
    },
    # Tables that must leave the class folders alone.
    "credits": {
        "train": FOLDERS,
        "tables": {"LICENSE.txt": ("", "{c}/{i}.jpg CC-BY by author{n}")},
    },
    "checksums": {"train": FOLDERS, "tables": {"sums.csv": ("file,md5", "{c}/{i}.jpg,a{n}")}},
    "a list of checksums": {"train": FOLDERS, "tables": {"MD5SUMS": ("", "f{n}  {c}/{i}.jpg")}},
    "sizes": {"train": FOLDERS, "tables": {"info.csv": ("file,w,h", "{c}/{i}.jpg,{n},32")}},
    "names": {"train": "{c}/{n}.jpg", "tables": {"classes.csv": ("id,name", "{k},{c}s")}},
    "folds": {
        "train": FOLDERS,
        "classes": ("0", "1", "2", "3"),
        "tables": {"train.csv": ("file,fold", "{c}/{i}.jpg,{i}")},
    },
    "history": {"train": "{c}/{n}.jpg", "tables": {"log.csv": ("epoch,loss", "{n},0.{n}")}},
    "predictions": {
        "train": FOLDERS,
        "tables": {"out.csv": ("path,label,probability", "{c}/{i}.jpg,ant,0.5")},
    },
    "a list with its labels first": {
        "train": "north/a{n}.jpg|far south/b{n}.jpg",
        "tables": {"labels.txt": ("", "{c} north/a{n}.jpg|{c} far south/b{n}.jpg")},
        "classes": ("brown bear", "polar bear", "wolf"),
    },
    "a bare list of paths with spaces": {
        "train": "{c}/my photo {i}.jpg",
        "test": "{c}/photo {i}.jpg",
        "tables": {
            "train.lst": ("", "{c}/my photo {i}.jpg"),
            "test.lst": ("", "{c}/photo {i}.jpg"),
        },
    },
    "the names of the classes": {
        "train": FOLDERS,
        "tables": {"labels.csv": ("id,label", "c{k},{c}")},
    },
    "a table from before the photos were renamed": {
        "train": FOLDERS,
        "tables": {"train.csv": ("image_id,label", "old{n},{c}")},
    },
    "a run in the folder": {
        "train": FOLDERS,
        "tables": {"Result/net/skipped.csv": ("path,reason", "{c}/{i}.jpg,damaged {k}")},
    },
    "a short list": {"train": FOLDERS, "tables": {"hard.csv": ("path,label", "ant/0.jpg,ant")}},
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(tmp_path, name):
    right = build(tmp_path, **LAYOUTS[name])
    assert sorted(set(listed(tmp_path))) == right
    classes = LAYOUTS[name].get("classes", CLASSES)
    assert sorted(set(listed_for_model(tmp_path, classes))) == right


def test_roboflow(tmp_path):
    splits = {"train": "train/{n}.jpg", "validation": "valid/{n}.jpg", "test": "test/{n}.jpg"}
    right = build(tmp_path, **splits)
    for folder in "train", "valid", "test":
        one_hot(tmp_path, f"{folder}/_classes.csv", "filename, ant, bee, cow", "{n}.jpg")
    assert listed(tmp_path) == right


def test_isic_joins_its_ground_truth_with_its_metadata(tmp_path):
    metadata = {"ISIC_Training_Metadata.csv": ("image,age,lesion_id,sex", "ISIC_{n},55,L{i},male")}
    right = build(tmp_path, train="ISIC_Training_Input/ISIC_{n}.jpg", tables=metadata)
    floats = {name: row.replace(",", ".0,") + ".0,0.0" for name, row in ONE_HOT.items()}
    one_hot(tmp_path, "ISIC_Training_GroundTruth.csv", "image,ant,bee,cow,UNK", "ISIC_{n}", floats)
    assert listed(tmp_path) == right
    assert samples_at(tmp_path).groups.tolist() == ["L0", "L1", "L2", "L3"] * 3


def test_a_table_of_patients_groups_the_class_folders(tmp_path):
    tables = {"info.csv": ("file,Patient ID", "{c}/{i}.jpg,P{i}")}
    right = build(tmp_path, train=FOLDERS, tables=tables)
    assert listed(tmp_path) == right
    assert samples_at(tmp_path).groups.tolist() == ["P0", "P1", "P2", "P3"] * 3


def test_a_missing_photo_is_not_replaced_by_the_test_photo_of_that_name(tmp_path):
    build(tmp_path, **LAYOUTS["train and test number their photos alike"])
    (tmp_path / "train/train/5.png").unlink()
    assert not [path for path in samples_at(tmp_path).paths if "test/test" in path]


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


def test_labels_in_another_format_are_named(tmp_path):
    build(tmp_path, train="jpg/image_{n}.jpg", unused="imagelabels.mat")
    assert "imagelabels.mat cannot be read" in refusal(tmp_path)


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


def test_a_lists_names_may_end_in_a_splits_word(tmp_path):
    names = ("blood test", "steam train")
    right = build(tmp_path, names, train="{n}.jpg", tables={"all.txt": ("", "{n}.jpg {c}")})
    assert right in answers(tmp_path)


def test_keys_for_tables_are_refused_without_one(tmp_path):
    build(tmp_path, train=FOLDERS)
    assert "need a table" in refusal(tmp_path, columns={"group": "patient"})
