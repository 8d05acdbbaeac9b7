import base64
import csv
import re
from html.parser import HTMLParser
from pathlib import Path

import cv2
import numpy as np
import pytest
from msgspec.structs import replace

import cudacnn
from cudacnn.config import load_config
from cudacnn.data.load import load_dataset
from cudacnn.inference.runner import Runner
from cudacnn.layers import Network
from cudacnn.report import diagram, write_report
from tests import tiny

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text("utf-8"))
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += f" {data}"

    def images(self, alt):
        return [given["src"] for _, given in self.tags if given.get("alt", "").startswith(alt)]


def pixels(uri):
    return cv2.imdecode(np.frombuffer(base64.b64decode(uri.split(",")[1]), np.uint8), 1)[..., ::-1]


def report(folder, arrays=None, **sections):
    config = tiny.write_config(folder, **{"train": {"epochs": 1}, "report": True} | sections)
    if arrays:
        np.savez(folder / "tiny.npz", **arrays)
    return Page(cudacnn.train(config, output=folder / "run", device="cpu") / "report.html")


def noise(shape, dtype=np.uint8, peak=255, classes=2, count=40):
    images = np.random.default_rng(0).random((count, *shape)) * peak
    return {"train_images": images.astype(dtype), "train_labels": np.arange(count) % classes}


def test_it_shows_the_scores_and_worst_mistakes_as_the_network_saw_them(tmp_path):
    page = report(tmp_path, noise((10, 8, 3), count=200), augment={"crop": [3, 2]})
    [model] = cudacnn.load(tmp_path / "run", "cpu").models
    split = load_dataset(model.config.data).validation
    images = split.read(split.rows)
    answers = model.vote_totals(images, np.arange(len(images))).probabilities
    wrong = answers.argmax(1) != split.labels
    assert f"Validation accuracy {1 - wrong.mean():.1%} 95% interval" in page.text
    worst = (answers.max(1) * wrong).argmax()
    np.testing.assert_array_equal(pixels(page.images("The image")[0]), images[worst, 0, 1:8, 1:7])
    assert pixels(page.images("Its class-activation map")[0]).shape == (7, 6, 3)
    assert len(page.images("Filter")) == 6
    links = [given[key] for _, given in page.tags for key in ("src", "href") if key in given]
    assert all(link.startswith("data:") for link in links)


def test_without_mistakes_it_shows_the_least_confident_images(tmp_path):
    page = report(tmp_path, train={"epochs": 4})
    model = cudacnn.load(tmp_path / "run", "cpu")
    split = load_dataset(model.config.data).validation
    images = split.read(split.rows)[:, 0]
    order = np.argsort([answer.probability for answer in model.predict(images)])
    assert "There are no mistakes" in page.text and "taken for" not in page.text
    np.testing.assert_array_equal([*map(pixels, page.images("The image"))], images[order[:12]])
    assert page.text.startswith("run: cudacnn report") and "run tiny on tiny.npz" in page.text
    assert "<section><details>\n<summary><h2>Network" in (tmp_path / "run/report.html").read_text()


def test_a_run_plans_its_network_once_more_for_calibration_and_report(tmp_path, monkeypatch):
    plans, usual = [], Runner._evaluator_that_fits
    monkeypatch.setattr(Runner, "_evaluator_that_fits", lambda *a: plans.append(a) or usual(*a))
    assert report(tmp_path, noise((8, 8), count=200)).images("Its class-activation map")
    assert len(plans) == 1


def test_the_maps_of_a_cached_trunk_need_no_network_the_second_time(tmp_path):
    report(tmp_path, noise((8, 8)))
    images, heats = noise((1, 8, 8, 1), count=3)["train_images"], []
    for digest, chosen, runs in (None, [0, 1], 1), ("a", [0, 1, 2], 1), ("a", [1, 0], 0):
        [model] = cudacnn.load(tmp_path / "run", "cpu").models
        model.trunk_digest = digest and f"{digest}{tmp_path}"
        heats.append(model.heat_maps(images[chosen], [1] * len(chosen)))
        assert len(model._runner.evaluators) == runs
    np.testing.assert_allclose(heats[2][::-1], heats[0], atol=1e-6)
    assert np.max(heats[0]) == 1


@pytest.mark.parametrize("split, test", [("test", 0.2), ("training", 0)])
def test_without_validation_it_says_what_it_scored(tmp_path, split, test):
    page = report(tmp_path, noise((8, 8)), data={"validation": 0, "test": test})
    assert f"{split.capitalize()} accuracy" in page.text
    assert "Validation accuracy" not in page.text


