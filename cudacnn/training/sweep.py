"""A grid of runs, each in a folder named by a hash of its config, so that a sweep can resume."""

import hashlib
import math
import re
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path

from cudacnn.config import Config
from cudacnn.errors import InputError
from cudacnn.runs.checkpoint import read_record
from cudacnn.runs.folders import LAST
from cudacnn.runs.history import Row, best_row
from cudacnn.training import session
from cudacnn.training.preparation import prepare_run
from cudacnn.training.resuming import newest_checkpoint

SEED = "train.seed"
MAX_RUNS = 10_000


def grid(overrides: Sequence[str]) -> dict[str, list[str]]:
    """Each key's values, which commas separate except within brackets or quotes."""
    axes: dict[str, list[str]] = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or key in axes:
            raise InputError(f"`{override}` must give one new key its values, as train.lr=0.1,0.05")
        values, depth = [""], 0
        for token in re.findall(r"\"[^\"]*\"|'[^']*'|.", text):
            depth += (token in "[{") - (token in "]}")
            if token == "," and not depth:
                values.append("")
            else:
                values[-1] += token
        axes[key] = list(dict.fromkeys(map(str.strip, values)))
    if (count := math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise InputError(f"that is {count:,} runs; a sweep may have {MAX_RUNS:,}")
    return axes


def folder_name(point: dict[str, str], config: Config) -> str:
    words = [
        f"{key.rpartition('.')[2]}-{value}"
        for key, value in sorted(point.items())
        if key != "data.path"
    ]
    readable = re.sub(r"[^\w.-]+", "", "_".join(words), flags=re.ASCII)[:100]
    return f"{readable or 'run'}_{hashlib.sha256(config.to_yaml().encode()).hexdigest()[:8]}"


def check_point(config: Config, folder: Path, device: str) -> None:
    """Makes every check that training would: of the data, the network, the weights and memory."""
    if config.data.cross_validates:
        problem = "a sweep trains one fold at a time: name them, as in data.fold=1,2,3"
        raise config.error("data.folds", problem)
    run = prepare_run(config, device, folder, newest_checkpoint(folder), quiet=True)
    if not run.dataset.validation:
        raise config.error("data.validation", "a sweep needs a validation split to be ranked on")
    session.check(run)


def train_point(config: Config, folder: Path, device: str) -> Row:
    """Trains what is left of one run, and returns its best epoch."""
    session.train(prepare_run(config, device, folder, newest_checkpoint(folder)))
    history = read_record(folder / LAST).progress.history
    return best_row(history, config.train.metric) or history[-1]


def keys_without_effect(results: Sequence[tuple[dict[str, str], Hashable]]) -> Iterator[str]:
    """Keys whose values all give the same result, as rates do when a probe leaves no steps."""
    for key in results[0][0] if results else ():
        others = [(frozenset((point | {key: ""}).items()), result) for point, result in results]
        if len(results) > len(dict(others)) == len(set(others)):
            yield key
