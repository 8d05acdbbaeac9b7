"""`train.teacher`: a student learns from a model's answers."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from msgspec.structs import replace

import cudacnn
from cudacnn.data.synthetic import noise
from cudacnn.training import distillation
from tests import tiny
from tests.faults.running import assert_same_run, stop_at

STUDENT = "data.path=few", "data.validation=0", "data.test=0", "train.teacher=teacher"


@pytest.fixture
def config(cli, tmp_path):
    """With a trained teacher, three labelled photos, and unlabelled ones."""
    config = tiny.write_config(tmp_path, train={"epochs": 6, "batch_size": 8})
    for name, count, seed in ("many", 90, 0), ("few", 3, 1), ("loose", 90, 2), ("held", 30, 3):
        tiny.save_photos(tmp_path / name, count, seed)
    cli("train", config, "data.path=many", "--output", "teacher")
    return config


def accuracy(cli, run):
    return cli.json("test", run, "--data", "held")["accuracy"]


def test_unlabelled_photos_teach_what_the_labels_do_not(cli, config):
    shutil.rmtree("few")
    tiny.save_photos(Path("few"), 3, 1, names=("b", "c", "a"))  # every label is wrong
    cli("train", config, *STUDENT, "data.unlabelled=loose", "--output", "student")
    assert accuracy(cli, "student") == 1
    for folder, seen in ("loose", 90), ("many", 81):  # by the student, and by its teacher
        assert f"{seen} of these 90 images" in cli("test", "student", "--data", folder).stderr


def test_the_answers_are_the_teachers_at_its_own_size_and_in_the_students_order(cli, config):
    cli("train", config, "data.classes=[c, a, b]", "--output", "shuffled")
    keys = "train.teacher=shuffled", "data.size=8", "train.epochs=1"
    cli("train", config, *STUDENT, *keys, "--output", "student")
    classes = cudacnn.load("student").classes
    expected = [
        [p.probabilities[c] for c in classes] for p in cudacnn.load("shuffled").predict("few")
    ]
    found = tiny.tensors("student")[distillation.ANSWERS]
    np.testing.assert_allclose(sorted(found.tolist()), sorted(expected), atol=1e-5)


def test_a_student_resumes_without_its_teacher(cli, config):
    words = "train", config, *STUDENT, "data.unlabelled=loose"
    cli(*words, "--output", "unbroken")
    stop_at(cli, 15, *words, "--output", "run")
    shutil.rmtree("teacher")
    shutil.copytree("run", "other")
    cli("train", "--resume", "run")
    assert_same_run("run", "unbroken")
    next(Path("loose").glob("*/*")).unlink()
    assert "unlabelled split" in cli("train", "--resume", "other", status=2).stderr


def test_each_fold_may_leave_out_other_unlabelled_copies(cli, config):
    rng = np.random.default_rng(0)
    for index in range(12):
        photo = cv2.resize(rng.integers(0, 256, (12, 12, 3), np.uint8), (48, 48))
        cv2.imwrite(f"few/{'abc'[index % 3]}/{index}.png", photo)
        cv2.imwrite(f"loose/{index}.jpg", cv2.resize(photo, (40, 40)))
    keys = "data.unlabelled=loose", "data.size=10", "train.epochs=1"
    said = cli("train", config, *STUDENT, *keys, "--folds", 2).stderr
    assert "unlabelled copies of held-out images" in said
    assert len(tiny.csv_rows("Result/tiny/out_of_fold.csv")) == 3 + 12


def test_arrays_are_distilled_too(cli, config):
    cli("train", config, "--output", "arrays")
    cli("train", config, "train.teacher=arrays", "train.seed=1", "--output", "student")
    assert cli.json("test", "student")["accuracy"] == 1


def test_an_export_teaches_as_its_run_does(cli, config):
    cli("export", "teacher", "teacher.onnx")
    words = "train", config, *STUDENT, "data.unlabelled=loose", "train.epochs=1"
    cli(*words, "--output", "of-run")
    cli(*words, "train.teacher=teacher.onnx", "--output", "of-export")
    tiny.assert_close("of-export", "of-run", 1e-4)
    assert "81 of these 90 images" in cli("test", "of-export", "--data", "many").stderr
    shutil.rmtree("teacher")
    assert cli(*words, "train.teacher=teacher.onnx").stderr.count("is gone") == 1


@pytest.mark.parametrize("command", ["train", "check"])
def test_a_teacher_that_answers_another_question_is_refused(cli, config, command):
    refusal = cli(command, config, *STUDENT, "data.multilabel=true", status=2).stderr
    assert "differs from this run in data.multilabel" in refusal
    Path("few/a").rename("few/ant")
    assert "only the teacher has `a`" in cli(command, config, *STUDENT, status=2).stderr


def test_a_label_is_half_of_its_target_and_the_rest_is_the_softened_answer():
    dataset = noise(2, 4, 1, 2)
    train = replace(dataset.train.select(np.array([0])), labels=np.array([1]))
    dataset = replace(dataset, train=train, unlabelled=dataset.train.select(np.array([1])))
    distilled = distillation.with_answers(dataset, np.array([[0.9, 0.1]] * 2, np.float32))
    np.testing.assert_allclose(distilled.soft_targets, [[0.375, 0.625], [0.75, 0.25]], 1e-6)
    assert distilled.train.labels.tolist() == [1, 0]


def test_several_labels_are_not_softened_and_an_unlabelled_photo_has_the_mean_weight():
    dataset, flags = noise(3, 4, 1, 2), np.eye(2, dtype=bool)
    train = replace(dataset.train.select(np.arange(2)), labels=flags, weights=np.array([1.0, 3.0]))
    dataset = replace(dataset, train=train, unlabelled=dataset.train.select(np.array([2])))
    distilled = distillation.with_answers(dataset, np.array([[0.9, 0.2]] * 3, np.float32))
    np.testing.assert_allclose(distilled.soft_targets, [[0.95, 0.1], [0.45, 0.6], [0.9, 0.2]], 1e-6)
    assert distilled.train.labels[2].tolist() == [True, False]
    assert distilled.train.weights.tolist() == [1, 3, 2]
