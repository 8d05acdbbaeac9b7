"""Reads a table's rows as photos with their labels, splits, groups and weights."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence, Set
from functools import cache
from pathlib import Path

import numpy as np
from msgspec import Struct

from cudacnn.data.folders import is_image_name
from cudacnn.data.layouts import columns, labels
from cudacnn.data.layouts.cells import read_cells
from cudacnn.data.layouts.finder import PhotoFinder
from cudacnn.data.layouts.folder_groups import grouped_by_folder, with_groups
from cudacnn.data.layouts.labels import Label
from cudacnn.data.layouts.multilabel import SEVERAL, RowPhoto, label_lists, require_one_label
from cudacnn.data.layouts.names import first_of, may_be_no_label, split_name
from cudacnn.data.layouts.questions import Question, choice, splits_choice
from cudacnn.data.options import Columns, DataOptions
from cudacnn.data.samples import TEST, TRAIN, Samples, Skipped, abridged, class_name, origins_of
from cudacnn.errors import InputError


class ColumnQuestion(Question):
    """A question about a table's splits or weights, asked wherever the labels come from."""


class Entry(Struct):
    """What is known of one photo. None stands for what nothing has said yet."""

    path: str
    label: Label | None = None
    split: int | None = None
    group: str | None = None
    weight: float | None = None
    origin: str = ""  # what gave the split


