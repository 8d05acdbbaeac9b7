import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from cudacnn.commands import MODEL_HELP, add_device, add_json
from cudacnn.console import printable, say
from cudacnn.data import find_images, prepare
from cudacnn.errors import InputError
from cudacnn.model import Model

FILES_AT_ONCE = 512


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("paths", metavar="IMAGE_OR_FOLDER", nargs="+", type=Path)
    parser.add_argument("--vote", action="store_true", help="vote over the model's views")
    add_json(parser)
    add_device(parser)


def run(arguments: argparse.Namespace) -> None:
    paths = find_images(arguments.paths)
    if not paths:
        raise InputError(f"there are no images in {', '.join(map(str, arguments.paths))}")
    model = Model.open(arguments.model, arguments.device)
    say(f"device: {model.backend.description}")

    def read(path: Path) -> np.ndarray | None:
        try:
            return prepare(path, model.preprocessing)
        except InputError as error:
            say(f"skipped {error}")
            return None

    labelled: set[Path] = set()
    with ThreadPoolExecutor(8) as pool:
        for start in range(0, len(paths), FILES_AT_ONCE):
            chosen = paths[start : start + FILES_AT_ONCE]
            images = {
                p: i for p, i in zip(chosen, pool.map(read, chosen), strict=True) if i is not None
            }
            answers = (
                model.predict_stored(np.stack(list(images.values())), arguments.vote)
                if images
                else []
            )
            for path, answer in zip(images, answers, strict=True):
                line = f"{path}: {answer.label} ({answer.probabilities[answer.label]:.1%})"
                print(
                    json.dumps({"path": str(path), **vars(answer)})
                    if arguments.json
                    else printable(line)
                )
            labelled.update(images)
    # A stray file in a folder is only skipped; one that was asked for by name is an error.
    named = (set(paths) & set(arguments.paths)) - labelled
    if named or not labelled:
        raise InputError(f"{len(set(paths) - labelled)} of {len(paths)} files could not be read")
