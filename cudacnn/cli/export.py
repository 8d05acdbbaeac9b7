import argparse
from pathlib import Path

import numpy as np

from cudacnn import export
from cudacnn.cli.arguments import MODEL_HELP
from cudacnn.errors import Failure, InputError
from cudacnn.inference.model import Model
from cudacnn.system.console import printable, quantity, say
from cudacnn.system.files import replace_file, require_replaceable

PRODUCER_FIELD = b"\x12\x07cudacnn"  # producer_name, as ONNX encodes it


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("file", metavar="FILE.onnx", type=Path, help="the file to write")


def run(arguments: argparse.Namespace) -> None:
    file = arguments.file
    if file.suffix.lower() != ".onnx":
        raise InputError(f"{file} must name a file that ends in .onnx")
    require_replaceable(file, PRODUCER_FIELD, "a model that cudacnn exported")
    model = Model.open(arguments.model, "cpu")  # a GPU's bf16 would blur the check
    exported = export.to_onnx(
        model.network, model.checkpoint.arrays, model.transform, model.classes
    )

    images = {"random": export.random_images(model.preprocessing)}
    try:
        images = {"real": export.real_images(model)} | images
    except (Failure, OSError) as error:
        say(f"checking on random images only: {error}")
    difference = export.largest_difference(exported, model, np.concatenate([*images.values()]))
    counts = " and ".join(f"{len(each)} {kind}" for kind, each in images.items())
    agreement = f"the largest difference in a probability is {difference:.1e}, on {counts} images"
    if not difference <= export.TOLERANCE:
        raise Failure(f"ONNX Runtime disagrees with the model, so nothing was written: {agreement}")
    replace_file(file, exported)
    print(printable(f"{file}: {quantity(len(exported), 'B')}. Under ONNX Runtime, {agreement}"))
