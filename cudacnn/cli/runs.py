import argparse
import itertools
import json
import os
from pathlib import Path

from msgspec.structs import asdict

from cudacnn.cli.arguments import add_json
from cudacnn.runs.comparison import RunSummary, compare_runs
from cudacnn.runs.folders import RESULTS
from cudacnn.system.console import duration, printable, say, table

HEADER = ["run", "epochs", "val acc", "val loss", "time"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", metavar="DIR", nargs="?", type=Path, default=RESULTS, help="by default Result"
    )
    add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    runs = compare_runs(arguments.folder)
    if arguments.json:
        print(json.dumps([asdict(each) for each in runs]))
    elif runs:
        print(_as_text(runs))
    else:
        say(f"there are no runs in {arguments.folder}{os.sep}; try: cudacnn train quickstart")


def _as_text(runs: list[RunSummary]) -> str:
    header, *lines = table(HEADER, [_cells(each) for each in runs]).splitlines()
    sections = []
    for data, rows in itertools.groupby(zip(runs, lines, strict=True), lambda row: row[0].data):
        title = printable(f"data: {data}" if data else "without a readable checkpoint:")
        body = [f"{line}  {_notes(each)}".rstrip() for each, line in rows]
        sections.append("\n".join([title, f"{header}  overrides", *body]))
    return "\n\n".join(sections)


def _cells(run: RunSummary) -> list[object]:
    return [
        run.path if run.state == "finished" else f"{run.path} ({run.state})",
        run.epochs,
        "-" if run.val_accuracy is None else f"{run.val_accuracy:.2%}",
        "-" if run.val_loss is None else f"{run.val_loss:.4f}",
        duration(run.seconds),
    ]


def _notes(run: RunSummary) -> str:
    """The table's title already names the data."""
    return printable(" ".join(each for each in run.overrides if each != f"data.path={run.data}"))
