"""Tells split folders from class folders with names such as `train` or `test_tube`."""

from collections.abc import Sequence

from cudacnn.data.folders import Folder
from cudacnn.data.layouts.names import (
    is_extra,
    is_generic,
    is_test_set,
    is_unlabelled,
    plain_split,
    split_name,
    without_split,
    words,
)
from cudacnn.data.samples import TRAIN

ALSO_CLASS_NAMES = {"valid", "dev"}  # these are splits only beside a train folder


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

    # Such as cat_test beside cat, and dog_test beside dog.
    siblings = {words(each.name) for each in others}
    twins = [each for each in held_out if words(without_split(each.name)) in siblings]
    named_after_class = twins if len(twins) > 1 else []

    def are_pair(train: Folder, test: Folder) -> bool:
        if named[train].rest == named[test].rest:
            return bool(inner[train]) or len(others) < (1 if named[train].rest else 2)
        return bool(inner[train] & inner[test]) or (is_test_set(test.name) and not others)

    def stands_alone(test: Folder) -> bool:
        if not named[test].rest and ALSO_CLASS_NAMES.intersection(words(test.name)):
            return bool(inner[test] & {each.name for each in folders}) or (
                bool(inner[test]) and not others
            )
        if any(each.name in inner[test] or inner[each] & inner[test] for each in others):
            return True
        if named[test].rest:
            # Beside x_ray_images, blood_test_images is named as the classes are.
            is_unlike = all(name[-1:] != words(test.name)[-1:] for name in siblings)
            is_extra_set = is_test_set(test.name) and is_unlike and len(others) > 1
            return is_extra_set or test in named_after_class
        return bool(inner[test]) or len(others) > 1

    def is_version(split: Folder) -> bool:
        return bool(named[split].rest) or "trainval" in words(split.name)

    pairs = [(train, test) for train in training for test in held_out if are_pair(train, test)]
    splits = {each for pair in pairs for each in pair} | set(filter(stands_alone, held_out))
    if len(training) == 1 and len(others) < 2:
        # With no held-out folder to pair with, `train` may still be the class beside `bus`.
        classes = inner[training[0]]
        if len(classes) > 1 and all(not inner[each] or inner[each] & classes for each in others):
            splits.update(training)
    # Beside `train`, a folder such as `train_augmented` or `trainval` is another version of it.
    exact = {named[each].split for each in splits if not is_version(each)}
    return {
        each: name.split
        for each, name in named.items()
        if each in splits
        if not (name.split in exact and inner[each] and is_version(each))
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
