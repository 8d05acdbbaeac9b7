"""Lists a folder of photos, by its tables or by its class folders, and says what it left out."""

import os
from collections.abc import Iterator, Set

import numpy as np
from msgspec.structs import replace

from cudacnn.data.folders import Folder, in_name_order
from cudacnn.data.layouts import patterns
from cudacnn.data.layouts.class_folders import ClassFolders, GroupsQuestion
from cudacnn.data.layouts.folder_groups import with_groups
from cudacnn.data.layouts.labels import skip_question
from cudacnn.data.layouts.names import split_name
from cudacnn.data.layouts.patterns import Reading, classes_in, layout_choice
from cudacnn.data.layouts.pruning import UNLABELLED, prune
from cudacnn.data.layouts.split_folders import split_of_path
from cudacnn.data.layouts.table import ColumnQuestion
from cudacnn.data.layouts.tables_in_folder import FolderTables
from cudacnn.data.options import Columns, DataOptions
from cudacnn.data.samples import TRAIN, Samples, abridged, origins_of
from cudacnn.errors import InputError


def list_photos(tree: Folder, options: DataOptions, known: Set[str]) -> Samples:
    """Lists a folder. `known` are a model's classes, which settle what would be ambiguous."""
    if options.layout == "plain":
        return _from_folders(tree, patterns.read_plain(tree))
    pruned = prune(tree, options, known)
    samples = (_detect if options.layout == "auto" else _by_pattern)(tree, options, known)
    unlabelled = {why.removeprefix(UNLABELLED) for _, why in pruned if why.startswith(UNLABELLED)}
    if not known and unlabelled and len(classes := set(samples.labels)) == 1:
        raise skip_question(tree.path, unlabelled, classes | unlabelled, options)
    if not pruned or samples.paths is None:
        return samples
    # A table may label pruned photos, but not those that the user's own keys leave out.
    used = set(samples.paths) - {photo for photo, why in pruned if "data." in why}
    samples.skipped.extend(each for each in pruned if each[0] not in used)
    return samples.select(np.array([path in used for path in samples.paths], bool))


def _by_pattern(tree: Folder, options: DataOptions, known: Set[str]) -> Samples:
    """Takes the labels from the folders, and only splits, groups and weights from any tables."""
    if not (reading := patterns.read_pattern(tree, options.layout)):
        raise InputError(f"no photo in {tree.path} is where data.layout={options.layout} says")
    columns = (options.columns or Columns()).model_copy(update={"label": None})
    options = options.model_copy(update={"columns": columns})
    try:
        return FolderTables(tree, reading, options, known).samples() or _from_folders(tree, reading)
    except ColumnQuestion:
        raise
    except InputError as error:
        return replace(_from_folders(tree, reading), notes=[f"ignored tables: {error}"])


def _detect(tree: Folder, options: DataOptions, known: Set[str]) -> Samples:
    """Takes the labels from the tables, or else from the folders, or else from the files' names."""
    folders = ClassFolders(tree, options, known)
    reading, questions = folders.reading, folders.questions
    has_classes = bool(classes_in(reading) & known) or len(classes_in(reading)) > 1
    names_columns = options.columns and any(options.columns.resolved().values())
    try:
        tables = FolderTables(tree, reading if has_classes else {}, options, known)
        samples = tables.samples()
    except ColumnQuestion:
        raise
    except InputError as error:
        offer = layout_choice(tree, _pattern_of(tree, reading)) if has_classes else ""
        raise _with_offer(error, "To use the folders instead", offer) from None
    if samples:  # the tables answer the folders' questions, as far as they replace them
        rest = [q for q in questions if samples.groups is None or type(q) is not GroupsQuestion]
        questions = rest if tables.uses_folders else []
    elif not known and (options.images or (names_columns and not tables.ignored)):
        problem = f"data.images and data.columns need a table of labels, but {tree.path} has none"
        raise tables.errors[0] if tables.errors else InputError(problem)
    elif has_classes or (reading and not tables.errors) or not (tree.count or tables.errors):
        samples = _from_folders(tree, reading)
    else:
        samples = _from_folders(tree, _by_file_names(tree, known, tables.errors))
    if questions and not known:
        raise questions[0]
    if tables.ignored:
        samples.notes.append(f"ignored tables: {abridged(tables.ignored)}")
    return samples


