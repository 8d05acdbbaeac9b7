"""Gathers the report's parts. Users' names reach only the template, which escapes them."""

import math
from dataclasses import dataclass
from pathlib import Path

import jinja2
import numpy as np

from cudacnn.data import Dataset, DataSplit
from cudacnn.inference.metrics import Scores
from cudacnn.inference.model import Model
from cudacnn.report import charts, diagram, pictures
from cudacnn.report.activation_maps import ActivationMap
from cudacnn.runs.history import Row
from cudacnn.system.console import printable, quantity
from cudacnn.system.files import replace_file

MISTAKES, PAIRS = 12, 10
LABELLED_CLASSES = 20  # past this, a confusion matrix has no room for names and counts


@dataclass(frozen=True)
class Mistake:
    source: str
    label: str
    answer: str
    probability: float
    picture: str
    heat: str | None


def write_report(path: Path, model: Model, dataset: Dataset, history: list[Row]) -> None:
    splits = {"validation": dataset.validation, "test": dataset.test, "training": dataset.train}
    split_name, split = next((name, split) for name, split in splits.items() if split)
    scores = Scores(model.vote_totals(split.images, split.rows).scores(), split.labels)
    evidence = ActivationMap(model.network, model.checkpoint.arrays)
    epoch = model.checkpoint.record.progress.epoch
    page = _template().render(
        record=model.checkpoint.record,
        checkpoint=model.checkpoint.path.name,
        device=model.backend.description,
        network=model.network,
        classes=model.classes,
        dataset=dataset,
        history=history,
        split_name=split_name,
        scores=scores,
        curves=charts.curves(history, epoch),
        diagram=diagram.draw(model.network, model.config.layers),
        filters=pictures.first_filters(model.network, model.checkpoint.arrays),
        mapped_layers=evidence.layers,
        mistakes=_mistakes(model, split, scores, evidence),
        **_confusion(scores),
    )
    replace_file(path, page.encode(errors="backslashreplace"))


def _mistakes(
    model: Model, split: DataSplit, scores: Scores, evidence: ActivationMap
) -> list[Mistake]:
    confidence, numbers = scores.probabilities.max(1), model.preprocessing
    wrong = np.flatnonzero(scores.predictions != scores.labels)
    worst = wrong[np.argsort(-confidence[wrong], kind="stable")[:MISTAKES]]
    start = model.transform.crop // 2
    seen = tuple(map(slice, start, start + model.transform.grid))
    mistakes = []
    for sample, stored in zip(worst, split.read(split.rows[worst]), strict=True):
        view, answer = stored[seen] / numbers.full_scale, scores.predictions[sample]
        heat = evidence.heat((view - numbers.mean) / numbers.std, answer)
        mistakes.append(
            Mistake(
                split.paths[sample] if split.paths else f"image {split.rows[sample]}",
                model.classes[scores.labels[sample]],
                model.classes[answer],
                confidence[sample],
                *pictures.view_and_heat(view, heat, numbers.dtype == "uint8"),
            )
        )
    return mistakes


def _confusion(scores: Scores) -> dict[str, object]:
    """The matrix, as cells or as a chart, and the commonest (truth, answer, count) errors."""
    classes = len(scores.support)
    counts = np.zeros((classes, classes), np.int32)
    np.add.at(counts, (scores.labels, scores.predictions), 1)
    errors = [(t, a, counts[t, a]) for t, a in np.argwhere(counts) if t != a]
    pairs = sorted(errors, key=lambda error: -error[2])[:PAIRS]
    if classes <= LABELLED_CLASSES:
        return {"pairs": pairs, "counts": counts.tolist()}
    return {"pairs": pairs, "matrix": charts.confusion(counts)}


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cudacnn.report", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters |= {
        "percent": lambda share: "-" if math.isnan(share) else f"{share:.1%}",
        "commas": "{:,}".format,
        "quantity": quantity,
    }
    return environment.get_template("template.html")
