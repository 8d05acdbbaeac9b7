import os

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
    touch,
)


def in_splits(train, test, validation=None, below="{c}/{i}.jpg", **rest):
    folders = {"train": train, "test": test, "validation": validation}
    return {split: f"{name}/{below}" for split, name in folders.items() if name} | rest


FLAT = "{c}/{i}.jpg"
LAYOUTS = {
    "wrappers": {"train": "archive/Animals v2/{c}/{i}.jpg"},
    "wrapper named for its task": {"train": "disease_prediction/" + FLAT},
    "wrapper named as a split": in_splits("test_data/train", "test_data/test"),
    "named splits": in_splits("training_set", "test_set", unused="single_prediction/{n}.jpg"),
    "capitals": in_splits("TrainData", "TESTSET", "Validation Images"),
    "numbered splits": in_splits("1_train", "3_test", "2_val"),
    "food-11": in_splits("training", "evaluation", "validation"),
    "trainval": in_splits("trainval", "holdout"),
    "intel scenes": in_splits(
        "seg_train/seg_train", "seg_test/seg_test", unused="seg_pred/seg_pred/{n}.jpg"
    ),
    "one split doubled": in_splits("train/train", "test"),
    "validation inside train": in_splits("train/train", "test", "train/val"),
    "new plant diseases": in_splits(
        "set/set/train", None, "set/set/valid", unused="test/test/{n}.jpg"
    ),
    "fruits-360": in_splits(
        "fruits-360/Training",
        "fruits-360/Test",
        unused="fruits-360/test-multiple_fruits/{n}.jpg|fruits-360/papers/{n}.png",
    ),
    "split within class": {"train": "{c}/train/{i}.jpg", "test": "{c}/test/{i}.jpg"},
    "long split names within class": {
        "train": "{c}/seg_train/{i}.jpg",
        "test": "{c}/seg_test/{i}.jpg",
    },
    "split named with class": {"train": "{c}/{c}_train/{i}.jpg", "test": "{c}/{c}_test/{i}.jpg"},
    "class and split in one name": {"train": "{c}_train/{i}.jpg", "test": "{c}_test/{i}.jpg"},
    "test beside the classes": {"train": FLAT, "test": "test/{c}/{i}.jpg"},
    "test beside the data": {"train": "data/{c}/{i}.jpg", "test": "test/{c}/{i}.jpg"},
    "loose test photos": {"train": FLAT, "unused": "test/{n}.jpg"},
    "loose test photos, wrapped": {"train": "train/" + FLAT, "unused": "test/unknown/{n}.jpg"},
    "unlabelled": {"train": FLAT, "unused": "unlabeled/{n}.jpg|cover.jpg"},
    "numbered class and split in one name": {
        "train": "{c}_train/{i}.jpg",
        "test": "{c}_test/{i}.jpg",
        "classes": ("Normal", "Type_1", "Type_2"),
    },
    "a test folder for each class": {"train": FLAT, "test": "{c}_test/{i}.jpg"},
    "stanford dogs": {"train": "images/Images/" + FLAT, "unused": "annotations/Annotation/{c}/{i}"},
    "numbered folds": {"train": "fold_0/{c}/{i}.jpg|fold_1/{c}/{i}.jpg|fold_2/{c}/{i}.jpg"},
    "folds inside train": {
        "train": "train/fold1/{c}/{i}.jpg|train/fold2/{c}/{i}.jpg",
        "test": "test/{c}/{i}.jpg",
    },
    "covid radiography": {"train": "set/{c}/images/{i}.png", "unused": "set/{c}/masks/{i}.png"},
    "masks beside their photos": {
        "train": "{c}/{c} ({i}).png",
        "unused": "{c}/{c} ({i})_mask.png|{c}/{c} ({i})_mask_1.png|{c}/{c} ({i})_gt.bmp",
    },
    # Ordinary sets, which the rules above must leave alone.
    "vehicles": {"train": FLAT, "classes": ("bus", "car", "train")},
    "bus and train": {"train": FLAT, "classes": ("bus", "train")},
    "vehicles in splits": in_splits("train", "test", classes=("bus", "car", "train")),
    "vehicles with splits inside": {
        "train": "{c}/train/{i}.jpg",
        "test": "{c}/test/{i}.jpg",
        "classes": ("bus", "car", "train"),
    },
    "vehicles with images": {"train": "{c}/images/{i}.jpg", "classes": ("bus", "car", "train")},
    "split words in classes": {"train": FLAT, "classes": ("bullet_train", "test_tube", "valid")},
    "unsorted waste": {"train": FLAT, "classes": ("glass", "paper", "unsorted_waste")},
    "valid and invalid": {"train": FLAT, "classes": ("expired", "invalid", "valid")},
    "test and control": in_splits("train", "test", classes=("control", "test", "x")),
    "face masks": {"train": FLAT, "classes": ("mask", "no_mask"), "unused": "test/{n}.jpg"},
    "face masks with splits inside": {
        "train": "{c}/train/{i}.jpg",
        "test": "{c}/test/{i}.jpg",
        "classes": ("bare", "mask"),
    },
    "face and face mask": {"train": FLAT, "classes": ("face", "face_mask")},
    "photos as a class": {"train": FLAT, "classes": ("drawings", "photos")},
    "wrestling": {"train": FLAT, "classes": ("guard", "mount", "submission")},
    "words that once named other folders": {
        "train": FLAT,
        "classes": ("backup", "labels", "results", "samples", "truth"),
    },
    "many patients in each class": {"train": "{c}/{c}{i}/1.jpg|{c}/{c}{i}/2.jpg|{c}/{c}x/{i}.jpg"},
    "digits": {"train": FLAT, "classes": ("0", "1", "2")},
    "years": in_splits("train", "test", classes=("1990", "2000"), unused="misc/{n}.jpg"),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(tmp_path, name):
    right = build(tmp_path, **LAYOUTS[name])
    assert listed(tmp_path) == right
    assert listed_for_model(tmp_path, LAYOUTS[name].get("classes", CLASSES)) == right


AMBIGUOUS = {
    "source, then class": {"train": "shop/images/{c}/{i}.jpg|studio/images/{c}/{i}.jpg"},
    "class, then source": {"train": "{c}/indoor/{i}.jpg|{c}/outdoor/{i}.jpg"},
    "sources inside splits": {
        "train": "train/shop/{c}/{i}.jpg|train/web/{c}/{i}.jpg",
        "test": "test/shop/{c}/{i}.jpg",
    },
    "splits inside sources": {
        "train": "shop/train/{c}/{i}.jpg|web/train/{c}/{i}.jpg",
        "test": "shop/test/{c}/{i}.jpg|web/test/{c}/{i}.jpg",
    },
    "classes named as sources": {
        "train": "bank/{c}/{i}.jpg|post/{c}/{i}.jpg",
        "classes": ("forged", "original"),
    },
    "plant village": {
        "train": "set/color/{c}/{i}.jpg",
        "unused": "set/grayscale/{c}/{i}.jpg|set/segmented/{c}/{i}_final_masked.jpg",
    },
    "folds with their own splits": in_splits(
        "fold1/train", "fold1/test", unused="fold2/train/{c}/{i}.jpg|fold2/test/{c}/{i}.jpg"
    ),
    "patient, then class": {"train": "8863/{c}/{i}.png|8864/{c}/{i}.png|9022/{c}/{i}.png"},
    "images beside other photos": {"train": "images/" + FLAT, "unused": "logos/{n}.jpg"},
    "train beside other photos": {"train": "train/" + FLAT, "unused": "a/{n}.jpg|b/{n}.jpg"},
    "dogs vs cats": {"train": "train/train/{c}.{i}.jpg", "unused": "test1/test1/{n}.jpg"},
    "oxford pets": {
        "train": "images/{c}_{i}.jpg",
        "unused": "annotations/trimaps/{c}_{i}.png",
        "classes": ("Abyssinian", "great_pyrenees"),
    },
    "one of two classes named as unlabelled": {"train": FLAT, "classes": ("sorted", "unsorted")},
    "spanish": in_splits("datos/entrenamiento", "datos/prueba", "datos/validación"),
    "chinese": {"train": "训练集/{c}/{i}.jpg|训练集/{c}/{i}.png", "test": "测试集/" + FLAT},
    "splits whose accents are stored apart, as on macOS": {
        "train": "entrenamiento/{c}/{i}.jpg|entrenamiento/{c}/{i}.png",
        "test": "evaluacio\u0301n/" + FLAT,
    },
    "such a folder beside the splits": in_splits("train", "test", unused="donne\u0301es/" + FLAT),
    "a name that ends in a space": in_splits("train", "test", unused="more /" + FLAT),
    "augmented copy of train": in_splits("train", "test", unused="train_augmented/{c}/{i}.jpg"),
    "a competition's photos": {"train": FLAT, "unused": "kaggle_test/{n}.jpg|test/{n}.jpg"},
    "test images of a named set": {"train": FLAT, "unused": "insects test images/{n}.jpg"},
    "all the photos again": {"train": "{c}/{n}.jpg", "unused": "all/{n}.jpg|thumbnails/{n}.png"},
    "photos to do": {"train": FLAT, "unused": "to_be_labeled/{n}.jpg|inference/{n}.jpg"},
    "the test split shows the level": {
        "train": "train/{c}/indoor/{i}.jpg|train/{c}/outdoor/{i}.jpg",
        "test": "test/" + FLAT,
    },
    "samples beside the set": {"train": "dataset/" + FLAT, "unused": "samples/{n}.jpg"},
    "masks that mirror the classes": {"train": "color/" + FLAT, "unused": "segmented/" + FLAT},
    "masks inside each class": {"train": FLAT, "unused": "{c}/masks/{i}.png"},
    "masks beside the classes": {"train": "{c}/{n}.jpg", "unused": "masks/{n}.png"},
    "ground truth": {"train": "{c}/scans/{i}.png", "unused": "{c}/ground_truth/{i}.png"},
    "a mask folder for each class": {"train": FLAT, "unused": "{c}_masks/{i}.png"},
    "vehicles with kinds": {
        "train": "{c}/old {c}/{i}.jpg|{c}/fast {c}/{i}.jpg",
        "classes": ("bus", "car", "train"),
    },
    "kinds of test": {"train": FLAT, "classes": ("blood_test", "swab", "test_strip", "x-ray")},
    "classes that end in images": {
        "train": FLAT,
        "classes": ("blood_test_images", "blurry_images", "dark_images", "valid_images"),
    },
    "masks as goods": {"train": FLAT, "classes": ("gloves", "hats", "masks")},
    "batches in each class": {"train": "{c}/batch1/{i}.jpg|{c}/batch2/{i}.jpg"},
    "patients in each class": {"train": "{c}/patient_1/{i}.jpg|{c}/patient_2/{i}.jpg"},
    "kinds in each class": {"train": "{c}/big {c}/{i}.jpg|{c}/small {c}/{i}.jpg"},
    "unzipped into itself": {"train": "flowers/" + FLAT, "unused": "flowers/flowers/" + FLAT},
    "chest x-ray": in_splits(
        "chest_xray/train",
        "chest_xray/test",
        "chest_xray/val",
        unused="chest_xray/chest_xray/train/{c}/{i}.jpg|chest_xray/__MACOSX/train/{c}/{i}.jpg",
    ),
    "a few photos put aside in each class": {
        "train": "{c}/{i}.jpg|{c}/{i}a.jpg|{c}/{i}b.jpg|{c}/blurry/{i}.jpg|{c}/dark/{i}.jpg"
    },
    "patients with one class each": {"train": "patient{n}/{c}/1.jpg|patient{n}/{c}/2.jpg"},
    "tests of some of the classes": {
        "train": FLAT,
        "classes": ("blood", "blood_test", "scan", "urine", "urine_test"),
    },
    "evaluation": {"train": FLAT, "classes": ("evaluation", "invoice", "letter")},
    "cvat": {"train": FLAT, "unused": "no_label/{n}.jpg"},
    "placeholders in splits": in_splits("train", "test", unused="train/Not Labeled/{n}.jpg"),
    "more photos beside the splits": {
        "train": "training_set/{c}/{i}.jpg|extra/{c}/{i}.jpg",
        "test": "test/{c}/{i}.jpg",
    },
    "classes named as parts": {"train": FLAT, "classes": ("part1", "part2")},
}


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_a_refusal_offers_the_key_that_gives_the_right_reading(tmp_path, name):
    right = build(tmp_path, **AMBIGUOUS[name])
    assert offered_options(refusal(tmp_path))
    assert right in answers(tmp_path)


@pytest.mark.parametrize(
    "name", ["source, then class", "class, then source", "sources inside splits", "dogs vs cats"]
)
def test_a_models_classes_settle_the_doubt(tmp_path, name):
    right = build(tmp_path, **AMBIGUOUS[name])
    assert listed_for_model(tmp_path) == right


def test_a_refusal_shows_the_classes_of_each_reading(tmp_path):
    build(tmp_path, **AMBIGUOUS["source, then class"])
    message = refusal(tmp_path)
    assert "data.layout=CLASS gives 24 photos in 2 classes: shop, studio" in message
    assert "data.layout=ANY/images/CLASS gives 24 photos in 3 classes: ant, bee, cow" in message


def test_unlike_split_names_over_loose_photos_are_not_classes(tmp_path):
    build(tmp_path, train="dogs_train/{n}.jpg|kaggle_test/{n}.jpg")
    assert "kaggle_test may be a class, or" in refusal(tmp_path)


def test_patient_folders_become_groups(tmp_path):
    build(tmp_path, **AMBIGUOUS["patient, then class"])
    assert {"layout": "GROUP/CLASS"} in offered_options(refusal(tmp_path))
    assert set(samples_at(tmp_path, layout="GROUP/CLASS").groups) == {"8863", "8864", "9022"}


def test_subfolders_are_held_out_whole_without_asking(tmp_path):
    build(tmp_path, **LAYOUTS["many patients in each class"])
    samples = samples_at(tmp_path)
    assert len(set(samples.groups)) == 15 and "kept in one split" in samples.notes[-1]
    assert samples_at(tmp_path, layout="CLASS").groups is None


def test_it_asks_which_level_of_subfolders_is_the_patient(tmp_path):
    touch(tmp_path, "{c}/kind {k}/case{n}/40X/1.png|{c}/other {k}/case{n}x/100X/1.png")
    assert {"layout": "CLASS/ANY/GROUP"} in offered_options(refusal(tmp_path))
    assert len(set(samples_at(tmp_path, layout="CLASS/ANY/GROUP").groups)) == 24


@pytest.mark.parametrize(
    ("layout", "message"),
    [("SPLIT", "one CLASS"), ("NHWC", "one CLASS"), ("absent/CLASS", "no photo in")],
)
def test_wrong_patterns(tmp_path, layout, message):
    build(tmp_path, train=FLAT)
    assert message in refusal(tmp_path, layout=layout)


@pytest.mark.parametrize("odd", ["test", "unsorted", "kaggle_test", "masks"])
def test_a_models_class_is_scored_whatever_its_name(tmp_path, odd):
    classes = ("ant", "photos", odd)
    right = build(tmp_path, classes, train=FLAT)
    assert listed_for_model(tmp_path, classes) == right


def test_plain_infers_nothing(tmp_path):
    build(tmp_path, **LAYOUTS["named splits"])
    labels = samples_at(tmp_path, layout="plain").labels
    assert set(labels) == {"training_set", "test_set", "single_prediction"}


def test_photos_keep_the_order_of_their_names(tmp_path):
    """A run's fingerprint depends on it."""
    touch(tmp_path, "a/1.jpg|a/2/x.jpg|a/2.jpg|a/3.jpg|a b/1.jpg")
    found = [os.path.relpath(path, tmp_path) for path in samples_at(tmp_path, layout="CLASS").paths]
    assert found == ["a/1.jpg", "a/2/x.jpg", "a/2.jpg", "a/3.jpg", "a b/1.jpg"]


def test_unreadable_folders_and_looping_links_do_not_refuse_the_set(tmp_path, monkeypatch):
    right = build(tmp_path, train=FLAT)
    for name in "lost+found", "private":
        (tmp_path / name).mkdir()
    for link, target in {"self": "self", "ant/self": "self", "ant/up": "..", "here": "."}.items():
        (tmp_path / link).symlink_to(target)
    scandir = os.scandir

    def as_another_user(path):  # the tests may run as root, who can read anything
        if str(path).endswith(("lost+found", "private")):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", as_another_user)
    assert listed(tmp_path) == right
    assert samples_at(tmp_path).findings == [f"Left out {tmp_path}/private: Permission denied"]
