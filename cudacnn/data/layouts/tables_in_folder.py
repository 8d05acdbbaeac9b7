"""Finds the tables in a data set's folder, and joins them with what its class folders say."""

import os
import re
import zipfile
from collections.abc import Sequence, Set
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from cudacnn.data.arrays import DECODING_ERRORS
from cudacnn.data.folders import Folder
from cudacnn.data.layouts import table_files as files
from cudacnn.data.layouts.cells import NoPhotosListed
from cudacnn.data.layouts.columns import cannot_tell, ticked_columns
from cudacnn.data.layouts.finder import PhotoFinder
from cudacnn.data.layouts.labels import MAX_GRADES, NUMBER
from cudacnn.data.layouts.names import first_of, split_name, words
from cudacnn.data.layouts.patterns import Assignment, Reading, classes_in, label_in_name
from cudacnn.data.layouts.questions import Question, choice
from cudacnn.data.layouts.table import Entry, Table, as_samples, require_columns
from cudacnn.data.options import DataOptions
from cudacnn.data.samples import TRAIN, Samples, abridged
from cudacnn.errors import InputError

# A table with one of these as its name, or as a heading, was written by a model.
OUTPUTS = ("submission", "samplesubmission", "prediction", "probability")


class FolderTables:
    """The tables that say something about the photos in a folder."""

    def __init__(self, tree: Folder, reading: Reading, options: DataOptions, known: Set[str]):
        self.reading, self.classes, self.known = reading, classes_in(reading), known
        self.finder = PhotoFinder(Path(tree.path), options, tree)
        self.photos = PhotoFinder(Path(options.images), options) if options.images else self.finder
        self.tables: list[Table] = []
        self.ignored: list[str] = []
        self.errors: list[InputError] = []  # why a table gave no labels
        self.uses_folders = False  # whether they give some label, or the tables only repeat them
        self._unread: list[InputError] = []  # of the tables that seem to hold labels
        self._by_folder: dict[str, Assignment] = {f.path: p for f, p in reading.items()}
        self.tree, self.has_pattern = tree, options.layout != "auto"
        paths = files.table_files(tree, self.photos.is_stem)
        if opened := list(filter(None, map(self._open, paths))):
            require_columns(opened)
        is_settled = any(map(_has_sure_labels, opened))
        if self._unread and not (known or is_settled or self.has_pattern):
            raise self._unread[0]
        for table in opened:
            if (is_settled or reading) and "label" not in table.given.resolved():
                self._check_guess(table, is_settled)
            self._read(table)

    def _open(self, path: Path) -> Table | None:
        name, suffix = str(path.relative_to(self.finder.root)), path.suffix.lower()
        try:
            if suffix in files.UNREADABLE_SUFFIXES:
                cure = 'if it has the labels, save it as "CSV UTF-8"'
                raise NoPhotosListed(f"{path} cannot be read; {cure}")
            table = Table(path, self.photos, self.known, self.classes)
            if first_of(OUTPUTS, [path.stem, *table.cells.header]) is not None:
                cure = "if it has the labels, give it as data.path"
                raise NoPhotosListed(f"{path} seems to hold a model's answers; {cure}")
        except NoPhotosListed as error:
            if suffix in files.TABLE_SUFFIXES + files.UNREADABLE_SUFFIXES:
                self.errors.append(error)
            if self._may_hold_other_labels(path):
                self._unread.append(error)
            self.ignored.append(name)
            return None
        table.name = name
        return table

    def _may_hold_other_labels(self, path: Path) -> bool:
        """Whether a file speaks of labels or of the classes' photos, but not of the classes."""
        found = _words_in(path)
        if not self.classes or any(found.issuperset(name.split()) for name in self.classes):
            return False
        named = (self.photos.matches(word) for word in found if not word.isdecimal())
        photos = sum(self._assigned(Entry(photo)) is not None for each in named for photo in each)
        is_table = path.suffix.lower() not in (".json", ".xml", *files.LIST_SUFFIXES)
        is_output = first_of(OUTPUTS, [path.stem]) is not None
        says_label = not {"label", "labels"}.isdisjoint({*words(path.stem), *found})
        return photos > 1 or (is_table and says_label and not is_output)

    def _check_guess(self, table: Table, is_settled: bool) -> None:
        """Drops or asks about a guessed label column, which may be the author or the site."""
        cells, roles = table.cells, table.roles
        if roles.has_labels and not roles.is_label_guessed:
            return
        paths, at = cells.column(roles.columns["path"]), roles.columns.get("label", cells.width)
        pairs = zip(paths, cells.column(at), strict=True)
        repeats_folders = all(label and f"/{label}/" in f"/{path}" for path, label in pairs)
        is_named = "labels" in words(cells.path.stem) or split_name(cells.path.stem)
        if repeats_folders or (roles.has_labels and is_named and not is_settled):
            return
        roles.columns.pop("label", None)
        roles.one_hot.clear()
        values = {at: set(cells.column(at)) - {""} for at in roles.spare(cells)}
        few = {at: each for at, each in values.items() if 1 < len(each) <= len(set(paths)) / 2}
        likely = [a for a in few if len(few[a]) <= MAX_GRADES or not all(map(NUMBER.match, few[a]))]
        others = [at for at in values if cells.heading(at) not in self.classes]
        likely = likely or ticked_columns(cells, others)
        if likely and not (is_settled or self.known):
            alone = choice("path", str(cells.path), "what the table alone says")
            null = choice("columns.label", "null", "the folders' classes, with the other columns")
            raise InputError(f"{cannot_tell(cells, 'label', likely)}{alone}{null}")

    def _read(self, table: Table) -> None:
        path, roles = table.cells.path, table.roles
        named = split_name(table.options.split_called(path.stem))
        if not roles.has_labels and roles.unused(table.cells):
            self.errors.insert(0, table.no_label_error())
        if roles.has_labels:
            table.read(named.split if named else self.finder.split_of(str(path)))
        elif len(roles.columns) > 1 or roles.split_flags or (named and self.reading):
            table.read(named.split if named else None)  # it adds to what the folders say
        # A competition's test.csv has its labels left blank.
        if any(entry.label or not roles.has_labels for entry in table.entries):
            self.tables.append(table)
        else:
            self.ignored.append(table.name)

    def _assigned(self, entry: Entry) -> Assignment | None:
        return self._by_folder.get(entry.path.rpartition(os.sep)[0])

    def samples(self) -> Samples | None:
        """Joins the tables with the folders, or returns None if the tables add nothing."""
        if not (entries := self._join() if self.tables else []):
            return None
        if not self.known and entries[0].split and len({entry.split for entry in entries}) == 1:
            entries = [replace(entry, split=TRAIN) for entry in entries]  # a lone test.csv
        samples = as_samples(entries, self.tables)
        listed = {entry.path for entry in entries}.union(*(t.listed for t in self.tables))
        unlisted = [photo for photo in self.tree.all_photos() if photo not in listed]
        samples.skipped.extend((photo, "no table lists it") for photo in unlisted)
        return samples

    def _join(self) -> list[Entry]:
        """The tables' rows, and then any other photos that the class folders label."""
        entries = _merged(self.tables)
        if any(entry.label is not None and entry.split == TRAIN for entry in entries):
            # Beside train.csv, a table that gives no split only adds columns to its rows.
            entries = [entry for entry in entries if entry.split is not None]
        self._name_numbered_labels(entries)
        covered = set() if self.has_pattern else {entry.split for entry in entries}
        listed = set[str]().union(*(table.listed for table in self.tables))
        others = [folder for folder, each in self.reading.items() if each.split not in covered]
        unlisted = [Entry(photo) for each in others for photo in each.photos if photo not in listed]
        if not self._are_folders_classes(entries, len(unlisted)):
            self._by_folder, unlisted = {}, []
        for entry in entries + unlisted:
            assigned = self._assigned(entry)
            if assigned and entry.label is None:
                entry.label, self.uses_folders = assigned.label or label_in_name(entry.path), True
            if assigned and assigned.group and entry.group is None:
                entry.group = assigned.group
            if entry.split is None:
                entry.split = assigned.split if assigned else self.photos.split_of(entry.path)
                if assigned and (assigned.split or not entry.origin):
                    entry.origin = os.path.relpath(assigned.origin, self.finder.root)
        return [entry for entry in entries + unlisted if entry.label is not None]

    def _are_folders_classes(self, entries: Sequence[Entry], unlisted: int) -> bool:
        """Whether the tables label no photo in the folders, mostly agree, or only correct them."""
        stated = (entry for entry in entries if entry.label is not None)
        pairs = [(entry.label, p.label) for entry in stated if (p := self._assigned(entry))]
        labels, agreed = {label for label, _ in pairs}, sum(a == b for a, b in pairs)
        corrects = labels <= self.classes and not all(map(str.isdecimal, self.classes))
        self.uses_folders = agreed == len(entries)
        if not pairs or corrects or 2 * agreed > len(pairs):
            return True
        if unlisted > len(pairs) and not self.known:  # a few rows may be notes about the folders
            path, names = self.tables[0].cells.path, abridged(sorted(map(str, labels)))
            problem = f"the classes may be those of {path} or the folders beside it"
            raise Question(problem, choice("path", str(path), f"{len(entries):,} photos: {names}"))
        return False

    def _name_numbered_labels(self, entries: Sequence[Entry]) -> None:
        """Replaces a table's numbers with the names of the class folders that they stand for."""
        labelled = [(entry, str(entry.label)) for entry in entries if entry.label is not None]
        if self.reading and all(label.isdecimal() for _, label in labelled):
            pairs = {(int(label), p.label) for e, label in labelled if (p := self._assigned(e))}
            pairs = pairs or {(int(name), name) for name in self.classes if name.isdecimal()}
            if len(pairs) == len(names := dict(pairs)) == len(set(names.values())):
                for entry, label in labelled:
                    entry.label = names.get(int(label), label)


