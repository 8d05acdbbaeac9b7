"""Finds the images on which to score a trained model, and says which of them it has seen."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from cudacnn.data.dataset import DataSplit
from cudacnn.data.digests import are_among
from cudacnn.data.inventory import Inventory, explaining_memory_errors
from cudacnn.data.preprocessing.storage import Request
from cudacnn.data.provenance import Provenance
from cudacnn.data.samples import SPLITS, TEST, TRAIN
from cudacnn.data.sources import Source, open_test_source, store
from cudacnn.data.splits import groups
from cudacnn.data.splits.run_images import UNUSED
from cudacnn.data.summary import reading_findings
from cudacnn.errors import InputError

USE_DATA = "name the images to score with --data"


class HeldOut(Struct, frozen=True):
    split: DataSplit  # prepared as the model must see it
    seen: np.ndarray  # whether the model has seen each image, or a copy of it
    findings: tuple[str, ...]
    left_out: DataSplit | None = None  # of the data's own split, as copies of training images


@explaining_memory_errors()
def load_held_out(run: Provenance, classes: Sequence[str], split: int = TEST) -> HeldOut:
    """The run's own test or validation images, wherever in its data they now are."""
    if not (run.options.path or run.options.dataset):
        raise InputError(f"the model has no record of its data; {USE_DATA}")
    for path in (path for path in run.options.paths if not Path(path).exists()):
        raise InputError(f"{path}, which the model was trained on, is gone; {USE_DATA}")
    data = run.read(run.options)
    record, images, given = run.images_among(data), data.identities, data.stored.samples.splits
    own, uses, name = record.held_out(split), record.uses(images), SPLITS[split]
    if len(record.seen) and (uses == UNUSED).all():
        problem = f"{data.source.path} has changed: it holds none of the images that the run knew"
        raise InputError(f"{problem}, so its {name} split cannot be found; {USE_DATA}")
    seen = groups.lowest(images.copies, uses) < split

    # The data's own split may have grown since. A carved one is only ever what the run held out.
    offered = given == split
    chosen = np.where(offered, are_among(images.digests, own) | ~seen, uses == split)
    chosen &= offered | (given == TRAIN)
    findings = reading_findings(data.stored.samples)
    if copies := int((offered & ~chosen).sum()):
        findings.append(f"Left out {copies:,} {name} images that are copies of training images")
    if (missing := len(own) - int(chosen.sum())) > 0:
        problem = f"{missing:,} of the run's {len(own):,} {name} images are gone or altered"
        if not offered.any() and 2 * missing > len(own):
            raise InputError(f"the data has changed: {problem}; {USE_DATA}")
        findings.append(f"The data has changed: {problem}")
    if not chosen.any():
        raise InputError(f"the run has no {name} split; {USE_DATA}")

    def prepared(rows: np.ndarray) -> DataSplit:
        if data.stored.layout == run.preprocessing.layout:
            return replace(data.split(rows), labels=data.labels_of(rows, classes))
        part = replace(data.source, samples=data.stored.samples).select(rows)
        return _prepared(part, run, classes).split(np.arange(len(rows)))

    left_out = prepared(np.flatnonzero(offered & ~chosen)) if copies else None
    return HeldOut(prepared(np.flatnonzero(chosen)), seen[chosen], tuple(findings), left_out)


@explaining_memory_errors()
def load_labelled(path: str | Path, run: Provenance, classes: Sequence[str]) -> HeldOut:
    """Every image at the path, unless the data itself sets some aside for scoring."""
    source = open_test_source(Path(path).absolute(), run.options, classes)
    splits = source.samples.splits
    last = splits == splits.max()
    if not last.all():
        source = source.select(last)
        source.samples.findings.append(
            f"{path} is split already, so only its {SPLITS[splits.max()]} split is scored"
        )
    data = _prepared(source, run, classes)
    seen = groups.lowest(data.identities.copies, run.uses(data)) < TEST
    seen |= are_among(data.stored.digests, run.images.left_out)
    findings = tuple(reading_findings(data.stored.samples))
    return HeldOut(data.split(np.arange(len(seen))), seen, findings)


def _prepared(source: Source, run: Provenance, classes: Sequence[str]) -> Inventory:
    stored = store(source, Request.exactly(run.preprocessing.layout))
    return Inventory(source, stored, tuple(classes), run.options)
