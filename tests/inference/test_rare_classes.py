"""A weighted rare class is found, and its probabilities are those of images like the run's own."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import cudacnn
from cudacnn.inference.thresholds import with_weighted_winner
from tests import tiny

SLOW = pytest.mark.slow
POOL = {"type": "Pooling", "global": True, "mode": "average"}
NETWORK = [{"name": "conv", "type": "Conv", "channels": 3, "kernel": 1}, POOL, {"type": "SoftMax"}]
STEPS = {"epochs": 6, "batch_size": 100, "optimizer": "adamw", "lr": 0.1, "metric": "last"}
PROBE = {"probe": True, "weights": "trunk.safetensors", "freeze": "trunk", "min_steps": 16}
RUNS = {
    "probe": PROBE | {"class_weights": "balanced"},
    "steps": STEPS | {"class_weights": {"rare": 19}},
    "sampling": STEPS | {"sampling": "balanced"},
}


def draw(count, seed):
    """One image in 20 is rare, and redder by 3.3 standard deviations. Others are greener."""
    rng, is_rare = np.random.default_rng(seed), np.arange(count) % 20 == 0
    is_green = np.arange(count) % 3 == 0
    colours = rng.normal(100, 15, (count, 3)) + 50 * np.c_[is_rare, is_green, 0 * is_rare]
    images = rng.normal(colours[:, None, None], 4, (count, 4, 4, 3))
    return images.clip(0, 255).astype(np.uint8), is_rare, is_green


NEW, IS_RARE, _ = draw(2000, 1)


@pytest.fixture
def trained(empty_folder):
    filters = np.eye(3, dtype="f")[..., None, None]
    save_file({"conv.weight": filters, "conv.bias": np.zeros(3, "f")}, "trunk.safetensors")

    def train(name, **data):
        images, is_rare, is_green = draw(2000, 0)
        labels = np.where(is_rare, "rare", "common").tolist()
        if data.get("multilabel"):
            labels = [["rare"] * int(r) + ["green"] * int(g) for r, g in np.c_[is_rare, is_green]]
        data = {"test": 0, "validation": 0.5, "near_copies": False} | data
        config = {"network": NETWORK, "train": RUNS[name], "data": data, "report": False}
        return cudacnn.load(cudacnn.train(config, images=images, labels=labels, output="run"))

    return train


def assert_found_and_honest(answers):
    rare = np.array([answer.probabilities["rare"] for answer in answers])
    is_called = np.array(["rare" in (answer.labels or [answer.label]) for answer in answers])
    assert is_called[IS_RARE].mean() > 0.8
    assert IS_RARE[is_called].mean() > 0.65  # with the whole weight, a half
    assert rare[is_called].mean() == pytest.approx(IS_RARE[is_called].mean(), abs=0.08)
    assert rare.mean() == pytest.approx(0.05, abs=0.015)


@pytest.mark.parametrize("name", ["probe", "steps", pytest.param("sampling", marks=SLOW)])
def test_its_answers_are_as_often_right_as_they_claim(trained, name):
    assert_found_and_honest(trained(name).predict(NEW))


@SLOW
def test_folds_that_vote_keep_its_weight(trained):
    assert_found_and_honest(trained("probe", folds=3, validation=0).predict(NEW))


@pytest.mark.parametrize("name", ["probe", pytest.param("steps", marks=SLOW)])
def test_a_rare_label_among_several_has_its_own_frequency(trained, name):
    answers = trained(name, multilabel=True).predict(NEW)
    assert np.mean([a.probabilities["rare"] for a in answers]) == pytest.approx(0.05, abs=0.015)
    assert np.mean(["rare" in answer.labels for answer in answers], where=IS_RARE) > 0.7


def test_test_predict_and_the_export_agree_on_the_likeliest_class(trained):
    model = trained("probe")
    model.export("model.onnx")
    ours, its = (each.predict(NEW) for each in (model, cudacnn.load("model.onnx")))
    assert any(a.label == "rare" and a.probability < 0.51 for a in ours)  # by its weight
    found, exported = map(tiny.probabilities, (ours, its))
    np.testing.assert_allclose(exported, found, atol=1e-4)
    assert [answer.label for answer in ours] == [model.classes[i] for i in exported.argmax(1)]
    tested = model.test(images=NEW, labels=np.where(IS_RARE, "rare", "common").tolist())
    accuracy = np.mean([answer.label == "rare" for answer in ours] == IS_RARE)
    assert tested["accuracy"] == tested["models"][0]["accuracy"] == accuracy


def test_a_weight_changes_only_the_probabilities_of_images_that_it_decides():
    rare = np.linspace(0, 1, 2000)
    raised = with_weighted_winner(np.c_[1 - rare, rare], np.array([1, 3]))[:, 1]
    np.testing.assert_array_equal(raised > 0.5, rare > 0.25)
    assert np.diff(raised).min() > 0 and np.diff(raised).max() < 0.02  # thresholds still work
    is_clear = (rare < 0.2) | (rare > 0.5)
    np.testing.assert_allclose(raised[is_clear], rare[is_clear], atol=0.02)
