import argparse
import json
import math
from pathlib import Path
from typing import Any, get_args

from cudacnn.cli.arguments import MODEL_HELP, add_device, add_json, count
from cudacnn.config.schema import VoteMode
from cudacnn.errors import InputError
from cudacnn.inference.ensemble import EnsembleEvaluation
from cudacnn.inference.metrics import Scores
from cudacnn.inference.model import Model
from cudacnn.system.console import counted, printable, say, table
from cudacnn.system.files import require_place, write_csv

TOP = 5
CLASSES_FOR_TOP = 10  # with fewer, the top five are most of the answers
COLUMNS = ("label", "prediction", "probability", "correct")  # after the image's path or index


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models", metavar="MODEL", nargs="*", help=f"{MODEL_HELP}; by default the newest run"
    )
    parser.add_argument("--vote", action="store_true", help="also score by voting over views")
    parser.add_argument("--mode", choices=get_args(VoteMode), help="instead of vote.mode")
    parser.add_argument(
        "--data", metavar="PATH", type=Path, help="labelled images to score instead"
    )
    parser.add_argument(
        "--batch-size", metavar="N", type=count, help="the scores do not depend on it"
    )
    parser.add_argument("--csv", metavar="FILE", type=Path, help="write each image's prediction")
    add_json(parser)
    add_device(parser)


def run(arguments: argparse.Namespace) -> None:
    if arguments.mode and not arguments.vote and len(arguments.models) < 2:
        raise InputError("--mode has no effect without --vote or several models")
    if arguments.csv:
        _require_replaceable(arguments.csv)
    models = [Model.open(name, arguments.device) for name in arguments.models or [None]]
    say(f"device: {models[0].backend.description}")
    exam = EnsembleEvaluation(models, arguments.data, arguments.batch_size)
    for finding in exam.findings:
        say(finding)
    mode = arguments.mode or models[0].config.vote.mode
    each, plain = exam.scores(False, mode if len(models) > 1 else "soft")
    result = {"images": len(plain.labels), **_figures(plain, exam.classes)}
    result["seen"] = int(exam.seen.sum())
    if exam.seen.any() and not exam.seen.all():
        unseen = plain.select(~exam.seen)
        result["unseen"] = {"images": len(unseen.labels), **_figures(unseen, exam.classes)}
    result["models"] = [
        {"path": str(model.checkpoint.path), "accuracy": scores.accuracy}
        for model, scores in zip(models, each, strict=True)
    ]
    final = plain
    if arguments.vote:
        _, final = exam.scores(True, mode)
        views = max(len(model.voting(True).views) for model in models)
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
    columns = {"precision": scores.precision, "recall": scores.recall, "f1": scores.class_f1}
    by_class: dict[str, dict[str, float | None]] = {}
    for index, name in enumerate(classes):
        by_class[name] = {"images": int(scores.support[index])}
        for key, column in columns.items():
            by_class[name][key] = None if math.isnan(column[index]) else float(column[index])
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

    def percent(share: float | None) -> str:
        return "-" if share is None else f"{share:.1%}"

    rows = [
        [name, row["images"], percent(row["precision"]), percent(row["recall"]), percent(row["f1"])]
        for name, row in result["classes"].items()
    ]
    lines = [table(["class", "images", "precision", "recall", "F1"], rows), ""]
    for model in result["models"]:
        alone = f": {model['accuracy']:.2%}" if len(result["models"]) > 1 else ""
        lines.append(printable(f"model     {model['path']}{alone}"))
    lines.append(f"accuracy  {accuracy(result)} on {counted(result['images'], 'image')}")
    if unseen := result.get("unseen"):
        lines.append(f"unseen    {accuracy(unseen)} on {counted(unseen['images'], 'image')}")
    if f"top{TOP}" in result:
        lines.append(f"top {TOP}     {result[f'top{TOP}']:.2%}")
    if vote := result.get("vote"):
        how = f"{vote['mode']} vote of {counted(vote['views'], 'view')}"
        lines.append(f"voted     {accuracy(vote)}, {100 * vote['gain']:+.2f} points by a {how}")
    return "\n".join(lines)


def _require_replaceable(path: Path) -> None:
    """A slip must not cost a table of labels or a checkpoint."""
    require_place(path)
    if path.exists():
        with path.open("rb") as file:
            start = file.read(100)
        if start and ",".join(COLUMNS).encode() not in start:
            raise InputError(f"{path} holds something other than predictions: choose another --csv")


def _write_predictions(path: Path, exam: EnsembleEvaluation, scores: Scores) -> None:
    split, classes = exam.splits[0], exam.classes
    rows: list[list[object]] = [["path" if split.paths else "index", *COLUMNS]]
    for sample, image in enumerate(split.paths or range(len(split))):
        label, answer = scores.labels[sample], scores.predictions[sample]
        probability = round(float(scores.confidence[sample]), 6)
        rows.append([image, classes[label], classes[answer], probability, int(label == answer)])
    write_csv(path, rows, "utf-8-sig")
