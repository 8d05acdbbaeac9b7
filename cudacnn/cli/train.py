import argparse
import re
import sys
from pathlib import Path

from cudacnn.cli.arguments import add_device
from cudacnn.config import load_config, recipe_names
from cudacnn.errors import InputError
from cudacnn.runs import folders
from cudacnn.runs.checkpoint import read_record
from cudacnn.system.console import say
from cudacnn.system.distributed import init_process_group
from cudacnn.system.shell import command_line
from cudacnn.training import session
from cudacnn.training.resuming import find_resumption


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
    add_device(parser)


def run(arguments: argparse.Namespace) -> None:
    words, given = arguments.words, arguments.resume
    if given and (_is_override(given) or _is_config(given)):  # --resume came before them
        words, given = [given, *words], ""
    overrides = [word for word in words if _is_override(word)]
    name, *extra = [word for word in words if word not in overrides] or [None]
    if extra:
        raise InputError(f"`{extra[0]}` is not an override, such as train.lr=0.1")
    if given is not None:
        found = find_resumption(name, overrides, Path(given) if given else None, arguments.output)
        folder = session.resume(found, arguments.device)
    elif name:
        folder = session.start(load_config(name, overrides), arguments.output, arguments.device)
    else:
        raise InputError(f"name a config file, or a recipe: {', '.join(recipe_names())}")
    if init_process_group().rank == 0:
        say(_summary(folder), sys.stdout)


def _is_override(word: str) -> bool:
    return bool(re.match(r"[^=/\\]+=", word)) and not Path(word[:255]).exists()


def _is_config(word: str) -> bool:
    return word.endswith((".yaml", ".yml")) or (word in recipe_names() and not Path(word).exists())


def _summary(folder: Path) -> str:
    model = folders.find_model(folder)
    record = read_record(model)
    row = record.progress.history[-1]
    score = f", validation accuracy {row['val_accuracy']:.2%}" if "val_accuracy" in row else ""
    lines = [f"{model}: epoch {row['epoch']}{score}"]
    if (report := folder / folders.REPORT).exists():
        lines.append(f"report: {report}")
    if "test" in record.fingerprint:
        lines.append(f"To score the test split: {command_line('cudacnn', 'test', folder)}")
    return "\n".join(lines)
