"""Probabilities, and `unknown`."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image

import cudacnn
from cudacnn.api.classifier import Classifier
from cudacnn.inference import novelty
from cudacnn.inference.metrics import Scores
from cudacnn.inference.model import Model
from cudacnn.inference.novelty_fitting import Sample, fit_gaussians
from cudacnn.inference.pixel_statistics import pixel_statistics
from cudacnn.inference.scaling import fit_temperature
from cudacnn.inference.voting import VoteTotals
from cudacnn.runs.calibration import PREFIX
from tests import tiny

GENUINE, LABELS = tiny.stripes(600, 7)
NOISE = np.random.default_rng(0).integers(0, 256, (40, 10, 8, 3), np.uint8)
BLANKS = np.linspace(0, 255, 40).astype(np.uint8)[:, None, None, None] * np.ones_like(NOISE)
SMOOTHED = {"epochs": 4, "label_smoothing": 0.4}  # so that the network lacks confidence


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibration")
    config = tiny.write_config(
        folder, 1000, train=SMOOTHED, augment={"shift": 1}, data={"near_copies": False}
    )
    return cudacnn.train(config, output=folder / "run")


def unknown(model, images, **options):
    return np.array([answer.unknown for answer in model.predict(images, **options)])


def drawn_labels(classes, multilabel):
    """Logits for 4,000 images, their probabilities, and labels that are drawn from those."""
    rng = np.random.default_rng(0)
    logits = 2 * rng.standard_normal((1, 4000, classes))
    true = VoteTotals.of(logits, np.ones(1), multilabel).probabilities
    draws = rng.random(true.shape)
    return logits, true, draws < true if multilabel else (draws[:, :1] > true.cumsum(1)).sum(1)


@pytest.mark.parametrize("temperature", [0.2, 1, 5])
@pytest.mark.parametrize("multilabel", [False, True])
def test_the_true_temperature_is_found(temperature, multilabel):
    logits, true, labels = drawn_labels(4, multilabel)
    assert fit_temperature(logits * temperature, labels) == pytest.approx(temperature, rel=0.06)
    sharper = VoteTotals.of(3 * logits, np.ones(1), multilabel).probabilities
    errors = [Scores.of(each, labels).calibration_error for each in (true, sharper)]
    assert errors[0] < 0.025 and errors[1] > 0.1


def errors_after_fitting(images, classes, multilabel, temperature):
    """The ECE on all images, after a fit on each of 30 small sets of them."""
    logits, _, labels = drawn_labels(classes, multilabel)
    logits, errors = logits * temperature, []
    for few in np.arange(30 * images).reshape(30, -1):
        fitted = logits / fit_temperature(logits[:, few], labels[few])
        found = VoteTotals.of(fitted, np.ones(1), multilabel).probabilities
        errors.append(Scores.of(found, labels).calibration_error)
    return np.array(errors)


@pytest.mark.parametrize(("classes", "multilabel"), [(2, False), (10, False), (3, True)])
class TestFewHeldOutImages:
    @pytest.mark.parametrize("images", [2, 10, 46])
    def test_they_rarely_harm_a_calibrated_model(self, images, classes, multilabel):
        assert (errors_after_fitting(images, classes, multilabel, 1) > 0.05).mean() <= 0.1

    @pytest.mark.parametrize("temperature", [1 / 3, 3])
    def test_they_mend_one_that_is_clearly_off(self, temperature, classes, multilabel):
        assert errors_after_fitting(100, classes, multilabel, temperature).mean() < 0.06


@pytest.mark.parametrize("margin", [20, 100])
def test_a_few_images_without_a_mistake_do_not_leave_a_model_certain(margin):
    labels = np.arange(18) % 3
    logits = margin * np.eye(3)[labels][None]
    found = VoteTotals.of(logits / fit_temperature(logits, labels), np.ones(1)).confidence
    assert 19 / 20 < found[0] < 0.998


def test_label_smoothing_is_undone_with_only_a_few_held_out_images(tmp_path):
    settings = {"train": {"epochs": 8, "label_smoothing": 0.2}, "data": {"validation": 0.02}}
    config = tiny.write_config(tmp_path, 300, **settings)
    model = cudacnn.load(cudacnn.train(config, output=tmp_path / "run"))
    assert model.test(images=GENUINE, labels=LABELS)["calibration_error"] < 0.04  # from 0.09


def test_calibration_changes_probabilities_only_and_needs_its_tensors(run):
    calibrated, plain = cudacnn.load(run), cudacnn.load(run)
    [model] = plain.models
    arrays = {k: v for k, v in model.checkpoint.arrays.items() if not k.startswith(PREFIX)}
    plain.models = [Model(replace(model.checkpoint, arrays=arrays), model.backend)]
    after, before = (each.test(images=GENUINE, labels=LABELS) for each in (calibrated, plain))
    assert after["calibration_error"] < 0.02 and before["calibration_error"] > 0.2
    assert after["accuracy"] == before["accuracy"] and not unknown(plain, NOISE).any()
    assert before["unknown"] == 0 < after["unknown"] == unknown(calibrated, GENUINE).sum()
    voting = Classifier([*plain.models, *calibrated.models])
    np.testing.assert_array_equal(unknown(voting, GENUINE), unknown(calibrated, GENUINE))


def test_strangers_are_unknown_and_few_genuine_images_are(run, capsys):
    model = cudacnn.load(run)
    flags = unknown(model, GENUINE)
    assert 0.01 < flags.mean() < 0.08 and "far more" not in capsys.readouterr().err
    for strangers in NOISE, BLANKS, GENUINE[:40].swapaxes(1, 2):
        assert unknown(model, strangers).mean() >= 0.95
        assert "far more than the 4% or so expected" in capsys.readouterr().err
    for options in {"vote": True}, {"vote_below": 0.9999}:
        np.testing.assert_array_equal(unknown(model, GENUINE, **options), flags)


@pytest.mark.parametrize(
    "settings",
    [
        {"network": [{"type": "SoftMax"}]},
        {"network": [tiny.NETWORK[0], {"type": "SoftMax"}]},
        {"data": {"validation": 0}},
        {"data": {"validation": 0, "folds": 3}},
    ],
    ids=["linear", "head on a map", "no validation", "folds"],
)
def test_any_network_and_any_run_has_it(tmp_path, settings):
    config = tiny.write_config(tmp_path, 300, **settings)
    model = cudacnn.load(cudacnn.train(config, output=tmp_path / "run"))
    assert unknown(model, GENUINE).mean() < 0.08
    assert unknown(model, np.concatenate([NOISE, BLANKS])).mean() >= 0.95


def frozen_features(rng, centres, count):
    """Described images of those classes, some of which are far less typical than others."""
    noise = rng.lognormal(-0.5, 0.3, (count, 1)) * rng.standard_normal((count, 100))
    features = centres[np.arange(count) % len(centres)] + noise
    return novelty.descriptors(features, rng.standard_normal((count, 29)), 3)


def flagged_after_fitting(rng, images, odd_images=0):
    """The shares of genuine images and of strangers. Odd training images are strangers too."""
    centres, others = rng.standard_normal((5, 100)), rng.standard_normal((200, 100))
    training = frozen_features(rng, centres, images)
    for own, odd in zip(training, frozen_features(rng, others, odd_images), strict=True):
        own[:odd_images] = odd
    sample = Sample(training, np.arange(images) % 5, np.arange(images))
    measure = novelty.Novelty(fit_gaussians(sample, None, "frozen"))
    return [(measure(frozen_features(rng, each, 300)) > 1).mean() for each in (centres, others)]


@pytest.mark.parametrize("images", [pytest.param(5, marks=pytest.mark.slow), 20])
def test_frozen_features_of_few_images_rarely_flag_too_many(images):
    rng = np.random.default_rng(0)
    genuine = np.array([flagged_after_fitting(rng, images)[0] for _ in range(40)])
    assert (genuine > 0.08).mean() <= 0.05


def test_a_rare_class_is_not_unknown_for_being_more_varied():
    rng, classes = np.random.default_rng(0), np.arange(100) % 20 == 0
    centres = rng.standard_normal((2, 100))

    def draw(is_rare):
        noise = (0.2 + 0.3 * is_rare[:, None]) * rng.standard_normal((len(is_rare), 100))
        pixels = rng.standard_normal((len(is_rare), 29))
        return novelty.descriptors(centres[1 * is_rare] + noise, pixels, 3)

    sample = Sample(draw(classes), 1 * classes, np.arange(100))
    measure = novelty.Novelty(fit_gaussians(sample, None, "frozen"))
    assert (measure(draw(np.ones(300, bool))) > 1).mean() < 0.08
    assert (measure(frozen_features(rng, rng.standard_normal((99, 100)), 99)) > 1).mean() > 0.95


@pytest.mark.parametrize("groups", [1, 2])
def test_images_in_very_few_groups_still_set_a_limit(groups):
    rng, at = np.random.default_rng(0), np.arange(100)
    centres = rng.standard_normal((5, 100))
    for _ in range(4):
        sample = Sample(frozen_features(rng, centres, 100), at % 5, at % groups)
        measure = novelty.Novelty(fit_gaussians(sample, None, "frozen"))
        assert (measure(frozen_features(rng, centres, 300)) > 1).mean() < 0.08


def test_an_odd_training_image_does_not_let_strangers_pass():
    rng = np.random.default_rng(0)
    assert np.mean([flagged_after_fitting(rng, 25, odd_images=1)[1] for _ in range(5)]) > 0.95


@pytest.mark.parametrize("freeze", ["trunk", "early"])
def test_the_flag_is_called_weak_unless_the_probe_kept_the_features_frozen(run, freeze):
    [model] = cudacnn.load(run).models
    record = replace(model.checkpoint.record, choices={"freeze": freeze})
    warning = Model(replace(model.checkpoint, record=record), model.backend).unknown_warning
    assert (warning is None) == (freeze == "trunk")


def test_strangers_among_a_students_unlabelled_photos_stay_unknown(run, tmp_path):
    loose = tiny.save_photos(tmp_path / "loose", 30, 2)
    for index, image in enumerate(NOISE[:20]):
        Image.fromarray(image).save(loose / f"noise{index}.png")
    keys = f"train.teacher={run}", f"data.unlabelled={loose}", "train.epochs=2"
    photos = tiny.save_photos(tmp_path / "photos", 90, 1, names=("0", "1", "2"))
    config = tiny.write_config(tmp_path)
    student = cudacnn.train(config, f"data.path={photos}", *keys, output=tmp_path / "student")
    assert unknown(cudacnn.load(student), NOISE[20:]).mean() >= 0.95


def test_the_commands_give_it(cli, run, tmp_path):
    photos = tiny.save_photos(tmp_path / "photos", 3, 0)
    np.save(photos / "noise.npy", NOISE[0])
    lines = cli("predict", run, photos, "--json", "--csv", "a.csv", "--probabilities").stdout
    answers = [json.loads(line) for line in lines.splitlines()]
    heading, *rows = (row.split(",") for row in (tmp_path / "a.csv").read_text().splitlines())
    assert heading == ["path", "label", "probability", "unknown", "0", "1", "2"]
    for answer, row in zip(answers, rows, strict=True):
        assert answer["unknown"] is answer["path"].endswith("noise.npy") is (row[3] == "1")
        assert [*map(float, row[4:])] == pytest.approx(
            [*answer["probabilities"].values()], abs=1e-6
        )
    printed = cli("predict", run, run, photos / "noise.npy")
    assert "but unknown" in printed.stdout
    assert printed.stderr.count("`unknown` is weak in this model") == 1
    assert "--csv" in cli("predict", run, photos, "--probabilities", status=2).stderr


def smooth_photos(count, seed):
    """Colourful blobs of any brightness and contrast, as varied as photos are."""
    rng = np.random.default_rng(seed)
    coarse = rng.normal(0, 1, (count, 6, 6, 3)) + rng.normal(0, 1, (count, 6, 6, 1))
    weights = np.stack([np.interp(np.linspace(0, 5, 24), range(6), row) for row in np.eye(6)])
    blobs = np.einsum("nijc,iy,jx->nyxc", coarse, weights, weights, optimize=True)
    contrast, level = (rng.uniform(*span, (count, 1, 1, 1)) for span in ((5, 40), (80, 170)))
    return level + contrast * blobs


def described(images):
    """With features that say nothing."""
    stored = SimpleNamespace(shape=(1, 24, 24, 3), full_scale=255, std=[0.2] * 3)
    images = images.clip(0, 255).astype(np.uint8)[:, None]
    features = np.random.default_rng(images.sum()).standard_normal((len(images), 8))
    statistics = pixel_statistics(images, np.arange(len(images)), stored)
    return novelty.descriptors(features, statistics, 3)


@pytest.mark.parametrize("kind", ["grey", "faint noise", "framed"])
def test_the_pixels_catch_strangers_whose_features_are_ordinary(kind):
    rng, photos = np.random.default_rng(0), smooth_photos(100, 2)
    frame = np.pad(np.hanning(16), 4)
    strangers = {
        "grey": photos.mean(3, keepdims=True).repeat(3, 3),
        "faint noise": rng.normal(128, 4, photos.shape),
        "framed": 128 + (photos - 128) * np.outer(frame, frame)[..., None],
    }[kind]
    sample = Sample(described(smooth_photos(600, 0)), np.arange(600) % 3, np.arange(600))
    measure = novelty.Novelty(fit_gaussians(sample, None, "new"))
    assert (measure(described(smooth_photos(600, 1))) > 1).mean() < 0.08
    assert (measure(described(strangers)) > 1).mean() >= 0.95


@pytest.mark.parametrize("are_grouped", [False, True])
def test_bursts_of_frames_in_training_do_not_make_new_scenes_unknown(are_grouped):
    """Either their groups or some held-out scenes show how much scenes differ."""

    def frames(scenes, each, seed):
        rng = np.random.default_rng(seed)
        pixels = described(rng.normal(smooth_photos(scenes, seed).repeat(each, 0), 0.2))[-1]
        features = rng.normal(rng.standard_normal((scenes, 50)).repeat(each, 0), 0.01)
        return novelty.descriptors(features, pixels, 3)

    groups = np.arange(800) // (20 if are_grouped else 1)
    sample = Sample(frames(40, 20, 0), np.arange(800) // 400, groups)
    held_out = None if are_grouped else frames(400, 1, 1)
    measure = novelty.Novelty(fit_gaussians(sample, held_out, "frozen"))
    assert (measure(frames(400, 1, 2)) > 1).mean() < 0.08
