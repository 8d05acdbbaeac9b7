"""Finds the level of a tree whose folders are the classes."""

from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass, replace

from cudacnn.data.folders import Folder, folders_of_namesakes, stem_of
from cudacnn.data.layouts import names
from cudacnn.data.layouts.patterns import (
    ANY,
    CLASS,
    GROUP,
    SPLIT,
    Placement,
    Reading,
    classes_in,
    read_class,
)
from cudacnn.data.layouts.split_folders import find_splits, inner_names, photo_folders
from cudacnn.data.samples import TRAIN, class_name

DOMINANT_SHARE = 0.9  # a folder with this share of the photos may be the whole set


class AmbiguousFolders(Exception):
    """More than one level may be the classes. Each pattern names one reading."""

    def __init__(self, *patterns: Sequence[str]) -> None:
        self.patterns = ["/".join(steps) for steps in patterns]


@dataclass(frozen=True)
class Level:
    """The folder level that the search has reached, and what is known there."""

    origin: str
    known: Set[str]  # a model's classes, or those of the training split
    steps: tuple[str, ...] = ()  # the pattern that leads here
    split: int | None = None

    def inside(self, folder: Folder, split: int | None = None) -> "Level":
        if split is not None:
            return replace(self, origin=folder.path, steps=(*self.steps, SPLIT), split=split)
        if self.split is not None:  # wrappers are named differently in each split
            return replace(self, steps=(*self.steps, ANY))
        return replace(self, origin=folder.path, steps=(*self.steps, folder.name))


def find_classes(tree: Folder, known: Set[str]) -> Reading:
    return _read_inside(tree, Level(tree.path, known))


def _read_inside(parent: Folder, level: Level) -> Reading:
    """Known classes count as classes whatever they are called, even `test` or `unsorted`."""
    filled = [each for each in parent.subfolders if each.count]
    if len(filled) > 1 and all(class_name(each.name) in level.known for each in filled):
        splits = find_splits(filled, level.split is not None)
        if not any(inner_names(each) & level.known for each in splits):
            return _as_classes(filled, level)
    return _read(photo_folders(parent), level)


def _read(folders: Sequence[Folder], level: Level) -> Reading:
    may_split = len(folders) > 1 and level.split in (None, TRAIN)
    if may_split and (splits := find_splits(folders, level.split is not None)):
        return _read_splits(folders, splits, level)
    if any(class_name(each.name) in level.known for each in folders):
        return _as_classes(_without_copies(folders), level)
    if len(folders) == 1:
        return _read_wrapper(folders[0], level)
    if level.known:
        deeper = _merged(folders, level)
        if classes_in(deeper) & level.known:
            return deeper
    return _read_siblings(_without_copies(folders), level) if folders else {}


def _read_splits(folders: Sequence[Folder], splits: dict[Folder, int], level: Level) -> Reading:
    """The training split goes first, since its classes show where those of the others are."""
    held_out = [each for each, split in splits.items() if split != TRAIN]
    reading: Reading = {}
    for folder in (each for each in splits if each not in held_out):
        reading |= _read_training(folder, held_out, level.inside(folder, TRAIN))
    if TRAIN not in splits.values():
        reading = _read([each for each in folders if each not in splits], level)
    known = level.known | classes_in(reading)
    for folder in held_out:
        reading |= _read_inside(folder, replace(level.inside(folder, splits[folder]), known=known))
    return reading | _read_class_in_name(splits, reading)


def _read_training(folder: Folder, held_out: Sequence[Folder], level: Level) -> Reading:
    """Where two levels may be the classes, a held-out split that has only one of them decides."""
    try:
        return _read_inside(folder, level)
    except AmbiguousFolders:
        inner = [each for split in held_out for each in photo_folders(split)]
        classes = {class_name(each.name) for each in inner}
        if len(classes) < 2 or any(map(inner_names, inner)):
            raise
        return _read_inside(folder, replace(level, known=level.known | classes))


def _read_class_in_name(splits: dict[Folder, int], reading: Reading) -> Reading:
    """Folders such as cat_test, beside cat_train or cat, each give a class and a split."""
    unread = [each for each in splits if reading.keys().isdisjoint(each.walk())]
    labels = {each: class_name(names.without_split(each.name)) for each in unread}
    classes = classes_in(reading) or {labels[each] for each in unread if splits[each] == TRAIN}
    spellings = {names.words(name): name for name in classes if name}
    found = {
        each: spellings[key] for each in unread if (key := names.words(labels[each])) in spellings
    }
    if len(set(found.values())) < 2 or all(splits[each] == TRAIN for each in found):
        return {}
    added: Reading = {}
    for folder, label in found.items():
        added |= read_class(folder, Placement(label, splits[folder], folder.path))
    return added


