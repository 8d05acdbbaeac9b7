"""Gives classes their names and their order, and matches labels to them by name."""

from collections.abc import Sequence

import numpy as np

from cudacnn.data.limits import MAX_CLASSES
from cudacnn.data.samples import TRAIN, Samples, class_name, some
from cudacnn.errors import InputError


def classes_of(samples: Samples) -> tuple[str, ...]:
    if samples.classes is not None:
        classes = [class_name(name) for name in samples.classes]
    elif samples.paths is None:
        classes = [str(label) for label in np.unique(samples.labels)[: MAX_CLASSES + 1]]
    else:
        classes = sorted(set(samples.labels[samples.splits == TRAIN]))
        if all(name.isdecimal() for name in classes):
            classes.sort(key=len)  # 2 before 10
    if len(classes) > MAX_CLASSES:
        raise InputError(f"the data is past the limit of {MAX_CLASSES:,} classes")
    if len(set(classes)) < len(classes):
        raise InputError(f"two classes have the same name: {some(classes)}")
    if len(classes) < 2:
        raise InputError(
            f"training needs two classes or more, and the data has only {some(classes)}"
        )
    return tuple(classes)


def label_indices(samples: Samples, classes: Sequence[str]) -> np.ndarray:
    """The position in `classes` of each sample's class."""
    distinct, inverse = np.unique(samples.labels, return_inverse=True)
    names = [str(label) for label in distinct]
    if samples.paths is None:
        # Integer labels are indices into the class names, unless the names are numbers too.
        given = samples.classes or (None if all(map(str.isdecimal, classes)) else classes)
        if given is not None:
            if distinct[-1] >= len(given):
                raise InputError(
                    f"the data has the label {distinct[-1]}, but the {len(given)} class names "
                    f"cover only 0 to {len(given) - 1}"
                )
            names = [class_name(given[label]) for label in distinct]
    positions = {name: at for at, name in enumerate(classes)}
    if unknown := [name for name in names if name not in positions]:
        raise InputError(
            f"unknown class {some(unknown)}: the training images have only {some(classes)}"
        )
    return np.array([positions[name] for name in names], np.int32)[inverse]
