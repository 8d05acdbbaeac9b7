"""Lists a folder of photos, by its tables or by its class folders, and says what it left out."""

import os
from collections.abc import Iterator, Set
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from cudacnn.data.findings import some
from cudacnn.data.folders import Folder, in_name_order
from cudacnn.data.layouts import patterns
from cudacnn.data.layouts.class_folders import AmbiguousFolders, find_classes
from cudacnn.data.layouts.masks import remove_masks
from cudacnn.data.layouts.names import is_unlabelled, split_name
from cudacnn.data.layouts.patterns import Placement, Reading, choice, classes_in, labels_of
from cudacnn.data.layouts.split_folders import photo_folders, split_of_path
from cudacnn.data.layouts.table import as_samples, column_notes
from cudacnn.data.layouts.tables_in_folder import FolderTables
from cudacnn.data.options import DataOptions
from cudacnn.data.samples import SPLITS, TRAIN, Samples, Skipped
from cudacnn.errors import InputError


def list_photos(tree: Folder, options: DataOptions, known: Set[str]) -> Samples:
    """`known` are a model's classes, which settle what would otherwise be ambiguous."""
    if options.layout == "plain":
        return _from_folders(tree, patterns.read_plain(tree))
    masks = remove_masks(tree, known)
    if options.layout == "auto":
        samples = _detect(tree, options, known)
    elif reading := patterns.read_pattern(tree, options.layout):
        samples = _from_folders(tree, reading)
    else:
        raise InputError(f"no photo in {tree.path} is where data.layout={options.layout} says")
    return replace(samples, skipped=samples.skipped + [(m, "it is a mask") for m in masks])


def _detect(tree: Folder, options: DataOptions, known: Set[str]) -> Samples:
    reading: Reading = {}
    choices = []
    try:
        reading = find_classes(tree, known)
    except AmbiguousFolders as ambiguity:
        choices = ambiguity.patterns
    classes = classes_in(reading)
    has_classes = bool(classes & known) or len(classes) > 1
    try:
        tables = FolderTables(tree, reading if has_classes else {}, options, known)
        entries = tables.join() if tables.tables else []
    except InputError as error:
        by_folders = choice(tree, _pattern_of(tree, reading)) if has_classes else ""
        raise InputError(f"{error}{by_folders}") from None
    ignored = [f"ignored tables: {some(tables.ignored)}"] if tables.ignored else []
    if entries:
        if not known and entries[0].split and len({entry.split for entry in entries}) == 1:
            entries = [replace(entry, split=TRAIN) for entry in entries]  # a lone test.csv
        listed = {entry.path for entry in entries}
        listed = listed.union(*(table.unlabelled for table in tables.tables))
        skipped = [row for table in tables.tables for row in table.skipped]
        skipped += [
            (photo, "no table lists it") for photo in tree.all_photos() if photo not in listed
        ]
        return as_samples(entries, column_notes(tables.tables) + ignored, skipped)
    if not known and (options.images or (options.columns and not tables.tables)):
        problem = f"data.images and data.columns need a table of labels, but {tree.path} has none"
        raise tables.errors[0] if tables.errors else InputError(problem)
    if choices:
        raise InputError(
            f"the folders in {tree.path} can be read in more than one way. Choose one:"
            + "".join(choice(tree, pattern) for pattern in choices)
        )
    if not has_classes:
        reading = _without_class_folders(tree, reading, tables.errors, known)
    samples = _from_folders(tree, reading)
    return replace(samples, notes=samples.notes + ignored)


