"""Runs each trainer as a user would: a whole command, on images that it has not seen before."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

# An installed package has its bytecode, so a warm-up run must be allowed to write that.
ENVIRONMENT = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}


class Result(NamedTuple):
    accuracy: float
    seconds: float  # to train; testing is not counted


class Cudacnn:
    """Its cache in `scratch` keeps compiled kernels between runs, but no images or features."""

    def __init__(self, scratch: Path, checkout: Path = Path(__file__).parents[2]) -> None:
        scratch.mkdir()
        self.run, self._cache = scratch / "run", scratch / "cache"
        paths = {"CUDACNN_CACHE": str(self._cache), "PYTHONPATH": str(checkout.absolute())}
        self._environment = ENVIRONMENT | paths

    def command(self, *words: object) -> str:
        line = [sys.executable, "-m", "cudacnn", *map(str, words)]
        return output_of(line, self._environment, self.run.parent)

    def train(self, task: Path, seed: int, overrides: Sequence[str] = ()) -> float:
        """Returns the seconds. Validation takes a tenth of the images, as it does by default."""
        kinds = "photos", "copies", "features", "maps"
        for folder in self.run, *(self._cache / kind for kind in kinds):
            shutil.rmtree(folder, ignore_errors=True)
        keys = f"data.path={task / 'train'}", "data.test=0", f"data.seed={seed}", *overrides
        started = time.perf_counter()
        self.command("train", "finetune", f"train.seed={seed}", *keys, "--output", self.run)
        return time.perf_counter() - started

    def measure(self, task: Path, seed: int, overrides: Sequence[str] = ()) -> Result:
        seconds = self.train(task, seed, overrides)
        return Result(self.accuracy(self.run, task), seconds)

    def accuracy(self, model: Path, task: Path) -> float:
        return json.loads(self.command("test", model, "--data", task / "test", "--json"))[
            "accuracy"
        ]


def timm_probe(task: Path, repository: str) -> Result:
    """Offline, so that it does not wait for the hub. Its time ends when its head is fitted."""
    script = Path(__file__).with_name("timm_probe.py")
    line = [sys.executable, str(script), str(task), repository.removeprefix("timm/")]
    started = time.time()
    printed = json.loads(output_of(line, ENVIRONMENT | {"HF_HUB_OFFLINE": "1"}, task))
    return Result(printed["accuracy"], printed["trained_at"] - started)


def output_of(line: list[str], environment: dict[str, str], folder: Path) -> str:
    done = subprocess.run(line, env=environment, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{' '.join(line)} failed:\n{done.stderr}")
    return done.stdout
