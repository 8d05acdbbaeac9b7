"""Finds the files among a folder's photos that may be tables about them."""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from cudacnn.data.folders import Folder, is_image_name
from cudacnn.data.summary import SKIPPED_FILE

TABLE_SUFFIXES, LIST_SUFFIXES = (".csv", ".tsv", ".jsonl"), (".txt", ".lst", ".list")
UNREADABLE_SUFFIXES = (".xlsx", ".xls", ".ods", ".parquet", ".json", ".xml", ".mat")
MAX_FILES = 40  # a folder with more of one kind has a file for each photo
SAMPLE_CHARACTERS = 65536


def table_files(tree: Folder, is_stem: Callable[[str], bool]) -> list[Path]:
    """The files that may be tables, but not a table's backup or a file about one photo."""
    found: list[Path] = []
    for folder in tree.walk():
        kinds = Counter(file.rpartition(".")[2] for file in folder.other_files)
        for file in folder.other_files:
            count = kinds[file.rpartition(".")[2]]
            if count < 3 or (count <= MAX_FILES and not is_stem(Path(file).stem)):
                found.append(Path(file))
    found = [file for file in found if file.name != SKIPPED_FILE]  # of a run in this folder
    usual = TABLE_SUFFIXES + UNREADABLE_SUFFIXES + LIST_SUFFIXES
    tables = [file for file in found if file.suffix.lower() in usual]
    names = tuple({table.name for table in tables})
    others = (file for file in found if not file.name.startswith(names) and file.is_file())
    return tables + list(filter(_lists_photos, others))


def _lists_photos(file: Path) -> bool:
    """Whether it is text in which most lines name a photo, whatever its suffix."""
    with suppress(OSError, UnicodeDecodeError), file.open(encoding="utf-8") as opened:
        lines = opened.read(SAMPLE_CHARACTERS).splitlines()
        naming = sum(any(map(is_image_name, re.findall(r"[\w.]+", line))) for line in lines)
        return 2 * naming > len(lines) > 2 and "\0" not in lines[0]
    return False
