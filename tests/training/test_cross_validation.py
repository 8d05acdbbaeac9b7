import statistics
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
import pytest

import cudacnn
from cudacnn.runs.checkpoint import read_checkpoint
from tests import tiny
from tests.faults.running import stop_at


def rows_of(folder):
    return tiny.csv_rows(Path(folder, "out_of_fold.csv"))


def test_every_photo_is_predicted_unseen_and_wrong_labels_come_first(cli, tmp_path):
    photos = tiny.save_photos(tmp_path / "photos", 90, 0)
    wrong = {path.rename(photos / "b" / path.name) for path in sorted(photos.glob("a/*"))[:2]}
    config = tiny.write_config(tmp_path, train={"epochs": 8, "metric": "loss", "patience": 1})
    done = cli("train", config, "data.path=photos", "--folds", 3)
    rows = rows_of("Result/tiny")
    assert sorted(Path(row["path"]) for row in rows) == sorted(photos.glob("*/*"))
    assert {Path(row["path"]) for row in rows[:2]} == wrong
    assert all(Path(row["path"]).parent.name == row["label"] for row in rows)

    accuracies = []
    for fold in "123":
        own = [row for row in rows if row["fold"] == fold]
        model = cudacnn.load(f"Result/tiny/fold-{fold}")
        assert model.models[0].checkpoint.record.progress.epoch == 8
        answers = model.predict([row["path"] for row in own])
        assert [answer.label for answer in answers] == [row["prediction"] for row in own]
        expected = [answer.probability for answer in answers]
        assert [float(row["probability"]) for row in own] == pytest.approx(expected, abs=1e-5)
        assert model.test(photos)["seen"] == sum(row["fold"] != "test" for row in rows)
        assert model.test(split="validation")["images"] == len(own)
        accuracies.append(statistics.mean(row["label"] == row["prediction"] for row in own))
    mean, spread = statistics.mean(accuracies), statistics.stdev(accuracies)
    assert f"mean accuracy {mean:.2%}, std {spread:.2%}" in done.stdout
    [listed] = cli.json("runs")
    assert (listed["state"], listed["val_accuracy"]) == ("finished", pytest.approx(mean))

    for model in ["Result/tiny"], [config], []:
        scored = cli.json("test", *model)
        assert (len(scored["models"]), scored["seen"]) == (3, 0)
        assert scored["images"] == sum(row["fold"] == "test" for row in rows) > 0
    assert "fold-1" in cli("export", "Result/tiny", "model.onnx", status=2).stderr
    assert "name one" in cli("train", config, "train.weights=Result/tiny", status=2).stderr


def test_groups_and_near_copies_share_a_fold(cli, tmp_path):
    rng, lines = np.random.default_rng(0), ["path,label,patient"]
    for index in range(36):
        photo = cv2.resize(rng.integers(0, 256, (12, 12, 3), np.uint8), (48, 48))
        cv2.imwrite(f"{index // 2}-{index}.png", photo)
        cv2.imwrite(f"{index // 2}-{index}.jpg", cv2.resize(photo, (40, 40)))
        lines += [f"{index // 2}-{index}.png,{index % 3},p{index // 2}"]
        lines += [f"{index // 2}-{index}.jpg,{index % 3},copy{index}"]
    Path("train.csv").write_text("\n".join(lines))
    data = {"path": "train.csv", "size": 10, "test": 0}
    cli("train", tiny.write_config(tmp_path, data=data, train={"epochs": 1}), "--folds", 3)
    folds = defaultdict(list)
    for row in rows_of("Result/tiny"):
        folds[Path(row["path"]).name.split("-")[0]].append(row["fold"])
    assert sorted(folds.values()) == [[fold] * 4 for fold in "123" for _ in range(6)]
    assert "no test split" in cli("test", "Result/tiny", status=2).stderr
    refusal = cli("train", "tiny.yaml", "--folds", 19, status=2).stderr
    assert "19 folds need more than the 18 groups" in refusal


