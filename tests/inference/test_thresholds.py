from pathlib import Path

import numpy as np
import pytest

import cudacnn
from cudacnn.errors import InputError
from cudacnn.inference.metrics import Curve
from cudacnn.inference.thresholds import Decision, _for_recall, best_f1_thresholds

CLASSES = ["good", "de=fect", "unknown"]
CONFIG = {"network": [{"type": "SoftMax"}], "train": {"epochs": 3}, "report": False}


def overlapping(count, seed):
    """The middle class is rare, and only a little brighter or darker than the others."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(3, count, p=[0.45, 0.15, 0.4])
    pixels = rng.normal(120, 25, (count, 2, 2)) + 45 * np.eye(4)[labels].reshape(-1, 2, 2)
    return {"images": pixels.clip(0, 255).astype(np.uint8), "labels": np.array(CLASSES)[labels]}


def trained(folder, count, *overrides):
    return cudacnn.train(
        CONFIG,
        "data.near_copies=false",
        "data.keep=[unknown]",
        *overrides,
        **overlapping(count, 0),
        output=folder,
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("thresholds"), 6000, "data.validation=0.5")


@pytest.mark.parametrize("metric, target", [("recall", 0.95), ("precision", 0.9)])
def test_a_threshold_gives_about_its_figure_on_new_images(run, metric, target):
    model, new, option = cudacnn.load(run), overlapping(5000, 1), {metric: {"de=fect": target}}
    plain, decided = (model.test(**new, **each) for each in ({}, option))
    assert plain["classes"]["de=fect"][metric] < target - 0.05
    found = decided["classes"]["de=fect"]
    assert found[metric] == pytest.approx(target, abs=0.04)
    low, high = found[f"{metric}_interval"]
    assert low < found[metric] < high
    chosen = decided["thresholds"]["de=fect"]
    assert chosen["held_out"][metric] >= target and not chosen["too_few_images"]
    on_held_out = model.test(split="validation", **option)["classes"]["de=fect"]
    assert on_held_out[metric] == pytest.approx(chosen["held_out"][metric], abs=0.005)
    for answer in model.predict(new["images"][:300], **option):
        assert (answer.label == "de=fect") == (
            answer.probabilities["de=fect"] >= chosen["threshold"]
        )


def test_the_commands_take_them(cli, run):
    done = cli(
        "test", run, "--recall", "de=fect=0.95", "--precision", "good=0.9", "--report", "r.html"
    )
    assert done.stdout.count("\nthreshold ") == 2 and "too few" not in done.stderr
    assert Path("r.html").read_text().count("is decided by a threshold") == 2
    np.save("dull.npy", np.uint8([[150, 130], [120, 120]]))
    labels = [
        cli.json("predict", run, "dull.npy", *words)["label"]
        for words in ((), ("--recall", "de=fect=0.99"))
    ]
    assert labels == ["good", "de=fect"]
    cli("predict", run, "dull.npy", "--csv", "a.csv", "--probabilities")
    assert Path("a.csv").read_text().split()[0].endswith("unknown,p_de=fect,p_good,p_unknown")


def test_too_few_images_are_said_to_be_and_folds_pool_theirs(tmp_path, capsys):
    found = {}
    for name, setting in ("one", "data.validation=0.1"), ("folds", "data.folds=3"):
        model = cudacnn.load(trained(tmp_path / name, 700, setting))
        found[name] = model.test(recall="de=fect=0.95")["thresholds"]["de=fect"]
        assert ("too few to promise" in capsys.readouterr().err) == (name == "one")
    assert found["one"]["too_few_images"] and found["folds"]["held_out"]["images"] > 80
    twice = cudacnn.load([tmp_path / "one"] * 2).test(recall="de=fect=0.95")
    assert twice["thresholds"]["de=fect"] == found["one"]


@pytest.mark.parametrize("positives, is_few", [(3, True), (100, False)])
def test_a_few_easy_images_do_not_raise_a_threshold_past_the_usual_one(positives, is_few):
    probabilities = np.array([0.99] * positives + [0.7, 0.4, 0.1])
    threshold = _for_recall(Curve.of(probabilities, probabilities > 0.9), 0.9, usual=0.25)
    assert threshold == 0.25 if is_few else threshold > 0.7


def test_thresholds_that_compete_are_scored_together(run, capsys):
    model, recall = cudacnn.load(run), {"de=fect": 0.95, "good": 0.95}
    result = model.test(split="validation", recall=recall)
    for name in recall:
        promised = result["thresholds"][name]["held_out"]["recall"]
        assert 0.7 < promised == pytest.approx(result["classes"][name]["recall"], abs=0.005)
    assert "short of 95%, because the thresholds compete" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"recall": {"god": 0.9}}, "good"),
        ({"recall": {"good": 95}}, "at most 1"),
        ({"recall": 0.9}, "takes a class"),
        ({"precision": "good"}, "takes a class"),
        ({"recall": {"good": 0.9}, "precision": {"good": 0.9}}, "one threshold"),
    ],
)
def test_what_cannot_be_met_is_refused(run, options, cause):
    with pytest.raises(InputError, match=cause):
        cudacnn.load(run).predict([], **options)


def test_the_test_split_never_chooses_one(tmp_path):
    with pytest.raises(InputError, match="no predictions on held-out images"):
        cudacnn.load(trained(tmp_path, 100, "data.validation=0")).test(recall={"good": 0.9})


def test_a_class_that_reaches_its_threshold_wins_and_one_that_misses_loses():
    decide = Decision(np.array([0.2, 0.7, np.nan]), False, {}, np.ones(3))
    probabilities = np.array([[0.25, 0.05, 0.7], [0.1, 0.6, 0.3], [0.25, 0.75, 0], [0.2, 0.8, 0]])
    assert decide(probabilities).tolist() == [0, 2, 0, 1]


def test_a_labels_threshold_moves_only_for_a_better_f1():
    probabilities = np.array([[0.4, 0.3, 0.2, 0.05], [0.9, 0.8, 0.7, 0.1], [0.4, 0.1, 0.1, 0.1]]).T
    labels = np.array([[1, 1, 1, 0], [1, 1, 1, 0], [1, 0, 0, 0]], bool).T
    moved, *kept = best_f1_thresholds(probabilities, labels, np.full(3, 0.5))
    assert 0.05 < moved < 0.2 and kept == [0.5, 0.5]
