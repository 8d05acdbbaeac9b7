"""Refuses labels that are not one class for each image."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence, Set
from functools import lru_cache

from cudacnn.data.layouts.names import vocabulary, words
from cudacnn.data.samples import ONE_LABEL, TEST, TRAIN, VALIDATION
from cudacnn.errors import InputError

# How spreadsheets, pandas, R and databases write an empty cell.
MISSING = {"", "NA", "N/A", "n/a", "#N/A", "<NA>", "nan", "NaN", "NULL", "null", "?"}
MISSING |= {case(word) for word in ("unlabeled", "unlabelled") for case in (str.lower, str.title)}
FLAG_WORDS = {"true": True, "yes": True, "false": False, "no": False}
NUMBER = re.compile(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?")
WHOLE_NUMBER = re.compile(r"[-+]?\d+([.,]0*)?")
LIST = re.compile(r"\[.*[,\s].*\]|.+[|;].+|\d+(\s+\d+)+")
MEASUREMENTS = vocabulary("age price count score height width length size mass year value")
MAX_GRADES = 20  # numbers such as 0.5, 1 and 1.5 may be classes, if they are few and they repeat
LEAST_COMBINATIONS = 10
TRAIN_SHARE = 0.6  # at least, for a split's number to be taken for the training split
REPEATED_SHARE = 0.05  # a few photos listed under two classes are slips, and are only reported


@lru_cache(maxsize=256)
def flag_of(cell: str) -> bool | None:
    """None for a cell that is neither a yes nor a no. Some tables write no as -1."""
    if NUMBER.fullmatch(cell):
        return {1.0: True, 0.0: False, -1.0: False}.get(float(cell.replace(",", ".")))
    return FLAG_WORDS.get(cell.lower())


def are_flags(cells: Iterable[str]) -> bool:
    return all(flag_of(cell) is not None for cell in cells)


def numbered_splits(cells: Iterable[str]) -> dict[str, int]:
    """The split that each number stands for, or nothing if their counts do not show it.

    Most rows are training images. Of two numbers, the other is the test split, since some tables
    mark training images by 0 and some by 1. Three must be in order, as in CelebA.
    """
    counts = Counter(cell for cell in cells if cell)
    if len(counts) not in (2, 3) or not all(map(WHOLE_NUMBER.fullmatch, counts)):
        return {}
    [(train, rows)] = counts.most_common(1)
    numbers = sorted(counts, key=lambda cell: float(cell.replace(",", ".")))
    if rows < TRAIN_SHARE * counts.total():
        return {}
    if len(numbers) == 2:
        return {number: TRAIN if number == train else TEST for number in numbers}
    return dict(zip(numbers, (TRAIN, VALIDATION, TEST), strict=True)) if numbers[0] == train else {}


def require_classes(where: str, heading: str, paths: Sequence[str], labels: Sequence[str]) -> None:
    distinct = set(labels)
    if broken := min((label for label in distinct if re.search("[\t\n]", label)), default=None):
        cause = "a tab" if "\t" in broken else "a line break"
        raise InputError(f"{where}: the label {broken!r} has {cause} in it; remove that")
    if example := _several_in_one(distinct):
        raise InputError(
            f"{where}: the label {example!r} is a list of several, but {ONE_LABEL}. "
            "If it is one class, join its words with underscores"
        )
    if _are_continuous(distinct, len(labels), heading):
        raise InputError(
            f"{where}: the labels in column {heading} are continuous ({len(distinct):,} different "
            f"numbers in {len(labels):,} rows), and cudacnn does no regression. Bin them into "
            "classes, or choose another column with data.columns.label"
        )
    if len(set(paths)) < len(paths):
        counts = Counter(path for path, _ in dict.fromkeys(zip(paths, labels, strict=True)))
        repeated = [path for path, count in counts.items() if count > 1]
        if len(repeated) > max(1, REPEATED_SHARE * len(counts)):
            raise InputError(
                f"{where}: {len(repeated):,} images have several labels, on separate rows, "
                f"such as {repeated[0]}; {ONE_LABEL}"
            )


def _several_in_one(labels: Set[str]) -> str | None:
    """A label that lists others. Names with spaces or commas, such as `polar bear`, are not."""
    parts = {label: frozenset(re.split(r"[\s,+&/]+", label)) for label in sorted(labels)}
    for label in (label for label in parts if not NUMBER.fullmatch(label)):
        pieces = set(map(str.strip, label.split(","))), set(label.split())
        if LIST.fullmatch(label) or any(len(each) > 1 and each <= labels for each in pieces):
            return label
    # Where tags seldom occur alone, most labels are still another label with one tag more.
    combinations = set(parts.values())
    longer = [
        label
        for label, own in parts.items()
        if len(own) > 2 and any(own - {word} in combinations for word in own)
    ]
    return longer[0] if len(longer) >= max(LEAST_COMBINATIONS, len(labels) / 2) else None


def _are_continuous(labels: Set[str], rows: int, heading: str) -> bool:
    if not all(map(NUMBER.fullmatch, labels)):
        return False
    if not all(map(WHOLE_NUMBER.fullmatch, labels)):
        return len(labels) > min(MAX_GRADES, max(2, rows / 4))
    return len(labels) > MAX_GRADES and not MEASUREMENTS.isdisjoint(words(heading))
