"""Finds the tables in a data set's folder, and joins them with what its class folders say."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence, Set
from pathlib import Path

from cudacnn.data.findings import some
from cudacnn.data.folders import Folder, is_image_name
from cudacnn.data.layouts.cells import SAMPLE_CHARACTERS, EmptyTable, NoPhotosFound, NoPhotosListed
from cudacnn.data.layouts.finder import PhotoFinder
from cudacnn.data.layouts.headings import OTHER_HEADINGS, first_of, plain_heading
from cudacnn.data.layouts.labels import MAX_GRADES, NUMBER, WHOLE_NUMBER
from cudacnn.data.layouts.names import is_generic, split_name, vocabulary, words
from cudacnn.data.layouts.patterns import Placement, Reading, classes_in
from cudacnn.data.layouts.split_folders import photo_folders
from cudacnn.data.layouts.table import Entry, Table, open_table, read_entries, require_columns
from cudacnn.data.options import Columns, DataOptions
from cudacnn.data.samples import TRAIN
from cudacnn.errors import InputError
from cudacnn.system.shell import command_line

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")
LIST_SUFFIXES = (".txt", ".lst", ".list")
OTHER_TABLE_SUFFIXES = (".xlsx", ".xls", ".ods", ".parquet")
UNREADABLE_SUFFIXES = (*OTHER_TABLE_SUFFIXES, ".mat", ".json")
MAX_LISTS = 40  # a folder with more of these files has one for each photo, such as its boxes
LABEL_WORDS = vocabulary("label labels annotation annotations classes gt truth groundtruth list")
TABLE_FOLDER_WORDS = LABEL_WORDS | vocabulary("meta metadata lists splits csv tables")
# A column with such a heading could be either the label or a note about the class folders.
LABEL_LIKE_WORDS = vocabulary("kind type grade level stage severity condition disease emotion")
PREDICTION_WORDS = vocabulary("submission submissions prediction predictions preds")
PREDICTION_HEADINGS = ("prediction", "probability")


def table_files(folder: Folder, any_text: bool) -> Iterator[str]:
    """In wrappers, splits and folders such as `meta`. Elsewhere, only those named as labels."""
    suffixes = LIST_SUFFIXES + UNREADABLE_SUFFIXES
    lists = [file for file in folder.other_files if file.lower().endswith(suffixes)]
    yield from (file for file in folder.other_files if file.lower().endswith(TABLE_SUFFIXES))
    if len(lists) <= MAX_LISTS:
        named = (f for f in lists if _is_named_as_labels(f) or is_generic(Path(f).stem))
        yield from lists if any_text else named
    with_photos = photo_folders(folder)
    for each in folder.subfolders:
        is_for_tables = not TABLE_FOLDER_WORDS.isdisjoint(words(each.name))
        if is_for_tables or [each] == with_photos or is_generic(each.name) or split_name(each.name):
            yield from table_files(each, any_text)
        elif each.count:
            files = (file for inner in each.walk() for file in inner.other_files)
            tables = (file for file in files if file.lower().endswith(TABLE_SUFFIXES))
            yield from (file for file in tables if _has_word(file, TABLE_FOLDER_WORDS))


def _has_word(file: str | Path, vocabulary: Set[str]) -> bool:
    return not vocabulary.isdisjoint(words(Path(file).stem))


def _is_named_as_labels(file: str | Path) -> bool:
    return bool(split_name(Path(file).stem)) or _has_word(file, LABEL_WORDS | {"split"})


class FolderTables:
    """The tables that say something about the photos in a folder."""

    def __init__(self, tree: Folder, reading: Reading, options: DataOptions, known: Set[str]):
        self.root, self.options, self.reading = Path(tree.path), options, reading
        self.classes = classes_in(reading)
        self.finder = PhotoFinder(self.root, tree)
        self.photo_finder = PhotoFinder(Path(options.images)) if options.images else self.finder
        self.tables: list[Table] = []
        self.ignored: list[str] = []
        self.errors: list[InputError] = []  # why a table gave no labels
        self._lost_labels: list[str] = []  # why a table that should have won cannot be used
        self._placements: dict[str, Placement] = {f.path: p for f, p in reading.items()}
        opened = []
        for file in table_files(tree, any_text=not reading):
            if table := self._open(Path(file), known or self.classes):
                opened.append(table)
        if opened and not known:
            require_columns(opened, options.columns)
        has_sure_labels = any(t.roles.has_labels and not t.roles.is_label_guessed for t in opened)
        if self._lost_labels and self.reading and not (known or has_sure_labels):
            raise InputError(f"{self._lost_labels[0]}. To use the folders instead, add the key:")
        for table in opened:
            if table.roles.is_label_guessed:
                self._check_guess(table, has_sure_labels)
            elif self.reading and not has_sure_labels:
                self._require_no_hidden_label(table)
            self._read(table)

    def _open(self, path: Path, known: Set[str]) -> Table | None:
        name = str(path.relative_to(self.root))
        try:
            if path.suffix.lower() in UNREADABLE_SUFFIXES:
                problem = f"{self.root} has no class folders, and {name} cannot be read"
                raise NoPhotosListed(f'{problem}; if it has the labels, save it as "CSV UTF-8"')
            if not _has_word(path, PREDICTION_WORDS):
                table = open_table(path, name, self.photo_finder, self.options, known)
                if first_of(PREDICTION_HEADINGS, table.cells.header) is None:
                    return table
        except NoPhotosListed as error:
            if path.suffix.lower() not in LIST_SUFFIXES:
                self.errors.append(error)
            if why := self._why_labels_are_lost(path, error):
                self._lost_labels.append(why)
        self.ignored.append(name)
        return None

    def _why_labels_are_lost(self, path: Path, error: NoPhotosListed) -> str | None:
        """None for a file that may never have held the photos' labels, or repeats the folders'."""
        if isinstance(error, NoPhotosFound):
            return None if self.classes & error.cells else str(error)
        if not _has_word(path, LABEL_WORDS - {"classes", "list"}):
            return None
        if path.suffix.lower() in OTHER_TABLE_SUFFIXES or self._is_json_of_labels(path):
            return f'{path} may hold the labels, but cannot be read; save it as "CSV UTF-8"'
        is_empty = path.suffix.lower() in TABLE_SUFFIXES and isinstance(error, EmptyTable)
        return str(error) if is_empty else None

    def _is_json_of_labels(self, path: Path) -> bool:
        """Whether it names photos, but none of the folders' classes."""
        if path.suffix.lower() != ".json" or not _has_word(path, {"label", "labels"}):
            return False
        with path.open(encoding="utf-8", errors="replace") as file:
            strings = set(file.read(SAMPLE_CHARACTERS).split('"'))
        return any(map(is_image_name, strings)) and not self.classes & strings

    def _check_guess(self, table: Table, has_sure_labels: bool) -> None:
        """A table's only other column may as well be the author or a checksum as the label."""
        cells, at = table.cells, table.roles.columns["label"]
        values = set(cells.column(at))
        do_repeat = 2 * len(values) <= len(set(cells.column(table.roles.columns["path"])))
        pairs = zip(cells.column(table.roles.columns["path"]), cells.column(at), strict=True)
        if all(f"/{label}/" in f"/{path}" for path, label in pairs):
            return  # it repeats the folders' names
        if not (self.reading or has_sure_labels) or (do_repeat and _is_named_as_labels(cells.path)):
            return
        if has_sure_labels or not do_repeat:
            del table.roles.columns["label"]
            return
        key = command_line(f"data.columns.label={cells.heading(at)}")
        raise InputError(
            f"the classes may be those of {cells.path} or the folders beside it. Choose one:"
            f"\n  {key} gives the classes {some(sorted(values))}"
        )

    def _require_no_hidden_label(self, table: Table) -> None:
        """labels.csv should win over the folders, even if it is unclear which column would."""
        cells, given = table.cells, (self.options.columns or Columns()).model_fields_set
        for at in () if "label" in given else table.roles.unused(cells):
            is_label_like = not LABEL_LIKE_WORDS.isdisjoint(words(cells.heading(at)))
            if is_label_like or _is_named_as_labels(cells.path):
                values = set(cells.column(at)) - {""}
                are_grades = (
                    len(values) <= MAX_GRADES
                    and all(map(WHOLE_NUMBER.fullmatch, values))
                    and plain_heading(cells.heading(at)) not in OTHER_HEADINGS
                )
                are_names = not any(map(NUMBER.fullmatch, values))
                if 1 < len(values) <= len(cells.rows) / 2 and (are_names or are_grades):
                    raise table.no_label_error()

    def _read(self, table: Table) -> None:
        path, roles = table.cells.path, table.roles
        named = split_name(path.stem)
        own_split = named.split if named else self.finder.split_of(str(path))
        if not roles.has_labels and roles.unused(table.cells):
            self.errors.insert(0, table.no_label_error())
        # A bare list of photos gives a split to those that the folders label.
        gives_split = roles.split_flags or (own_split is not None and self.reading)
        if not (roles.has_labels or gives_split or len(roles.columns) > 1):
            self.ignored.append(table.name)
            return
        start = Path(self.options.images or path.parent)
        read_entries(table, self.photo_finder, start, False, own_split)
        if own_split and not table.entries:  # a competition's test.csv, with its labels left blank
            self.ignored.append(table.name)
            return
        table.require_classes()
        self.tables.append(table)

    def placement_of(self, photo: str) -> Placement | None:
        return self._placements.get(photo.rpartition(os.sep)[0])

    def join(self) -> list[Entry]:
        """The tables' rows, and then any other photos that the class folders label."""
        entries = _merged(self.tables)
        if any(entry.label and entry.split == TRAIN for entry in entries):
            # Beside train.csv, a table that gives no split only adds columns to its rows.
            entries = [entry for entry in entries if entry.split is not None]
        self._name_numbered_labels(entries)
        stated = [entry for entry in entries if entry.label or entry.split is not None]
        for entry in entries if self.reading else ():
            self._complete(entry)
        stated = [entry for entry in stated if entry.label]
        entries = [entry for entry in entries if entry.label]
        if not all(entry.label in self.classes for entry in stated):
            self._require_most_photos(stated)
            if any(not entry.split for entry in stated):
                return stated  # the folders are not the classes, so they label nothing
        # A table that lists most photos selects them. A short one only corrects the folders.
        is_selection = 2 * _count(stated) >= sum(len(folder.photos) for folder in self.reading)
        covered = {entry.split or TRAIN for entry in stated if is_selection or entry.split}
        listed = {entry.path for entry in entries}.union(*(t.unlabelled for t in self.tables))
        for folder, placement in self.reading.items():
            if placement.split not in covered:
                entries += [self._complete(Entry(p)) for p in folder.photos if p not in listed]
        return entries

    def _complete(self, entry: Entry) -> Entry:
        placement = self.placement_of(entry.path)
        if placement and entry.label is None:
            entry.label = placement.label
        if entry.split is None and placement:
            entry.split = placement.split
            if placement.split != TRAIN or not entry.origin:
                entry.origin = os.path.relpath(placement.origin, self.root)
        elif entry.split is None:
            entry.split = self.finder.split_of(entry.path)
        return entry

    def _name_numbered_labels(self, entries: Sequence[Entry]) -> None:
        """Where a table's numbers stand for the class folders, the folders' names are kept."""
        if not self.reading or not all(entry.label.isdecimal() for entry in entries if entry.label):
            return
        labelled = [(entry, entry.label) for entry in entries if entry.label]
        pairs = {
            (int(label), placement.label)
            for entry, label in labelled
            if (placement := self.placement_of(entry.path))
        } or {(int(name), name) for name in self.classes if name.isdecimal()}
        if len(pairs) == len(names := dict(pairs)) == len(set(names.values())):
            for entry, label in labelled:
                entry.label = names.get(int(label), label)

    def _require_most_photos(self, entries: Sequence[Entry]) -> None:
        """A few rows with other labels may be notes about the class folders."""
        rows = Counter(entry.path.rpartition(os.sep)[0] for entry in entries)
        photos = sum(len(folder.photos) for folder in self.reading if folder.path in rows)
        if 2 * _count(entries) < photos:
            path, labels = self.tables[0].cells.path, {entry.label or "" for entry in entries}
            key = command_line(f"data.path={path}")
            raise InputError(
                f"the classes may be those of {path} or the folders beside it. Choose one:\n  "
                f"{key} gives {len(entries):,} photos: {some(sorted(labels))}"
            )


def _count(entries: Sequence[Entry]) -> int:
    return len({entry.path for entry in entries})


def _merged(tables: Sequence[Table]) -> list[Entry]:
    """One entry for a photo that several tables list, provided that they agree."""
    entries: list[Entry] = []
    earlier: dict[str, tuple[Entry, Table]] = {}
    for table in sorted(tables, key=lambda table: not table.roles.has_labels):
        for entry in table.entries:
            if entry.path not in earlier:
                entries.append(entry)
                continue
            first, other = earlier[entry.path]
            if first.split is None and entry.split is not None:
                first.origin = entry.origin
            for fact in "label", "split", "group", "weight":
                old, new = getattr(first, fact), getattr(entry, fact)
                if old is None:
                    setattr(first, fact, new)
                elif new not in (None, old) and fact in ("label", "split"):
                    raise InputError(
                        f"{other.cells.path} and {table.name} disagree about the {fact} of "
                        f"{entry.path}; set data.path to the table that is meant"
                    )
        if len(tables) > 1:
            earlier = {entry.path: (entry, table) for entry in table.entries} | earlier
    return entries
