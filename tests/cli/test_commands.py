import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import cudacnn
from cudacnn.inference.metrics import Scores
from cudacnn.inference.runner import Runner
from cudacnn.runs.history import best_row
from tests import tiny
from tests.tiny import save_photos

HOSTILE = ["=SUM(1)", "<b>猫", "red\x1b[31m"]


@pytest.fixture
def run(cli, tmp_path):
    config = tiny.write_config(tmp_path, augment={"flip": True, "crop": 2}, train={"epochs": 6})
    cli("train", config)
    return tmp_path / "Result/tiny"


def test_a_run_leaves_its_folder_and_never_overwrites_another(cli, tmp_path):
    config = tiny.write_config(tmp_path, report=True, tensorboard=True, vote={"every": 2})
    done = cli("train", config, "--device", "cpu")
    first = Path("Result/tiny")
    assert {path.name for path in first.glob("[!.]*")} == {
        "config.yaml", "log.txt", "metrics.csv", "report.html", "tensorboard",
        "last.safetensors", "best.safetensors",
    }  # fmt: skip
    assert done.stderr.startswith("device: cpu") and done.stderr == (first / "log.txt").read_text()
    rows = tiny.csv_rows(first / "metrics.csv")
    voted = [(row["epoch"], bool(row["val_vote_accuracy"])) for row in rows]
    assert voted == [("1", False), ("2", True), ("3", False)]
    assert b"val_accuracy" in next((first / "tensorboard").iterdir()).read_bytes()
    cli("train", first / "config.yaml", "report=false", "--device", "cpu")
    cli("train", config, "report=false", "--device", "cpu")
    tiny.assert_identical(first, "Result/tiny-2")
    tiny.assert_identical(first, "Result/config")


def test_a_checkpoint_is_a_pytorch_model(cli, tmp_path):
    cli("train", tiny.write_config(tmp_path, data={"normalize": {"mean": 0.4, "std": 0.2}}))
    p, (images, labels) = load_file("Result/tiny/best.safetensors"), tiny.stripes(23, 1)
    x = (torch.tensor(images).movedim(3, 1) / 255 - 0.4) / 0.2
    x = F.max_pool2d(F.conv2d(x, p["conv.weight"], p["conv.bias"]).relu(), 2).flatten(1)
    x = F.linear(x, p["dense.weight"], p["dense.bias"]).relu()
    logits = F.linear(x, p["head.weight"], p["head.bias"])
    expected = (logits / p["calibration:temperature"]).softmax(1).numpy()
    found = tiny.probabilities(cudacnn.load(device="cpu").predict(images))
    np.testing.assert_allclose(found, expected, atol=1e-5)
    result = cli.json("test", "--device", "cpu")
    assert result["accuracy"] == (expected.argmax(1) == labels).mean()


def test_the_test_split_chooses_nothing(cli, tmp_path):
    config = tiny.write_config(tmp_path)
    cli("train", config, "--output", "a")
    with tiny.edited_arrays() as arrays:
        arrays["test_labels"] = arrays["test_labels"][::-1]
    cli("train", config, "--output", "b")
    assert all(map(torch.equal, *(load_file(f"{run}/best.safetensors").values() for run in "ab")))


def test_every_image_is_scored_once_whatever_the_batch(cli, run, monkeypatch):
    batches, usual = set(), Runner.run
    monkeypatch.setattr(Runner, "run", lambda *given: batches.add(given[2]) or usual(*given))
    results = [cli.json("test", "--vote", "--batch-size", n) for n in (1, 7, 999)]
    assert batches == {1, 6, 23}  # 7 is evened out
    for result in results:
        assert result["images"] == sum(each["images"] for each in result["classes"].values()) == 23
        assert result["loss"] == pytest.approx(results[0]["loss"], rel=1e-5)
        assert result["vote"]["views"] == 10 and result["vote"]["accuracy"] > 0.9
        assert result["vote"]["gain"] == result["vote"]["accuracy"] - result["accuracy"]
    assert "by a hard vote of 10 views" in cli("test", "--vote", "--mode", "hard").stdout


def test_a_model_is_a_folder_a_file_or_a_config(cli, run):
    cli("train", tiny.write_config(run.parent.parent, name="other"))
    for name, path in (
        ([], "Result/other/best.safetensors"),
        (["tiny.yaml"], "Result/tiny/best.safetensors"),
        (["Result/tiny"], "Result/tiny/best.safetensors"),
        (["Result/tiny/last.safetensors"], "Result/tiny/last.safetensors"),
    ):
        assert Path(cli.json("test", *name)["models"][0]["path"]) == Path(path)
    assert "no run of mnist" in cli("test", "mnist", status=2).stderr


def test_several_models_vote_together(cli, run):
    cli("train", "tiny.yaml", "train.seed=1", "train.epochs=1", "augment.crop=0")
    runs, (images, labels) = [run, "Result/tiny-2"], tiny.stripes(23, 1)
    each = [tiny.probabilities(cudacnn.load(one).predict(images)) for one in runs]
    result = cli.json("test", *runs)
    assert result["loss"] == pytest.approx(Scores.of(np.mean(each, 0), labels).loss, rel=1e-3)
    assert len(result["models"]) == 2


