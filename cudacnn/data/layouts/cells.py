"""Splits a table into its header and rows: CSV as spreadsheets save it, a list, or JSON lines."""

import csv
import io
import json
import os
import re
from collections.abc import Callable, Set
from dataclasses import dataclass
from pathlib import Path

from cudacnn.data.folders import IMAGE_SUFFIXES, is_image_name
from cudacnn.data.layouts.headings import (
    ID_HEADINGS,
    first_of,
    named_columns,
    plain_heading,
)
from cudacnn.data.limits import MAX_FILE_BYTES
from cudacnn.errors import InputError

SEPARATORS = ",;\t|"
SAMPLE_CHARACTERS, SAMPLE_ROWS = 65536, 20
PHOTO_HEADINGS = [each for each in ID_HEADINGS if each not in ("id", "name")]  # or of classes
SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
# In a list separated by spaces, a path may have spaces too, so its extension marks its end.
LISTED_PATH = re.compile(rf"(?:(\d+|[0-9a-f]{{32,}})\s+)?(.+(?:{SUFFIX}))(?:\s+(.*))?", re.I)

Row = tuple[int, list[str]]  # its line, and its cells
NamesPhoto = Callable[[str], bool]


class NoPhotosListed(InputError):
    """The file is something other than a table of photos."""


class EmptyTable(NoPhotosListed):
    pass


class NoPhotosFound(NoPhotosListed):
    """It is headed as a table of labels, but no row names a photo that is there."""

    def __init__(self, message: str, cells: Set[str] = frozenset()) -> None:
        super().__init__(message)
        self.cells = cells  # of its first rows


@dataclass(frozen=True)
class Cells:
    path: Path
    header: list[str]  # empty if it has none
    rows: list[Row]

    @property
    def width(self) -> int:
        return len(self.header or self.rows[0][1])

    def column(self, at: int, limit: int | None = None) -> list[str]:
        return [cells[at] if at < len(cells) else "" for _, cells in self.rows[:limit]]

    def heading(self, at: int) -> str:
        """Its text, or else its number from 1, as `data.columns` takes it."""
        return (self.header[at] if self.header else "") or str(at + 1)


def read_cells(table: Path, is_stem: NamesPhoto) -> Cells:
    """`is_stem` says whether a cell is a photo's name without its extension."""
    text = _text(table, is_stem)
    if not text.strip():
        raise EmptyTable(f"{table} is empty")
    if table.suffix.lower() == ".jsonl":
        text = _json_lines_as_csv(table, text)
    elif table.name == "train_test_split.txt" and table.with_name("images.txt").is_file():
        return _numbered_split(table, text, read_cells(table.with_name("images.txt"), is_stem))
    sample = text[:SAMPLE_CHARACTERS]
    samples = {separator: _rows(table, sample, separator) for separator in SEPARATORS + " "}
    for names_photo in is_image_name, is_stem:
        if separator := _separator(samples, names_photo):
            rows = _rows(table, text, separator)
            if '"' in text:
                _require_closed_quotes(table, rows, separator)
            if separator == " ":
                rows = _with_leading_labels(table, rows, is_stem)
            cells = _below_header(table, rows, names_photo)
            if separator == " " and len(cells.header) > 2:  # then no cell but the path has spaces
                rows = [(line, [row[0], *" ".join(row[1:]).split()]) for line, row in cells.rows]
                return Cells(table, cells.header, rows)
            return cells
    problem = (
        f"{table} has no row with an image file and its label, such as cat/1.jpg,cat. If its "
        "photos are elsewhere, set data.images to their folder; if it holds the pixels "
        "themselves, save them as an .npz file"
    )
    for rows in samples.values():
        header = rows[0][1] if rows else []
        if "label" in named_columns(header) and first_of(PHOTO_HEADINGS, header) is not None:
            raise NoPhotosFound(problem, {cell for _, cells in rows for cell in cells})
    raise NoPhotosListed(problem)


def _text(table: Path, is_stem: NamesPhoto) -> str:
    if table.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{table} is past a table's limit of {MAX_FILE_BYTES:,} bytes")
    try:
        if "\0" not in (text := table.read_text("utf-8-sig")):
            return text
    except UnicodeDecodeError:
        pass
    start = table.read_bytes()[:SAMPLE_CHARACTERS].replace(b"\0", b"")
    names = {name.decode() for name in re.findall(rb"[\w.-]+", start)}
    lists_photos = any(map(is_image_name, names)) or sum(map(is_stem, names)) > 1
    raise (InputError if lists_photos else NoPhotosListed)(
        f'{table} is neither an .npz file nor UTF-8 text. Save a table as "CSV UTF-8"; '
        "for idx and CIFAR files or photos, give their folder."
    )


def _json_lines_as_csv(table: Path, text: str) -> str:
    try:
        records = [json.loads(line) for line in text.split("\n") if line.strip()]
        keys = list({key: None for record in records for key in record})
        writer = csv.DictWriter(output := io.StringIO(), keys)
        writer.writeheader()
        writer.writerows(records)
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{table} must have one JSON object on each line") from None
    return output.getvalue()


