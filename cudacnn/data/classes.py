"""Gives classes their names and their order, and matches labels to them by name."""

from collections.abc import Iterable, Sequence

import numpy as np
from msgspec.structs import replace

from cudacnn.data.limits import MAX_CLASSES
from cudacnn.data.samples import TRAIN, Samples, abridged, class_name
from cudacnn.errors import InputError


def in_class_order(names: Iterable[str]) -> list[str]:
    """The distinct names, sorted."""
    classes = sorted(set(names))
    if all(name.isdecimal() for name in classes):
        classes.sort(key=len)  # 2 before 10
    return classes


def classes_of(samples: Samples) -> tuple[str, ...]:
    """The data's classes, in the order of the network's outputs."""
    if samples.classes is not None:
        classes = [class_name(name) for name in samples.classes]
    elif samples.labels.ndim == 2:
        classes = list(map(str, range(samples.labels.shape[1])))
    elif samples.paths is None:
        classes = [str(label) for label in np.unique(samples.labels)[: MAX_CLASSES + 1]]
    else:
        classes = in_class_order(samples.labels[samples.splits == TRAIN])
    if len(classes) > MAX_CLASSES:
        raise InputError(f"the data is past the limit of {MAX_CLASSES:,} classes")
    if len(set(classes)) < len(classes):
        raise InputError(f"two classes have the same name: {abridged(classes)}")
    if len(classes) < 2:
        raise InputError(
            f"training needs two classes or more, and the data has only {abridged(classes)}"
        )
    return tuple(classes)


def with_class_names(samples: Samples, names: Sequence[str]) -> Samples:
    """Gives integer labels the names in `data.classes`."""
    if samples.paths is None:
        return replace(samples, classes=tuple(names))
    if not all(map(str.isdecimal, labels := samples.label_names)):
        raise InputError("data.classes names integer labels, but these photos' classes have names")
    _require_name_for(max(map(int, labels), default=0), names)
    named = {label: class_name(names[int(label)]) for label in labels}
    if samples.labels.ndim == 1:
        renamed = np.array([named[label] for label in samples.labels], object)
    else:
        old = replace(samples, classes=tuple(named[name] for name in samples.classes or ()))
        renamed = label_indices(old, list(map(class_name, names)))
    return replace(samples, labels=renamed, classes=tuple(names))


def label_indices(samples: Samples, classes: Sequence[str]) -> np.ndarray:
    """The position in `classes` of each sample's class or, for several labels, a flag for each."""
    if samples.labels.ndim == 1:
        distinct, inverse = np.unique(samples.labels, return_inverse=True)
        return _positions(samples, distinct, classes)[inverse]
    used = np.flatnonzero(samples.labels.any(0))
    flags = np.zeros((len(samples.labels), len(classes)), bool)
    flags[:, _positions(samples, used, classes)] = samples.labels[:, used]
    return flags


def _positions(samples: Samples, labels: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """The position in `classes` of each of some distinct labels, which are in ascending order."""
    names = [str(label) for label in labels]
    if labels.dtype != object and len(labels):
        # Integer labels are indices into the class names, unless the names are numbers too.
        given = samples.classes or (None if all(map(str.isdecimal, classes)) else classes)
        if given is not None:
            _require_name_for(labels[-1], given)
            names = [class_name(given[label]) for label in labels]
    positions = {name: at for at, name in enumerate(classes)}
    if unknown := [name for name in names if name not in positions]:
        raise InputError(
            f"unknown class {abridged(unknown)}: the training images have only {abridged(classes)}"
        )
    return np.array([positions[name] for name in names], np.int32)


def _require_name_for(label: int, names: Sequence[str]) -> None:
    if label >= len(names):
        covered = f"the {len(names)} class names cover only 0 to {len(names) - 1}"
        raise InputError(f"the data has the label {label}, but {covered}")


def class_counts(labels: np.ndarray, classes: int = 0) -> np.ndarray:
    """How many samples have each class, from either form of `DataSplit.labels`."""
    return labels.sum(0) if labels.ndim == 2 else np.bincount(labels, minlength=classes)


def with_unlabelled_class(flags: np.ndarray) -> np.ndarray:
    """Adds a last column for the samples that have no label, so that they are shared out too."""
    return np.column_stack([flags, ~flags.any(1)])


def rarest_labels(labels: np.ndarray) -> np.ndarray:
    """One label for each sample: of several, the rarest; for none, the number of classes."""
    if labels.ndim == 1:
        return labels
    flags = with_unlabelled_class(labels)
    order = np.argsort(flags.sum(0), kind="stable")
    return order[flags[:, order].argmax(1)]