@pytest.mark.parametrize(
    "arrays",
    [
        noise((8, 8, 5), np.uint16, 4095),
        noise((8, 8), np.float32, -3),
        noise((6, 8, 8, 1)),
        noise((8, 8), classes=100, count=600),
        pytest.param(noise((8, 8), classes=1000, count=6000), marks=pytest.mark.slow),
    ],
    ids=["16-bit bands", "float", "volume", "100 classes", "1000 classes"],
)
def test_any_data_is_drawn(tmp_path, arrays):
    page = report(tmp_path, arrays)
    assert np.ptp(pixels(page.images("The image")[0])) > 200
    assert len(page.images("Its class-activation map")) == len(page.images("The image"))
    assert len(page.images("Confusion matrix")) == (arrays["train_labels"].max() > 20)


@pytest.mark.parametrize("metric, chose", [("accuracy", True), ("last", False)])
def test_it_says_whether_validation_chose_the_checkpoint(tmp_path, metric, chose):
    page = report(tmp_path, train={"epochs": 2, "metric": metric})
    assert ("This split chose the checkpoint" in page.text) == chose
    assert ("  best\n" in (tmp_path / "run/log.txt").read_text()) == chose


@pytest.mark.parametrize("layer, filters", [("FC", 4), ("GRU", 0)])
def test_a_network_with_no_feature_maps_has_no_heat_maps(tmp_path, layer, filters):
    network = [{"type": layer, "units": 4}, {"type": "SoftMax"}]
    page = report(tmp_path, noise((8, 8)), network=network)
    assert page.images("The image") and "class-activation" not in page.text
    assert len(page.images("Filter")) == filters


def test_names_stay_text(tmp_path):
    names = ['"><script>alert(1)</script>', "$x_$ {{ 7 * 7 }} 猫"]
    report(tmp_path, noise((8, 8)), data={"classes": names})
    [model] = cudacnn.load(tmp_path / "run", "cpu").models
    dataset = load_dataset(model.config.data)
    paths = ["<iframe>caf\udce9\x1b.png"] * len(dataset.validation)
    dataset = replace(
        dataset, validation=replace(dataset.validation, paths=paths), findings=("Skipped <embed>",)
    )
    write_report(tmp_path / "page.html", model, dataset, model.checkpoint.record.progress.history)
    page = Page(tmp_path / "page.html")
    assert not {tag for tag, _ in page.tags} & {"script", "iframe", "embed"}
    for text in *names, r"<iframe>caf\udce9\x1b.png", "Skipped <embed>":
        assert text in page.text


@pytest.mark.parametrize("names, rotated", [("abc", False), (["a", "b", "c" * 20], True)])
def test_paths_start_from_the_data_and_only_long_names_are_rotated(tmp_path, names, rotated):
    photos = tiny.save_photos(tmp_path / "photos", 30, 0, names)
    (photos / "a/broken.png").write_text("no image")
    page = report(tmp_path, data={"path": "photos"}, train={"epochs": 1, "lr": 0})
    shown = page.text.partition("The run's config")[0]
    assert f"Skipped {Path('a/broken.png')}" in shown and str(tmp_path) not in shown
    assert re.search(r"sure \w+[/\\]0-\d+\.png", shown)
    assert any("long-names" in given.get("class", "") for _, given in page.tags) == rotated


def test_a_cross_validation_shows_the_first_rows_of_its_csv(tmp_path):
    arrays = noise((8, 8, 3), count=150)
    page = report(tmp_path, arrays, data={"folds": 2, "validation": 0})
    rows = list(csv.DictReader((tmp_path / "run/out_of_fold.csv").read_text().splitlines()))
    shown = [pixels(uri) for uri in page.images("The image")]
    first = [int(row["path"]) for row in rows[:36]]
    np.testing.assert_array_equal(shown, arrays["train_images"][first])
    right = [row["label"] == row["prediction"] for row in rows if row["fold"] != "test"]
    assert f"Out-of-fold accuracy {np.mean(right):.1%}" in page.text


def test_a_resnet_takes_two_lanes_and_no_line_crosses_a_layer():
    layers = load_config("resnet50", []).layers
    drawn = diagram.draw(Network(layers, (1, 64, 64, 3), 5), layers)
    assert (len(drawn.nodes), drawn.lanes) == (len(layers) + 1, 2)
    for node in drawn.nodes:
        for source in node.inputs:
            assert source.lane not in [s.lane for s in drawn.nodes[source.row + 1 : node.row]]
