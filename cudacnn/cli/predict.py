import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from cudacnn.cli.arguments import MODEL_HELP, add_device, add_json
from cudacnn.data import find_images, prepare
from cudacnn.errors import InputError
from cudacnn.inference.model import Model, Prediction
from cudacnn.system.console import printable, say

FILES_AT_ONCE = 512


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument(
        "paths",
        metavar="IMAGE_OR_FOLDER",
        nargs="+",
        type=Path,
        help="folders are searched recursively",
    )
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
            attempts = zip(chosen, pool.map(read, chosen), strict=True)
            images = {path: image for path, image in attempts if image is not None}
            answers = model.predict_stored(list(images.values()), arguments.vote)
            for path, answer in zip(images, answers, strict=True):
                print(_line(path, answer, arguments.json))
            labelled.update(images)
    # A stray file in a folder is only skipped; one that was asked for by name is an error.
    named = (set(paths) & set(arguments.paths)) - labelled
    if named or not labelled:
        raise InputError(f"{len(set(paths) - labelled)} of {len(paths)} files could not be read")


def _line(path: Path, answer: Prediction, as_json: bool) -> str:
    if as_json:
        return json.dumps({"path": str(path), **vars(answer)})
    return printable(f"{path}: {answer.label} ({answer.probabilities[answer.label]:.1%})")
