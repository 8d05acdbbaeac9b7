"""Tells split folders from class folders with names such as `train` or `test_tube`."""

import re
from collections.abc import Iterable, Sequence

from cudacnn.data.folders import Folder
from cudacnn.data.layouts.names import key_words, may_be_no_class, plain_split, split_name
from cudacnn.data.samples import TRAIN, class_name

Splits = dict[Folder, int]


def photo_folders(parent: Folder) -> list[Folder]:
    return [each for each in parent.subfolders if each.count]


def inner_names(folder: Folder) -> set[str]:
    """The class names that it would hold as a set of its own, past any wrappers and splits."""
    subfolders = photo_folders(folder)
    if len(subfolders) == 1 or all(plain_split(each.name) is not None for each in subfolders):
        deeper = set[str]().union(*map(inner_names, subfolders))
        if deeper or len(subfolders) > 1:
            return deeper
    return {class_name(each.name) for each in subfolders}


def find_splits(folders: Sequence[Folder], may_be_unlabelled: bool) -> Splits:
    """The siblings that are splits. A name is not enough: it must hold the classes too."""
    named = {each: name for each in folders if (name := split_name(each.name))}
    if not named or len(folders) < 2:
        return {}
    splits, inner = {f: n.split for f, n in named.items()}, {f: inner_names(f) for f in folders}
    others = [each for each in folders if each not in named]
    training = [each for each in named if splits[each] == TRAIN and len(inner[each]) > 1]
    held_out = [each for each in named if splits[each] != TRAIN]
    if any(inner[train] & inner[test] for train in training for test in held_out):
        return splits
    are_alike = _differ_only_in_split(named)
    is_train = any(are_alike or not named[each].rest for each in training)
    if all(may_be_no_class(each.name) for each in others) if is_train else are_alike and not others:
        return splits
    beside = {class_name(each.name) for each in folders}
    below = set[str]().union(*(inner[each] for each in others))

    def is_split(folder: Folder) -> bool:
        if inner[folder] & (beside - {folder.name}):
            return True
        if folder.name.lower() != "test" or not may_be_unlabelled:
            return False
        is_loose = len(inner[folder]) < 2 and (len(others) > 1 or len(below) > 1)
        return is_loose or bool(inner[folder] & below)

    return {each: splits[each] for each in held_out if is_split(each)}


def splits_within_class(folder: Folder) -> Splits:
    """The subfolders of a class that are splits, such as cat/train beside cat/test."""
    named = {each: name for each in photo_folders(folder) if (name := split_name(each.name))}
    are_alike = _differ_only_in_split(named)
    is_all = len(named) == len(photo_folders(folder)) and not any(n.rest for n in named.values())
    return {each: name.split for each, name in named.items() if are_alike or is_all}


def _differ_only_in_split(folders: Iterable[Folder]) -> bool:
    """Whether those with a split's word are named alike but for it, as seg_train and seg_test."""
    names = {name for each in folders if (name := split_name(each.name))}
    return len(names) > 1 and len({name.rest for name in names}) == 1


def classes_with_splits(folders: Sequence[Folder]) -> dict[Folder, tuple[str, int]]:
    """Each folder's class and split, if they are named like cat_test beside cat_train or cat."""
    found = {}
    for folder in folders:
        stem, last = re.findall(r"(.*?)[\W_]*([^\W_]*)$", folder.name)[0]
        split = plain_split(last) if key_words(stem) or stem.isdecimal() else None
        found[folder] = (folder.name, TRAIN) if split is None else (stem, split)
    trained = {stem for stem, split in found.values() if split == TRAIN}
    held_out = {stem for stem, split in found.values() if split != TRAIN}
    return found if trained == held_out and len(trained) > 1 else {}


def split_of_path(steps: Sequence[str]) -> int | None:
    """The split that a path's folders name. The innermost wins, and a plain name before any."""
    for step in reversed(steps):
        if (split := plain_split(step)) is not None:
            return split
    return next((name.split for step in reversed(steps) if (name := split_name(step))), None)