class Table:
    """A table of photos. Opening it finds its columns' roles, and `read` then fills `entries`.

    `known` are a model's classes, which answer every question. `expected` classes only help to find
    the label column.
    """

    def __init__(self, path: Path, finder: PhotoFinder, known: Set[str], expected: Set[str]):
        self.finder, self.options, self.known, self.name = finder, finder.options, known, path.name
        self.given = self.options.columns or Columns()
        self.is_plain = self.options.layout == "plain"
        self.cells = cells = read_cells(path, finder.is_stem)
        self.roles = columns.stated_roles(cells, self.given, finder.is_stem)
        self.entries: list[Entry] = []
        self.listed: set[str] = set()  # the photos of all its rows, even those with an empty label
        self.skipped: list[Skipped] = []
        for end in 0, -1:  # a row of units or of totals would hide what a column is
            cell = "".join(cells.rows[end][1][self.roles.columns["path"] :][:1])
            if len(cells.rows) > 1 and not is_image_name(cell) and not finder.is_stem(cell):
                self.skipped.append((self._line(end), f"no photo is named {cell!r}"))
                del cells.rows[end]
        columns.infer_roles(cells, self.roles, self.given, known or expected, self.is_plain)

    def _line(self, row: int) -> str:
        return f"{self.cells.path}, line {self.cells.rows[row][0]}"

    def no_label_error(self) -> InputError:
        group = [at for role, at in self.roles.columns.items() if role == "group"]
        return columns.cannot_tell(self.cells, "label", self.roles.unused(self.cells) + group)

    def read(self, own_split: int | None = None) -> None:
        """Fills `entries` from the rows. `own_split` is the one that the table is named after."""
        cells, roles = self.cells, self.roles
        for at, (_, row) in enumerate(cells.rows if cells.header else ()):
            if any(row[len(cells.header) :]):
                problem = "has more cells than the header; quote any that has a comma"
                raise InputError(f"{self._line(at)} {problem}")
        paths = cells.column(roles.columns["path"])
        splits, origin = self._splits(own_split)
        found = self._labels(list(zip(paths, splits, strict=True)))
        facts = zip(paths, found, splits, self._groups(), self._weights(), strict=True)
        entries = [Entry(*each, origin) for each in facts]
        for at, entry in ((at, e) for at, e in enumerate(entries) if not e.path or e.label == ""):
            where = f"{self._line(at)} ({entry.path})" if entry.path else self._line(at)
            self.skipped.append((where, f"the {'label' if entry.path else 'path'} is empty"))
        entries = [entry for entry in entries if entry.path]
        self._locate(entries, has_splits="split" in roles.columns or bool(roles.split_flags))
        self.listed = {entry.path for entry in entries}
        self.entries = [entry for entry in entries if entry.label != ""]
        if self.options.multilabel:
            self.entries = _one_for_each_photo(self.entries)
        if "label" in roles.columns and not own_split and not any(found):
            problem = f"the column {cells.heading(roles.columns['label'])} is empty"
            raise InputError(f"{cells.path}: {problem}, so no photo has a label")

    def _labels(self, photos: Sequence[RowPhoto]) -> Sequence[Label | None]:
        if self.roles.one_hot:
            return labels.from_one_hot(self.cells, self.roles.one_hot, self.options, self.known)
        if (at := self.roles.columns.get("label")) is None:
            return [None] * len(photos)
        name = cache(lambda cell: class_name(cell.replace("\xa0", " ")))  # as from a web page
        names = list(map(name, self.cells.column(at)))
        others = [each for each in self.roles.more_labels if any(self.cells.column(each))]
        if self.options.multilabel:
            names += [name(cell) for each in others for cell in self.cells.column(each)]
            return label_lists([*photos] * (1 + len(others)), names, self.known)[: len(photos)]
        if others and not self.known:
            raise InputError(f"{columns.cannot_tell(self.cells, 'label', [at, *others])}{SEVERAL}")
        rows = {
            (photo, each) for photo, each in zip(photos, names, strict=True) if photo[0] and each
        }
        if rows and not (self.is_plain or self.known):
            where, heading = str(self.cells.path), self.cells.heading(at)
            is_guessed = self.roles.is_label_guessed and bool(self.cells.header)
            labels.require_classes(where, heading, [label for _, label in rows], is_guessed)
            if "multilabel" not in self.options.model_fields_set:
                require_one_label(where, heading, rows)
        return names

    def _splits(self, own_split: int | None) -> tuple[Sequence[int | None], str]:
        """Each row's split, and what gave them."""
        cells, flags = self.cells, self.roles.split_flags
        if (at := self.roles.columns.get("split")) is not None:
            counts = Counter(filter(None, values := cells.column(at)))
            named = {value: split_name(self.options.split_called(value)) for value in counts}
            if unknown := [value for value, name in named.items() if not name]:
                where = self._line(values.index(unknown[0]))
                problem = f"{where}: the split is {unknown[0]!r}, not train, val or test"
                without = choice("columns.split", "null", "the table without that column")
                raise ColumnQuestion(problem, splits_choice(counts), without)
            splits = [n.split if (n := named.get(v)) else own_split or TRAIN for v in values]
            return splits, f"column {cells.heading(at)} of {self.name}"
        if not flags:
            return [own_split] * len(cells.rows), self.name
        # A row that `is_train` leaves out is a test image.
        splits = [TEST if TRAIN in flags.values() else TRAIN] * len(cells.rows)
        for at in sorted(flags, key=flags.__getitem__):
            marks = zip(map(labels.flag_of, cells.column(at)), splits, strict=True)
            splits = [flags[at] if mark else split for mark, split in marks]
        return splits, f"column {' and '.join(map(cells.heading, flags))} of {self.name}"

    def _groups(self) -> Sequence[str | None]:
        if (at := self.roles.columns.get("group")) is None:
            return [None] * len(self.cells.rows)
        is_blank = cache(lambda cell: may_be_no_label(cell) and not re.search(r"\d", cell))
        return ["" if is_blank(cell) else cell for cell in self.cells.column(at)]

    def _weights(self) -> Sequence[float | None]:
        cells, at = self.cells, self.roles.columns.get("weight")
        if at is not None:
            return [self._weight(row, cell) for row, cell in enumerate(cells.column(at))]
        at = first_of(["weight"], cells.header)
        if at in self.roles.unused(cells) and not (self.known or "weight" in self.given.resolved()):
            raise ColumnQuestion(
                f"{cells.path}: `{cells.heading(at)}` may be a measurement, or may scale the loss",
                choice("columns.weight", "null", "every image the same weight in the loss"),
                choice("columns.weight", cells.heading(at), "each image that weight in the loss"),
            )
        return [None] * len(cells.rows)

    def _weight(self, row: int, cell: str) -> float:
        number, problem = cell.replace(",", ".").rstrip(".") or "1", "not a number of 0 or more"
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell):
            problem = "which is ambiguous; write it with a point or none"
        elif labels.NUMBER.fullmatch(number) and 0 <= float(number) < 1e30:
            return float(number)
        raise InputError(f"{self._line(row)}: the weight is {cell!r}, {problem}")

    def _locate(self, entries: Sequence[Entry], has_splits: bool) -> None:
        """Makes the entries' paths whole, and takes splits from them unless those are classes."""
        rows = [(entry.path, entry.split or TRAIN, str(entry.label)) for entry in entries]
        paths = self.finder.locate(Path(self.options.images or self.cells.path.parent), rows)
        splits, classes = list(map(self.finder.split_of, paths)), [e.label for e in entries]
        has_splits |= self.is_plain or None in splits or TRAIN not in splits
        has_splits = has_splits or len(set(zip(classes, splits, strict=True))) == len(set(classes))
        for entry, path, split in zip(entries, paths, splits, strict=True):
            entry.path = path
            if not has_splits:
                entry.split, entry.origin = split, "the folders in the table's paths"


