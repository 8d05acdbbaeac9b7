"""Decides which of a table's columns are the path, the label, the split and the group."""

from collections.abc import Set
from dataclasses import dataclass, field

from cudacnn.data.findings import some
from cudacnn.data.folders import is_image_name
from cudacnn.data.layouts.cells import Cells, NamesPhoto, NoPhotosListed
from cudacnn.data.layouts.headings import (
    ID_HEADINGS,
    LABEL_HEADINGS,
    OTHER_HEADINGS,
    SPLIT_HEADINGS,
    first_of,
    named_columns,
    plain_heading,
)
from cudacnn.data.layouts.labels import (
    MAX_GRADES,
    MISSING,
    NUMBER,
    WHOLE_NUMBER,
    are_flags,
    flag_of,
)
from cudacnn.data.layouts.names import GROUP_WORDS, plain_split, split_name, vocabulary, words
from cudacnn.data.options import Columns
from cudacnn.data.samples import SPLITS, TRAIN, class_name
from cudacnn.errors import InputError

SAMPLE_ROWS = 200
ID_ENDINGS = ("id", "ids", "uid", "no", "nr", "num", "number", "code", "name", "instanceuid")
PEOPLE = GROUP_WORDS[: GROUP_WORDS.index("case")]
# These group rows only as in `animal_id`, since a bare `animal` may well be a kind.
GROUPS_BY_ID = words("user writer signer volunteer animal mouse plant exam visit clip recording")
PHOTO_WORDS = vocabulary("image img photo picture file")
SPLIT_COLUMN_WORDS = vocabulary("split partition")
LEAST_GROUPS = 10  # a bare `lesion` or `scan` with fewer values is a kind, not an identifier


@dataclass
class Roles:
    """Positions of columns."""

    columns: dict[str, int]  # by role
    one_hot: list[int] = field(default_factory=list)  # in place of a label column
    split_flags: dict[int, int] = field(default_factory=dict)  # such as `is_valid`, and its split
    is_label_guessed: bool = False  # it is merely the only column left

    @property
    def has_labels(self) -> bool:
        return "label" in self.columns or bool(self.one_hot)

    def unused(self, table: Cells) -> list[int]:
        used = {*self.columns.values(), *self.one_hot, *self.split_flags}
        cells = table.header or table.rows[0][1]
        return [at for at, cell in enumerate(cells) if cell and at not in used]

    def describe(self, table: Cells) -> str:
        headings = {role: table.heading(at) for role, at in self.columns.items()}
        if self.one_hot:
            headings["label"] = f"one-hot ({some(list(map(table.heading, self.one_hot)))})"
        if self.split_flags:
            headings["split"] = " and ".join(map(table.heading, self.split_flags))
        used = ", ".join(f"{r}: {headings[r]}" for r in Columns.model_fields if r in headings)
        ignored = ", ".join(map(table.heading, self.unused(table)))
        return used + (f"; ignored: {ignored}" if ignored else "")


def column_named(table: Cells, name: str) -> int | None:
    if name in table.header:
        return table.header.index(name)
    if plain_heading(name) and (at := first_of([plain_heading(name)], table.header)) is not None:
        return at
    return int(name) - 1 if name.isdecimal() and 0 < int(name) <= table.width else None


def stated_roles(table: Cells, given: Columns, is_stem: NamesPhoto) -> Roles:
    """Those that `data.columns` or an exact heading states, and the path, which is needed."""
    stated = {role: getattr(given, role) for role in given.model_fields_set}
    found = {role: column_named(table, name) for role, name in stated.items() if name}
    columns = {role: at for role, at in found.items() if at is not None}
    taken = set(columns.values())
    for role, at in named_columns(table.header).items():
        if role not in stated and at not in taken:
            columns[role] = at
    if found.get("path") is None:
        columns["path"] = _path_column(table, columns.get("path"), taken, is_stem)
    return Roles(columns)


def _path_column(table: Cells, named: int | None, taken: Set[int], is_stem: NamesPhoto) -> int:
    samples = {at: set(table.column(at, SAMPLE_ROWS)) for at in range(table.width)}
    files = [at for at in samples if at not in taken and any(map(is_image_name, samples[at]))]
    if named in files:
        return named
    if len(files) > 1:
        files = [at for at in files if "mask" not in table.heading(at).lower()]
    if not files:
        # Under a header, numbers are photos' names only if the heading says so.
        ids = first_of(ID_HEADINGS, table.header)
        hits = {
            at: sum(map(is_stem, cells))
            for at, cells in samples.items()
            if at not in taken
            if at == ids or not table.header or _may_name_photos(table.header[at], cells)
        }
        most = max(hits.values(), default=0)
        if not most:
            raise NoPhotosListed(f"{table.path} has no column of photos' names")
        files = [at for at in hits if hits[at] == most]
        files = [ids] if ids in files else files[:1]
    if len(files) > 1:
        raise cannot_tell(table, "path", files)
    return files[0]


def _may_name_photos(heading: str, cells: Set[str]) -> bool:
    says_so = words(heading)[-1:] == ("id",) or not PHOTO_WORDS.isdisjoint(words(heading))
    return says_so or not all(map(str.isdecimal, cells))


def cannot_tell(table: Cells, role: str, candidates: list[int]) -> InputError:
    first = table.rows[0][1] + [""] * table.width
    shown = ", ".join(f"{table.heading(at)} ({first[at]})" for at in candidates)
    cure = f"set data.columns.{role} to one of these: {shown}" if shown else "it has none to spare"
    return InputError(f"{table.path}: cannot tell which column is the {role}; {cure}")


