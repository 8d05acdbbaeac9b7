import argparse
import os
from pathlib import Path

from cudacnn.convert import convert_checkpoint, convert_config
from cudacnn.convert.data import DATASETS, SCALINGS
from cudacnn.errors import InputError
from cudacnn.system.console import printable
from cudacnn.system.files import replace_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD.txt", type=Path, help="a CUDA-CNN config")
    parser.add_argument("new", metavar="NEW.yaml", type=Path, help="must not exist yet")
    parser.add_argument(
        "--checkpoint", metavar="FILE", type=Path, help="a checkPoint.txt, for NEW.safetensors"
    )
    data = parser.add_mutually_exclusive_group()
    data.add_argument("--dataset", choices=DATASETS, help="by default inferred from the config")
    data.add_argument("--data", metavar="PATH", type=Path, help="your own labelled images")
    parser.add_argument(
        "--scaling", choices=SCALINGS, help="the original's reader; by default the likeliest"
    )


def run(arguments: argparse.Namespace) -> None:
    new, weights = arguments.new, arguments.checkpoint
    if new.suffix.lower() not in (".yaml", ".yml") or not new.parent.is_dir():
        raise InputError(f"{new} must end in .yaml, and lie in a folder that exists")
    model = new.with_suffix(".safetensors")
    for path in [new, model] if weights else [new]:
        if os.path.lexists(path):
            raise InputError(f"{path} exists already: remove it, or choose another name")

    data = arguments.dataset or arguments.data
    conversion = convert_config(arguments.old, new, data, arguments.scaling, bool(weights))
    files, notes = {new: conversion.text.encode()}, conversion.notes
    if weights:
        files[model], more = convert_checkpoint(conversion, weights)
        notes += more
    for path in reversed(files):  # the large one first, as it is the likelier to fail
        replace_file(path, files[path])
    for note in notes:
        print(printable(f"- {note}"))
    written = " and ".join(map(str, files))
    print(printable(f"wrote {written}: {conversion.network.parameter_count:,} parameters"))