def _numbered_split(table: Path, text: str, images: Cells) -> Cells:
    """CUB-200 and NABirds mark their training images by the numbers that images.txt gives them."""
    paths = {cells[0]: cells[-1] for _, cells in images.rows}
    rows = [(line, [paths.get(cells[0], ""), cells[-1]]) for line, cells in _rows(table, text, " ")]
    if not any(cells[0] for _, cells in rows):
        raise NoPhotosListed(f"{table} has none of the numbers in {images.path}")
    return Cells(table, ["path", "is_training_image"], rows)


def _separator(samples: dict[str, list[Row]], names_photo: NamesPhoto) -> str | None:
    """The one that sets photos' names apart in most rows. A space is the last resort."""

    def score(separator: str, least_cells: int) -> int:
        rows = (cells for _, cells in samples[separator] if len(cells) >= least_cells)
        return sum(any(map(names_photo, cells)) for cells in rows)

    for separators, least_cells in (SEPARATORS, 2), (" ", 1):
        best = max(separators, key=lambda separator: score(separator, least_cells))
        if score(best, least_cells):
            return best
    return None


def _rows(table: Path, text: str, separator: str) -> list[Row]:
    if separator == " ":
        lines = enumerate(map(str.strip, text.split("\n")), 1)
        return [(at, _split_at_spaces(line)) for at, line in lines if line and line[0] != "#"]
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        rows = [(reader.line_num, list(map(str.strip, cells))) for cells in reader]
    except csv.Error as error:
        raise InputError(f"{table}, line {reader.line_num}: {error}") from None
    return [(line, cells) for line, cells in rows if any(cells)]


def _split_at_spaces(line: str) -> list[str]:
    """A path, and then either a label that may have spaces, or a label and some numbers."""
    if not (found := LISTED_PATH.fullmatch(line)):
        path, *rest = line.split()
    elif found[3] is None:  # a number or a checksum may come before the path
        return [cell.strip('"') for cell in found.groups() if cell]
    else:
        path, rest = line[: found.end(2)], found[3].split()
    numbers = all(re.fullmatch(r"[-\d.]+", word) for word in rest[1:])
    is_header = plain_heading(path) in ID_HEADINGS or named_columns([path])
    return [path, *rest] if numbers or is_header else [path, " ".join(rest)]


def _with_leading_labels(table: Path, rows: list[Row], is_stem: NamesPhoto) -> list[Row]:
    """`polar bear img/1.jpg` is all one path, unless only its end names a photo."""

    def exists(path: str) -> bool:
        return os.path.isfile(table.parent / path) or is_stem(path)  # noqa: PTH113 (never raises)

    def start_of_path(cell: str) -> int:
        starts = [space.end() for space in re.finditer(r"\s+", cell)]
        if not starts or not is_image_name(cell):
            return 0
        return next((at for at in (0, *starts) if exists(cell[at:])), 0)

    def divided(cells: list[str]) -> list[str]:
        *before, cell = cells
        if not is_image_name(cell):
            return cells
        at = start_of_path(cell) or cell.rfind(" ") + 1  # a missing photo is reported later
        label = cell[:at].split()
        columns = label if all(map(str.isdecimal, label)) else [" ".join(label)]
        return [*before, *columns, cell[at:]]

    sample = rows[:: len(rows) // SAMPLE_ROWS + 1]
    if 2 * sum(bool(start_of_path(cells[-1])) for _, cells in sample) <= len(sample):
        return rows
    return [(line, divided(cells)) for line, cells in rows]


def _require_closed_quotes(table: Path, rows: list[Row], separator: str) -> None:
    for line, cells in rows:
        for cell in cells:
            if "\n" in cell and any(
                is_image_name(part.split(separator)[0]) for part in cell.split("\n")[1:]
            ):
                raise InputError(f"{table}: a quotation mark above line {line} is never closed")


def _below_header(table: Path, rows: list[Row], names_photo: NamesPhoto) -> Cells:
    """The data begins at the first row that names a photo, below any titles and the header."""
    least = min(2, max(len(cells) for _, cells in rows))  # fewer cells than this make a title

    def has_ids(cells: list[str]) -> bool:
        return any(plain_heading(cell) in ID_HEADINGS for cell in cells)

    def is_data(cells: list[str]) -> bool:
        # A header's `0` and `1` may be classes, though there is a 0.png.
        could_be_header = names_photo is not is_image_name and has_ids(cells)
        return len(cells) >= least and not could_be_header and any(map(names_photo, cells))

    first = next((at for at, (_, cells) in enumerate(rows) if is_data(cells)), None)
    if first is None:
        raise NoPhotosListed(f"{table} has no row with an image file and its label")
    above = [at for at in range(first) if sum(map(bool, rows[at][1])) >= least]
    named = [at for at in above if named_columns(rows[at][1]) or has_ids(rows[at][1])]
    header = rows[(named or above)[-1]][1] if above else []
    data = rows[named[-1] + 1 if named else first :]
    return Cells(table, header, [row for row in data if row[1] != header])
