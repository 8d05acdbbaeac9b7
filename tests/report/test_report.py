import base64
import csv
import re
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import cv2
import numpy as np
import pytest

import cudacnn
from cudacnn.config import load_config, parse_config
from cudacnn.data import load_dataset
from cudacnn.kernels.cpu import CpuBackend
from cudacnn.layers import Network
from cudacnn.report import diagram, pictures, write_report
from cudacnn.report.activation_maps import ActivationMap
from tests import tiny
from tests.kernels.harness import TIERS, backends
from tests.layers.cases import CASES

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

POOLED = "{type: Pooling, mode: average, global: true}, {name: head, type: SoftMax}"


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


def network_of(layers, shape=(1, 12, 12, 2)):
    network = Network(parse_config(f"data: {{}}\nnetwork: [{layers}]").layers, shape, 3)
    return network, network.initial_values(0, lambda: None)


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


def test_under_global_pooling_the_map_is_the_classic_one():
    network, values = network_of("{name: a, type: NIN, channels: 6, activation: relu}, " + POOLED)
    image = np.random.default_rng(0).standard_normal(network.shape)
    features = (image @ values["a.weight"][:, :, 0, 0].T).clip(0)
    for label in range(3):
        cam = (features @ values["head.weight"][label]).clip(0)
        heat = ActivationMap(network, values, CpuBackend()).heat(image, label)
        np.testing.assert_allclose(heat * cam.max(), cam, atol=1e-5)


def test_under_a_dense_layer_each_place_has_its_own_weights():
    network, values = network_of("{type: Activation, function: relu}, {name: head, type: SoftMax}")
    values["head.weight"][1] = np.arange(288) == 3 * 12 + 7
    heat = ActivationMap(network, values, CpuBackend()).heat(np.ones(network.shape), 1)
    assert np.argwhere(heat).tolist() == [[0, 3, 7]]


@pytest.mark.parametrize(
    "layers",
    [
        "{type: Pooling, mode: average, size: 5, stride: 1}",
        "{type: Pooling, mode: average, size: 3, stride: 2, padding: 1}",
        "{type: Pad, padding: 3}, {type: Pooling, mode: average, size: 3, stride: 3}",
        "{type: Crop, size: 24}, {type: Split, axis: width, part: 1}",
        "{type: One}, {type: Permute, order: [channels, width, height]}",
    ],
)
def test_the_map_lines_up_with_the_image(layers):
    network, values = network_of(f"{layers}, {POOLED}", (1, 32, 32, 1))
    values["head.weight"][:] = 1
    image = np.zeros(network.shape)
    image[0, 10, 22] = 1
    heat = ActivationMap(network, values, CpuBackend()).heat(image, 0)[0]
    centre = np.tensordot(np.indices(heat.shape), heat, 2) / heat.sum()
    assert centre == pytest.approx([10, 22])


@pytest.mark.parametrize("name", CASES)
def test_every_layer_has_a_map_and_filters_or_does_without(name):
    network, values, images, _ = CASES[name].problem()
    activation_map = ActivationMap(network, values, CpuBackend())
    heats = [activation_map.heat(images[0], label) for label in range(3)]
    if name == "fc first":
        assert heats == [None] * 3
    else:
        assert np.shape(heats) == (3, *network.shape[:3]) and np.max(heats) == 1
    assert bool(pictures.first_filters(network, values)) == CASES[name].first


def test_a_resnet_takes_two_lanes_and_no_line_crosses_a_layer():
    layers = load_config("resnet50", []).layers
    drawn = diagram.draw(Network(layers, (1, 64, 64, 3), 5), layers)
    assert (len(drawn.nodes), drawn.lanes) == (len(layers) + 1, 2)
    for node in drawn.nodes:
        for source in node.inputs:
            assert source.lane not in [s.lane for s in drawn.nodes[source.row + 1 : node.row]]


@pytest.mark.slow
@pytest.mark.uses_gpu
@pytest.mark.parametrize("tier", TIERS)
def test_a_gpu_draws_the_same_map(tier):
    layers = (
        "{type: Conv, channels: 8, kernel: 3, activation: relu}, {type: Pooling}, {type: BatchNorm}"
    )
    network, values = network_of(
        f"{layers}, {{type: FC, units: 9, activation: gelu}}, {{type: SoftMax}}"
    )
    image = np.random.default_rng(0).standard_normal(network.shape)
    found, expected = (
        ActivationMap(network, values, backend).heat(image, 1)
        for backend in (backends(tier)[0], CpuBackend())
    )
    assert expected.max() == 1
    np.testing.assert_allclose(found, expected, atol=0.03)
