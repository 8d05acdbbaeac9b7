"""Tells split folders from class folders with names such as `train` or `test_tube`."""

from collections.abc import Sequence

from cudacnn.data.folders import Folder
from cudacnn.data.layouts.names import (
    is_extra,
    is_generic,
    is_unlabelled,
    plain_split,
    split_name,
    words,
)
from cudacnn.data.samples import TRAIN

ALSO_CLASS_NAMES = {("valid",), ("dev",)}  # these are splits only beside a train folder


def photo_folders(parent: Folder) -> list[Folder]:
    """The subfolders that may hold labelled photos."""
    folders = [each for each in parent.subfolders if each.count]
    if len(folders) == 1:  # a wrapper may well be called disease_prediction
        return folders
    return [each for each in folders if not is_unlabelled(each.name) or len(inner_names(each)) > 1]


def inner_names(folder: Folder) -> set[str]:
    """The class names that it would hold as a set of its own, past any wrappers and splits."""
    subfolders = photo_folders(folder)
    if len(subfolders) == 1 and (names := inner_names(subfolders[0])):
        return names
    are_splits = all(split_name(each.name) for each in subfolders)
    names = set()
    for each in subfolders:
        is_wrapper = are_splits or is_generic(each.name) or each.name == folder.name
        names |= inner_names(each) if is_wrapper else {each.name}
    return names


def find_splits(folders: Sequence[Folder], within_split: bool) -> dict[Folder, int]:
    """Those of these sibling folders that are splits."""
    named = {each: name for each in folders if (name := split_name(each.name))}
    if not named:
        return {}
    others = [each for each in folders if each not in named and not is_extra(each.name)]
    inner = {each: inner_names(each) for each in (*named, *others)}
    if within_split:  # here a folder of loose photos can only be a class
        named = {each: name for each, name in named.items() if inner[each]}
    training = [each for each, name in named.items() if name.split == TRAIN]
    held_out = [each for each in named if each not in training]

    def are_pair(train: Folder, test: Folder) -> bool:
        if named[train].rest == named[test].rest:
            return bool(inner[train]) or len(others) < (1 if named[train].rest else 2)
        return bool(inner[train] & inner[test])

    def stands_alone(test: Folder) -> bool:
        if words(test.name) in ALSO_CLASS_NAMES:
            return bool(inner[test] & {each.name for each in folders}) or (
                bool(inner[test]) and not others
            )
        if any(each.name in inner[test] or inner[each] & inner[test] for each in others):
            return True
        return not named[test].rest and (bool(inner[test]) or len(others) > 1)

    pairs = [(train, test) for train in training for test in held_out if are_pair(train, test)]
    splits = {each for pair in pairs for each in pair} | set(filter(stands_alone, held_out))
    if len(training) == 1 and len(others) < 2:
        # With no held-out folder to pair with, `train` may still be the class beside `bus`.
        classes = inner[training[0]]
        if len(classes) > 1 and all(not inner[each] or inner[each] & classes for each in others):
            splits.update(training)
    # Beside `train`, a folder such as `train_augmented` or `trainval` is another version of it.
    exact = {
        named[each].split
        for each in splits
        if not named[each].rest and "trainval" not in words(each.name)
    }
    return {
        each: name.split
        for each, name in named.items()
        if each in splits
        if name.split not in exact or not (name.rest or "trainval" in words(each.name))
    }


def splits_within_class(folder: Folder, label: str) -> dict[Folder, int]:
    """Such as cat/train beside cat/test, or cat/cat_train beside cat/cat_test."""
    named = {each: name for each in photo_folders(folder) if (name := split_name(each.name))}
    are_alike = len(set(named.values())) > len({name.rest for name in named.values()}) == 1
    splits = {
        each: name.split
        for each, name in named.items()
        if are_alike or set(name.rest) <= set(words(label))
    }
    is_certain = len(splits) == len(photo_folders(folder)) or TRAIN in splits.values()
    return splits if is_certain else {}


def split_of_path(steps: Sequence[str]) -> int | None:
    """The split that a path's folders name. The innermost wins, and a plain name before any."""
    for step in reversed(steps):
        if (split := plain_split(step)) is not None:
            return split
    return next((name.split for step in reversed(steps) if (name := split_name(step))), None)
