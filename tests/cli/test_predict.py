import json
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import cudacnn
from tests import tiny

NAMES = ("-1", "0", "1")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The second model differs in size and in the order of its classes."""
    folder = tmp_path_factory.mktemp("predict")
    first = cudacnn.train(tiny.write_config(folder), {"data.classes": NAMES}, output=folder / "a")
    images, labels = tiny.stripes(70, 0)
    settings = {"data.size": 12, "data.fit": "stretch", "data.classes": NAMES[::-1]}
    arrays = {"images": images, "labels": 2 - labels}
    return first, cudacnn.train(folder / "tiny.yaml", settings, output=folder / "b", **arrays)


@pytest.fixture
def photos(tmp_path):
    return tiny.save_photos(tmp_path / "photos", 6, 4, NAMES)


def answers(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_several_models_vote_by_class_name(cli, runs, photos):
    first, second = (answers(cli("predict", run, photos, "--json")) for run in runs)
    done = cli("predict", *runs, photos, "--json")
    assert all(f"model: {run / 'best.safetensors'}" in done.stderr for run in runs)
    for a, b, both in zip(first, second, answers(done), strict=True):
        mean = {name: (a["probabilities"][name] + b["probabilities"][name]) / 2 for name in NAMES}
        assert both["probabilities"] == pytest.approx(mean)
        assert both["label"] == Path(both["path"]).parent.name


def test_every_argument_must_yield_an_image(cli, runs, photos):
    Path("empty").mkdir()
    Path("broken").mkdir()
    Path("broken/a.jpg").write_text("not a photo")
    for extra in "empty", "broken", "broken/a.jpg", "missing", runs[1]:
        refusal = cli("predict", runs[0], photos, extra, status=2).stderr.splitlines()[-1]
        assert str(extra) in refusal
    assert "no images" in cli("predict", *runs, status=2).stderr
    other = cudacnn.train(runs[0] / "config.yaml", "data.classes=[x,y,z]", "train.epochs=1")
    assert "different classes" in cli("predict", runs[0], other, photos, status=2).stderr


def test_a_table_becomes_a_table_of_labels_in_two_commands(cli, tmp_path):
    """Laid out as Kaggle's competitions are: bare ids, and an unlabelled test folder."""
    truth = {}
    for split, count in ("train", 60), ("test", 9):
        Path(split).mkdir()
        for number, (image, label) in enumerate(zip(*tiny.stripes(count, count), strict=True)):
            Image.fromarray(image).save(f"{split}/{split[1]}{number}.png")
            truth[f"{split[1]}{number}"] = NAMES[label]
    rows = [f"{key},{label}" for key, label in truth.items() if key[0] == "r"]
    Path("train.csv").write_text("\n".join(["id,label", *rows]))
    keys = "data.path=train.csv", "data.keep=[-1]", "train.batch_size=8"  # -1 is a class here
    cli("train", tiny.write_config(tmp_path), *keys)
    cli("predict", "tiny.yaml", "test", "--csv", "labels.csv")
    written = tiny.csv_rows("labels.csv")
    assert list(written[0]) == ["path", "label", "probability", "unknown"] and len(written) == 9
    assert all(row["label"] == truth[Path(row["path"]).stem] for row in written)
    refusal = cli("predict", "tiny.yaml", "test", "--csv", "train.csv", status=2)
    assert "exists and is not" in refusal.stderr


def test_only_text_beyond_ascii_gets_a_byte_order_mark(cli, runs, photos):
    cli("predict", runs[0], "photos", "--csv", "a.csv")
    assert Path("a.csv").read_bytes().startswith(b"path,")
    next(photos.glob("*/*")).rename(photos / "猫.png")
    cli("predict", runs[0], "photos", "--csv", "a.csv")
    assert Path("a.csv").read_text("utf-8").startswith("\ufeffpath,")


def test_heat_maps_show_where_the_class_is(cli, tmp_path):
    network = [
        {"type": "Conv", "channels": 8, "kernel": 3, "padding": 1, "activation": "relu"},
        {"type": "Pooling", "mode": "average", "global": True},
        {"type": "SoftMax"},
    ]
    images, labels = np.zeros((40, 16, 16, 3), np.uint8), np.arange(40) % 2
    corners = np.random.default_rng(0).integers(0, 12, (40, 2))
    for image, label, (top, left) in zip(images, labels, corners, strict=True):
        image[top : top + 4, left : left + 4, label] = 255
    config = {"network": network, "train": {"epochs": 8, "batch_size": 8}, "report": False}
    run = cudacnn.train(config, images=images, labels=labels)
    for number, name in enumerate(["a/x.png", "a/x.bmp", "b/x.png"]):
        (path := Path("new", name)).parent.mkdir(exist_ok=True, parents=True)
        Image.fromarray(images[number]).save(path)
    for _ in range(2):
        drawn = answers(cli("predict", run, run, "new", "--explain", "maps", "--json"))
    assert {path.name for path in Path("maps").iterdir()} == {"a-x-2.png", "a-x.png", "b-x.png"}
    for answer in drawn:
        view, heat = np.hsplit(np.asarray(Image.open(answer["heat_map"])).sum(2), 2)
        assert np.array_equal(view[::14, ::14], np.asarray(Image.open(answer["path"])).sum(2))
        reach = cv2.dilate(view.astype(np.uint8), np.ones((29, 29))) > 0  # of the 3x3 filters
        assert reach.flat[heat.argmax()] and heat[~reach].mean() < heat[reach].mean() / 2
    photo = Path("new/b/x.png").read_bytes()
    for place in "new/b/x.png", "new":
        cli("predict", run, place, "--explain", "new/b", status=2)
    assert Path("new/b/x.png").read_bytes() == photo


LIMITED = """
import resource, sys, cv2, psutil
from cudacnn.cli.main import main
from cudacnn.data import parallel
parallel.core_count = lambda: 16
main(["predict", sys.argv[2], sys.argv[3]])  # loads the libraries
limit = psutil.Process().memory_info().vms + int(sys.argv[1]) * 2**20
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
sys.exit(main(["predict", *sys.argv[2:]]))
"""


@pytest.mark.parametrize(
    ("megabytes", "fits"),
    [(120, True), (25, False), pytest.param(600, True, marks=pytest.mark.slow)],
)
def test_large_photos_are_labelled_within_the_memory_or_it_fails(runs, photos, megabytes, fits):
    (large := photos.parent / "large").mkdir()
    enlarged = cv2.resize(tiny.stripes(1, 0)[0][0], (4000, 3000), interpolation=0)
    encoded = cv2.imencode(".png", enlarged)[1]
    for number in range(4):
        encoded.tofile(large / f"{number}.png")
    small = next(photos.glob("*/*"))
    command = [sys.executable, "-c", LIMITED, str(megabytes), runs[0], small, large]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    labelled = done.stdout.count(str(large))
    assert (done.returncode, labelled) == ((0, 4) if fits else (1, 0)), done.stderr
    assert fits or "4 images did not fit in the free memory" in done.stderr
