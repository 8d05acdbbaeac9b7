"""Summarises runs by their validation scores, for `cudacnn runs`."""

import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from cudacnn.config import saved_config
from cudacnn.errors import InputError
from cudacnn.runs import folders
from cudacnn.runs.checkpoint import Record, read_record
from cudacnn.runs.history import best_row

SWEEP_DEPTH = 2  # a sweep's runs are in a folder of their own


class RunSummary(Struct, frozen=True):
    """A row of `cudacnn runs`, with the scores of the run's best epoch, or its folds' mean."""

    path: str
    state: Literal["finished", "unfinished", "damaged"]
    overrides: list[str]
    data: str | None = None
    epochs: int = 0
    seconds: float = 0.0
    val_accuracy: float | None = None
    val_loss: float | None = None


def compare_runs(folder: Path) -> list[RunSummary]:
    """The runs in a folder, grouped by their data, with the most accurate of each group first."""
    summaries = [_summary(run) for run in _runs_in(folder, SWEEP_DEPTH)]
    return sorted(summaries, key=lambda s: (not s.data, s.data or "", -(s.val_accuracy or -1)))


def _runs_in(folder: Path, depth: int) -> Iterator[Path]:
    if folders.origin_of(folder):
        yield folder
    elif depth:
        for inner in sorted(folder.glob("*/")):
            yield from _runs_in(inner, depth - 1)


def _summary(run: Path) -> RunSummary:
    origin = folders.origin_of(run)
    overrides = [f"{each.key}={each.text}" for each in origin.overrides] if origin else []
    summary = RunSummary(
        str(run), "finished" if folders.is_finished(run) else "unfinished", overrides
    )
    members = folders.trained_folds(run) or [run]
    newest = [folders.newest_in(each) for each in members]
    try:
        records = [read_record(path) for path in newest if path]
        return _with_scores(summary, records) if records else summary
    except (InputError, KeyError):  # no checksum was verified, so a row may lack a column
        return replace(summary, state="damaged")


def _with_scores(summary: RunSummary, records: list[Record]) -> RunSummary:
    config = saved_config(records[0].config, records[0].name, records[0].source)
    histories = [record.progress.history for record in records]
    chosen = [row for history in histories if (row := best_row(history, config.train.metric))]

    def mean(key: str) -> float | None:
        return statistics.mean(row[key] for row in chosen) if chosen else None

    return replace(
        summary,
        data=", ".join(config.data.paths) or config.data.dataset,
        epochs=max(map(len, histories)),
        seconds=sum(row["seconds"] for history in histories for row in history),
        val_accuracy=mean("val_accuracy"),
        val_loss=mean("val_loss"),
    )
