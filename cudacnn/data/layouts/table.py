"""Reads a table's rows as photos with their labels, splits, groups and weights."""

import re
from collections import defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np

from cudacnn.data.findings import some
from cudacnn.data.folders import is_image_name
from cudacnn.data.layouts.cells import Cells, read_cells
from cudacnn.data.layouts.columns import (
    Roles,
    cannot_tell,
    column_named,
    guess_label,
    infer_roles,
    stated_roles,
)
from cudacnn.data.layouts.finder import PhotoFinder, as_written
from cudacnn.data.layouts.labels import MISSING, flag_of, numbered_splits, require_classes
from cudacnn.data.layouts.names import split_name
from cudacnn.data.options import Columns, DataOptions
from cudacnn.data.samples import ONE_LABEL, TEST, TRAIN, VALIDATION, Samples, Skipped, class_name
from cudacnn.errors import InputError

MAX_UNMARKED_SHARE = 0.2  # of one-hot rows that are all zeros; more may be a class of their own


@dataclass(slots=True)
class Entry:
    """What is known of one photo. None stands for what nothing has said yet."""

    path: str
    label: str | None = None
    split: int | None = None
    group: str | None = None
    weight: float | None = None
    origin: str = ""  # what gave the split


@dataclass
class Table:
    cells: Cells
    roles: Roles
    name: str  # as messages show it
    entries: list[Entry] = field(default_factory=list)
    unlabelled: set[str] = field(default_factory=set)  # the photos of rows with an empty label
    skipped: list[Skipped] = field(default_factory=list)

    def no_label_error(self) -> InputError:
        return cannot_tell(self.cells, "label", self.roles.unused(self.cells))

    def require_classes(self) -> None:
        if (at := self.roles.columns.get("label")) is None:
            return
        where, heading = str(self.cells.path), self.cells.heading(at)
        if not self.entries:
            raise InputError(f"{where}: the column {heading} is empty, so no photo has a label")
        paths = [entry.path for entry in self.entries]
        require_classes(where, heading, paths, [entry.label or "" for entry in self.entries])


def list_table(path: Path, options: DataOptions, known: Set[str]) -> Samples:
    """A table that is the whole data set."""
    start = Path(options.images or path.parent)
    finder, is_plain = PhotoFinder(start), options.layout == "plain"
    table = open_table(path, path.name, finder, options, known)
    if not known:  # a model's columns are only a hint about another table's
        require_columns([table], options.columns)
    if not table.roles.has_labels and "label" not in (options.columns or Columns()).resolved():
        guess_label(table.cells, table.roles)
    if not table.roles.has_labels:
        raise table.no_label_error()
    read_entries(table, finder, start, is_plain)
    if not is_plain:
        table.require_classes()
    return as_samples(table.entries, column_notes([table]), table.skipped)


def open_table(
    path: Path, name: str, finder: PhotoFinder, options: DataOptions, known: Set[str]
) -> Table:
    cells, given = read_cells(path, finder.is_stem), options.columns or Columns()
    roles = stated_roles(cells, given, finder.is_stem)
    table = Table(cells, roles, name)
    if options.layout != "plain":
        _trim(table, finder)
        infer_roles(cells, roles, given, known)
    return table


def _trim(table: Table, finder: PhotoFinder) -> None:
    """Skips a first row of units and a last row of totals, which would hide what a column is."""
    rows, at = table.cells.rows, table.roles.columns["path"]
    for end in 0, -1:
        line, row = rows[end]
        cell = "".join(row[at : at + 1])
        if len(rows) > 1 and not is_image_name(cell) and not finder.is_stem(cell):
            table.skipped.append(
                (f"{table.cells.path}, line {line}", f"no photo is named {cell!r}")
            )
            del rows[end]


def column_notes(tables: Sequence[Table]) -> list[str]:
    """One line for all the tables whose columns are alike."""
    names = defaultdict(list)
    for table in tables:
        names[table.roles.describe(table.cells)].append(table.name)
    return [f"columns of {some(alike)}: {columns}" for columns, alike in names.items()]


def require_columns(tables: Sequence[Table], given: Columns | None) -> None:
    for role, name in (given or Columns()).resolved().items():
        if name and all(column_named(table.cells, name) is None for table in tables):
            cells = tables[0].cells
            headings = ", ".join(map(cells.heading, range(cells.width)))
            raise InputError(
                f"data.columns.{role} is `{name}`, but {cells.path} has only the columns {headings}"
            )


