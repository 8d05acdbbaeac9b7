"""Reads labels for `data.multilabel`, and asks for that key where a table seems to need it."""

import ast
import re
from collections import Counter
from collections.abc import Iterable, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import numpy as np

from cudacnn.data.classes import in_class_order
from cudacnn.data.questions import Question, choice
from cudacnn.data.samples import ONE_LABEL, Samples, class_name

SEPARATORS = "|;,"  # within a cell; a space is the last resort
LIST = re.compile(r"\[.*\]|.+[|;].+|\d+(\s+\d+)+")
REPEATED_SHARE = 0.05  # a few photos listed under two classes are slips, and are only reported
SEVERAL = choice("multilabel", "true", "each image all of its labels")


def require_one_label(where: str, rows: Set[tuple[str, str]]) -> None:
    """Asks if the labels of these paths seem to be lists, or many paths have several rows."""
    counts = Counter(path for path, _ in rows)
    repeated = [path for path, count in counts.items() if count > 1]
    if example := _list_among({label for _, label in rows}):
        problem, other = f"the label {example!r} is a list of several", "each whole cell as a class"
    elif len(repeated) > max(1, REPEATED_SHARE * len(counts)):
        problem = f"{len(repeated):,} images have several labels, such as {min(repeated)}"
        other = "an image for each row"
    else:
        return
    one_each = choice("multilabel", "false", other)
    raise Question(f"{where}: {problem}, but {ONE_LABEL}", SEVERAL, one_each)


def _list_among(labels: Set[str]) -> str | None:
    """A label whose words all recur in others. A name such as `polar bear` has one of its own."""
    names = sorted(label for label in labels if not re.fullmatch(r"-?\d+,\d+", label))  # as 0,5
    # Between commas or plus signs, one piece that recurs is enough.
    for separator, enough in (r"\s*[,+]\s*", any), (r"[\s,+&/]+", all):
        pieces = {label: frozenset(re.split(separator, label)) - {""} for label in names}
        uses = Counter(chain.from_iterable(set(pieces.values())))
        for label, own in pieces.items():
            if LIST.fullmatch(label) or (len(own) > 1 and enough(uses[each] > 1 for each in own)):
                return label
    return None


def label_lists(
    paths: Sequence[str], cells: Sequence[str], known: Set[str]
) -> list[tuple[str, ...]]:
    """All the labels of each row's image, from its several rows, or else from a list in its cell.

    A cell that is one of the `known` classes is never divided.
    """
    lists: dict[str, set[str]] = {}
    for path, cell in zip(paths, cells, strict=True):
        lists.setdefault(path, set()).update([cell] if cell else [])
    if all(len(labels) < 2 for labels in lists.values()):
        divided = _divided(set(cells) - known)
        lists = {p: {*chain(*(divided.get(c, [c]) for c in each))} for p, each in lists.items()}
    return [tuple(sorted(lists[path])) for path in paths]


def _divided(cells: Set[str]) -> dict[str, list[str]]:
    """The whole column has one separator, so that `polar bear|seal` has two labels."""
    separator = next((each for each in SEPARATORS if any(each in cell for cell in cells)), None)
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
