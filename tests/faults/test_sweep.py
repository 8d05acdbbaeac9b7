import json
import statistics
from pathlib import Path

import pytest

from cudacnn.training.sweep import grid
from tests.faults.running import (
    assert_same_run,
    command,
    contents,
    metrics,
    needs_mpi,
    stop_at,
)

GRID = "train.lr=0.0001,0.02", "train.seed=0,1,2"


def test_the_table_agrees_with_the_runs(cli, config):
    result = cli.json("sweep", config, *GRID, "train.metric=loss")
    assert [row["settings"] for row in result["rows"]] == [
        {"train.lr": "0.02"},
        {"train.lr": "0.0001"},
    ]
    lines = cli("sweep", config, *GRID, "train.metric=loss").stdout.splitlines()[1:]
    for row, line in zip(result["rows"], lines, strict=True):
        rate = row["settings"]["train.lr"]
        runs = Path("Result/tiny-sweep").glob(f"lr-{rate}_*")
        losses = [min(epoch["val_loss"] for epoch in metrics(run)) for run in runs]
        mean, spread = statistics.mean(losses), statistics.stdev(losses)
        assert [row["mean"], row["spread"], row["runs"]] == pytest.approx([mean, spread, 3])
        assert line.split() == [rate, f"{mean:.4f}", f"{spread:.4f}", "3", "0"]


def test_a_sweep_skips_what_is_done_and_resumes_what_is_not(cli, config):
    sweep = "sweep", config, "train.seed=0,1,2", "--output"
    table = cli(*sweep, "unbroken").stdout
    assert "repeat this command" in stop_at(cli, 30, *sweep, "runs").stderr
    (done,) = Path("runs").glob("seed-0*/last.safetensors")
    written = done.stat().st_mtime_ns
    again = cli(*sweep, "runs")
    assert again.stdout == table and done.stat().st_mtime_ns == written
    assert again.stderr.count("\nepoch") == 2 + 3 and "resuming at epoch 2" in again.stderr
    for run in Path("unbroken").glob("*/"):
        assert_same_run(Path("runs", run.name), run)


def test_the_sweeps_folder_stands_for_its_winner(cli, config):
    for rates, best in ("0.0001", "0.0001"), ("0.0001,0.02", "0.02"):
        done = cli("sweep", config, f"train.lr={rates}", "train.metric=loss", "--json")
        winner = json.loads(done.stdout)["winner"]
        assert f"lr-{best}_" in winner and f"the best run is {winner}" in done.stderr
        ours, its = (cli("test", each, "--json").stdout for each in ("Result/tiny-sweep", winner))
        assert json.loads(ours)["loss"] == json.loads(its)["loss"]


@pytest.mark.parametrize("rates", ["0.02,0.03", "0.03,0.02"])
def test_the_lower_loss_breaks_a_tie(cli, config, rates):
    rows = cli.json("sweep", config, f"train.lr={rates}")["rows"]
    first, second = (min(epoch["val_loss"] for epoch in metrics(row["best"])) for row in rows)
    assert rows[0]["mean"] == rows[1]["mean"] and first < second


def test_a_sweep_keeps_a_model_that_its_folder_already_holds(cli, config):
    cli("train", config, "--output", "run")
    before = Path("run/best.safetensors").read_bytes()
    assert "stands for" not in cli("sweep", config, "train.seed=4", "--output", "run").stderr
    assert Path("run/best.safetensors").read_bytes() == before


def test_an_edited_config_is_not_scored_by_its_old_runs(cli, config):
    cli("sweep", config, "train.seed=0")
    config.write_text(config.read_text().replace("units: 12", "units: 9"))
    assert cli("sweep", config, "train.seed=0").stderr.count("\nepoch") == 3


def test_a_diverged_point_is_counted_and_ranked_last(cli, config):
    for _ in "first", "again":
        rows = cli.json("sweep", config, "train.lr=1e30,0.02")["rows"]
        assert [(row["runs"], row["diverged"]) for row in rows] == [(1, 0), (0, 1)]
    assert "every run diverged" in cli("sweep", config, "train.lr=1e30", status=1).stderr


@needs_mpi
def test_all_ranks_move_on_from_a_point_that_only_the_writer_saw_diverge(config):
    trap = """
from cudacnn.training.checkpoint_writer import NotFinite
arm(before('cudacnn.training.checkpoint_writer.checkpoint_pieces', fail(NotFinite())))"""
    job = command("sweep", config, "train.seed=0,1", "--json", prelude=trap, ranks=2)
    (row,) = json.loads(job.stdout)["rows"]
    assert (row["runs"], row["diverged"]) == (1, 1)


def test_commas_within_brackets_and_quotes_do_not_separate(cli, config):
    assert grid(["a={b: [1, 2], c: 3},'x,y', 4,4"]) == {"a": ["{b: [1, 2], c: 3}", "'x,y'", "4"]}
    table = cli("sweep", config, "network.conv.kernel=[1,3],[3,1]", "train.epochs=1").stdout
    assert sorted(line.split()[0] for line in table.splitlines()[1:]) == ["[1,3]", "[3,1]"]


@pytest.mark.parametrize("words, complaint", [
    ("train.lr=0.1,fast", "fast"),
    ("train.lr=0.1 train.lr=0.2", "one new key"),
    ("data.validation=0.2,0", "validation split"),
    ("network.conv.kernel=3,5,99", "conv"),
    ("train.groups=[],[{match:\tnone,lr:\t1}]", "matches no parameter"),
    ("data.path=tiny.npz,absent.npz", "absent.npz"),
])  # fmt: skip
def test_a_bad_grid_is_refused_before_any_run(cli, config, words, complaint):
    before = contents(".")
    assert complaint in cli("sweep", config, *words.split(" "), status=2).stderr
    assert contents(".") == before