def _without_class_folders(
    tree: Folder, reading: Reading, table_errors: list[InputError], known: Set[str]
) -> Reading:
    """The files' names may hold the classes, but IMG_1 and DSC_1 look the same, so this asks."""
    by_name: Reading = {}
    for folder in tree.walk():
        labels = labels_of(folder, Placement())
        distinct = set(labels)
        if "" not in distinct and (distinct <= known or 1 < len(distinct) <= len(labels) / 2):
            split = split_of_path(_steps(tree, folder)) or TRAIN
            by_name |= {folder: Placement(None, split, folder.path)} if labels else {}
    if known and classes_in(by_name) & known:
        return by_name
    offers = [_pattern_of(tree, by_name)] if by_name else []
    is_left_out = [is_unlabelled(each.name) for each in tree.subfolders if each.count]
    if reading and not (known or offers or table_errors) and len(set(is_left_out)) > 1:
        raise InputError(
            f"{tree.path} has one class, and photos that seem to be unlabelled. "
            f"If those are a class, add the key:{choice(tree, patterns.CLASS)}"
        )
    if not offers and len(photo_folders(tree)) > 1:
        offers = [patterns.CLASS]
    lines = "".join(choice(tree, pattern) for pattern in offers)
    if table_errors:
        raise type(table_errors[0])(f"{table_errors[0]}{lines}")
    if by_name or (tree.count and not reading):
        raise InputError(
            f"found no labelled images in {tree.path}: its {tree.count:,} photos need a folder "
            "for each class, or a table of paths and labels"
            + (f". If this is what you mean, add the key:{lines}" if lines else "")
        )
    return reading


def _steps(tree: Folder, folder: Folder) -> tuple[str, ...]:
    return Path(folder.path).relative_to(tree.path).parts


def _pattern_of(tree: Folder, reading: Reading) -> str:
    """The pattern that gives this reading, going by its largest folder."""
    folder = max(reading, key=lambda each: len(each.photos))
    steps, label = _steps(tree, folder), reading[folder].label
    if label in steps:
        steps = steps[: steps.index(label)]
    pattern: list[str] = []
    for step in steps:
        is_inside = patterns.SPLIT in pattern
        pattern.append(patterns.ANY if is_inside else patterns.SPLIT if split_name(step) else step)
    return "/".join([*pattern, patterns.FILENAME if label is None else patterns.CLASS])


def _from_folders(tree: Folder, reading: Reading) -> Samples:
    folders = [folder for folder in tree.walk() if folder in reading]
    placements, counts = [reading[f] for f in folders], [len(f.photos) for f in folders]
    paths = list(chain.from_iterable(folder.photos for folder in folders))
    groups = np.repeat(np.array([p.group for p in placements], object), counts)
    origins = dict.fromkeys((p.split, os.path.relpath(p.origin, tree.path)) for p in placements)
    by_name = any(placement.label is None for placement in placements)
    samples = Samples(
        np.array(list(chain.from_iterable(labels_of(f, reading[f]) for f in folders)), object),
        np.repeat(np.array([p.split for p in placements], int), counts),
        groups=groups if any(p.group for p in placements) else None,
        paths=np.array(paths, object),
        origins={
            split: some(names)
            for split in range(len(SPLITS))
            if (names := [tree.path if o == "." else o for s, o in origins if s == split])
        },
        notes=[f"labels: the names of the {'files' if by_name else 'folders'}"],
        skipped=list(_skipped(tree, reading)),
        findings=list(_empty_folders(tree, reading)),
    )
    if any(folder.subfolders for folder in folders):
        positions = {path: at for at, path in enumerate(paths)}
        samples = samples.select(np.array([positions[path] for path in in_name_order(paths)]))
    if by_name:
        unlabelled = np.array(paths, object)[[not patterns.label_in_name(p) for p in paths]]
        samples.skipped.extend((photo, "its name gives no class") for photo in unlabelled)
        samples = samples.select(samples.labels != "")
    return samples


def _skipped(tree: Folder, reading: Reading) -> Iterator[Skipped]:
    for folder in tree.walk():
        if folder in reading:
            yield from ((file, "not named as an image") for file in folder.other_files)
        else:
            yield from ((photo, "it is in no class folder") for photo in folder.photos)


def _empty_folders(tree: Folder, reading: Reading) -> Iterator[str]:
    """Those that cannot be read, and those beside the class folders that have no images."""
    yield from (f"Left out {f.path}: {f.error}" for f in tree.walk() if f.error)
    classes = {placement.label for placement in reading.values()}
    empty = [
        each.path
        for parent in tree.walk()
        if any(sibling.name in classes for sibling in parent.subfolders)
        for each in parent.subfolders
        if not (each.count or each.error)
    ]
    if empty:
        yield f"Left out {some(empty)}: no images there"
