"""From a config's `data:` section to splits that are ready for the network."""

from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from cudacnn.data.dataset import Dataset
from cudacnn.data.findings import review
from cudacnn.data.inventory import BeforeSlowWork, explaining_memory_errors, read_inventory
from cudacnn.data.options import DataOptions
from cudacnn.data.preprocessing.statistics import normalisation
from cudacnn.data.provenance import Provenance
from cudacnn.data.samples import SPLITS, TEST, TRAIN, Samples, abridged, escape_non_utf8
from cudacnn.data.splits.assign import new_splits, next_fold, restored_splits
from cudacnn.data.splits.findings import copy_groups, review_splits
from cudacnn.data.splits.run_images import UNUSED, RunImages
from cudacnn.data.summary import reading_findings, summarise
from cudacnn.data.unlabelled import with_unlabelled
from cudacnn.errors import InputError

PADDED = (
    "The images are padded, since a centre crop would drop over half of a typical one; "
    "data.size=[HEIGHT,WIDTH] or data.fit chooses otherwise"
)


@explaining_memory_errors()
def load_dataset(
    options: DataOptions,
    resumed: Provenance | None = None,
    ancestor: Provenance | None = None,
    before_slow_work: BeforeSlowWork = lambda source: None,
    earlier_folds: Sequence[Provenance] = (),
    teacher: Provenance | None = None,
) -> Dataset:
    """Reads the data, and splits and normalises it.

    A `resumed` run keeps its own splits. What an `ancestor` or `teacher` saw is not held out. A new
    fold goes on from `earlier_folds`, if those were drawn under other rules than today's.
    """
    earlier_folds = [fold for fold in earlier_folds if fold.images.has_old_rules]
    if begun := resumed or next(iter(earlier_folds), None):
        data = begun.read(options, before_slow_work)
    else:
        data = read_inventory(options, before_slow_work=before_slow_work)
    given, layout, images = data.stored.samples, data.stored.layout, data.identities
    models = [model for model in (ancestor, teacher) if model]
    uses = np.min([np.full(len(data.labels), UNUSED), *(model.uses(data) for model in models)], 0)
    if resumed:
        assigned = restored_splits(given, images.digests, resumed.images_among(data))
    elif earlier_folds:
        records = [fold.images for fold in earlier_folds]
        assigned = next_fold(
            given, data.labels, images.digests, data.groups, uses, records, options
        )
    else:
        assigned = new_splits(given, data.labels, images, data.groups, uses, options)
    splits = {
        name: replace(data.split(rows, weighted=split == TRAIN), groups=data.groups[rows])
        for split, name in enumerate(SPLITS)
        if len(rows := np.flatnonzero(assigned == split))
    }
    if "train" not in splits:
        raise InputError(f"{data.source.path} no longer holds any of the run's training images")
    train = splits["train"]
    if train.weights is not None and not train.weights.any():
        raise InputError("every training image has the weight 0")

    samples = replace(given, splits=assigned)
    learners = "teacher or starting weights" if teacher else "starting weights"
    findings = [
        *reading_findings(samples),
        *review(samples, data.labels, data.classes, images),
        *review_splits(given, assigned, data.search_classes, images, uses, options, learners),
        *_idle_skips(options, given),
        *([PADDED] if options.fit == "auto" and layout.fit == "pad" else []),
    ]
    record = RunImages.of(assigned, images)
    for model in [resumed] if resumed else models:
        record = record.having_seen(model.images.seen, model.images.all_hashes)
    if begun and begun.images.has_old_rules:
        record = replace(record, reader=begun.images.reader, left_out=begun.images.left_out)
    # Folds are normalised alike, so that they can share a frozen trunk's features.
    measured = data.split(np.flatnonzero(assigned < TEST)) if options.folds else train
    dataset = Dataset(
        data.classes,
        normalisation(layout, measured, options.normalize),
        train,
        splits.get("validation"),
        splits.get("test"),
        fingerprint={name: split.fingerprint(layout) for name, split in splits.items()},
        findings=tuple(map(escape_non_utf8, findings)),
        summary=summarise(samples, data.classes),
        skipped=[(escape_non_utf8(file), escape_non_utf8(why)) for file, why in samples.skipped],
        copies=copy_groups(samples, images.copies),
        record=record.tensors(),
        test_is_carved=bool(((assigned == TEST) & (given.splits == TRAIN)).any()),
    )
    return with_unlabelled(dataset, data, assigned) if options.unlabelled else dataset


def _idle_skips(options: DataOptions, samples: Samples) -> Iterator[str]:
    """Reports the names in `data.skip` that match nothing, and so may be misspelt."""
    reasons = {why for _, why in samples.skipped}
    if idle := [n for n in options.skip or () if not any(why.endswith(f" {n}") for why in reasons)]:
        yield f"data.skip names {abridged(idle)}, but no label or folder is called that"
