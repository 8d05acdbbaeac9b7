import argparse
from pathlib import Path

from cudacnn.api.classifier import Classifier
from cudacnn.cli.arguments import MODEL_HELP
from cudacnn.system.console import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument(
        "file", metavar="FILE", type=Path, help="FILE.onnx, or FILE.safetensors for the weights"
    )


def run(arguments: argparse.Namespace) -> None:
    print(printable(Classifier.open([arguments.model], "cpu").export(arguments.file)))
