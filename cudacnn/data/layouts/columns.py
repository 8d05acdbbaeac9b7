"""Decides which of a table's columns are the path, the label, the split and the group."""

import itertools
from collections import Counter
from collections.abc import Sequence, Set

from msgspec import Struct, field

from cudacnn.data.folders import is_image_name
from cudacnn.data.layouts import names
from cudacnn.data.layouts.cells import Cells, NamesPhoto, NoPhotosListed
from cudacnn.data.layouts.labels import MAX_GRADES, NUMBER, WHOLE_NUMBER, flag_of
from cudacnn.data.layouts.names import first_of, plain_split, split_name, words
from cudacnn.data.layouts.questions import Question, choice
from cudacnn.data.options import Columns
from cudacnn.data.samples import SPLITS, TRAIN, abridged, class_name
from cudacnn.errors import InputError

SAMPLE_ROWS = 200
LEAST_GROUPS = 10  # a bare `lesion` or `scan` with fewer values is a kind, not an identifier
MAX_SPLIT_VALUES = 10  # a column with more is not a column of splits


class Roles(Struct):
    """What each of a table's columns is for, by position."""

    columns: dict[str, int]  # by role
    one_hot: list[int] = field(default_factory=list)  # in place of a label column
    more_labels: list[int] = field(default_factory=list)  # such as `label2` beside `label`
    split_flags: dict[int, int] = field(default_factory=dict)  # such as `is_valid`, and its split
    is_label_guessed: bool = False  # no heading, key or known class says that it is the label

    @property
    def has_labels(self) -> bool:
        return "label" in self.columns or bool(self.one_hot)

    def unused(self, table: Cells) -> list[int]:
        used = {*self.columns.values(), *self.one_hot, *self.more_labels, *self.split_flags}
        cells = table.header or table.rows[0][1]
        return [at for at, cell in enumerate(cells) if cell and at not in used]

    def spare(self, table: Cells) -> list[int]:
        """The unused columns that might hold labels."""
        never = {first_of([each], table.header) for each in names.OTHER_HEADINGS}
        return [at for at in self.unused(table) if at not in never]

    def describe(self, table: Cells) -> str:
        roles = {role: [at] for role, at in self.columns.items()}
        roles |= {"label": self.one_hot} if self.one_hot else {}
        roles |= {"split": [*self.split_flags]} if self.split_flags else {}
        shown = {role: abridged([*map(table.heading, each)]) for role, each in roles.items()}
        used = ", ".join(f"{role}: {shown[role]}" for role in Columns.model_fields if role in shown)
        ignored = ", ".join(map(table.heading, self.unused(table)))
        return used + (f"; ignored: {ignored}" if ignored else "")


def column_named(table: Cells, name: str) -> int | None:
    if name in table.header:
        return table.header.index(name)
    if words(name) and (at := first_of(["".join(words(name))], table.header)) is not None:
        return at
    return int(name) - 1 if name.isdecimal() and 0 < int(name) <= table.width else None


def ticked_columns(table: Cells, candidates: Sequence[int]) -> list[int]:
    """The columns that look one-hot: several have the same two marks, such as `x` and a blank."""
    marks = {at: frozenset(map(str.lower, table.column(at))) for at in candidates}
    columns = Counter(each for each in marks.values() if max(map(len, each)) == 1)
    return [at for at in candidates if len(marks[at]) == 2 and columns[marks[at]] > 1]


def cannot_tell(table: Cells, role: str, candidates: Sequence[int]) -> InputError:
    """The question of which of those columns has that role."""
    problem = f"{table.path}: cannot tell which column is the {role}"
    if ticked := [
        at for at in ticked_columns(table, candidates) if not _is_flags(table.column(at))
    ]:
        headings, mark = abridged([*map(table.heading, ticked)]), max(table.column(ticked[0]))
        problem += f". If {headings} are one-hot columns, write 1 and 0 in them, not {mark!r}"
    values = {table.heading(at): sorted(set(table.column(at)) - {""}) for at in candidates}
    choices = [choice(f"columns.{role}", name, abridged(cells)) for name, cells in values.items()]
    return Question(problem, *choices) if choices else InputError(f"{problem}; it has no other")


def stated_roles(table: Cells, given: Columns, is_stem: NamesPhoto) -> Roles:
    """The roles that `data.columns` or an exact heading states, and the path, which is needed."""
    stated = given.resolved()
    found = {role: column_named(table, name) for role, name in stated.items() if name}
    columns = {role: at for role, at in found.items() if at is not None}
    taken = set(columns.values())
    for role, spellings in names.HEADINGS.items():
        at = first_of(spellings, table.header)
        if at is not None and role not in stated and at not in taken:
            columns[role] = at
    if found.get("path") is None:
        columns["path"] = _path_column(table, columns.get("path"), taken, is_stem)
    return Roles(columns)


