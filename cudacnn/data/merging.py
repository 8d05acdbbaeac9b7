"""Joins the photos of several folders into one set, whose classes are merged by name."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from cudacnn.data.classes import in_class_order, label_indices
from cudacnn.data.samples import SPLITS, TRAIN, Samples
from cudacnn.data.sources import Source
from cudacnn.errors import InputError


def merged(sources: Sequence[Source]) -> Source:
    """Joins the sources. A photo that two of them list is kept once, as the first has it."""
    if len(sources) == 1:
        return sources[0]
    for source in (each for each in sources if each.arrays is not None):
        raise InputError(f"{source.path} holds arrays, but a list in data.path takes only photos")
    parts = [source.samples for source in sources]

    def joined(column: str, default: object, dtype: type) -> np.ndarray | None:
        given = [getattr(part, column) for part in parts]
        if all(each is None for each in given):
            return None
        filled = zip(given, parts, strict=True)
        return np.concatenate(
            [np.full(len(p.labels), default, dtype) if c is None else c for c, p in filled]
        )

    labels, classes = _labels(parts)
    samples = Samples(
        labels,
        np.concatenate([part.splits for part in parts]),
        joined("weights", 1, np.float32),
        joined("groups", "", object),
        paths := joined("paths", "", object),
        sources=np.repeat(np.arange(len(parts)), [len(part.labels) for part in parts]),
        classes=classes,
        origins=_origins(sources),
        notes=list(dict.fromkeys(note for part in parts for note in part.notes)),
        skipped=[each for part in parts for each in part.skipped],
        findings=[each for part in parts for each in part.findings],
    )
    assert paths is not None and samples.sources is not None
    first_source = dict(zip(paths[::-1], samples.sources[::-1], strict=True))
    is_first = samples.sources == [first_source[path] for path in paths]
    return replace(sources[0], samples=samples.select(is_first))


def _labels(parts: Sequence[Samples]) -> tuple[np.ndarray, tuple[str, ...] | None]:
    if all(part.labels.ndim == 1 for part in parts):
        return np.concatenate([part.labels for part in parts]), parts[0].classes
    classes = in_class_order(name for part in parts for name in part.classes or part.label_names)
    each = [label_indices(part, classes) for part in parts]
    flags = [one if one.ndim == 2 else one[:, None] == np.arange(len(classes)) for one in each]
    return np.concatenate(flags), tuple(classes)


def _origins(sources: Sequence[Source]) -> dict[int, str]:
    origins = {}
    for split in range(len(SPLITS)):
        own = [each for each in sources if split in each.samples.splits]
        if own:
            is_partial = split != TRAIN and len(own) < len(sources)
            places = " and ".join(str(each.path) for each in own)
            origins[split] = places + ", and held out from the rest" * is_partial
    return origins
