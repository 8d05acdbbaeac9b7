"""What the commands show a person: listings, the progress bar, and the order and width of lines."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from cudacnn.config import find_config, recipe_names
from tests import tiny


def test_recipes_are_listed_and_printed(cli):
    lines = cli("recipes").stdout.splitlines()
    assert [line.split()[0] for line in lines] == recipe_names()
    assert all(30 < len(line) <= 80 for line in lines)
    assert cli("recipes", "mnist").stdout == find_config("mnist").read_text()
    assert "did you mean `mnist`" in cli("recipes", "minst", status=2).stderr
    assert "Conv" in json.loads(cli("recipes", "--schema").stdout)["$defs"]


def test_runs_are_ranked_on_validation(cli, tmp_path):
    assert "no runs" in cli("runs").stderr
    config = tiny.write_config(tmp_path)
    cli("train", config, "train.lr=0")
    trained = cli("train", config).stdout
    cli("train", config, "data.validation=0", "--output", "Result/grid/point")
    shutil.copytree("Result/tiny", "Result/cut")
    Path("Result/cut/last.safetensors").write_bytes(b"cut short")
    flipped = shutil.copytree("Result/tiny", Path("Result/flipped")) / "last.safetensors"
    flipped.write_bytes(flipped.read_bytes().replace(b"val_accuracy", b"val_accuracx", 1))
    runs = cli.json("runs")
    assert [(Path(run["path"]).name, run["state"], run["epochs"]) for run in runs] == [
        ("tiny-2", "finished", 3), ("tiny", "finished", 3), ("point", "finished", 3),
        ("cut", "damaged", 0), ("flipped", "damaged", 0),
    ]  # fmt: skip
    accuracy = f"{runs[0]['val_accuracy']:.2%}"
    assert f"validation accuracy {accuracy}" in trained and runs[2]["val_accuracy"] is None
    title, _, best, still, *_ = cli("runs").stdout.splitlines()
    assert title.endswith("tiny.npz") and accuracy in best and still.endswith("train.lr=0")


def test_training_fits_80_columns_and_names_its_report(cli):
    done = cli("train", "quickstart", "network=[{type: SoftMax}]", "train.epochs=2", "vote.every=1")
    assert [line for line in (done.stderr + done.stdout).splitlines() if len(line) > 80] == []
    assert f"report: {Path('Result/quickstart/report.html')}" in done.stdout
    assert done.stderr.count(" voted ") == 2


def test_one_bar_spans_the_run_and_shows_the_loss(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "40")
    shown = cli("train", tiny.write_config(tmp_path), "train.epochs=4").stderr
    for epoch in 1, 2, 3:
        loss = re.search(rf"epoch {epoch}/4  (loss \S+)", shown)[1]
        assert re.search(rf"epoch {epoch}/4  {25 * epoch}%\|.*\| \S+ left, {loss}", shown)
    assert "data: 55 training, 15 validation, 23\n  test images" in shown


def test_check_puts_its_warnings_last(cli, tmp_path):
    config = tiny.write_config(tmp_path, data={"classes": ["cat", "Cat", "dog"]})
    last = cli("check", config).stdout.splitlines()[-1]
    assert last.startswith("warning: These are separate classes")


def test_another_trainer_s_option_gets_our_key(cli, capsys):
    with pytest.raises(SystemExit):
        cli("train", "mnist", "--batch-size", "3")
    assert "did you mean `train.batch_size`? Keys are set as KEY=VALUE" in capsys.readouterr().err
