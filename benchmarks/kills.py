"""Kills training at random moments, and resumes it: python -m benchmarks.kills [KILLS]

A kill has lost something if it leaves a checkpoint that is unreadable, gone or older than before.
Each run that reaches its end is compared with an unbroken one.
"""

import contextlib
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from cudacnn.errors import InputError
from cudacnn.runs.checkpoint import read_checkpoint
from tests import tiny
from tests.faults.running import await_line, command, finished, metrics, outcome, started

KILLS_A_RUN = 10  # roughly
EARLY_SHARE = 0.2  # of the kills land during start-up, before training begins


def positions(run: Path) -> dict[str, tuple[int, int]]:
    found = {}
    for path in run.glob("*.safetensors"):
        with contextlib.suppress(InputError):
            progress = read_checkpoint(path).record.progress
            found[path.name] = progress.epoch, progress.step
    return found


def kill_and_resume(folder: Path, kills: int, epochs: int) -> Counter[str]:
    train = {"epochs": epochs, "batch_size": 8, "optimizer": "adamw", "average": 0.9}
    train["save_every"] = 0.002  # so that a save is nearly always under way
    config = tiny.write_config(folder, network=tiny.WITH_NORM, train=train, augment={"flip": True})
    unbroken, began = folder / "unbroken", time.perf_counter()
    with started("train", config, "--output", unbroken) as process:
        await_line(process, "run:")
        starting = time.perf_counter() - began
        finished(process, 0)
    training = time.perf_counter() - began - starting

    rng, counts = random.Random(0), Counter[str]()
    while counts["kills"] < kills:
        run, ended = folder / f"run-{counts['runs']}", False
        while not ended:
            arguments = ["train", config, "--output", run]
            arguments += ["--resume"] * (run / "config.yaml").exists()
            if counts["kills"] == kills:
                command(*arguments)
                break
            before = positions(run)
            with started(*arguments) as process:
                if is_early := rng.random() < EARLY_SHARE:
                    delay = rng.uniform(0, starting)
                else:
                    await_line(process, "run:")
                    delay = rng.uniform(0, 2 * training / KILLS_A_RUN)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(delay)
                    ended = finished(process, 0)
                    continue
            after = positions(run)
            counts["kills"] += 1
            counts["while starting"] += is_early
            counts["left a partial file"] += any(run.glob("*.partial")) and not is_early
            counts["lost"] += len(after) < len(list(run.glob("*.safetensors"))) or any(
                after.get(name, (-1, 0)) < position for name, position in before.items()
            )
        counts["runs"] += 1
        counts["different runs"] += any(read(run) != read(unbroken) for read in (outcome, metrics))
    return counts


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        result = kill_and_resume(
            Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 200, epochs=60
        )
    print(", ".join(f"{name}: {count}" for name, count in result.items()))
    sys.exit(bool(result["lost"] or result["different runs"]))
