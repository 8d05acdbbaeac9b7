import argparse
import json
import math
from pathlib import Path
from typing import Any

from cudacnn.commands import MODEL_HELP, add_device, add_json, count
from cudacnn.console import printable, say, table
from cudacnn.errors import InputError
from cudacnn.examination import Examination
from cudacnn.files import write_csv
from cudacnn.metrics import Scores
from cudacnn.model import Model

TOP = 5
CLASSES_FOR_TOP = 10  # with fewer, the top five are most of the answers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models", metavar="MODEL", nargs="*", help=f"{MODEL_HELP}; by default the newest run"
    )
    parser.add_argument("--vote", action="store_true", help="also score by voting over views")
    parser.add_argument("--mode", choices=["soft", "logits", "hard"], help="instead of vote.mode")
    parser.add_argument(
        "--data", metavar="PATH", type=Path, help="labelled images to score instead"
    )
    parser.add_argument("--batch-size", metavar="N", type=count)
    parser.add_argument("--csv", metavar="FILE", type=Path, help="write each image's prediction")
    add_json(parser)
    add_device(parser)


def run(arguments: argparse.Namespace) -> None:
    if arguments.mode and not arguments.vote and len(arguments.models) < 2:
        raise InputError("--mode has no effect without --vote or several models")
    models = [Model.open(name, arguments.device) for name in arguments.models or [None]]
    say(f"device: {models[0].backend.description}")
    exam = Examination(models, arguments.data, arguments.batch_size)
    for finding in exam.findings:
        say(finding)
    mode = arguments.mode or models[0].config.vote.mode
    each, plain = exam.scores(False, mode if len(models) > 1 else "soft")
    result = {"images": len(plain.labels), **_figures(plain, exam.classes), "seen": exam.seen}
    result["models"] = [
        {"path": str(model.checkpoint.path), "accuracy": scores.accuracy}
        for model, scores in zip(models, each, strict=True)
    ]
    final = plain
    if arguments.vote:
        _, final = exam.scores(True, mode)
        views = max(len(model.ballot(True).views) for model in models)
        gain = final.accuracy - plain.accuracy
        result["vote"] = {
            "views": views,
            "mode": mode,
            "gain": gain,
            **_figures(final, exam.classes),
        }
    if arguments.csv:
        _write_predictions(arguments.csv, exam, final)
    print(json.dumps(result) if arguments.json else _as_text(result))


def _figures(scores: Scores, classes: tuple[str, ...]) -> dict[str, Any]:
    columns = scores.precision, scores.recall, scores.class_f1
    by_class = {
        name: {"images": images}
        | {
            k: None if math.isnan(v) else v
            for k, v in zip(("precision", "recall", "f1"), rest, strict=True)
        }
        for name, images, *rest in zip(
            classes, scores.support.tolist(), *(c.tolist() for c in columns), strict=True
        )
    }
    figures = {
        key: getattr(scores, key)
        for key in ("accuracy", "interval", "balanced_accuracy", "f1", "loss")
    }
    top = {f"top{TOP}": scores.top(TOP)} if len(classes) >= CLASSES_FOR_TOP else {}
    return figures | top | {"classes": by_class}


def _as_text(result: dict[str, Any]) -> str:
    def accuracy(figures: dict[str, Any]) -> str:
        low, high = figures["interval"]
        return f"{figures['accuracy']:.2%} (95% interval {low:.2%} to {high:.2%})"

    rows = [
        [
            name,
            row.pop("images"),
            *("-" if value is None else f"{value:.1%}" for value in row.values()),
        ]
        for name, row in result["classes"].items()
    ]
    lines = [table(["class", "images", "precision", "recall", "F1"], rows), ""]
    several = len(result["models"]) > 1
    for model in result["models"]:
        lines.append(
            printable(f"model     {model['path']}") + f": {model['accuracy']:.2%}" * several
        )
    lines.append(f"accuracy  {accuracy(result)} on {result['images']:,} images")
    if f"top{TOP}" in result:
        lines.append(f"top {TOP}     {result[f'top{TOP}']:.2%}")
    if vote := result.get("vote"):
        how = f"{vote['mode']} vote of {vote['views']} view{'s' * (vote['views'] > 1)}"
        lines.append(f"voted     {accuracy(vote)}, {100 * vote['gain']:+.2f} points by a {how}")
    return "\n".join(lines)


def _write_predictions(path: Path, exam: Examination, scores: Scores) -> None:
    split, classes = exam.splits[0], exam.classes
    answers = zip(
        split.paths or range(len(split)),
        scores.labels,
        scores.predictions,
        scores.probabilities,
        strict=True,
    )
    rows = [
        [
            image,
            classes[label],
            classes[answer],
            round(float(odds[answer]), 6),
            int(label == answer),
        ]
        for image, label, answer, odds in answers
    ]
    header = ["path" if split.paths else "index", "label", "prediction", "probability", "correct"]
    write_csv(path, [header, *rows], "utf-8-sig")
