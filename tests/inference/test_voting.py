"""How votes are counted, and voting only on uncertain images."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cudacnn
from cudacnn.errors import InputError
from cudacnn.inference.voting import VoteTotals
from cudacnn.runs.calibration import Calibration
from tests import tiny
from tests.devices import any_gpu

IMAGES, LABELS = tiny.stripes(23, 1)  # the test split
BATCH = 16
MIRROR = {"flip": True}


def trained(folder, seed=0, **vote):
    """Briefly, so that the probabilities are spread out."""
    train = {"epochs": 2, "lr": 0.004, "seed": seed}
    config = tiny.write_config(folder, augment={"shift": 2} | MIRROR, train=train, vote=vote)
    return cudacnn.train(config, output=folder / f"run{seed}", device="cpu")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("voting"))


def probabilities(model, images=IMAGES, **options):
    return tiny.probabilities(model.predict(images, **options))


def threshold(model, count):
    """Exactly that many of the images are below it."""
    return float(np.sort(probabilities(model).max(1))[count - 1 : count + 1].mean())


def expected_of(model, below):
    plain, voted = probabilities(model), probabilities(model, vote_below=1)
    assert (np.abs(plain - voted).max(1) > 1e-4).all()
    return np.where(plain.max(1, keepdims=True) < below, voted, plain)


def test_the_three_ways_of_counting_votes():
    views = np.log([[0.5, 0.1, 0.4], [0.5, 0.1, 0.4], [1e-4, 0.9499, 0.05], [1e-4, 0.4, 0.5999]])

    def winner(mode, *weights):
        return VoteTotals.of(views[:, None], np.array(weights)).scores(mode).argmax()

    assert [winner(mode, 1, 1, 1, 1) for mode in ("hard", "soft", "logits")] == [0, 1, 2]
    assert winner("hard", 1, 1, 1, 3) == 2
    assert winner("hard", 1, 0, 1, 0) == 1  # in a tie, the more confident wins


@pytest.mark.parametrize("vote", [
    {},
    {"mode": "logits", "views": [{"weight": 2}, MIRROR, {}, {"shift": [1, 0], "weight": 3}]},
    {"views": [MIRROR, {"rotate": 20}]},  # the plain view has no vote
])  # fmt: skip
def test_an_image_gets_the_plain_answer_or_the_whole_vote_alone_or_not(tmp_path, vote):
    model = cudacnn.load(trained(tmp_path, **vote))
    below = threshold(model, 7)
    expected = expected_of(model, below)
    np.testing.assert_allclose(probabilities(model, vote_below=below), expected, atol=1e-6)
    alone = [probabilities(model, image, vote_below=below)[0] for image in IMAGES]
    np.testing.assert_allclose(alone, expected, atol=1e-6)
    none_voted = probabilities(model, vote_below=0.01)
    np.testing.assert_allclose(none_voted, probabilities(model), atol=1e-6)


def test_each_model_of_an_ensemble_decides_for_itself(run, tmp_path):
    runs = [run, trained(tmp_path, 1)]
    below = threshold(cudacnn.load(run), 11)
    expected = np.mean([expected_of(cudacnn.load(each), below) for each in runs], 0)
    ensemble = cudacnn.load(runs)
    np.testing.assert_allclose(probabilities(ensemble, vote_below=below), expected, atol=1e-6)
    loss = -np.log(expected[np.arange(len(LABELS)), LABELS]).mean()
    assert ensemble.test(vote_below=below)["vote"]["loss"] == pytest.approx(loss, rel=1e-5)


def test_the_config_and_the_commands_agree(cli, run, tmp_path):
    below = threshold(cudacnn.load(run), 7)
    expected = expected_of(cudacnn.load(run), below)
    configured = trained(tmp_path, below=below)
    results = [
        cli.json("test", *words)["vote"]
        for words in [(run, "--vote-below", below), (configured, "--vote")]
    ]
    assert results[0] == results[1]
    assert (results[0]["views"], results[0]["voted_images"]) == (10, 7)
    assert results[0]["accuracy"] == (expected.argmax(1) == LABELS).mean()
    assert "only the 7 least" in cli("test", configured, "--vote", "--report", "a.html").stdout
    assert "for the 7 least certain, on the" in Path("a.html").read_text()
    assert "least certain" not in cli("test", configured, "--vote-below", 1).stdout
    paths = [f"{index}.png" for index in range(len(IMAGES))]
    for image, path in zip(IMAGES, paths, strict=True):
        Image.fromarray(image).save(path)
    lines = cli("predict", run, *paths, "--vote-below", below, "--json").stdout.splitlines()
    found = [list(json.loads(line)["probabilities"].values()) for line in lines]
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_training_validates_with_the_same_threshold(tmp_path):
    views = [{"shift": [3, 0]}]  # moves the band to the next class's place
    model = cudacnn.load(trained(tmp_path, every=1, below=0.4, views=views) / "last.safetensors")
    model.models[0].calibration = Calibration()  # as it was during training
    gated, whole = (model.test(split="validation", vote=True, vote_below=p) for p in (None, 1))
    assert model.history[-1]["val_vote_accuracy"] == gated["vote"]["accuracy"]
    assert gated["vote"]["accuracy"] != whole["vote"]["accuracy"]


@pytest.mark.uses_gpu
def test_on_a_gpu_only_uncertain_images_cost_passes_and_nothing_is_compiled(run, monkeypatch):
    on_cpu = cudacnn.load(run, "cpu")
    belows = {count: threshold(on_cpu, count) for count in (1, 5)}
    with any_gpu():
        model = cudacnn.load(run, "cuda")
        model.predict(IMAGES)
        [evaluator] = model.models[0]._runner.evaluators.values()
        passes, forward = [], evaluator._forward
        monkeypatch.setattr(evaluator, "_forward", lambda: passes.append(forward()))
        monkeypatch.delattr(type(evaluator.backend), "load")
        plain = probabilities(model)
        for below in belows.values():
            passes.clear()
            found = probabilities(model, vote_below=below)
            uncertain = plain.max(1) < below
            assert len(passes) == 2 + math.ceil(9 * uncertain.sum() / BATCH)
            np.testing.assert_array_equal(found[~uncertain], plain[~uncertain])
            voted = probabilities(on_cpu, vote=True)
            np.testing.assert_allclose(found[uncertain], voted[uncertain], atol=5e-3)
        assert uncertain.any()


@pytest.mark.parametrize("below", [0, 90, -0.5, math.nan, True, "0.9"])
def test_a_threshold_that_is_no_probability_is_refused(run, below):
    model = cudacnn.load(run)
    for call in model.test, lambda **options: model.predict(IMAGES, **options):
        with pytest.raises(InputError, match="above 0 and at most 1"):
            call(vote_below=below)
