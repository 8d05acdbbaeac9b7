"""Arguments that several commands share."""

import argparse

MODEL_HELP = "a run's folder, a checkpoint, or a config (its newest run)"


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a YAML file, or a recipe's name")
    parser.add_argument(
        "overrides", metavar="KEY=VALUE", nargs="*", default=[], help="such as train.lr=0.1"
    )


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="auto (the default), cpu, cuda or cuda:N")


def add_vote(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument("--vote", action="store_true", help=purpose)
    parser.add_argument(
        "--vote-below",
        metavar="P",
        type=float,
        help="vote only on images whose top probability is below P",
    )


def add_thresholds(parser: argparse.ArgumentParser) -> None:
    for metric in "recall", "precision":
        parser.add_argument(
            f"--{metric}",
            metavar="CLASS=P",
            action="append",
            help=f"decide that class by the threshold that gives this {metric} on held-out images",
        )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON rather than text")


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, not {text!r}")
    return int(text)