def infer_roles(table: Cells, roles: Roles, given: Columns, known: Set[str]) -> None:
    """Fills in what the other columns plainly give. `known` are the classes to expect, if any."""
    columns = roles.columns
    open_roles = set(Columns.model_fields) - given.model_fields_set - set(columns)
    if "split" in open_roles:
        _find_split(table, roles)
    groups = _group_columns(table, roles)
    if "label" in open_roles:
        _find_label(table, roles, known, groups)
        if not roles.has_labels and not known:  # as for faces, where the subject is the class
            guess_label(table, roles)
    groups = [at for at in groups if at in roles.unused(table)]
    if "group" in open_roles and groups and not _is_one_group_a_class(table, roles, groups[0]):
        columns["group"] = groups[0]


def guess_label(table: Cells, roles: Roles, excluded: Set[int] = frozenset()) -> None:
    others = [at for at in roles.unused(table) if at not in excluded]
    if len(others) == 1 and _may_be_label(table, others[0]):
        roles.columns["label"], roles.is_label_guessed = others[0], True


def _may_be_label(table: Cells, at: int) -> bool:
    """Not a fold, a row's number or a URL. A measurement may be, and is refused as continuous."""
    if plain_heading(table.heading(at)) in OTHER_HEADINGS:
        return False
    values = set(table.column(at))
    is_row_number = not table.header and all(map(str.isdecimal, values))
    is_measured = all(map(NUMBER.fullmatch, values)) and not is_row_number
    return is_measured or not len(values) == len(table.rows) > MAX_GRADES


def _find_label(table: Cells, roles: Roles, known: Set[str], groups: list[int]) -> None:
    spare = {at for at in roles.unused(table) if plain_heading(table.heading(at)) in OTHER_HEADINGS}
    values = {at: set(table.column(at)) - MISSING for at in roles.unused(table) if at not in spare}
    flags = [at for at, cells in values.items() if cells and are_flags(cells)]
    matching = [
        at for at, cells in values.items() if cells and set(map(class_name, cells)) <= known
    ]
    named = first_of(LABEL_HEADINGS, table.header)
    if named in values and not (named in flags and len(flags) > 1):
        roles.columns["label"] = named
    elif len(flags) > 1 and not set(matching) - set(flags):
        # A column with one slip is still a class, and reading it will name the slip.
        roles.one_hot = [at for at in values if at in flags or _has_one_slip(table.column(at))]
    elif matching:
        roles.columns["label"] = matching[0]
        roles.is_label_guessed = all(map(str.isdecimal, known))  # numbers match by chance
    else:
        guess_label(table, roles, spare | set(groups))


def _has_one_slip(cells: list[str]) -> bool:
    flags = [flag_of(cell) for cell in cells if cell not in MISSING]
    return flags.count(None) == 1 and len(flags) > 2


def _find_split(table: Cells, roles: Roles) -> None:
    for at in roles.unused(table):
        heading, values = table.heading(at), set(table.column(at)) - {""}
        named = split_name(heading)
        is_flag = heading.lower() == "train" and "label" in roles.columns
        if named and (is_flag or named.rest == ("is",)) and are_flags(values):
            # A mostly true `is_valid` marks sound records, not the validation split.
            flagged = sum(bool(flag_of(cell)) for cell in table.column(at))
            if named.split == TRAIN or 2 * flagged <= len(table.rows):
                roles.split_flags[at] = named.split
        elif len(values) <= LEAST_GROUPS:
            splits = [name.split if (name := split_name(value)) else None for value in values]
            is_mixed = TRAIN in splits and len(set(splits) - {None}) > 1
            is_plain = TRAIN in map(plain_split, values) and None not in splits
            is_named = is_mixed and (is_plain or plain_heading(heading) in SPLIT_HEADINGS)
            if is_named or _are_split_numbers(heading, values):
                roles.columns["split"], roles.split_flags = at, {}
                return


def _are_split_numbers(heading: str, values: Set[str]) -> bool:
    """More than three numbers are folds."""
    are_numbers = 1 < len(values) <= len(SPLITS) and all(map(WHOLE_NUMBER.fullmatch, values))
    return are_numbers and not SPLIT_COLUMN_WORDS.isdisjoint(words(heading))


def _group_columns(table: Cells, roles: Roles) -> list[int]:
    """Those headed `patient`, `lesion_id` and the like, the widest grouping first."""
    found = []
    for word in (*PEOPLE, "mrn", "pid", "group", *GROUP_WORDS[len(PEOPLE) :], *GROUPS_BY_ID):
        for at in roles.unused(table):
            heading = plain_heading(table.heading(at))
            if heading == word:
                are_many = len(set(table.column(at))) >= LEAST_GROUPS and word not in GROUPS_BY_ID
                is_group = word in PEOPLE or are_many
            else:
                is_group = heading == f"id{word}" or heading.endswith(
                    tuple(word + ending for ending in ID_ENDINGS)
                )
            if is_group:
                found.append(at)
    return found


def _is_one_group_a_class(table: Cells, roles: Roles, group: int) -> bool:
    """Then the column only restates the label, and no group could be held out."""
    if "label" not in roles.columns:
        return False
    labels = table.column(roles.columns["label"])
    return len(set(zip(labels, table.column(group), strict=True))) == len(set(labels))