def _path_column(table: Cells, named: int | None, taken: Set[int], is_stem: NamesPhoto) -> int:
    samples = {at: {*table.column(at, SAMPLE_ROWS)} for at in range(table.width) if at not in taken}
    files = [at for at in samples if any(map(is_image_name, samples[at]))]
    if len(files) > 1 and named not in files:
        raise cannot_tell(table, "path", files)
    if files:
        return named if named in files else files[0]
    is_id = {at: not table.header or names.may_name_photos(table.heading(at)) for at in samples}
    possible = (at for at in samples if is_id[at] or not all(map(str.isdecimal, samples[at])))
    hits = {at: sum(map(is_stem, samples[at])) for at in possible}
    if not any(hits.values()):
        raise NoPhotosListed(f"{table.path} has no column of photos' names")
    return max(hits, key=lambda at: (hits[at], at == named, is_id[at]))


def infer_roles(table: Cells, roles: Roles, given: Columns, known: Set[str], plain: bool) -> None:
    """Gives the open roles to the other columns. `known` are the classes to expect, if any."""
    open_roles = {"label"} if plain else set(Columns.model_fields)
    if not plain and "label" not in given.model_fields_set:
        _find_several_labels(table, roles)
    open_roles -= given.model_fields_set | set(roles.columns)
    if "split" in open_roles:
        _find_split(table, roles)
    groups = _group_columns(table, roles)
    if "label" in open_roles:
        _find_label(table, roles, known, groups)
    groups = [at for at in groups if at in roles.unused(table)]
    if "group" in open_roles and groups:
        # A column that only restates the label would leave no group to hold out.
        labels = table.column(roles.columns.get("label", table.width))
        if len(set(zip(labels, table.column(groups[0]), strict=True))) > len(set(labels)):
            roles.columns["group"] = groups[0]


def _find_several_labels(table: Cells, roles: Roles) -> None:
    stems = list(map(names.label_heading, table.header))
    alike = [at for at, stem in enumerate(stems) if stem and stems.count(stem) > 1]
    if alike and not all(_is_flags(table.column(at)) for at in alike):  # as class_0 and class_1
        first = roles.columns.setdefault("label", alike[0])
        roles.more_labels = [at for at in alike if at != first and stems[at] == stems[first]]


def _find_label(table: Cells, roles: Roles, known: Set[str], groups: list[int]) -> None:
    values = {at: set(table.column(at)) - {""} for at in roles.spare(table)}
    folds = first_of(["fold", "kfold"], table.header)
    flags = [at for at in roles.unused(table) if at != folds and _is_flags(table.column(at))]
    matching = [at for at in values if values[at] and set(map(class_name, values[at])) <= known]
    named = first_of(names.LABEL_HEADINGS, table.header)
    if named in values and not (named in flags and len(flags) > 1):
        roles.columns["label"] = named
    elif len(flags) > 1 and not set(matching) - set(flags):
        roles.one_hot = flags
        roles.is_label_guessed = known.isdisjoint(map(table.heading, flags))
    elif matching:
        roles.columns["label"] = matching[0]
        roles.is_label_guessed = all(map(str.isdecimal, known))  # numbers match by chance
    elif len(others := [at for at in values if at not in groups]) == 1:
        cells = values[others[0]]
        is_measured = bool(table.header) and all(map(NUMBER.fullmatch, cells))  # refused later
        if is_measured or not len(cells) == len(table.rows) > MAX_GRADES:  # as a URL, or an index
            roles.columns["label"], roles.is_label_guessed = others[0], True


def _is_flags(cells: list[str]) -> bool:
    """Whether a column is of yes and no. One slip is allowed, so that reading it names the slip."""
    counts = {c: n for c, n in Counter(cells).items() if c and not names.may_be_no_label(c)}
    slips = sum(n for cell, n in counts.items() if flag_of(cell) is None)
    return bool(counts) and slips <= (sum(counts.values()) > 2)


def _find_split(table: Cells, roles: Roles) -> None:
    labels = table.column(roles.columns.get("label", table.width))  # a list's may be `blood test`
    for at in roles.unused(table):
        heading, cells = table.heading(at), table.column(at)
        named, values = split_name(heading), set(cells) - {""}
        is_flag = heading.lower() == "train" and "label" in roles.columns
        if named and (is_flag or named.rest == ("is",)) and None not in map(flag_of, values):
            # A mostly true `is_valid` marks sound records, not the validation split.
            if named.split == TRAIN or 2 * sum(map(bool, map(flag_of, cells))) <= len(cells):
                roles.split_flags[at] = named.split
        elif 1 < len(values) <= MAX_SPLIT_VALUES and not all(map(str.endswith, labels, cells)):
            splits = {name.split for value in values if (name := split_name(value))}
            are_numbers = len(values) <= len(SPLITS) and all(map(WHOLE_NUMBER.fullmatch, values))
            is_numbered = are_numbers and not {"split", "partition"}.isdisjoint(words(heading))
            if is_numbered or (TRAIN in map(plain_split, values) and len(splits) > 1):
                roles.columns["split"], roles.split_flags = at, {}
                return


def _group_columns(table: Cells, roles: Roles) -> list[int]:
    """The columns headed `patient`, `lesion_id` and the like, the widest grouping first."""
    found = []
    for word, at in itertools.product((*names.PEOPLE, "group", *names.THINGS), roles.unused(table)):
        heading = "".join(words(table.heading(at)))
        is_id = heading.endswith(tuple(word + ending for ending in names.ID_ENDINGS))
        if heading == word:
            is_id = word in names.PEOPLE or len(set(table.column(at))) >= LEAST_GROUPS
        if is_id:
            found.append(at)
    return found
