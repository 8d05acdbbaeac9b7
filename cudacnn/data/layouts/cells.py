"""Splits a table into its header and rows: CSV as spreadsheets save it, a list, or JSON lines."""

import csv
import io
import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from cudacnn.data.folders import IMAGE_SUFFIXES, is_image_name
from cudacnn.data.layouts.names import may_name_photos, plain_split
from cudacnn.data.layouts.table_files import SAMPLE_CHARACTERS
from cudacnn.data.limits import MAX_FILE_BYTES
from cudacnn.errors import InputError

SEPARATORS = ",;\t|"
SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
# In a list separated by spaces, a path may have spaces too, so its extension marks its end.
LISTED_PATH = re.compile(rf'"?(.+(?:{SUFFIX}))"?(?:\s+(.*))?', re.I)

Row = tuple[int, list[str]]  # its line, and its cells
NamesPhoto = Callable[[str], bool]


class NoPhotosListed(InputError):
    """The file is something other than a table of photos."""


class Cells(Struct, frozen=True):
    path: Path
    header: list[str]  # empty if it has none
    rows: list[Row]

    @property
    def width(self) -> int:
        return len(self.header or self.rows[0][1])

    def column(self, at: int, limit: int | None = None) -> list[str]:
        return [cells[at] if at < len(cells) else "" for _, cells in self.rows[:limit]]

    def heading(self, at: int) -> str:
        """A column's heading, or else its number from 1, as `data.columns` takes it."""
        return (self.header[at] if self.header else "") or str(at + 1)


def read_cells(table: Path, is_stem: NamesPhoto) -> Cells:
    """Reads a table. `is_stem` says whether a cell names a photo, perhaps without its extension."""
    text = _text(table)
    samples = {each: _rows(table, text[:SAMPLE_CHARACTERS], each) for each in SEPARATORS + " "}
    for names_photo in is_image_name, is_stem:
        # The separator that sets photos' names apart in most rows. A space is the last resort.
        scores = {
            each: sum(any(map(names_photo, c)) for _, c in rows if len(c) > 1 or each == " ")
            for each, rows in samples.items()
        }
        if scores[separator := max(SEPARATORS, key=scores.__getitem__)]:
            return _below_header(table, _rows(table, text, separator, strict=True), names_photo)
        if scores[" "]:
            rows = [(line, _path_first(cells, is_stem)) for line, cells in _rows(table, text, " ")]
            return _in_words(_below_header(table, rows, names_photo))
    raise NoPhotosListed(
        f"{table} has no row with an image file and its label, such as cat/1.jpg,cat. If its "
        "photos are elsewhere, set data.images to their folder; if it holds the pixels "
        "themselves, save them as an .npz file"
    )


def _text(table: Path) -> str:
    if table.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{table} is past a table's limit of {MAX_FILE_BYTES:,} bytes")
    text = "\0"
    with suppress(UnicodeDecodeError):
        text = table.read_text("utf-8-sig")
    if "\0" in text:
        raise NoPhotosListed(
            f'{table} is neither an .npz file nor UTF-8 text. Save a table as "CSV UTF-8"; '
            "for idx and CIFAR files or photos, give their folder"
        )
    if not text.strip():
        raise NoPhotosListed(f"{table} is empty")
    if table.suffix.lower() != ".jsonl":
        return text
    try:
        records = [json.loads(line) for line in text.split("\n") if line.strip()]
        keys = list({key: None for record in records for key in record})
        writer = csv.DictWriter(output := io.StringIO(), keys)
        writer.writeheader()
        writer.writerows(records)
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{table} must have one JSON object on each line") from None
    return output.getvalue()


def _rows(table: Path, text: str, separator: str, strict: bool = False) -> list[Row]:
    if separator == " ":
        lines = enumerate(map(str.strip, text.split("\n")), 1)
        return [(at, _split_at_spaces(line)) for at, line in lines if line and line[0] != "#"]
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        rows = [(reader.line_num, list(map(str.strip, cells))) for cells in reader]
    except csv.Error as error:
        raise InputError(f"{table}, line {reader.line_num}: {error}") from None
    for line, cells in rows if strict and '"' in text else ():
        if any(is_image_name(p.split(separator)[0]) for c in cells for p in c.split("\n")[1:]):
            raise InputError(f"{table}: a quotation mark above line {line} is never closed")
    return [(line, cells) for line, cells in rows if any(cells)]


def _split_at_spaces(line: str) -> list[str]:
    """Splits a list's line into a path and the rest."""
    if found := LISTED_PATH.fullmatch(line):
        return list(filter(None, found.groups()))
    return line.split() if may_name_photos(line.split()[0]) else line.split(maxsplit=1)


def _path_first(cells: list[str], is_stem: NamesPhoto) -> list[str]:
    """Splits a line such as `polar bear img/1.jpg` in two, if only its end names a photo."""
    line, *rest = cells
    if rest or " " not in line or is_stem(line):
        return cells
    spaces = (space for space in re.finditer(r"\s+", line) if is_stem(line[space.end() :]))
    return next(([line[space.end() :], line[: space.start()]] for space in spaces), cells)


def _in_words(table: Cells) -> Cells:
    """Splits what follows a list's path into columns, if every line has the same ones there.

    They may still be one label, as in `Boeing 747`, so without a header that stays as a last
    column.
    """
    rests = [" ".join(cells[1:]).split() for _, cells in table.rows]
    if len(table.header) < 3:
        later = [*zip(*rests, strict=True)][1:] if len(set(map(len, rests))) == 1 else []
        are_splits = any(None not in map(plain_split, column) for column in later)
        are_numbers = any(re.fullmatch(r"[-\d.]+", "".join(column)) for column in later)
        if table.header or not (are_splits or are_numbers):
            return table
        rests = [[*words, " ".join(words)] for words in rests]
    pairs = zip(table.rows, rests, strict=True)
    return Cells(table.path, table.header, [(at, [row[0], *rest]) for (at, row), rest in pairs])


def _below_header(table: Path, rows: list[Row], names_photo: NamesPhoto) -> Cells:
    """Finds the header, below any titles. The data begins at the first row that names a photo."""
    least = min(2, max(len(cells) for _, cells in rows))  # fewer cells than this make a title

    def is_header(cells: list[str]) -> bool:
        return any(may_name_photos(c) and c[-1].isalpha() and not names_photo(c) for c in cells)

    def is_data(cells: list[str]) -> bool:
        # A header's `0` and `1` may be classes, though there is a 0.png.
        could_be_header = names_photo is not is_image_name and is_header(cells[:1])
        return len(cells) >= least and not could_be_header and any(map(names_photo, cells))

    first = next((at for at, (_, cells) in enumerate(rows) if is_data(cells)), None)
    if first is None:
        raise NoPhotosListed(f"{table} has no row with an image file and its label")
    above = [at for at in range(first) if sum(map(bool, rows[at][1])) >= least]
    named = [at for at in above if is_header(rows[at][1])]
    header = rows[(named or above)[-1]][1] if above else []
    data = rows[named[-1] + 1 if named else first :]
    return Cells(table, header, [row for row in data if row[1] != header])