def test_from_photos_to_predictions(cli, tmp_path):
    photos, others = save_photos(tmp_path / "photos", 60, 0, HOSTILE), tmp_path / "others"
    cli("train", tiny.write_config(tmp_path), f"data.path={photos}", "train.epochs=8")
    shutil.rmtree(save_photos(others, 12, 5, HOSTILE) / HOSTILE[1])  # its labels must not shift
    (others / HOSTILE[0] / "notes.jpg").write_text("not an image")
    scored = cli("test", "--data", others, "--csv", "answers.csv")
    assert "100.00%" in scored.stdout and "\x1b" not in scored.stdout
    assert "notes.jpg" in scored.stderr
    rows = tiny.csv_rows("answers.csv")
    assert {row["prediction"] for row in rows} == {"'=SUM(1)", HOSTILE[2]}

    predicted = cli("predict", "Result/tiny", others, "--json")
    lines = {line["path"]: line for line in map(json.loads, predicted.stdout.splitlines())}
    assert len(lines) == len(rows) == 8 and "notes.jpg" in predicted.stderr
    for row in rows:
        line = lines[row["path"]]
        assert line["label"] == Path(row["path"]).parent.name
        assert line["probabilities"][line["label"]] == pytest.approx(
            float(row["probability"]), abs=1e-4
        )
    assert cudacnn.load().predict(rows[0]["path"])[0].label == lines[rows[0]["path"]]["label"]
    cli("predict", "Result/tiny", others / HOSTILE[0] / "notes.jpg", status=2)
    save_photos(others, 3, 6, ["x", "y", "z"])
    assert "unknown class x, y, z" in cli("test", "--data", others, status=2).stderr


def test_training_images_never_flatter_a_score_unannounced(cli, tmp_path):
    photos = save_photos(tmp_path / "photos", 60, 0)
    cli("train", tiny.write_config(tmp_path, data={"path": "photos", "test": 0.3}))
    held_out = cli.json("test")["images"]
    everything = cli("test", "--data", photos, "--json")
    assert json.loads(everything.stdout)["seen"] == 60 - held_out
    assert "flatters" in everything.stderr
    for path in sorted(photos.glob("*/*.png"))[::3]:
        path.unlink()
    save_photos(photos, 9, 7)
    assert cli.json("test")["seen"] == 0
    cli("train", "tiny.yaml", "data.seed=1")
    assert "different test splits" in cli("test", "Result/tiny", "Result/tiny-2", status=2).stderr


def test_check_counts_without_training(cli, tmp_path):
    result = cli.json("check", tiny.write_config(tmp_path))
    assert result["parameters"] == 6 * 28 + 12 * 73 + 3 * 13
    assert result["flops"] == 2 * (8 * 6 * 6 * 27 + 12 * 72 + 3 * 12)
    assert [layer["shape"] for layer in result["layers"]] == ["6x8x6", "6x4x3", "12", "3"]
    assert {split: sum(counts) for split, counts in result["images"].items()}["test"] == 23
    brief, whole = (cli("check", "tiny.yaml", *option).stdout for option in ([], ["--layers"]))
    assert "Pooling" in whole and "Pooling" not in brief
    assert brief.index("launches") < brief.index("class") and not Path("Result").exists()


def test_preview_shows_the_real_augmentation(cli, tmp_path):
    def columns(*overrides):
        cli("preview", tiny.write_config(tmp_path), *overrides, "--device", "cpu")
        return np.split(cv2.imread("preview.png"), 10, axis=1)

    plain, *epochs = columns()
    assert all((column == plain).all() for column in epochs) and plain.std() > 20
    assert len({column.tobytes() for column in columns("augment.rotate=20")}) == 10


def test_gradcheck_doctor_and_bench(cli, tmp_path):
    config = tiny.write_config(tmp_path, network=tiny.WITH_NORM)
    assert "all 8 gradients agree" in cli("gradcheck", config).stdout
    assert "all is well" in cli("doctor").stdout
    kernels = cli.json("bench", config, "--repeats", 1)["kernels"]
    assert sum(k["flops"] for k in kernels) == 2 * 16 * (
        2 * 8 * 6 * 6 * 27 + 3 * (12 * 72 + 3 * 12)
    )
    assert "of ceiling" in cli("bench", config, "--repeats", 1).stdout


def test_gradcheck_and_doctor_find_a_planted_fault(cli, tmp_path, monkeypatch):
    from cudacnn.kernels import ops
    from cudacnn.kernels.cpu.lowering import lower

    def faulty(op, context):
        if not (isinstance(op, ops.PointwiseGradient) and op.unpooling and op.dx):
            return lower(op, context)
        error = 1.1 if context.target.real == np.float32 else 1.05
        return lower(op, context) + lower(ops.Merge(op.dx, None, op.dx, "sum", (error, 0)), context)

    monkeypatch.setattr("cudacnn.kernels.cpu.program.lower", faulty)
    config = tiny.write_config(tmp_path)
    assert "conv.weight" in cli("gradcheck", config, "--device", "cpu", status=1).stderr
    assert "PointwiseGradient" in cli("doctor", "--device", "cpu", status=1).stderr


@pytest.mark.parametrize("metric, epoch", [("accuracy", 2), ("f1", 1), ("loss", 3), ("last", 4)])
def test_the_metric_chooses_the_best_epoch(metric, epoch):
    figures = [(0.9, 0.9, 0.5), (0.9, 0.8, 0.4), (0.8, 0.7, 0.3), (0.7, 0.6, 0.6)]
    history = [
        {"epoch": number, "val_accuracy": accuracy, "val_f1": f1, "val_loss": loss}
        for number, (accuracy, f1, loss) in enumerate(figures, 1)
    ]
    assert best_row(history, metric)["epoch"] == epoch


@pytest.mark.parametrize("min_steps, plan", [(3, "5 epochs of 4"), (25, "7 epochs of 4")])
def test_a_small_set_gets_enough_steps(cli, tmp_path, min_steps, plan):
    config = tiny.write_config(tmp_path, train={"epochs": None, "min_steps": min_steps})
    assert plan in cli("train", config).stderr