def test_its_own_validation_split_joins_the_folds_but_its_test_split_does_not(cli, tmp_path):
    config = tiny.write_config(tmp_path, train={"epochs": 1})
    with tiny.edited_arrays() as arrays:
        arrays["val_images"], arrays["val_labels"] = tiny.stripes(12, 2)
    cli("train", config, "--folds", 2)
    assert sorted(int(row["path"]) for row in rows_of("Result/tiny")) == list(range(70 + 12))
    assert cli.json("test")["images"] == 23
    assert "has finished" in cli("train", "--resume").stderr


def test_what_the_starting_weights_trained_on_is_in_no_fold(cli, tmp_path):
    config = tiny.write_config(tmp_path, train={"epochs": 1})
    cli("train", config, "--output", "first")
    cli("train", config, "train.weights=first", "--folds", 2)
    unseen = read_checkpoint(Path("first/last.safetensors")).provenance.images.validation
    assert len(rows_of("Result/tiny")) == len(unseen) == 15


def test_from_python_with_a_class_of_one_image(tmp_path):
    images, labels = tiny.stripes(40, 0)
    labels[7] = 3
    config = tiny.write_config(tmp_path, train={"epochs": 1, "class_weights": "balanced"})
    run = cudacnn.train(config, images=images, labels=labels, folds=2, output=tmp_path / "run")
    assert {int(row["path"]): int(row["label"]) for row in rows_of(run)} == dict(enumerate(labels))
    assert len(cudacnn.load(run).models) == 2


def test_it_resumes_to_the_same_result(cli, tmp_path):
    config = tiny.write_config(tmp_path, train={"epochs": 2})
    cli("train", config, "--folds", 3, "--output", "unbroken")
    stop_at(cli, 7, "train", config, "--folds", 3)
    log = Path("Result/tiny/log.txt").read_text()
    assert f"--resume {tmp_path / 'Result' / 'tiny'}\n" in log
    assert "only those folds vote" in cli("test", "Result/tiny").stderr

    before = Path("Result/tiny/config.yaml").read_text()
    for words, cause in [
        ((config, "--folds", 3, "--output", "Result/tiny"), "already holds a run"),
        ((config, "--output", "Result/tiny"), "already holds a run"),
        (("--resume", "--folds", 4), "data.folds: 3 -> 4"),
        (("--resume", "train.batch_size=4"), "within an epoch"),
        (("--resume", "Result/tiny", "--output", "copy"), "only in its own folder"),
    ]:
        assert cause in cli("train", *words, status=2).stderr
    assert Path("Result/tiny/config.yaml").read_text() == before

    cli("train", config, "--resume")
    assert rows_of("Result/tiny") == rows_of("unbroken")
    for fold in "fold-1", "fold-2", "fold-3":
        tiny.assert_identical(Path("Result/tiny", fold), Path("unbroken", fold))
    cli("train", "--resume", "Result/tiny", "train.epochs=3")
    assert [row["epoch"] for row in cudacnn.load("Result/tiny").history] == [1, 2, 3] * 3


def test_later_folds_are_not_drawn_from_changed_data(cli, tmp_path):
    tiny.save_photos(tmp_path / "photos", 60, 0)
    config = tiny.write_config(tmp_path, data={"path": "photos"})
    stop_at(cli, 2, "train", config, "--folds", 2)
    cli("test", "--csv", "tested.csv")
    Path(Path("tested.csv").read_text().splitlines()[1].split(",")[0]).unlink()
    assert "folds would overlap" in cli("train", "--resume", status=2).stderr


@pytest.mark.parametrize("words, cause", [
    ("train --folds 1", "greater than or equal to 2"),
    ("train --folds 2 train.patience=2", "each keeps its last epoch"),
    ("train --folds 2 train.metric=f1", "each keeps its last epoch"),
    ("train --folds 2 data.validation=0.3", "take turns as the validation split"),
    ("train --folds 2 data.fold=3", "from 1 to 2"),
    ("train --folds 71", "more than the 70 images"),
    ("sweep data.folds=2", "one fold at a time"),
])  # fmt: skip
def test_what_cannot_work_is_refused_before_anything_is_written(cli, tmp_path, words, cause):
    command, *rest = words.split()
    assert cause in cli(command, tiny.write_config(tmp_path), *rest, status=2).stderr
    assert not Path("Result").exists()
