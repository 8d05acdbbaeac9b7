import argparse
import re
import statistics
import sys
from pathlib import Path

from cudacnn.cli.arguments import add_device, count
from cudacnn.config import load_config, recipe_names
from cudacnn.errors import InputError
from cudacnn.runs import folders
from cudacnn.runs.checkpoint import read_record
from cudacnn.system.console import say
from cudacnn.system.distributed import init_process_group
from cudacnn.system.shell import command_line
from cudacnn.training import launch
from cudacnn.training.resuming import find_resumption

MULTILABEL_METRIC = "mean_average_precision"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words",
        metavar="CONFIG [KEY=VALUE ...]",
        nargs="*",
        help="a YAML file or a recipe (see `cudacnn recipes`), and overrides such as train.lr=0.1",
    )
    parser.add_argument("--output", metavar="DIR", type=Path, help="by default Result/NAME")
    parser.add_argument(
        "--resume", metavar="CHECKPOINT", nargs="?", const="", help="by default the newest run's"
    )
    parser.add_argument(
        "--folds", metavar="K", type=count, help="cross-validate, and list the likely wrong labels"
    )
    add_device(parser)


def run(arguments: argparse.Namespace) -> None:
    words, given = arguments.words, arguments.resume
    if given and (_is_override(given) or _is_config(given)):  # --resume came before them
        words, given = [given, *words], ""
    overrides = [word for word in words if _is_override(word)]
    name, *extra = [word for word in words if word not in overrides] or [None]
    if extra:
        raise InputError(f"`{extra[0]}` is not an override, such as train.lr=0.1")
    if arguments.folds:
        overrides.append(f"data.folds={arguments.folds}")
    if given is not None:
        found = find_resumption(name, overrides, Path(given) if given else None, arguments.output)
        folder = launch.resume(found, arguments.device)
    elif name:
        folder = launch.start(load_config(name, overrides), arguments.output, arguments.device)
    else:
        raise InputError(f"name a config file, or a recipe: {', '.join(recipe_names())}")
    if init_process_group().rank == 0:
        say(_summary(folder), sys.stdout)


def _is_override(word: str) -> bool:
    return bool(re.match(r"[^=/\\]+=", word)) and not Path(word[:255]).exists()


def _is_config(word: str) -> bool:
    return word.endswith((".yaml", ".yml")) or (word in recipe_names() and not Path(word).exists())


def _summary(folder: Path) -> str:
    folds = folders.trained_folds(folder)
    models = [folders.find_model(run) for run in folds or [folder]]
    records = [read_record(model) for model in models]
    rows = [record.progress.history[-1] for record in records]
    # With several labels, accuracy asks for all of an image's to be right, which says little.
    metric = MULTILABEL_METRIC if any(MULTILABEL_METRIC in key for key in rows[0]) else "accuracy"
    name = metric.replace("_", " ")
    scores = [row[key] for row in rows if (key := f"val_{metric}") in row]
    if folds:
        mean, spread = statistics.mean(scores), statistics.stdev(scores)
        averaged = name if name.startswith("mean") else f"mean {name}"
        lines = [
            f"{folder}: {len(folds)} folds, {averaged} {mean:.2%}, std {spread:.2%}",
            f"likeliest wrong labels first: {folder / folders.OUT_OF_FOLD}",
        ]
    else:
        score = f", validation {name} {scores[0]:.2%}" if scores else ""
        lines = [f"{models[0]}: epoch {rows[0]['epoch']}{score}"]
        if (out_of_fold := rows[0].get(f"oof_{metric}")) is not None:
            lines.append(f"out-of-fold {name} on the training images: {out_of_fold:.2%}")
    if (report := folder / folders.REPORT).exists():
        lines.append(f"report: {report}")
    if "test" in records[0].fingerprint:
        lines.append(f"To score the test split: {command_line('cudacnn', 'test', folder)}")
    return "\n".join(lines)
