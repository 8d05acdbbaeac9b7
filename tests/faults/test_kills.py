"""SIGKILL and a full disk."""

import errno
import os
import signal
from pathlib import Path

import pytest

from benchmarks.kills import kill_and_resume
from tests.faults import traps
from tests.faults.running import assert_same_run, capped, command, metrics, progress, stop_at

KILL = "send('SIGKILL')"
KILLED = -signal.SIGKILL
DISK_FULL = traps.fail(OSError(errno.ENOSPC, "No space left on device"))


def test_a_few_random_kills_lose_nothing(tmp_path):
    counts = kill_and_resume(tmp_path, kills=3, epochs=12)
    assert counts["kills"] >= 3 and counts["lost"] == counts["different runs"] == 0


@pytest.mark.parametrize("call", [1, 2, 3, 4], ids=["config", "best", "last", "metrics"])
def test_a_kill_as_each_file_is_written(cli, config, unbroken, call):
    trap = f"arm(before('os.fsync', {KILL}, {call}))"
    command("train", config, "--output", "run", prelude=trap, status=KILLED)
    cli("train", config, "--output", "run", *["--resume"] * (call > 1))
    assert_same_run("run", unbroken)
    assert not list(Path("run").glob("*.partial"))


def test_a_run_killed_between_its_best_and_its_last_gets_both(cli, config):
    cli("train", config, "train.epochs=1", "--output", "run")
    Path("run/last.safetensors").unlink()
    cli("train", "--resume", "run")
    assert progress("run") == progress("run", "best")


def test_a_long_epoch_is_saved_on_a_timer(cli, config, unbroken):
    trap = f"arm([single_steps(), every_save(), before('os.fsync', {KILL}, 4)])"
    arguments = "train", config, "train.save_every=1e-9", "--output", "run"
    command(*arguments, prelude=trap, status=KILLED)
    assert progress("run").epoch == 0 and progress("run").step
    cli("train", "--resume", "run")
    assert_same_run("run", unbroken)


def test_a_run_killed_before_its_first_checkpoint_keeps_its_overrides(cli, config):
    overridden = "train", config, "train.lr=0.05"
    cli(*overridden, "--output", "unbroken")
    command(*overridden, prelude=f"arm(at_step(2, {KILL}))", status=KILLED)
    stop_at(cli, 2, "train", "--resume")
    assert "applying" not in cli("train", config, "--resume").stderr
    assert_same_run("Result/tiny", "unbroken")


def test_an_extension_outlives_a_kill_in_its_first_epoch(cli, unbroken):
    trap = f"arm([every_save(), before('os.fsync', {KILL}, 4)])"  # after config, metrics and last
    command("train", "--resume", unbroken, "train.epochs=5", prelude=trap, status=KILLED)
    assert progress(unbroken).epoch == 3
    cli("train", "--resume", unbroken)
    assert len(metrics(unbroken)) == 5


def test_a_full_disk_leaves_the_last_checkpoint(cli, config, unbroken):
    stop_at(cli, 9, "train", config, "--output", "run")
    good = Path("run/last.safetensors").read_bytes()
    failure = command("train", "--resume", "run", prelude=capped("FSIZE", len(good) // 2), status=1)
    assert "cannot write run/" in failure.stderr
    assert Path("run/last.safetensors").read_bytes() == good
    assert not list(Path("run").glob("*.partial"))
    cli("train", "--resume", "run")
    assert_same_run("run", unbroken)


def test_a_failure_of_the_final_save_fails_the_command(cli, config, unbroken):
    stop_at(cli, 16, "train", config, "--output", "run")
    good = progress("run")
    with traps.before("os.fsync", DISK_FULL, 3):
        failure = cli("train", "--resume", "run", status=1)
    assert "safetensors: No space left on device" in failure.stderr and not failure.stdout
    assert progress("run") == good
    cli("train", "--resume", "run")
    assert_same_run("run", unbroken)


def test_no_checkpoint_names_a_best_that_could_not_be_written(cli, config, monkeypatch):
    def fail_for_the_best(descriptor):
        for partial in Path("run").glob(".best.*"):
            if os.path.samestat(os.fstat(descriptor), partial.stat()):
                DISK_FULL()

    monkeypatch.setattr(os, "fsync", fail_for_the_best)
    assert "best.safetensors" in cli("train", config, "--output", "run", status=1).stderr
    assert not list(Path("run").glob("*.safetensors"))