def _one_for_each_photo(entries: Sequence[Entry]) -> list[Entry]:
    """Keeps each photo's last row, and gives it the labels of all its rows."""
    merged: dict[str, Entry] = {}
    for entry in entries:
        if (earlier := merged.get(entry.path)) and earlier.label:
            entry.label = tuple(sorted({*earlier.label, *(entry.label or ())}))
        merged[entry.path] = entry
    return list(merged.values())


def list_table(path: Path, options: DataOptions, known: Set[str]) -> Samples:
    """Lists a table that is the whole data set."""
    table = Table(path, PhotoFinder(Path(options.images or path.parent), options), known, known)
    require_columns([table])
    if not table.roles.has_labels:
        raise table.no_label_error()
    table.read()
    return as_samples(table.entries, [table])


def require_columns(tables: Sequence[Table]) -> None:
    """Refuses a name in `data.columns` that no table has. A model's names are only hints."""
    cells, given = tables[0].cells, {} if tables[0].known else tables[0].given.resolved()
    for role, name in given.items():
        if name and all(columns.column_named(table.cells, name) is None for table in tables):
            has = f"has only the columns {', '.join(map(cells.heading, range(cells.width)))}"
            raise InputError(f"data.columns.{role} is `{name}`, but {cells.path} {has}")


def as_samples(entries: Sequence[Entry], tables: Sequence[Table]) -> Samples:
    weights = [1 if entry.weight is None else entry.weight for entry in entries]
    has_groups = any(entry.group is not None for entry in entries)
    alike = defaultdict(list)
    for table in tables:
        alike[table.roles.describe(table.cells)].append(table.name)
    samples = Samples(
        np.fromiter((entry.label for entry in entries), object, len(entries)),
        np.array([entry.split or TRAIN for entry in entries], int),
        np.array(weights, np.float32) if any(e.weight is not None for e in entries) else None,
        np.array([entry.group or "" for entry in entries], object) if has_groups else None,
        np.array([entry.path for entry in entries], object),
        origins=origins_of((entry.split or TRAIN, entry.origin) for entry in entries),
        notes=[f"columns of {abridged(names)}: {roles}" for roles, names in alike.items()],
        skipped=[row for table in tables for row in table.skipped],
    )
    if samples.groups is not None and not any("group" in each.roles.columns for each in tables):
        return with_groups(samples, samples.groups)
    is_settled = table.options.layout != "auto" or table.known or "group" in table.given.resolved()
    return samples if has_groups or is_settled else grouped_by_folder(samples)
