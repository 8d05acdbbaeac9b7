"""Lists a run's photos from its own record, where today's rules would read them differently.

The record has each split's digests in order, and a fingerprint of those with their labels and
weights. The digests find the photos, whatever is made of their folders now. Then each source of
labels is tried, a level of folders or a column of a table, until one gives the fingerprint.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from cudacnn.data.dataset import DataSplit, Layout
from cudacnn.data.folders import in_name_order, scan
from cudacnn.data.layouts.columns import column_named
from cudacnn.data.layouts.finder import PhotoFinder
from cudacnn.data.layouts.labels import NUMBER, flag_of
from cudacnn.data.layouts.names import split_name, words
from cudacnn.data.layouts.patterns import label_in_name
from cudacnn.data.layouts.table import Table
from cudacnn.data.layouts.tables_in_folder import table_files
from cudacnn.data.options import DataOptions
from cudacnn.data.preprocessing.storage import Request
from cudacnn.data.samples import SPLITS, TRAIN, Samples, class_name
from cudacnn.data.sources import Source, Stored, store
from cudacnn.data.splits.run_images import RunImages
from cudacnn.errors import InputError

Labelling = list[tuple[str, str]]  # photos and their classes, in the order of their source


def recorded_photos(
    options: DataOptions,
    layout: Layout,
    classes: Sequence[str],
    fingerprint: Mapping[str, str],
    images: RunImages,
) -> Stored | None:
    """The run's photos in its splits and order. None unless some split's labels are confirmed."""
    root = Path(options.paths[0]).absolute()
    labellings, weights = _labellings(root, options, classes)
    paths = np.array(in_name_order({path for each in labellings for path, _ in each}), object)
    if not len(paths):
        return None
    unsplit = Samples(np.full(len(paths), "", object), np.zeros(len(paths), int), paths=paths)
    stored = store(Source(root, unsplit), Request.exactly(layout))
    assert stored.samples.paths is not None and stored.thumbnails is not None
    row_of = {path: row for row, path in enumerate(stored.samples.paths)}
    index_of = {name: index for index, name in enumerate(classes)}
    every_weight = np.array([weights.get(path, 1) for path in stored.samples.paths], np.float32)

    def as_split(labelling: Labelling, digests: np.ndarray, weighted: bool) -> DataSplit:
        listed = np.array([(row_of[p], index_of[c]) for p, c in labelling if p in row_of], np.int32)
        rows, labels = listed.reshape(-1, 2).T
        own = _in_recorded_order(stored.digests[rows], digests)
        rows, labels = rows[own], labels[own]
        used = every_weight[rows] if weighted else None
        return DataSplit(stored.images, rows, labels, used, digests=stored.digests[rows])

    found: dict[int, tuple[Labelling, DataSplit]] = {}
    for split, name in enumerate(SPLITS):
        ways = [False, True] if weights and split == TRAIN else [False]
        tries = ((each, as_split(each, images.own(split), w)) for each in labellings for w in ways)
        if right := next(
            (t for t in tries if t[1].fingerprint(layout) == fingerprint.get(name)), None
        ):
            found[split] = right
    if not found:
        return None
    # A split that has changed since is labelled as a confirmed one is.
    usual = found[min(found)][0]
    parts = [
        found[split][1] if split in found else as_split(usual, images.own(split), False)
        for split in range(len(SPLITS))
    ]
    whole = DataSplit.joined(parts)
    samples = replace(
        stored.samples.select(whole.rows),
        labels=np.array(classes, object)[whole.labels],
        splits=np.repeat(np.arange(len(SPLITS)), list(map(len, parts))),
        weights=None if parts[TRAIN].weights is None else every_weight[whole.rows],
        classes=tuple(classes),
        origins=dict.fromkeys(range(len(SPLITS)), "the run's record"),
        notes=["labels: as when the run began, which is not how a new run would read this data"],
    )
    thumbnails = stored.thumbnails[whole.rows]
    rows = whole.rows if stored.rows is None else stored.rows[whole.rows]
    return Stored(samples, stored.images, layout, whole.digests, thumbnails, rows)


def _in_recorded_order(listed: np.ndarray, recorded: np.ndarray) -> np.ndarray:
    """The position in `listed` of each recorded digest that it has. Of copies, the next one."""
    places = defaultdict(list)
    for at, digest in enumerate(listed.tolist()):
        places[digest].append(at)
    found = [-1]
    for copies in filter(None, map(places.get, recorded.tolist())):
        found.append(next((at for at in copies if at > found[-1]), copies[0]))
    return np.array(found[1:], int)


def _labellings(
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
    for file in table_files(tree, finder) if tree else [root]:
        with suppress(InputError):
            table = Table(file, finder, set(classes), set(classes))
            paths = _photos_of_rows(table, Path(options.images or file.parent))
            for heading, labels in _label_columns(table, classes):
                by_column[heading] += [
                    (p, c) for ps, c in zip(paths, labels, strict=True) for p in ps if c
                ]
            if (at := column_named(table.cells, table.given.weight or "weight")) is not None:
                rows = zip(paths, table.cells.column(at), strict=True)
                weights |= {
                    p: float(w.replace(",", "."))
                    for ps, w in rows
                    for p in ps
                    if NUMBER.fullmatch(w)
                }
    by_table = []
    for labelling in filter(None, by_column.values()):  # the folders label what a table does not
        listed = {path for path, _ in labelling}
        by_table.append(labelling + [pair for pair in by_place[0] if pair[0] not in listed])
    return [*filter(None, by_place), *by_table], weights


def _picks_from_path(classes: Sequence[str]) -> list[Callable[[Sequence[str]], str | None]]:
    """The outermost class folder, the innermost, one that names a split too, or the file's name."""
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
    try:
        return [
            [path] for path in table.finder.locate(start, [(cell, split, "") for cell in cells])
        ]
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
        yield (
            f"{cells.heading(at)}, first word",
            [spellings.get(n.partition(" ")[0]) for n in names],
        )
    columns = {name: column_named(cells, name) for name in classes}
    one_hot = {name: cells.column(at) for name, at in columns.items() if at is not None}
    rows = range(len(cells.rows))
    yield "one-hot", [next((n for n in one_hot if flag_of(one_hot[n][row])), None) for row in rows]
