import argparse
import json
from pathlib import Path
from typing import get_args

from msgspec.structs import fields

from cudacnn.api.classifier import Classifier
from cudacnn.api.testing import TOP, Figures, HeldOutSplit, ScoringOptions, score
from cudacnn.cli.arguments import MODEL_HELP, add_device, add_json, add_thresholds, add_vote, count
from cudacnn.config.schema import VoteMode
from cudacnn.system.console import counted, printable, say, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models", metavar="MODEL", nargs="*", help=f"{MODEL_HELP}; by default the newest run"
    )
    add_vote(parser, "also score by voting over views")
    parser.add_argument("--mode", choices=get_args(VoteMode), help="instead of vote.mode")
    add_thresholds(parser)
    parser.add_argument(
        "--split", choices=get_args(HeldOutSplit), default="test", help="the run's split to score"
    )
    parser.add_argument(
        "--data", metavar="PATH", type=Path, help="labelled images to score instead"
    )
    parser.add_argument(
        "--batch-size", metavar="N", type=count, help="the scores do not depend on it"
    )
    parser.add_argument("--csv", metavar="FILE", type=Path, help="write each image's prediction")
    parser.add_argument(
        "--report", metavar="FILE.html", type=Path, help="write a report on the scored images"
    )
    add_json(parser)
    add_device(parser)


def run(arguments: argparse.Namespace) -> None:
    options = ScoringOptions(*(getattr(arguments, field.name) for field in fields(ScoringOptions)))
    models = Classifier.open(arguments.models, arguments.device).models
    for model in models:
        model.batch_size = arguments.batch_size or model.batch_size
    say(f"device: {models[0].device}")
    result = score(models, options)
    print(json.dumps(result) if arguments.json else _as_text(result, models[0].multilabel))


def _as_text(result: Figures, multilabel: bool) -> str:
    def on_images(figures: Figures) -> str:
        return f"{_accuracy(figures)} on {counted(figures['images'], 'image')}"

    lines = [_class_table(result["classes"], multilabel), ""]
    for model in result["models"]:
        alone = f": {_headline(model, multilabel)}" if len(result["models"]) > 1 else ""
        lines.append(printable(f"model     {model['path']}{alone}"))
    if multilabel:
        lines.append(f"mAP       {_shown(result['mean_average_precision'], '.4f')}")
        lines.append(f"mean F1   {_shown(result['f1'], '.2%')}")
    lines.append(f"{'all right' if multilabel else 'accuracy '} {on_images(result)}")
    if unseen := result.get("unseen"):
        lines.append(f"unseen    {on_images(unseen)}")
    if whole := result.get("with_copies"):
        lines.append(f"          {on_images(whole)}, with the copies")
    if f"top{TOP}" in result:
        lines.append(f"top {TOP}     {result[f'top{TOP}']:.2%}")
    if result["roc_auc"] is not None:
        lines.append(f"ROC AUC   {result['roc_auc']:.4f}")
    lines.append(f"ECE       {result['calibration_error']:.2%} (the expected calibration error)")
    if result["unknown"]:
        lines.append(f"unknown   {counted(result['unknown'], 'image')}")
    for name, chosen in result.get("thresholds", {}).items():
        row = result["classes"][name]
        outcome = f"recall {_shown(row['recall'])} and precision {_shown(row['precision'])}"
        lines.append(printable(f"threshold {chosen['threshold']:.4g} for {name} gives {outcome}"))
    if vote := result.get("vote"):
        how = f"{vote['mode']} vote of {counted(vote['views'], 'view')}"
        lines.append(f"voted     {_accuracy(vote)}, {100 * vote['gain']:+.2f} points by a {how}")
        if multilabel:
            lines.append(f"          {_headline(vote, multilabel)}")
        if vote["voted_images"] < vote["images"]:
            lines.append(f"          on only the {vote['voted_images']:,} least certain")
    return "\n".join(lines)


def _class_table(classes: Figures, multilabel: bool) -> str:
    def with_interval(row: Figures, key: str) -> str:
        if row[key] is None:
            return "-"
        low, high = row[f"{key}_interval"]
        return f"{row[key]:.1%} " + f"({100 * low:.0f}-{100 * high:.0f})".rjust(8)

    area, heading = ("average_precision", "AP") if multilabel else ("roc_auc", "ROC AUC")
    rows = [
        [
            name,
            row["images"],
            *(with_interval(row, key) for key in ("precision", "recall")),
            *(_shown(row[key]) for key in ("specificity", "f1")),
            _shown(row[area], ".3f"),
        ]
        for name, row in classes.items()
    ]
    shares = "precision (95%)", "recall (95%)", "specificity", "F1"
    return table(["class", "images", *shares, heading], rows)


def _headline(figures: Figures, multilabel: bool) -> str:
    if multilabel:
        return f"mAP {_shown(figures['mean_average_precision'], '.4f')}"
    return f"{figures['accuracy']:.2%}"


def _accuracy(figures: Figures) -> str:
    low, high = figures["interval"]
    return f"{figures['accuracy']:.2%} (95% interval {low:.2%} to {high:.2%})"


def _shown(value: float | None, style: str = ".1%") -> str:
    return "-" if value is None else format(value, style)
