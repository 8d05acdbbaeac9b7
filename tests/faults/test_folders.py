"""Which run a command means, and that it overwrites no other's work."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from safetensors.numpy import save_file

from cudacnn.runs.checkpoint import read_tensors
from cudacnn.runs.folders import is_finished
from tests import tiny
from tests.faults import traps
from tests.faults.running import (
    ROOT,
    assert_same_run,
    await_line,
    command,
    contents,
    metrics,
    progress,
    started,
    stop_at,
)


@pytest.mark.parametrize("words", [
    "--resume",
    "tiny.yaml --resume",
    "--resume tiny.yaml",
    "--resume train.save_every=9",
    "--resume tiny.yaml train.save_every=9",
    "tiny.yaml train.save_every=9 --resume",
    "tiny.yaml --resume train.save_every=9",
    "--resume Result/tiny",
    "--resume Result/tiny/last.safetensors",
    "tiny.yaml --resume Result/tiny/last.safetensors train.save_every=9",
    "Result/tiny/config.yaml --resume",
    "--resume --output Result/tiny",
    "tiny.yaml --output Result/tiny --resume",
    "--resume Result/tiny/last.safetensors --output Result/tiny",
])  # fmt: skip
def test_every_form_of_resume_goes_on_in_place(cli, config, unbroken, words):
    stop_at(cli, 9, "train", config)
    assert "resuming at epoch 2" in cli("train", *words.split()).stderr
    assert [path.name for path in Path("Result").iterdir()] == ["tiny"]
    assert_same_run("Result/tiny", unbroken)


def test_a_config_resumes_its_own_newest_run(cli, config):
    for name in config, config, shutil.copy(config, "other.yaml"):
        stop_at(cli, 2, "train", name)
    cli("train", config, "--resume")
    assert [progress(f"Result/{name}").epoch for name in ("tiny", "tiny-2", "other")] == [0, 3, 0]


@pytest.mark.parametrize("ending", ["train.epochs=2", "train.patience=1 train.lr=0 train.epochs=9"])
def test_a_finished_run_is_preferred_to_a_later_aborted_one(cli, config, ending):
    cli("train", config, *ending.split(), "network.norm.statistics=running")
    stop_at(cli, 9, "train", config)
    photos = tiny.save_photos(Path("photos"), 3, 0)
    for words in ["test"], ["predict", config, photos], ["export", config, "model.onnx"]:
        assert "model: Result/tiny/best.safetensors\n" in cli(*words).stderr
    named = cli("test", "Result/tiny-2").stderr
    assert "model: Result/tiny-2/best.safetensors, of a run that has not finished" in named
    cli("train", "--resume")
    assert "model: Result/tiny-2/best.safetensors\n" in cli("test").stderr


def test_a_run_of_format_version_1_has_finished_if_it_reached_its_last_epoch(tmp_path):
    metadata, arrays = read_tensors(ROOT / "tests/fixtures/version1/stopped.safetensors")
    stopped = json.loads(metadata["progress"])
    epochs = yaml.safe_load(json.loads(metadata["config"]))["train"]["epochs"]
    for epoch, step in (stopped["epoch"], stopped["step"]), (epochs - 1, 0), (epochs, 0):
        moved = json.dumps(stopped | {"epoch": epoch, "step": step})
        save_file(arrays, tmp_path / "last.safetensors", metadata | {"progress": moved})
        assert is_finished(tmp_path) == (epoch == epochs)


def test_a_run_that_moves_to_another_folder_takes_its_best_along(cli, config):
    still = "train", config, "train.lr=0", "network.norm.statistics=running"  # epoch 1 stays best
    cli(*still, "--output", "unbroken")
    stop_at(cli, 16, *still, "--output", "old")
    before = contents("old")
    cli("train", "--resume", "old", "--output", "new")
    assert contents("old") == before and progress("new", "best").epoch == 1
    assert_same_run("new", "unbroken")


def test_going_back_to_the_best_does_not_overwrite_the_last(cli, config, unbroken):
    stop_at(cli, 9, "train", config)
    before, rewind = contents("Result/tiny"), ("train", "--resume", "Result/tiny/best.safetensors")
    assert "is later" in cli(*rewind, "--output", "Result/tiny", status=2).stderr
    cli(*rewind)
    assert contents("Result/tiny") == before
    assert_same_run("Result/tiny-2", unbroken)


def test_a_checkpoint_among_a_users_files_resumes_elsewhere(cli, config, unbroken):
    stop_at(cli, 9, "train", config, "--output", "run")
    Path("downloads").mkdir()
    shutil.copy("run/last.safetensors", "downloads")
    Path("downloads/metrics.csv").write_text("mine")
    before = contents("downloads")
    cli("train", "--resume", "downloads/last.safetensors")
    assert contents("downloads") == before and metrics("Result/tiny") == metrics(unbroken)


@pytest.mark.parametrize("words, complaint", [
    ("tiny.yaml --output unbroken", "already holds a run"),
    ("tiny.yaml --output mine", "log.txt would be overwritten"),
    ("tiny.yaml --output tiny.npz", "cannot write in tiny.npz"),
    ("--resume unbroken --output mine", "log.txt would be overwritten"),
    ("--resume", "there is no run"),
    ("--resume mine", "holds no run"),
    ("--resume absent", "does not exist"),
    ("tiny.yaml --resume --output absent", "holds no run"),
    ("tiny.yaml train.lr=fast", "train.lr=fast"),
    ("tiny.yaml network.conv.kernel=99", "conv"),
    ("tiny.yaml train.patience=2 data.validation=0", "needs a validation split"),
    ("tiny.yaml --device tpu", "tpu"),
])  # fmt: skip
def test_a_refused_command_writes_nothing(cli, unbroken, words, complaint):
    Path("mine").mkdir()
    Path("mine/log.txt").write_text("mine")
    before = contents(".")
    assert complaint in cli("train", *words.split(), status=2).stderr
    assert contents(".") == before


def test_check_refuses_the_data_that_train_would(cli, config):
    refused = cli("check", config, "train.patience=2", "data.validation=0", status=2)
    assert "needs a validation split" in refused.stderr


def test_two_processes_cannot_write_one_folder(cli, config, unbroken):
    stop_at(cli, 9, "train", config, "--output", "run")
    with started("train", "--resume", "run", prelude="arm(at_step(1, signal.pause))") as first:
        await_line(first, "resuming")
        saved = Path("run/config.yaml").read_bytes()
        second = command("train", "--resume", "run", "train.lr=0.5", status=2)
        assert "another process is training in run" in second.stderr
        assert Path("run/config.yaml").read_bytes() == saved
    cli("train", "--resume", "run")  # the lock died with its process
    assert_same_run("run", unbroken)


@pytest.mark.parametrize("resumes", [False, True])
def test_a_run_that_another_overtook_while_it_started_is_refused(cli, config, unbroken, resumes):
    if resumes:
        stop_at(cli, 2, "train", config, "--output", "run")
    overtake = lambda: shutil.copytree(unbroken, "run", dirs_exist_ok=True)  # noqa: E731
    with traps.before("cudacnn.runs.folders.claim", overtake):
        cli("train", config, "train.lr=0.5", "--output", "run", *["--resume"] * resumes, status=2)
    assert_same_run("run", unbroken)
