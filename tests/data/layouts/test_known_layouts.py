"""Folders with tables, as data sets are commonly published, are read without a question."""

import pytest

from tests.data.layouts.trees import (
    CLASSES,
    FOLDERS,
    NUMBERS,
    ONE_HOT,
    build,
    listed,
    listed_for_model,
    one_hot,
    samples_at,
)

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
    "ticks that repeat the folders": {
        "train": FOLDERS,
        "tables": {"info.csv": ("file,ant,bee", "ant/{i}.jpg,x,|bee/{i}.jpg,,x")},
    },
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


def test_a_missing_photo_is_not_replaced_by_the_test_photo_of_that_name(tmp_path):
    build(tmp_path, **LAYOUTS["train and test number their photos alike"])
    (tmp_path / "train/train/5.png").unlink()
    assert not [path for path in samples_at(tmp_path).paths if "test/test" in path]