def _by_file_names(tree: Folder, known: Set[str], table_errors: list[InputError]) -> Reading:
    """Reads known classes from the files' names. Without any it asks, as IMG_1 looks like cat_1."""
    reading: Reading = {}
    for folder in (each for each in tree.walk() if each.photos):
        distinct = set(labels := patterns.labels_of(folder, patterns.Assignment()))
        if "" not in distinct and (distinct <= known or 1 < len(distinct) <= len(labels) / 2):
            split = split_of_path(patterns.steps_to(folder, tree)) or TRAIN
            reading[folder] = patterns.Assignment(None, split, folder.path)
    if classes_in(reading) & known:
        return reading
    offer = layout_choice(tree, _pattern_of(tree, reading) if reading else patterns.CLASS)
    problem = f"found no labelled images in {tree.path}: its {tree.count:,} photos need a folder"
    error = InputError(f"{problem} for each class, or a table of their labels")
    raise _with_offer(table_errors[0] if table_errors else error, "If this is what you mean", offer)


def _with_offer(error: InputError, condition: str, offer: str) -> InputError:
    """Adds a choice to an error, with an introduction unless the error lists choices already."""
    introduction = "" if "\n" in str(error) else f". {condition}, add the key:"
    return InputError(f"{error}{introduction}{offer}") if offer else error


def _pattern_of(tree: Folder, reading: Reading) -> str:
    """The pattern that gives this reading, going by its largest folder."""
    folder = max(reading, key=lambda each: len(each.photos))
    steps, label = patterns.steps_to(folder, tree), reading[folder].label
    pattern: list[str] = []
    for step in steps[: steps.index(label)] if label in steps else steps:
        is_inside = patterns.SPLIT in pattern
        pattern.append(patterns.ANY if is_inside else patterns.SPLIT if split_name(step) else step)
    pattern.append(patterns.FILENAME if label is None else patterns.CLASS)
    return "/".join([*pattern, patterns.GROUP] if reading[folder].group else pattern)


def _from_folders(tree: Folder, reading: Reading) -> Samples:
    folders = [folder for folder in tree.walk() if folder in reading]
    assigned, counts = [reading[f] for f in folders], [len(f.photos) for f in folders]
    paths = [photo for folder in folders for photo in folder.photos]
    origins = ((each.split, each.origin.removeprefix(tree.path + os.sep)) for each in assigned)
    by_name = any(each.label is None for each in assigned)
    skipped = [(file, "not named as an image") for each in folders for file in each.other_files]
    unplaced = (each for each in tree.walk() if each not in reading)
    samples = Samples(
        np.array([label for f in folders for label in patterns.labels_of(f, reading[f])], object),
        np.repeat(np.array([p.split for p in assigned], int), counts),
        paths=np.array(paths, object),
        origins=origins_of(origins),
        notes=[f"labels: the names of the {'files' if by_name else 'folders'}"],
        skipped=skipped + [(p, "it is in no class folder") for f in unplaced for p in f.photos],
        findings=list(_empty_folders(tree, reading)),
    )
    groups = np.repeat(np.array([p.group for p in assigned], object), counts)
    samples = with_groups(samples, groups)
    if any(folder.subfolders for folder in folders):
        positions = {path: at for at, path in enumerate(paths)}
        samples = samples.select(np.array([positions[path] for path in in_name_order(paths)]))
    return samples


def _empty_folders(tree: Folder, reading: Reading) -> Iterator[str]:
    """A line for each folder that cannot be read, and one for the empty class folders."""
    yield from (f"Left out {f.path}: {f.error}" for f in tree.walk() if f.error)
    classes = {assigned.label for assigned in reading.values()}
    levels = (f.subfolders for f in tree.walk() if any(s.name in classes for s in f.subfolders))
    if empty := [each.path for level in levels for each in level if not (each.count or each.error)]:
        yield f"Left out {abridged(empty)}: no images there"
