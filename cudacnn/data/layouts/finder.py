"""Finds the photos that a table names, where its paths lack their folder or their extension."""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache
from pathlib import Path

from cudacnn.data.folders import Folder, scan, stem_of
from cudacnn.data.layouts.pruning import prune
from cudacnn.data.layouts.split_folders import split_of_path
from cudacnn.data.options import DataOptions
from cudacnn.data.samples import TRAIN, class_name
from cudacnn.errors import InputError

SAMPLE_ROWS = 32
_parts = lru_cache(maxsize=4096)(lambda folder: Path(folder).parts)


def _key(path: str) -> str:
    """A photo's name without what gets lost: its case, extension and leading zeros."""
    stem = stem_of(path)
    return (stem if stem.isascii() else class_name(stem)).casefold().lstrip("0") or stem[:1]


class PhotoFinder:
    """Finds the photos below a folder by name. It walks the folder only when it must."""

    def __init__(self, root: Path, options: DataOptions, tree: Folder | None = None) -> None:
        self.root, self.options, self._tree = root, options, tree
        self._splits = cache(self._split_of_folder)

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        if self._tree is None:
            self._tree = scan(self.root)
            prune(self._tree, self.options, frozenset())
        photos = defaultdict(list)
        for photo in self._tree.all_photos():
            photos[_key(photo)].append(photo)
        return dict(photos)

    def folders_of(self, path: str) -> tuple[str, ...]:
        """The folders between the root and the file."""
        return _parts(path.removeprefix(f"{self.root}{os.sep}").rpartition(os.sep)[0])

    def _split_of_folder(self, folder: str) -> int | None:
        return split_of_path([*map(self.options.split_called, self.folders_of(folder + os.sep))])

    def split_of(self, path: str) -> int | None:
        """The split that the file's folders are named after."""
        return self._splits(path.rpartition(os.sep)[0])

    def matches(self, cell: str) -> list[str]:
        """The photos of that name, whose folders agree with any that the cell gives."""
        *folders, name = cell.replace("\\", "/").split("/")
        photos = self._by_stem.get(_key(name), []) if name else []
        wanted = [class_name(folder).casefold() for folder in folders if folder not in (".", "..")]

        def agrees(photo: str) -> bool:
            pairs = zip(reversed(wanted), reversed(self.folders_of(photo)), strict=False)
            return all(want == class_name(folder).casefold() for want, folder in pairs)

        return list(filter(agrees, photos)) if wanted else photos

    def is_stem(self, cell: str) -> bool:
        return bool(self.matches(cell))

    def locate(self, start: Path, rows: Sequence[tuple[str, int, str]]) -> list[str]:
        """The photo of each row (a cell, a split and a label). A missing one stays as written."""
        written = _as_written(start, [cell for cell, _, _ in rows])
        sample = written[:: max(1, len(written) // SAMPLE_ROWS)]
        if self.options.layout == "plain" or 2 * sum(map(os.path.isfile, sample)) > len(sample):
            return written
        found = [self.matches(cell) for cell, _, _ in rows]
        # If the splits number their photos alike, a row must never take another split's photo.
        if any(len(set(map(self.split_of, photos))) > 1 for photos in found if len(photos) > 1):
            present = {self.split_of(photo) for photos in found for photo in photos}
            found = [
                [p for p in photos if self.split_of(p) in (None, s if s in present else TRAIN)]
                for photos, (_, s, _) in zip(found, rows, strict=True)
            ]
        return [
            photos[0] if len(photos) == 1 else self._choose(photos, path, label)
            for photos, path, (_, _, label) in zip(found, written, rows, strict=True)
        ]

    def _choose(self, photos: list[str], written: str, label: str) -> str:
        folder, _, name = written.rpartition(os.sep)
        preferences = (
            lambda photo: photo.rpartition(os.sep)[0] == folder,
            lambda photo: label in map(class_name, self.folders_of(photo)),
            lambda photo: name in (stem_of(photo), photo.rpartition(os.sep)[2]),
        )
        for is_preferred in preferences:
            photos = list(filter(is_preferred, photos)) or photos
        if len(photos) > 1:
            cure = "set data.images to the folder that is meant, or write the paths in full"
            raise InputError(f"the table's {name} may be {photos[0]} or {photos[1]}; {cure}")
        return photos[0] if photos else written


def _as_written(start: Path, cells: Sequence[str]) -> list[str]:
    """Joins the cells to `start`, a folder at a time, since pathlib is slow for a long table."""

    @cache
    def joined(folder: str) -> str:
        path, normal = start / folder, Path(os.path.normpath(start / folder))  # as a walk spells it
        is_same = path == normal or path.resolve() == normal.resolve()
        return str(normal if is_same else path).rstrip(os.sep) + os.sep

    parts = (cell.replace("\\", "/").rpartition("/") for cell in cells)
    return [joined(folder + slash) + name for folder, slash, name in parts]
