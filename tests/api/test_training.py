import enum
import functools
from pathlib import Path

import numpy as np
import pytest

import cudacnn
from cudacnn.errors import InputError, Stopped
from tests import tiny
from tests.faults.running import assert_same_run, ctrl_c_at, progress

pytestmark = pytest.mark.usefixtures("empty_folder")
IMAGES, LABELS = tiny.stripes(60, 0)
CONFIG = {"network": tiny.NETWORK, "train": {"epochs": 3, "batch_size": 8}, "report": False}
Animal = enum.Enum("Animal", "CAT DOG EEL")


@pytest.mark.parametrize(
    "names",
    [
        [3, 10, 200],
        [-2, -1, 1],
        ["cat", "猫", "dog"],
        [True, False, False],
        [*Animal],
        ["other", 1, 2],
    ],
    ids=str,
)
def test_arrays_with_labels_of_any_kind(names):
    labels = [names[label] for label in LABELS]
    model = cudacnn.load(cudacnn.train(CONFIG, images=list(IMAGES), labels=labels))
    assert [answer.label for answer in model.predict(IMAGES)] == list(map(str, labels))
    assert model.test()["accuracy"] == model.test(images=IMAGES, labels=labels)["accuracy"] == 1


def test_other_spellings_of_the_same_labels_give_the_same_run():
    spellings = LABELS, LABELS / 1, np.eye(3)[LABELS], LABELS.astype(object), LABELS[:, None]
    first, *others = (cudacnn.train(CONFIG, images=IMAGES, labels=each) for each in spellings)
    for other in others:
        tiny.assert_identical(first, other)


def test_a_run_on_arrays_resumes_and_trials_share_them(cli):
    run = cudacnn.train("quickstart", CONFIG, images=IMAGES, labels=LABELS)
    cudacnn.train(CONFIG, {"train.lr": 0.1}, images=IMAGES, labels=LABELS)
    assert len([*Path("Result").glob("*.npz")]) == 1
    cli("train", "--resume", run, "train.epochs=4")
    assert len(cudacnn.load(run).history) == 4


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"images": IMAGES}, "together"),
        ({"images": IMAGES, "labels": LABELS[:5]}, "^the arrays.* 60 images but 5 labels"),
        ({"images": [IMAGES[0], IMAGES[1, ..., 1:]], "labels": [0, 1]}, "differ in size"),
        ({"images": ["a.png", "b.png"], "labels": [0, 1]}, "a.png does not exist"),
        ({"images": IMAGES[:3], "labels": ["a", np.nan, "b"]}, "label 1 is missing"),
        ({"images": IMAGES[:3], "labels": [0, 1, None]}, "label 2 is missing"),
        ({"images": IMAGES, "labels": np.linspace(0, 1, 60)}, "^the arrays"),
    ],
)
def test_bad_arrays_are_refused_and_leave_nothing(arrays, cause):
    with pytest.raises(InputError, match=cause):
        cudacnn.train(CONFIG, **arrays)
    assert not [*Path().glob("Result/*")]


def test_a_config_may_be_a_dict_with_paths_and_numpy_numbers(tmp_path):
    tiny.write_config(tmp_path)
    train = {"epochs": np.int64(10), "lr": np.float32(1 / 64)}
    config = CONFIG | {"data": {"path": Path("tiny.npz")}, "train": train}
    model = cudacnn.load(cudacnn.train(config, "train.batch_size=8"))
    assert (model.config.train.lr, model.config.train.batch_size) == (1 / 64, 8)
    images, labels = tiny.stripes(6, 9)
    assert [each.label for each in model.predict(images, vote=True)] == [*map(str, labels)]


def test_overrides_as_dicts(tmp_path):
    path = tiny.write_config(tmp_path)
    data = (tmp_path / "tiny.npz").rename(tmp_path / "it's #1: 猫.npz")
    overrides = {
        "data.path": data,
        "train": {"lr": np.float64(1e-5), "epochs": 1},
        "data.classes": ["no", "1e3", "🐈"],
        "augment.randaugment": {},
    }
    config = cudacnn.load(cudacnn.train(path, overrides, "train.seed=4")).config
    assert (config.data.path, config.data.classes) == (str(data), ["no", "1e3", "🐈"])
    train = config.train
    assert (train.lr, train.epochs, train.batch_size, train.seed) == (1e-5, 1, 16, 4)
    assert config.augment.randaugment
    for wrong, cause in ({"train.epoch": 1}, "epochs"), (["train.lr=1"], "not `list`"):
        with pytest.raises(InputError, match=cause):
            cudacnn.train(path, wrong)


@pytest.mark.parametrize("how", ["the same call", "by its folder", "the newest"])
def test_a_stopped_run_resumes(how):
    call = functools.partial(cudacnn.train, CONFIG, images=IMAGES, labels=LABELS)
    call(output="unbroken")
    with ctrl_c_at(9), pytest.raises(Stopped):
        call()
    assert progress("Result/config").epoch < 3
    resumed = {
        "the same call": lambda: call(resume=True),
        "by its folder": lambda: cudacnn.train(resume="Result/config"),
        "the newest": lambda: cudacnn.train(resume=True),
    }[how]()
    assert_same_run(resumed, "unbroken")


def test_a_finished_run_is_extended(tmp_path):
    config = tiny.write_config(tmp_path)
    run = cudacnn.train(config)
    assert cudacnn.train(config, {"train.epochs": 4}, resume=True) == run
    assert progress(run).epoch == 4
    with pytest.raises(InputError, match="name a config"):
        cudacnn.train()
