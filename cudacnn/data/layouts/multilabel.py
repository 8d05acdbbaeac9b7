"""Reads labels for `data.multilabel`, and asks for that key where a table seems to need it."""

import ast
import re
from collections import Counter
from collections.abc import Iterable, Sequence, Set
from contextlib import suppress
from itertools import chain

import numpy as np
from msgspec.structs import replace

from cudacnn.data.classes import in_class_order
from cudacnn.data.layouts.questions import Question, choice
from cudacnn.data.samples import ONE_LABEL, Samples, class_name

SEPARATORS = "|;,"  # within a cell; these divide it wherever they are
JOINERS = (",", "+", " and ", "&", "/", " ", ":", "_")  # these may also be part of a name
LIST = re.compile(r"\[.*\]|.+[|;].+|\d+(\s+\d+)+")
REPEATED_SHARE = 0.05  # a few photos listed under two classes are slips, and are only reported
SEVERAL = choice("multilabel", "true", "each image all of its labels")

RowPhoto = tuple[str, int | None]  # a row's path and split, since splits may name photos alike


def require_one_label(where: str, heading: str, rows: Set[tuple[RowPhoto, str]]) -> None:
    """Asks if the labels of these photos seem to be lists, or many photos have several rows."""
    counts = Counter(photo for photo, _ in rows)
    repeated = [path for (path, _), count in counts.items() if count > 1]
    labels = sorted({label for _, label in rows})
    lists = (each for each in labels if LIST.fullmatch(each) or (heading == "tags" and " " in each))
    if example := next(lists, None) or _joined(set(labels))[0]:
        problem, other = f"the label {example!r} is a list of several", "each whole cell as a class"
    elif len(repeated) > max(1, REPEATED_SHARE * len(counts)):
        problem = f"{len(repeated):,} images have several labels, such as {min(repeated)}"
        other = "an image for each row"
    else:
        return
    one_each = choice("multilabel", "false", other)
    raise Question(f"{where}: {problem}, but {ONE_LABEL}", SEVERAL, one_each)


def _joined(labels: Set[str]) -> tuple[str | None, str | None]:
    """Finds a label that seems to join several, and its joiner.

    Its pieces recur, and either one is a label itself or most such labels are like it. Names such
    as `golden eagle` mostly have a word of their own.
    """
    names = sorted(label for label in labels if not re.fullmatch(r"-?\d+,\d+", label))  # as 0,5
    for joiner in JOINERS:
        pieces = {name: frozenset(map(str.strip, name.split(joiner))) - {""} for name in names}
        uses = Counter(chain.from_iterable(set(pieces.values())))
        several = [name for name in names if len(pieces[name]) > 1]
        enough = any if joiner in ",+" else all
        recurring = [name for name in several if enough(uses[each] > 1 for each in pieces[name])]
        if joiner in ":_":
            recurring = [name for name in several if pieces[name] <= labels]
        are_most = 2 * len(recurring) > len(several)
        if lists := [name for name in recurring if are_most or pieces[name] & labels]:
            return lists[0], joiner
    return None, None


def label_lists(
    photos: Sequence[RowPhoto], cells: Sequence[str], known: Set[str]
) -> list[tuple[str, ...]]:
    """All the labels of each row's image, from its several rows, or else from a list in its cell.

    A cell that is one of the `known` classes is never divided.
    """
    lists: dict[RowPhoto, set[str]] = {}
    for photo, cell in zip(photos, cells, strict=True):
        lists.setdefault(photo, set()).update([cell] if cell else [])
    if all(len(labels) < 2 for labels in lists.values()):
        divided = _divided(set(cells) - known, known)
        lists = {p: {*chain(*(divided.get(c, [c]) for c in each))} for p, each in lists.items()}
    return [tuple(sorted(lists[photo])) for photo in photos]


def _divided(cells: Set[str], known: Set[str]) -> dict[str, list[str]]:
    """Splits each cell at the column's one separator, so that `polar bear|seal` has two labels."""
    separator = next((each for each in SEPARATORS if any(each in cell for cell in cells)), None)
    separator = separator or _joined(cells | known)[1]
    has_brackets = all(cell[:1] in "[({" for cell in cells)

    def pieces(cell: str) -> Iterable[object]:
        if not has_brackets:
            return cell.split(separator)
        with_commas = re.sub(r"""(['"])\s+\1""", r"\1,\1", cell[1:-1])  # NumPy prints none
        with suppress(ValueError, SyntaxError, MemoryError, RecursionError):
            return list(ast.literal_eval(f"[{with_commas}]"))
        return cell[1:-1].split(separator)

    return {c: list(filter(None, (class_name(str(each)) for each in pieces(c)))) for c in cells}


def with_flags(samples: Samples) -> Samples:
    """Turns labels that are tuples of names into a flag for each class. Others stay as they are."""
    if not any(isinstance(label, tuple) for label in samples.labels):
        return samples
    lists = [label if isinstance(label, tuple) else (label,) for label in samples.labels]
    classes = in_class_order(chain.from_iterable(lists))
    positions = {name: at for at, name in enumerate(classes)}
    flags = np.zeros((len(lists), len(classes)), bool)
    rows = np.repeat(np.arange(len(lists)), list(map(len, lists)))
    flags[rows, [positions[name] for name in chain.from_iterable(lists)]] = True
    return replace(samples, labels=flags, classes=tuple(classes))