def read_entries(
    table: Table, finder: PhotoFinder, start: Path, is_plain: bool, own_split: int | None = None
) -> None:
    """Fills in the table's entries. `own_split` is the one that the table is named after."""
    cells, roles = table.cells, table.roles
    for line, row in cells.rows if cells.header else ():
        if any(row[len(cells.header) :]):
            where = f"{cells.path}, line {line}"
            raise InputError(f"{where} has more cells than the header; quote any that has a comma")
    missing = {""} if is_plain else MISSING
    values = {role: cells.column(at) for role, at in roles.columns.items()}
    labels = _one_hot_labels(cells, roles.one_hot) if roles.one_hot else values.get("label")
    if labels and not is_plain:
        labels = [label.replace("\xa0", " ") for label in labels]  # as pasted from a web page
    flagged = _flagged_splits(cells, roles.split_flags)
    split_columns = [roles.columns["split"]] if "split" in values else roles.split_flags
    by_column = f"column {' and '.join(map(cells.heading, split_columns))} of {table.name}"
    normalised, split_in = cache(class_name), cache(_split)
    numbered = {} if is_plain else numbered_splits(values.get("split", ()))
    entries = []
    for at, (line, _) in enumerate(cells.rows):
        entry = Entry(values["path"][at], split=own_split, origin=table.name)
        if not entry.path:
            table.skipped.append((f"{cells.path}, line {line}", "the path is empty"))
            continue
        entries.append(entry)
        if labels is not None:
            if labels[at] in missing:
                where = f"{cells.path}, line {line} ({entry.path})"
                why = f"the label is {labels[at] or 'empty'}"
                table.skipped.append((where, "no column is 1" if roles.one_hot else why))
                entry.label = ""
                continue
            entry.label = normalised(labels[at])
        try:
            if numbered and (cell := values["split"][at]):
                entry.split, entry.origin = numbered[cell], f"{cell} in {by_column}"
            elif "split" in values:
                cell = values["split"][at]
                entry.split = split_in(cell) if cell else own_split or TRAIN
                entry.origin = by_column
            elif flagged:
                entry.split, entry.origin = flagged[at], by_column
            if "weight" in values:
                entry.weight = _weight(values["weight"][at])
        except ValueError as error:
            raise InputError(f"{cells.path}, line {line}: {error}") from None
        if "group" in values:
            entry.group = "" if values["group"][at] in missing else values["group"][at]
    _locate(entries, finder, start, is_plain)
    table.unlabelled = {entry.path for entry in entries if entry.label == ""}
    table.entries = [entry for entry in entries if entry.label != ""]
    if not (is_plain or split_columns):
        _take_splits_from_folders(table.entries, finder)


def _locate(entries: Sequence[Entry], finder: PhotoFinder, start: Path, is_plain: bool) -> None:
    written = [entry.path for entry in entries]
    if is_plain:
        paths = as_written(start, written)
    else:
        splits = [entry.split or TRAIN for entry in entries]
        paths = finder.locate(start, written, splits, [entry.label or "" for entry in entries])
    for entry, path in zip(entries, paths, strict=True):
        entry.path = path


def _take_splits_from_folders(entries: Sequence[Entry], finder: PhotoFinder) -> None:
    """If every photo lies in a split's folder, and those folders are not just the classes."""
    splits = [finder.split_of(entry.path) for entry in entries]
    if None in splits or TRAIN not in splits:
        return
    labels = [entry.label for entry in entries]
    if len(set(zip(labels, splits, strict=True))) > len(set(labels)):
        for entry, split in zip(entries, splits, strict=True):
            entry.split, entry.origin = split, "the folders in the table's paths"


def _one_hot_labels(cells: Cells, columns: Sequence[int]) -> list[str]:
    names, labels = list(map(cells.heading, columns)), []
    for (line, _), *flags in zip(cells.rows, *map(cells.column, columns), strict=True):
        ones = [name for name, flag in zip(names, flags, strict=True) if flag_of(flag)]
        if slips := [flag for flag in flags if flag_of(flag) is None and flag not in MISSING]:
            raise InputError(
                f"{cells.path}, line {line}: a one-hot cell is {slips[0]!r}, not 0 or 1"
            )
        if len(ones) > 1:
            raise InputError(
                f"{cells.path}, line {line} has several labels ({some(ones)}), but {ONE_LABEL}. "
                "To learn one of these columns, name it in data.columns.label"
            )
        labels.append(ones[0] if ones else "")
    if (zeros := labels.count("")) > MAX_UNMARKED_SHARE * len(labels):
        raise InputError(
            f"{cells.path}: {zeros:,} rows have a 1 in none of {some(names)}. If they are a class, "
            "add its column; if they have no label, delete them; to learn one column as yes or "
            "no, name it in data.columns.label"
        )
    return labels


def _flagged_splits(cells: Cells, columns: dict[int, int]) -> list[int]:
    """From columns such as `is_valid`. A row that `is_train` leaves out is a test image."""
    splits = [TEST if TRAIN in columns.values() else TRAIN] * len(cells.rows) if columns else []
    for at in sorted(columns, key=columns.__getitem__):
        flags = zip(cells.column(at), splits, strict=True)
        splits = [columns[at] if flag_of(flag) else split for flag, split in flags]
    return splits


def _split(cell: str) -> int:
    if not (name := split_name(cell)):
        cure = "set data.columns.split to null to ignore the column"
        raise ValueError(f"the split is {cell!r}, not train, val or test; {cure}")
    return name.split


def _weight(cell: str) -> float:
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell):
        raise ValueError(f"the weight {cell} is ambiguous; write it with a point or none")
    try:
        weight = float(cell.replace(",", ".") or 1)
    except ValueError:
        weight = -1
    if not 0 <= weight < 1e30:
        raise ValueError(f"the weight is {cell!r}, not a number of 0 or more")
    return weight


def as_samples(entries: Sequence[Entry], notes: list[str], skipped: list[Skipped]) -> Samples:
    weights = [1 if entry.weight is None else entry.weight for entry in entries]
    has_weights = any(entry.weight is not None for entry in entries)
    has_groups = any(entry.group is not None for entry in entries)
    origins = dict.fromkeys((entry.split or TRAIN, entry.origin) for entry in entries)
    return Samples(
        np.array([entry.label for entry in entries], object),
        np.array([entry.split or TRAIN for entry in entries], int),
        np.array(weights, np.float32) if has_weights else None,
        np.array([entry.group or "" for entry in entries], object) if has_groups else None,
        np.array([entry.path for entry in entries], object),
        origins={
            split: some(names)
            for split in (TRAIN, VALIDATION, TEST)
            if (names := [origin for each, origin in origins if each == split])
        },
        notes=notes,
        skipped=skipped,
    )
