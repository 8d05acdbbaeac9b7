"""Scoring and using a model that gives an image several labels."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cudacnn
from tests import tiny

CLASSES = np.array(["blue", "green", "red"])
CONFIG = {
    "data": {"multilabel": True, "near_copies": False, "validation": 0.25},
    "network": [tiny.NETWORK[0], tiny.NETWORK[-1]],
    "augment": {"flip": True},
    "train": {"epochs": 6, "batch_size": 16},
}


def tinted(count, seed):
    """Each label brightens its own channel."""
    rng = np.random.default_rng(seed)
    marks, pixels = rng.random((count, 3)) < 0.4, rng.integers(0, 150, (count, 10, 8, 3), np.uint8)
    images = pixels + 100 * marks[:, None, None, ::-1].astype(np.uint8)
    return images, [CLASSES[row].tolist() for row in marks]


def trained(folder, *overrides):
    images, labels = tinted(240, 0)
    labels[0] = sorted({*labels[0]} ^ {"red"})  # one wrong label
    return cudacnn.train(CONFIG, *overrides, images=images, labels=labels, output=folder)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("multilabel"))


def test_predictions_list_the_labels(cli, run):
    images, labels = tinted(16, 1)
    Path("new").mkdir()
    for number, image in enumerate(images):
        Image.fromarray(image).save(f"new/{number:02}.png")
    for words in (), ("--vote",), (run, "--vote-below", 0.999):
        done = cli("predict", run, *words, "new", "--json", "--csv", "a.csv")
        assert [json.loads(line)["labels"] for line in done.stdout.splitlines()] == labels
        assert [row["labels"] for row in tiny.csv_rows("a.csv")] == [*map(";".join, labels)]
    lines = cli("predict", run, "new", "--explain", "maps").stdout.splitlines()
    assert "no label" in lines[labels.index([])]
    assert [line.count("%") for line in lines] == [*map(len, labels)]


def test_scores_and_the_report(cli, run):
    model, (images, labels) = cudacnn.load(run), tinted(40, 1)
    assert "Validation mAP" in (run / "report.html").read_text()
    printed = cli("test", run, run, "--vote", "--mode", "logits").stdout
    assert printed.count("safetensors: mAP") == 2 and "mAP" in printed.partition("voted")[2]
    right = model.test(images=images, labels=labels, vote=True)
    assert right["mean_average_precision"] == right["f1"] == right["vote"]["f1"] == 1
    labels[labels.index([])] = ["blue", "red"]
    wrong = model.test(images=images, labels=labels, csv="a.csv", report="a.html")
    assert wrong["accuracy"] == 39 / 40 and wrong["classes"]["green"]["f1"] == 1 > wrong["f1"]
    [mistake] = [row for row in tiny.csv_rows("a.csv") if row["correct"] == "0"]
    assert (mistake["label"], mistake["prediction"]) == ("blue;red", "")
    page = Path("a.html").read_text()
    assert ">blue, red<" in page and ">no label<" in page and "Confusion" not in page


def test_the_runs_report_decides_by_the_fitted_thresholds(tmp_path):
    run = trained(tmp_path, "train.epochs=1", "train.lr=0.0005")
    model = cudacnn.load(run)
    assert (model.models[0].thresholds != 0.5).any()
    f1 = model.test(split="validation")["f1"]
    assert f"Mean F1</span><b>{f1:.1%}" in (run / "report.html").read_text()


def test_a_recall_replaces_only_that_labels_threshold(run):
    model = cudacnn.load(run)
    own, decided = model.decision(None, None), model.decision({"green": 0.9}, None)
    assert (own.thresholds == decided.thresholds).tolist() == [True, False, True]


def test_cross_validation_finds_the_wrong_label_and_its_folds_vote(tmp_path):
    folder = trained(tmp_path, {"data": {"folds": 2, "validation": 0}, "train.epochs": 8})
    first = tiny.csv_rows(folder / "out_of_fold.csv")[0]
    assert first["path"] == "0" and first["label"] != first["prediction"]
    assert "mAP" in (folder / "log.txt").read_text()
    assert "Out-of-fold mAP" in (folder / "report.html").read_text()
    images, labels = tinted(16, 1)
    assert [answer.labels for answer in cudacnn.load(folder).predict(images)] == labels
