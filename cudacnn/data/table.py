"""Lists photos from a CSV of paths and labels, as spreadsheets save it."""

import csv
import io
import re
from pathlib import Path

import numpy as np

from cudacnn.data.folders import is_image_name
from cudacnn.data.limits import MAX_FILE_BYTES
from cudacnn.data.samples import SPLIT_SPELLINGS, TRAIN, Samples, class_name
from cudacnn.errors import InputError

HEADINGS = {
    "path": ("path", "filepath", "imagepath", "file", "filename", "image", "imagename"),
    "label": ("label", "labels", "class", "classname", "category", "target"),
    "weight": ("weight",),
    "group": ("group",),
    "split": ("split",),
}
Row = tuple[int, list[str]]  # its line, and its cells


def list_table(table: Path) -> Samples:
    header, rows = _header_and_rows(table)
    columns = _columns(table, header, rows[0][1])
    paths, labels, splits, weights, groups, findings = [], [], [], [], [], []
    for line, cells in rows:
        where = f"{table}, line {line}"
        if cells == header:
            continue
        if header and any(cells[len(header) :]):
            raise InputError(f"{where} has more cells than the header; quote any that has a comma")
        row = {name: cells[at] if at < len(cells) else "" for name, at in columns.items()}
        if not row["path"] or not row["label"]:
            findings.append(f"Skipped {where} ({row['path'] or row['label']}): no path or no label")
            continue
        paths.append(str(table.parent / row["path"].replace("\\", "/")))
        labels.append(class_name(row["label"]))
        splits.append(_split(where, row.get("split", "")))
        weights.append(_weight(where, row.get("weight", "")))
        groups.append(row.get("group", ""))
    return Samples(
        np.array(labels, object),
        np.array(splits),
        np.array(weights, np.float32) if "weight" in columns else None,
        np.array(groups, object) if "group" in columns else None,
        np.array(paths, object),
        findings=findings,
    )


def _header_and_rows(table: Path) -> tuple[list[str], list[Row]]:
    """The data begins at the first row that names an image, below any titles and the header."""
    if table.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{table} is past a table's limit of {MAX_FILE_BYTES:,} bytes")
    try:
        text = table.read_text("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(
            f'{table} is neither an .npz file nor UTF-8 text. Save a table as "CSV UTF-8"; '
            "unpack an archive; for idx and CIFAR files or photos, give their folder."
        )
    # The separator is the one that sets file names apart, in rows of more than one cell.
    sample = text[:65536]
    separator = max(
        ",;\t|",
        key=lambda separator: sum(
            len(cells) > 1 and any(map(is_image_name, cells))
            for _, cells in _rows(table, sample, separator, strict=False)
        ),
    )
    rows = _rows(table, text, separator, strict=True)
    for first, (_, cells) in enumerate(rows):
        if len(cells) > 1 and any(map(is_image_name, cells)):
            above = [cells for _, cells in rows[:first] if sum(map(bool, cells)) > 1]
            at = max((i for i in range(first) if _named_columns(rows[i][1])), default=None)
            if at is not None and sum(map(bool, rows[at][1])) > 1:
                return rows[at][1], rows[at + 1 :]
            return (above[-1] if above else []), rows[first:]
    raise InputError(f"{table} has no row with an image file and its label, such as cat/1.jpg,cat")


def _rows(table: Path, text: str, separator: str, strict: bool) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"{table}, line {reader.line_num}: {error}") from None
    for line, cells in rows if strict else ():
        if any(
            is_image_name(part.split(separator)[0]) for c in cells for part in c.split("\n")[1:]
        ):
            raise InputError(f"{table}: a quotation mark above line {line} is never closed")
    return [(line, cells) for line, cells in rows if any(cells)]


def _named_columns(header: list[str]) -> dict[str, int]:
    plain = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]
    return {
        name: plain.index(heading)
        for name, headings in HEADINGS.items()
        for heading in reversed(headings)  # so that the first spelling wins
        if heading in plain
    }


def _columns(table: Path, header: list[str], first: list[str]) -> dict[str, int]:
    columns = _named_columns(header)
    files = [at for at, cell in enumerate(first) if is_image_name(cell)]
    if len(files) == 1 and "path" not in columns:
        columns["path"] = files[0]
    others = [at for at, cell in enumerate(header or first) if cell and at not in columns.values()]
    if len(others) == 1 and "label" not in columns:
        columns["label"] = others[0]
    for name in ("path", "label"):
        if name not in columns:
            raise InputError(
                f"{table}: cannot tell which column is the {name}; "
                f"head it `{name}` (the first row has {', '.join(header or first)})"
            )
    return columns


def _split(where: str, cell: str) -> int:
    if cell and cell.lower() not in SPLIT_SPELLINGS:
        raise InputError(f"{where}: the split is {cell!r}, not train, val or test")
    return SPLIT_SPELLINGS.get(cell.lower(), TRAIN)


def _weight(where: str, cell: str) -> float:
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell):
        raise InputError(f"{where}: the weight {cell} is ambiguous; write it with a point or none")
    try:
        weight = float(cell.replace(",", ".") or 1)
    except ValueError:
        weight = -1
    if not 0 <= weight < 1e30:
        raise InputError(f"{where}: the weight is {cell!r}, not a number of 0 or more")
    return weight