def _words_in(file: Path) -> set[str]:
    """The words at the start of a file of any format, or of each part of a zipped workbook."""
    with file.open("rb") as opened:
        start = opened.read(files.SAMPLE_CHARACTERS)
    with suppress(*DECODING_ERRORS), zipfile.ZipFile(file) as zipped:
        parts = map(zipped.open, zipped.infolist()[: files.MAX_FILES])
        start = b" ".join(part.read(files.SAMPLE_CHARACTERS) for part in parts)
    return set(re.findall(r"[\w./-]+", start.replace(b"\0", b"").decode(errors="replace")))


def _has_sure_labels(table: Table) -> bool:
    is_filled = any(table.cells.column(table.roles.columns.get("label", 0)))
    return table.roles.has_labels and is_filled and not table.roles.is_label_guessed


def _merged(tables: Sequence[Table]) -> list[Entry]:
    """One entry for a photo that several tables list, provided that they agree."""
    entries: list[Entry] = []
    for table in sorted(tables, key=lambda table: not table.roles.has_labels):
        earlier = {entry.path: entry for entry in entries}
        entries += [entry for entry in table.entries if entry.path not in earlier]
        for old, new in ((earlier[e.path], e) for e in table.entries if e.path in earlier):
            old.origin = new.origin if old.split is None and new.split is not None else old.origin
            for fact in "label", "split", "group", "weight":
                if (own := getattr(old, fact)) is None:
                    setattr(old, fact, getattr(new, fact))
                elif fact in ("label", "split") and getattr(new, fact) not in (None, own):
                    problem = f"{table.cells.path} and another table disagree about the {fact} of"
                    raise InputError(f"{problem} {new.path}; give the right one as data.path")
    return entries