def _read_wrapper(folder: Folder, level: Level) -> Reading:
    may_be_split = level.split is None and not find_splits(photo_folders(folder), True)
    split = names.plain_split(folder.name) if may_be_split else None
    if reading := _read_inside(folder, level.inside(folder, split)):
        return reading
    # One folder of loose photos is unlabelled in a held-out split, as in test/unknown.
    is_class = not (level.split or names.is_generic(folder.name) or names.split_name(folder.name))
    return _as_classes([folder], level) if is_class else {}


def _read_siblings(folders: Sequence[Folder], level: Level) -> Reading:
    """They are the classes, unless they divide the set in some other way."""
    inner = {each: _possible_classes(each) for each in folders}
    nested = [each for each in folders if len(inner[each]) > 1]
    if all(names.is_part(each.name) or names.is_generic(each.name) for each in folders):
        if not nested:
            return {}
        # Folds that each have a test split hold the same photos, so only one may be used.
        is_split = any(_is_split(each) for each in folders)
        if not is_split and all(names.is_part(each.name) for each in folders):
            return _merged(folders, level)
    if not nested:
        return _as_classes(folders, level)
    largest, total = max(nested, key=lambda each: each.count), sum(each.count for each in folders)
    below = _steps_to_classes(largest)
    as_classes, only_largest = (*level.steps, CLASS), (*level.steps, largest.name, *below)
    counts = Counter(name for each in nested for name in inner[each])
    sharing = [each for each in nested if sum(counts[name] > 1 for name in inner[each]) > 1]
    if 2 * sum(each.count for each in sharing) > total:
        if SPLIT in below and all(names.is_part(each.name) for each in sharing):
            raise AmbiguousFolders(*((*level.steps, each.name, *below) for each in sharing[:2]))
        are_groups = len(sharing) > 2 and all(names.is_numbered(each.name) for each in sharing)
        together = (*level.steps, GROUP if are_groups else ANY, *below)
        raise AmbiguousFolders(as_classes, together, only_largest)
    others = [each for each in folders if each is not largest]
    if all(names.is_extra(each.name) or _is_loose_split(each) for each in others):
        return _read_wrapper(largest, level)
    may_be_the_set = (
        names.is_generic(largest.name)
        or (names.split_name(largest.name) and len(nested) == 1)
        or (_is_split(largest) and not any(map(_is_split, others)))
        or largest.count > DOMINANT_SHARE * total
    )
    if may_be_the_set:
        raise AmbiguousFolders(as_classes, only_largest)
    return _as_classes(folders, level)


def _possible_classes(folder: Folder) -> set[str]:
    """None where most photos lie loose, or most subfolders are batches, dates or patients."""
    inner = inner_names(folder) if 2 * len(folder.photos) <= folder.count else set()
    return inner if 2 * sum(map(names.is_source, inner)) <= len(inner) else set()


def _as_classes(folders: Sequence[Folder], level: Level) -> Reading:
    reading: Reading = {}
    for folder in folders:
        placement = Placement(class_name(folder.name), level.split or TRAIN, level.origin)
        reading |= read_class(folder, placement)
    return reading


def _merged(folders: Sequence[Folder], level: Level) -> Reading:
    reading: Reading = {}
    for folder in folders:
        reading |= _read_inside(folder, replace(level, steps=(*level.steps, ANY)))
    return reading


def _without_copies(folders: Sequence[Folder]) -> list[Folder]:
    """Drops a folder that holds its siblings again, as a set unzipped into itself does."""
    siblings = {each.name for each in folders}
    copies = {each for each in folders if len((inner_names(each) & siblings) - {each.name}) > 1}
    copies |= {each for each in folders if _collects_siblings(each, folders)}
    return [each for each in folders if each not in copies or 2 * len(copies) > len(folders)]


def _collects_siblings(folder: Folder, folders: Sequence[Folder]) -> bool:
    """Such as `all`, if its photos are named after those of several other folders."""
    if not (names.is_collection(folder.name) and folder.photos):
        return False
    siblings = (each for each in folders if not names.is_collection(each.name))
    others = (inner for each in siblings for inner in each.walk())
    return len(folders_of_namesakes(set(map(stem_of, folder.photos)), others)) > 1


def _is_loose_split(folder: Folder) -> bool:
    """Such as `test`, with no class folders inside."""
    return bool(names.plain_split(folder.name)) and not inner_names(folder)


def _is_split(folder: Folder) -> bool:
    return bool(inner_names(folder)) and SPLIT in _steps_to_classes(folder)


def _steps_to_classes(folder: Folder) -> tuple[str, ...]:
    """The pattern from inside a folder down to its `inner_names`."""
    inner, subfolders = inner_names(folder), photo_folders(folder)
    if not subfolders or any(each.name in inner for each in subfolders):
        return (CLASS,)
    largest = max(subfolders, key=lambda each: each.count)
    is_common = len(subfolders) == 1 and names.is_generic(largest.name)
    step = SPLIT if names.split_name(largest.name) else largest.name if is_common else ANY
    return (step, *_steps_to_classes(largest))
