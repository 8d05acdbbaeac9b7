"""Tells labels that name one class from placeholders, lists of several, and measurements."""

import re
from collections.abc import Sequence, Set
from functools import lru_cache

import numpy as np

from cudacnn.data.layouts.cells import Cells
from cudacnn.data.layouts.multilabel import SEVERAL
from cudacnn.data.layouts.names import is_unlabelled, may_be_no_label
from cudacnn.data.layouts.questions import Question, choice
from cudacnn.data.options import DataOptions
from cudacnn.data.samples import ONE_LABEL, Samples, abridged, class_name
from cudacnn.errors import InputError

Label = str | tuple[str, ...]  # a class or, with `data.multilabel`, any number of them

FLAG_WORDS = {"true": True, "yes": True, "false": False, "no": False}
NUMBER = re.compile(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?")
WHOLE_NUMBER = re.compile(r"[-+]?\d+([.,]0*)?")
MAX_GRADES = 20  # numbers such as 0.5, 1 and 1.5 may be classes, if they are few and they repeat
SENTINELS = {"99", "255", "999", "9999", "65535"}
ERROR_VALUE = re.compile(r"#[A-Z/0]+[!?]|\\N")  # a spreadsheet's, or a database's null
UNMARKED = "none"  # the label of a one-hot row that is all zeros


@lru_cache(maxsize=256)
def flag_of(cell: str) -> bool | None:
    """Reads a cell as yes or no, or gives None if it is neither. Some tables write no as -1."""
    if NUMBER.fullmatch(cell):
        return {1.0: True, 0.0: False, -1.0: False}.get(float(cell.replace(",", ".")))
    return FLAG_WORDS.get(cell.lower())


def are_labelled(where: str, samples: Samples, options: DataOptions, known: Set[str]) -> np.ndarray:
    """Marks the samples that have a label, and adds the others to `skipped`."""
    each = {label: {label} if isinstance(label, str) else {*label} for label in set(samples.labels)}
    labels = set[str]().union(*each.values())
    unwanted = set(options.skip or ()) - known | {""}
    if options.layout != "plain":
        unwanted |= _placeholders(where, labels - unwanted, options, known)
    marks = {label: min(own) or "empty" for label in each if (own := unwanted & each[label])}
    kept = np.array([label not in marks for label in samples.labels], bool)
    for at in np.flatnonzero(~kept).tolist():
        samples.skipped.append((samples.name(at), f"the label is {marks[samples.labels[at]]}"))
    return kept


def _placeholders(where: str, labels: Set[str], options: DataOptions, known: Set[str]) -> set[str]:
    """The labels that surely stand for none. It asks about any that merely might."""
    doubtful = {each for each in labels if may_be_no_label(each) or ERROR_VALUE.fullmatch(each)}
    odd = {label for label in labels if label[:1] == "-" and WHOLE_NUMBER.fullmatch(label)}
    codes = (labels | known) - doubtful - odd - SENTINELS
    if codes <= set(map(str, range(len(codes) + 1))):  # 255 stands out beside 0, 1 and 2
        odd |= {each for each in labels & SENTINELS if int(each) > 2 * len(codes)}
    if known:
        return (doubtful | odd) - known
    if len(labels - odd) > 1:  # beside a lone 1, -1 is the other class
        doubtful |= odd
    if len(labels) == 2:
        doubtful -= {"none", "None"}
    doubtful -= set(options.keep or ())
    if doubtful and not (all(map(is_unlabelled, doubtful)) and len(labels - doubtful) > 1):
        raise skip_question(where, doubtful, labels, options)
    return doubtful


def skip_question(where: str, names: Set[str], labels: Set[str], options: DataOptions) -> Question:
    """The question of whether those names are classes, or mark images that have no label."""

    def offer(key: str, earlier: list[str] | None, classes: Set[str]) -> str:
        result = f"{len(classes):,} class{'es' * (len(classes) != 1)}: {abridged(sorted(classes))}"
        return choice(key, [*(earlier or ()), *sorted(names)], result)

    problem = f"{abridged(sorted(names))} may be a class, or may mark images that have no label"
    without = offer("skip", options.skip, labels - names)
    return Question(f"{where}: {problem}", without, offer("keep", options.keep, labels))


def from_one_hot(table: Cells, at: list[int], options: DataOptions, known: Set[str]) -> list[Label]:
    """Each row's label, from the columns at those positions."""
    names, found = [class_name(table.heading(each)) for each in at], list[Label]()
    for (line, _), *flags in zip(table.rows, *map(table.column, at), strict=True):
        ones = tuple(name for name, flag in zip(names, flags, strict=True) if flag_of(flag))
        for slip in (f for f in flags if flag_of(f) is None and f and not may_be_no_label(f)):
            raise InputError(f"{table.path}, line {line}: a one-hot cell is {slip!r}, not 0 or 1")
        if len(ones) > 1 and not options.multilabel:
            problem = f"{table.path}, line {line} has several labels ({abridged(ones)})"
            one = choice("columns.label", ones[0], "only that column, as yes or no")
            raise Question(f"{problem}, but {ONE_LABEL}", SEVERAL, one)
        found.append(ones if options.multilabel else "".join(ones) or UNMARKED)
    settled = {*names, *(options.skip or ()), *(options.keep or ())}
    if UNMARKED in found and UNMARKED not in settled and not known:
        rows = f"{found.count(UNMARKED):,} rows have a 1 in none of {abridged(names)}"
        question = skip_question(f"{table.path}: {rows}", {UNMARKED}, {UNMARKED, *names}, options)
        raise InputError(f"{question}{SEVERAL}")
    return found


def require_classes(where: str, heading: str, labels: Sequence[str], is_guessed: bool) -> None:
    """Refuses measurements. Many whole numbers are classes only in a column that is named so."""
    distinct = set(labels)
    if broken := min((label for label in distinct if re.search("[\t\n]", label)), default=None):
        cause = "a tab" if "\t" in broken else "a line break"
        raise InputError(f"{where}: the label {broken!r} has {cause} in it; remove that")
    are_whole = all(map(WHOLE_NUMBER.fullmatch, distinct))
    most = MAX_GRADES if are_whole else min(MAX_GRADES, max(2, len(labels) // 4))
    are_measured = all(map(NUMBER.fullmatch, distinct)) and (is_guessed or not are_whole)
    if are_measured and len(distinct) > most:
        raise InputError(
            f"{where}: the labels in column {heading} are continuous ({len(distinct):,} different "
            f"numbers in {len(labels):,} rows), and cudacnn does no regression. Bin them into "
            "classes, or name the column of classes in data.columns.label"
        )
