"""From a config's `data:` section, or a path, to splits that are ready for the network."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from cudacnn.data.carve import carve
from cudacnn.data.classes import classes_of, label_indices
from cudacnn.data.dataset import Dataset, DataSplit, Layout, Preprocessing
from cudacnn.data.download import QUICKSTART, REMOTES, fetch
from cudacnn.data.findings import review
from cudacnn.data.options import DataOptions
from cudacnn.data.samples import SPLITS, TEST, TRAIN, spelt_out
from cudacnn.data.sources import Source, Stored, open_source, store, store_as_trained
from cudacnn.data.statistics import normalisation
from cudacnn.data.storage import Request
from cudacnn.errors import InputError

Findings = tuple[str, ...]
PADDED = (
    "The images are padded, since a centre crop would drop over half of a typical one; "
    "data.size=[HEIGHT,WIDTH] or data.fit chooses otherwise"
)


@contextmanager
def _within_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise InputError(
            "the data does not fit in memory; lower data.size, or keep the images as files, "
            "which are streamed from the disk"
        ) from None


@_within_memory()
def load_dataset(options: DataOptions, trained: Layout | None = None) -> Dataset:
    """`trained` is the layout of a checkpoint that was trained on this data."""
    stored, classes, findings = _store_and_carve(_open(options), options, trained)
    splits = {
        name: _split(stored, classes, split)
        for split, name in enumerate(SPLITS)
        if split in stored.samples.splits
    }
    train = splits["train"]
    if train.weights is not None and not train.weights.any():
        raise InputError("every training image has the weight 0")
    return Dataset(
        classes,
        normalisation(stored.layout, train, options.normalize),
        train,
        splits.get("validation"),
        splits.get("test"),
        fingerprint={name: _fingerprint(split, stored.layout) for name, split in splits.items()},
        findings=findings,
    )


@_within_memory()
def load_test_split(
    options: DataOptions, preprocessing: Preprocessing, classes: Sequence[str]
) -> tuple[DataSplit, Findings]:
    """The test split of the data that a model was trained on, as that model must see it."""
    if options.path and not Path(options.path).exists():
        cure = "name the images to score with --data"
        raise InputError(f"{options.path}, which the model was trained on, is gone; {cure}")
    source = _open(options)
    stored, _, findings = _store_and_carve(source, options, preprocessing.layout)
    testing = stored.samples.splits == TEST
    if not testing.any():
        raise InputError(f"{source.path} has no test split; name the images to score with --data")
    if stored.layout != preprocessing.layout:
        readable = replace(source, samples=stored.samples)
        return _prepared(readable.select(testing), preprocessing, classes)[0], findings
    return _split(stored, classes, TEST), findings


@_within_memory()
def load_labelled(
    path: str | Path, preprocessing: Preprocessing, classes: Sequence[str]
) -> tuple[DataSplit, Findings]:
    """Every image at the path, unless the data itself sets some aside for scoring."""
    source = open_source(Path(path).absolute())
    splits = source.samples.splits
    last = splits == splits.max()
    if not last.all():
        source = source.select(last)
        source.samples.findings.append(
            f"{path} is split already, so only its {SPLITS[splits.max()]} split is scored"
        )
    return _prepared(source, preprocessing, classes)


def _open(options: DataOptions) -> Source:
    names = tuple(options.classes or ())
    if options.path is not None:
        path = Path(options.path)
    elif options.dataset == "quickstart":
        path = QUICKSTART
    elif options.dataset is not None:
        path = fetch(options.dataset)
        names = names or REMOTES[options.dataset].classes or ()
    else:
        raise InputError(
            "the config names no data; add data.path=FOLDER to the command, or set data.dataset"
        )
    source = open_source(path)
    if names and source.arrays is None:
        raise InputError("data.classes names integer labels, but these photos' classes have names")
    return replace(source, samples=replace(source.samples, classes=names)) if names else source


def _store_and_carve(
    source: Source, options: DataOptions, trained: Layout | None
) -> tuple[Stored, tuple[str, ...], Findings]:
    request = Request(options.height_width, options.fit, options.channels)
    stored = store_as_trained(source, request, trained)
    if TRAIN not in stored.samples.splits:
        raise InputError(f"{source.path} has no training images")
    classes = classes_of(stored.samples)
    labels = label_indices(stored.samples, classes)
    samples = replace(stored.samples, splits=carve(stored.samples, labels, stored.digests, options))
    findings = *samples.findings, *review(samples, labels, classes, stored.digests, options)
    if options.fit == "auto" and stored.layout.fit == "pad":
        findings += (PADDED,)
    return replace(stored, samples=samples), classes, tuple(map(spelt_out, findings))


def _prepared(
    source: Source, preprocessing: Preprocessing, classes: Sequence[str]
) -> tuple[DataSplit, Findings]:
    stored = store(source, Request.exactly(preprocessing.layout))
    split = _split(stored, classes, stored.samples.splits[0])
    return replace(split, weights=None), tuple(map(spelt_out, stored.samples.findings))


def _split(stored: Stored, classes: Sequence[str], split: int) -> DataSplit:
    rows = np.flatnonzero(stored.samples.splits == split)
    samples = stored.samples.select(rows)
    return DataSplit(
        stored.images,
        rows,
        label_indices(samples, classes),
        samples.weights if split == TRAIN else None,
        None if samples.paths is None else samples.paths.tolist(),
        stored.digests[rows],
    )


def _fingerprint(split: DataSplit, layout: Layout) -> str:
    digest = hashlib.sha256(layout.model_dump_json(exclude={"value_range"}).encode())
    for column in (split.digests, split.labels, split.weights):
        if column is not None:
            digest.update(column.tobytes())
    return digest.hexdigest()[:16]
