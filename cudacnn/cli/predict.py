import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from cudacnn.api.classifier import Classifier
from cudacnn.cli.arguments import MODEL_HELP, add_device, add_json, add_thresholds, add_vote
from cudacnn.data.decode import OutOfMemory
from cudacnn.data.folders import find_images, images_in
from cudacnn.errors import Failure, InputError
from cudacnn.inference.model import Model, from_checkpoints
from cudacnn.inference.prediction import Prediction, predict
from cudacnn.inference.predictor import Predictor, votes_of
from cudacnn.runs.models import is_model
from cudacnn.system.console import above_progress, counted, printable, say
from cudacnn.system.files import require_unedited, write_csv


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=f"{MODEL_HELP}; several vote together")
    parser.add_argument(
        "paths", metavar="IMAGE_OR_FOLDER", nargs="+", help="folders are searched recursively"
    )
    add_vote(parser, "vote over each model's views")
    add_thresholds(parser)
    parser.add_argument("--csv", metavar="FILE", type=Path, help="write the labels to a table")
    parser.add_argument(
        "--probabilities", action="store_true", help="give the table a column for each class"
    )
    parser.add_argument("--explain", metavar="DIR", type=Path, help="draw a heat map of each image")
    add_json(parser)
    add_device(parser)


def run(arguments: argparse.Namespace) -> None:
    names, places = [arguments.model], list(arguments.paths)
    while len(places) > 1 and is_model(places[0]):
        names.append(places.pop(0))
    if arguments.probabilities and not (arguments.csv or arguments.json):
        raise InputError("--probabilities adds columns to a table, so it needs --csv FILE")
    found = {place: _images_at(place, arguments.explain) for place in places}
    paths = [path for each in found.values() for path in each]
    classifier = Classifier.open(names, arguments.device)
    models = classifier.models
    if arguments.csv:
        require_unedited(arguments.csv, _headings(models[0], with_probabilities=False))
    votes = votes_of(models, arguments.vote, arguments.vote_below)
    decide = classifier.decision(arguments.recall, arguments.precision)
    say(f"device: {models[0].device}")
    warnings = (model.unknown_warning for model in models if isinstance(model, Model))
    for warning in dict.fromkeys(filter(None, warnings)):
        say(warning)
    explanations = None
    if arguments.explain:
        from cudacnn.report.explanations import Explanations

        explained = from_checkpoints(models, "--explain")
        explanations = Explanations(explained, arguments.explain, _short_names(found))

    failures: list[Failure] = []
    rows: list[list[object]] = []
    for answers, chunk in predict(models, paths, votes, decide, failures):
        rows += (_row(answer, arguments.probabilities) for answer in answers)
        drawn: Sequence[Path | None] = [None] * len(answers)
        if explanations:
            drawn = explanations.write(chunk, [answer.label for answer in answers])
        if arguments.json or not arguments.csv:
            lines = map(_json_line, answers, drawn) if arguments.json else map(_line, answers)
            with above_progress(sys.stdout):
                print("\n".join(lines))
    for failure in failures:
        say(f"skipped {failure}")
    if arguments.csv and rows:
        table = write_csv(arguments.csv, [_headings(models[0], arguments.probabilities), *rows])
        say(f"wrote the labels of {counted(len(rows), 'image')} to {table}")
    if explanations and rows:
        say(f"drew {counted(len(rows), 'heat map')} in {arguments.explain}")
    _require_success(found, {row[0] for row in rows}, failures)


def _images_at(place: str, heat_maps: Path | None) -> list[str]:
    if not os.path.isdir(root := Path(place)):  # noqa: PTH112 (`is_dir` raises for some names)
        return [*map(str, find_images([root]))]
    if heat_maps and heat_maps.resolve().is_relative_to(root.resolve()):
        # A later run would take the heat maps for images to label.
        raise InputError(f"--explain {heat_maps} is within {place}; choose a folder outside it")
    if not (paths := images_in(root)):
        hint = "; models go before the images" if is_model(place) else ""
        raise InputError(f"there are no images in {place}{hint}")
    return paths


def _short_names(found: dict[str, list[str]]) -> dict[str, Path]:
    """Each image's path relative to the folder that it was found in."""
    roots = {place: place if Path(place).is_dir() else Path(place).parent for place in found}
    return {path: Path(path).relative_to(roots[place]) for place in found for path in found[place]}


def _headings(model: Predictor, with_probabilities: bool) -> list[str]:
    headings = ["path", *(["labels"] if model.multilabel else ["label", "probability"]), "unknown"]
    classes = list(model.classes) if with_probabilities else []
    while not set(headings).isdisjoint(classes):  # such as a class that is called `unknown`
        classes = [f"p_{name}" for name in classes]
    return headings + classes


def _row(answer: Prediction, with_probabilities: bool) -> list[object]:
    decided: list[object] = [answer.label, round(answer.probability, 6)]
    if answer.labels is not None:
        decided = [";".join(answer.labels)]
    probabilities = answer.probabilities.values() if with_probabilities else ()
    return [answer.path, *decided, int(answer.unknown), *(round(p, 6) for p in probabilities)]


def _line(answer: Prediction) -> str:
    labels = [answer.label] if answer.labels is None else answer.labels
    text = ", ".join(f"{label} ({answer.probabilities[label]:.1%})" for label in labels)
    doubt = ", but unknown: unlike the training images" if answer.unknown else ""
    return printable(f"{answer.path}: {text or 'no label'}{doubt}")


def _json_line(answer: Prediction, heat_map: Path | None) -> str:
    fields = {"path": answer.path, **vars(answer), "heat_map": heat_map and str(heat_map)}
    return json.dumps({key: value for key, value in fields.items() if value is not None})


def _require_success(
    found: dict[str, list[str]], labelled: set[object], failures: Sequence[Failure]
) -> None:
    """A stray file in a folder is only skipped, but every argument must yield an image."""
    if too_large := sum(isinstance(failure, OutOfMemory) for failure in failures):
        raise Failure(f"{counted(too_large, 'image')} did not fit in the free memory")
    if fruitless := [place for place, paths in found.items() if labelled.isdisjoint(paths)]:
        more = f", or {len(fruitless) - 1} more of the arguments" if len(fruitless) > 1 else ""
        raise InputError(f"no image could be read from {fruitless[0]}{more}")
