"""The ways in which a set's folders and tables could give its photos a run's classes."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from cudacnn.data.folders import in_name_order, scan
from cudacnn.data.layouts.columns import column_named
from cudacnn.data.layouts.finder import PhotoFinder
from cudacnn.data.layouts.labels import NUMBER, flag_of
from cudacnn.data.layouts.names import split_name, words
from cudacnn.data.layouts.patterns import label_in_name
from cudacnn.data.layouts.table import Table
from cudacnn.data.layouts.table_files import table_files
from cudacnn.data.options import DataOptions
from cudacnn.data.samples import TRAIN, class_name
from cudacnn.errors import InputError

Labelling = list[tuple[str, str]]  # photos and their classes, in the order of their source


def labellings_of(
    root: Path, options: DataOptions, classes: Sequence[str]
) -> tuple[list[Labelling], dict[str, float]]:
    """Each way to give the photos those classes, and the weights that any table has for them."""
    tree = scan(root) if root.is_dir() else None
    photos = in_name_order(tree.all_photos()) if tree else []
    by_place = [
        [(photo, label) for photo in photos if (label := pick(Path(photo).relative_to(root).parts))]
        for pick in _picks_from_path(classes)
    ]
    by_column: dict[str, Labelling] = defaultdict(list)
    weights: dict[str, float] = {}
    finder = PhotoFinder(Path(options.images or (root if tree else root.parent)), options)
    for file in table_files(tree, finder.is_stem) if tree else [root]:
        with suppress(InputError):
            table = Table(file, finder, set(classes), set(classes))
            photos_of_rows = _photos_of_rows(table, Path(options.images or file.parent))
            rows = [(row, photo) for row, each in enumerate(photos_of_rows) for photo in each]
            for heading, labels in _label_columns(table, classes):
                by_column[heading] += [(photo, own) for row, photo in rows if (own := labels[row])]
            if (at := column_named(table.cells, table.given.weight or "weight")) is not None:
                cells = [cell.replace(",", ".") for cell in table.cells.column(at)]
                weights |= {p: float(cells[row]) for row, p in rows if NUMBER.fullmatch(cells[row])}
    by_table = []
    for labelling in filter(None, by_column.values()):  # the folders label what a table does not
        listed = {path for path, _ in labelling}
        by_table.append(labelling + [pair for pair in by_place[0] if pair[0] not in listed])
    return [*filter(None, by_place), *by_table], weights


def _picks_from_path(classes: Sequence[str]) -> list[Callable[[Sequence[str]], str | None]]:
    """Ways to read a path's class: its outermost or innermost folder, cat_train, or its name."""
    known, by_words = set(classes), {words(name): name for name in classes}

    def first_class(names: Sequence[str]) -> str | None:
        return next((name for name in map(class_name, names) if name in known), None)

    def beside_split(steps: Sequence[str]) -> str | None:
        rests = (tuple(w for w in words(step) if not split_name(w)) for step in steps[:-1])
        return next(filter(None, map(by_words.get, rests)), None)

    return [
        lambda steps: first_class(steps[:-1]),
        lambda steps: first_class(steps[-2::-1]),
        beside_split,
        lambda steps: first_class([label_in_name(steps[-1])]),
    ]


def _photos_of_rows(table: Table, start: Path) -> list[list[str]]:
    """For each row, the photos that it may name."""
    cells = table.cells.column(table.roles.columns["path"])
    named = split_name(table.cells.path.stem)
    split = named.split if named else table.finder.split_of(str(table.cells.path)) or TRAIN
    rows = [(cell, split, "") for cell in cells]
    try:
        return [[path] for path in table.finder.locate(start, rows)]
    except InputError:
        return list(map(table.finder.matches, cells))


def _label_columns(table: Table, classes: Sequence[str]) -> Iterator[tuple[str, list[str | None]]]:
    """Each column's cells as classes, where they are any, and then the one-hot columns together."""
    cells, numbered = table.cells, table.options.classes or []
    spellings = {str(int(name)): name for name in classes if name.isdecimal()}
    spellings |= {str(number): class_name(name) for number, name in enumerate(numbered)}
    spellings |= {name: name for name in classes}
    for at in range(cells.width):
        names = [class_name(cell.replace("\xa0", " ")) for cell in cells.column(at)]
        yield cells.heading(at), [spellings.get(name) for name in names]
        first_words = (name.partition(" ")[0] for name in names)  # a list may have more columns
        yield f"{cells.heading(at)}, first word", list(map(spellings.get, first_words))
    columns = {name: column_named(cells, name) for name in classes}
    one_hot = {name: cells.column(at) for name, at in columns.items() if at is not None}
    rows = range(len(cells.rows))
    yield "one-hot", [next((n for n in one_hot if flag_of(one_hot[n][row])), None) for row in rows]
