"""Scores models on labelled images, for `cudacnn test` and `model.test`."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from cudacnn.config.schema import VoteMode
from cudacnn.data import DataSplit
from cudacnn.data.samples import SPLITS
from cudacnn.errors import InputError
from cudacnn.inference import novelty
from cudacnn.inference.ensemble import EnsembleEvaluation
from cudacnn.inference.metrics import Scores, is_at_chance, label_names
from cudacnn.inference.model import from_checkpoints
from cudacnn.inference.predictor import Predictor, most_views, votes_of
from cudacnn.inference.thresholds import Decision, Targets, decision_for
from cudacnn.inference.voting import is_uncertain
from cudacnn.runs.models import whole_history
from cudacnn.system.console import say
from cudacnn.system.files import require_replaceable, require_unedited, write_csv

HeldOutSplit = Literal["test", "validation"]
Figures = dict[str, Any]  # as `test --json` prints them

TOP = 5
CLASSES_FOR_TOP = 10  # with fewer, the top five are most of the answers
SUMMARY = (
    "accuracy", "interval", "balanced_accuracy", "f1", "specificity", "roc_auc",
    "mean_average_precision", "loss", "calibration_error",
)  # fmt: skip
COLUMNS = ("label", "prediction", "probability", "correct")  # after the image's path or index
REPORT_MARK = b"cudacnn report</title>"


class ScoringOptions(Struct, frozen=True):
    """The options of `cudacnn test`. Creating them refuses what could not work."""

    data: Path | None = None
    split: HeldOutSplit = "test"
    vote: bool = False
    vote_below: float | None = None
    recall: Targets = None
    precision: Targets = None
    csv: Path | None = None
    report: Path | None = None
    mode: VoteMode | None = None

    def __post_init__(self) -> None:
        if self.split not in get_args(HeldOutSplit):
            raise InputError(f"the split must be test or validation, not `{self.split}`")
        if self.data and self.split != "test":
            raise InputError("--split picks from the run's own data, so it cannot go with --data")
        if self.csv:
            require_unedited(self.csv, COLUMNS)
        if self.report:
            require_replaceable(self.report, REPORT_MARK, "a report")


def score(
    models: Sequence[Predictor], options: ScoringOptions, name_of: Callable[[str], str] = str
) -> Figures:
    """Scores the models, and writes any table or report. Those call a file by its `name_of`."""
    votes = votes_of(models, options.vote, options.vote_below)
    if options.mode and not any(votes) and len(models) < 2:
        raise InputError("--mode has no effect without --vote or several models")
    reported = from_checkpoints(models[:1], "a report") if options.report else []
    decide = decision_for(models, options.recall, options.precision)
    evaluation = EnsembleEvaluation(models, options.data, SPLITS.index(options.split), decide)
    classes, seen = evaluation.classes, evaluation.seen
    warnings = [*evaluation.findings, *decide.notes]
    if options.split == "validation":
        warnings += _validation_warnings(models, decide)
    for warning in warnings:
        say(warning)

    mode = options.mode or models[0].vote.mode
    plain_mode = mode if len(models) > 1 else "soft"
    each, plain, unknown, confidence = evaluation.scores(plain_mode)
    result = _figures(plain, classes) | {"seen": int(seen.sum()), "unknown": int(unknown.sum())}
    if seen.any() and not seen.all():
        result["unseen"] = _figures(plain.select(~seen), classes)
    if left_out := evaluation.left_out_scores(plain_mode):
        result["with_copies"] = _figures(Scores.joined([plain, left_out]), classes)
    headlines = ["accuracy", *(["mean_average_precision"] if plain.multilabel else [])]
    result["models"] = [
        {"path": str(model.path)} | {key: _defined(getattr(scores, key)) for key in headlines}
        for model, scores in zip(models, each, strict=True)
    ]
    if decide.chosen:
        result["thresholds"] = _thresholds(decide)
    final, voted = plain, None
    if belows := [[vote.below] for vote in votes if vote]:
        final = evaluation.scores(mode, votes).together
        voted = int(is_uncertain(confidence, np.array(belows)).any(0).sum())
        result["vote"] = {
            "views": most_views(models, votes),
            "mode": mode,
            "voted_images": voted,
            "gain": final.accuracy - plain.accuracy,
            **_figures(final, classes),
        }
    at_chance = None if decide.chosen else _chance_warning(plain)
    result["at_chance"] = bool(at_chance)
    for warning in filter(None, [at_chance, novelty.change_notice(unknown.sum(), len(unknown))]):
        say(warning)
        warnings.append(warning)

    split = evaluation.splits[0]
    split = replace(split, paths=split.paths and [*map(name_of, split.paths)])
    if options.csv:
        _write_predictions(options.csv, split, classes, final)
    if options.report:
        from cudacnn.report.page import Scored, write_page

        voters = [model.path for model in models] if len(models) > 1 else []
        name = "given" if options.data else options.split
        scored = Scored(name, split, final, warnings, voters, voted, options.data)
        write_page(options.report, reported[0], scored, [whole_history(reported[0].checkpoint)])
        say(f"report: {options.report}")
    return result


def _validation_warnings(models: Sequence[Predictor], decide: Decision) -> list[str]:
    choices = {
        "the best checkpoint": any(model.is_best_of_run for model in models),
        "the thresholds": decide.has_thresholds,
    }
    chosen = " and ".join(what for what, is_chosen in choices.items() if is_chosen)
    return [f"The validation split chose {chosen}, which flatters the score"] if chosen else []


def _thresholds(decide: Decision) -> Figures:
    return {
        name: {
            "threshold": each.probability,
            "metric": each.metric,
            "target": each.target,
            "held_out": {"images": each.images, "recall": each.recall, "precision": each.precision},
            "too_few_images": each.too_few_images,
        }
        for name, each in decide.chosen.items()
    }


def _defined(value: Any) -> float | list[float] | None:
    """A number or an interval for JSON, which has None in place of NaN."""
    if isinstance(value, tuple):
        return None if math.isnan(value[0]) else list(value)
    return None if math.isnan(value) else float(value)


def _figures(scores: Scores, classes: tuple[str, ...]) -> Figures:
    columns: dict[str, Any] = {
        "precision": scores.precision,
        "precision_interval": scores.precision_intervals,
        "recall": scores.recall,
        "recall_interval": scores.recall_intervals,
        "specificity": scores.class_specificity,
        "f1": scores.class_f1,
        "roc_auc": scores.class_roc_auc,
        "average_precision": scores.class_average_precision,
    }
    figures = {
        "images": len(scores.labels),
        **{key: _defined(getattr(scores, key)) for key in SUMMARY},
    }
    if len(classes) >= CLASSES_FOR_TOP and not scores.multilabel:
        figures[f"top{TOP}"] = scores.top(TOP)
    by_class = {
        name: {"images": int(scores.support[index])}
        | {key: _defined(column[index]) for key, column in columns.items()}
        for index, name in enumerate(classes)
    }
    return figures | {"classes": by_class}


def _chance_warning(scores: Scores) -> str | None:
    score = scores.balanced_accuracy
    if (scores.support > 0).sum() < 2 or not is_at_chance(score, scores.chance, len(scores.labels)):
        return None
    return (
        f"This model is at chance on these images: its balanced accuracy is "
        f"{score:.1%}, and guessing gives {max(scores.chance, 1 / scores.classes):.1%}"
    )


def _write_predictions(
    path: Path, split: DataSplit, classes: tuple[str, ...], scores: Scores
) -> None:
    rows = zip(
        split.paths or range(len(split)),
        label_names(scores.labels, classes),
        label_names(scores.predictions, classes),
        scores.confidence.astype(float).round(6).tolist(),
        scores.correct.astype(int).tolist(),
        strict=True,
    )
    write_csv(path, [("path" if split.paths else "index", *COLUMNS), *rows])
