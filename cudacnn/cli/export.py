import argparse
from pathlib import Path

from cudacnn.api.classifier import Classifier
from cudacnn.cli.arguments import MODEL_HELP, add_thresholds
from cudacnn.system.console import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument(
        "file", metavar="FILE", type=Path, help="FILE.onnx, or FILE.safetensors for the weights"
    )
    parser.add_argument(
        "--weights",
        choices=["fp32", "fp16", "int8"],
        default="fp32",
        help="store smaller weights, if they cost at most a point of accuracy",
    )
    parser.add_argument("--data", metavar="PATH", help="check those on these labelled images")
    add_thresholds(parser)
    parser.add_argument("--unknown", action="store_true", help="also flag unknown images")


def run(arguments: argparse.Namespace) -> None:
    keys = "weights", "recall", "precision", "unknown", "data"
    model = Classifier.open([arguments.model], "cpu")
    print(printable(model.export(arguments.file, **{key: getattr(arguments, key) for key in keys})))
