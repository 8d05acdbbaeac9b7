"""Labels photos by their folders, as a `data.layout` pattern such as SPLIT/ANY/CLASS says."""

import re
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from cudacnn.data.folders import Folder, stem_of
from cudacnn.data.layouts.names import split_name
from cudacnn.data.layouts.questions import choice
from cudacnn.data.layouts.split_folders import splits_within_class
from cudacnn.data.samples import SPLIT_SPELLINGS, TRAIN, abridged, class_name
from cudacnn.errors import InputError
from cudacnn.system.console import counted

CLASS, SPLIT, GROUP, ANY, FILENAME = "CLASS", "SPLIT", "GROUP", "ANY", "FILENAME"
# A class and a serial number: cat.12, Abyssinian_100, cat (3), dog7, 0_153 or 0042_horse.
NUMBERED_NAME = re.compile(r"(.*[^\W_])[\W_]+\d+\)?|(.*[^\W\d_])\d+|\d+[\W_]+(.+)")


class Assignment(Struct, frozen=True):
    """What a folder's place in the tree says of the photos directly in it."""

    label: str | None = None  # None where each file's name gives its own
    split: int = TRAIN
    origin: str = ""  # the folder that gave the split, or else the one that holds the classes
    group: str = ""


Reading = dict[Folder, Assignment]


def label_in_name(photo: str) -> str:
    found = NUMBERED_NAME.fullmatch(stem_of(photo))
    return class_name(found[1] or found[2] or found[3]) if found else ""


def labels_of(folder: Folder, assigned: Assignment) -> list[str]:
    """A label for each photo in the folder. It is empty where a file's name gives none."""
    if assigned.label is None:
        return list(map(label_in_name, folder.photos))
    return [assigned.label] * len(folder.photos)


def classes_in(reading: Reading) -> set[str]:
    by_name = (folder for folder, assigned in reading.items() if assigned.label is None)
    labels = {label_in_name(photo) for folder in by_name for photo in folder.photos}
    return (labels | {assigned.label or "" for assigned in reading.values()}) - {""}


def steps_to(folder: Folder, top: Folder) -> tuple[str, ...]:
    """The names of the folders below `top`, down to this one."""
    return Path(folder.path).relative_to(top.path).parts


def read_class(folder: Folder, assigned: Assignment) -> Reading:
    """Assigns all the photos below a class folder, whose own subfolders may be splits."""
    reading = {folder: assigned} if folder.photos else {}
    may_split = assigned.split == TRAIN and assigned.label is not None
    splits = splits_within_class(folder) if may_split else {}
    for each in folder.subfolders:
        inner = assigned
        if each in splits:
            inner = replace(assigned, split=splits[each], origin=each.path)
        reading |= read_class(each, inner)
    return reading


def read_pattern(tree: Folder, pattern: str) -> Reading:
    steps = pattern.replace("\\", "/").strip("/").split("/")
    if steps.count(CLASS) + steps.count(FILENAME) != 1 or FILENAME in steps[:-1]:
        rule = f"auto, plain, or a pattern that has one {CLASS} or ends in {FILENAME}"
        raise InputError(f"data.layout is `{pattern}`, but for photos it must be {rule}")
    return _match(tree, steps, Assignment(origin=tree.path))


def _match(folder: Folder, steps: Sequence[str], assigned: Assignment) -> Reading:
    if not steps or steps[0] == FILENAME:
        return read_class(folder, assigned)
    # A photo that lies above its class's GROUP folders is in no group.
    has_class = assigned.label is not None and GROUP in steps
    reading = {folder: assigned} if has_class and folder.photos else {}
    for each in folder.subfolders:
        if steps[0] == CLASS:
            inner = replace(assigned, label=class_name(each.name))
        elif steps[0] == GROUP:
            inner = replace(assigned, group=each.name)
        elif steps[0] == SPLIT and (name := split_name(each.name)):
            inner = replace(assigned, split=name.split, origin=each.path)
        elif steps[0] == ANY or class_name(steps[0]) == class_name(each.name):
            inner = assigned
        else:
            continue
        reading |= _match(each, steps[1:], inner)
    return reading


def read_plain(tree: Folder) -> Reading:
    """Reads `data.layout: plain`: the top folders are the classes, or exactly named splits."""
    lower = {each: each.name.lower() for each in tree.subfolders}
    splits = {f: SPLIT_SPELLINGS[name] for f, name in lower.items() if name in SPLIT_SPELLINGS}
    if not (any(each.subfolders for each in splits) or len(splits) == len(tree.subfolders) > 1):
        splits = {tree: TRAIN}
    return {
        folder: Assignment(class_name(top.name), split, parent.path)
        for parent, split in splits.items()
        for top in parent.subfolders
        for folder in top.walk()
        if folder.photos
    }


def layout_choice(tree: Folder, pattern: str) -> str:
    """A line of a question, which shows what that `data.layout` gives."""
    reading = read_pattern(tree, pattern)
    classes, photos = sorted(classes_in(reading)), sum(len(folder.photos) for folder in reading)
    result = f"{photos:,} photos in {len(classes):,} classes: {abridged(classes)}"
    if groups := sorted({assigned.group for assigned in reading.values()} - {""}):
        result += f"; and {counted(len(groups), 'group')}, such as {groups[0]}"
    return choice("layout", pattern, result) if len(classes) > 1 else ""
