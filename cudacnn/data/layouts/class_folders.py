"""Finds the level of a tree whose folders are the classes."""

from collections.abc import Iterator, Sequence, Set
from os.path import commonprefix

from msgspec import Struct
from msgspec.structs import replace

from cudacnn.data.folders import Folder
from cudacnn.data.layouts import names, patterns, split_folders
from cudacnn.data.layouts.labels import skip_question
from cudacnn.data.layouts.patterns import ANY, CLASS, GROUP, SPLIT, Assignment, Reading, classes_in
from cudacnn.data.layouts.questions import Question, choice, splits_choice
from cudacnn.data.layouts.split_folders import Splits, find_splits, inner_names, photo_folders
from cudacnn.data.options import DataOptions
from cudacnn.data.samples import SPLITS, TRAIN, class_name

LEAST_GROUPS = 5  # in each class, for its subfolders to be held out whole without asking
MAX_DEPTH = 4  # of the levels below a class that a question offers


class GroupsQuestion(Question):
    """The classes are clear, but not which of their subfolders must stay in one split."""


class Level(Struct, frozen=True):
    """The folder level that the search has reached, and what is known there."""

    origin: str
    known: Set[str]  # a model's classes, or those of the training split
    steps: tuple[str, ...] = ()  # the pattern that leads here
    split: int | None = None

    def inside(self, folder: Folder, split: int | None = None) -> "Level":
        if split is not None:
            return replace(self, origin=folder.path, steps=(*self.steps, SPLIT), split=split)
        if self.split is not None:  # wrappers are named differently in each split
            return replace(self, steps=(*self.steps, ANY))
        return replace(self, origin=folder.path, steps=(*self.steps, folder.name))


class ClassFolders:
    """Finds the likeliest `reading` of a tree, and the `questions` that leave it a guess.

    A table may answer those. `known` are a model's classes, which answer them all.
    """

    def __init__(self, tree: Folder, options: DataOptions, known: Set[str]) -> None:
        self.tree, self.options, self.known = tree, options, known
        self.kept = set(options.keep or ())
        self.questions: list[Question] = []
        self.reading = self._read(photo_folders(tree), Level(tree.path, known))

    def _read(self, folders: Sequence[Folder], level: Level) -> Reading:
        """Reads sibling folders, which may be splits, a wrapper, parts of the set, or classes."""
        known = [each for each in folders if _is_known(each, level.known)]
        may_be_unlabelled = level.split is None and "test" not in level.known | self.kept
        may_split = len(known) < len(folders) and level.split in (None, TRAIN)
        if may_split and (splits := find_splits(folders, may_be_unlabelled)):
            return self._read_splits(splits, [f for f in folders if f not in splits], level)
        if len(folders) == 1 and not known:
            return self._read_wrapper(folders[0], level)
        are_parts = not known and all(names.is_part(each.name) for each in folders)
        if are_parts or (level.known and 2 * len(known) < len(folders)):
            deeper, inside = Reading(), replace(level, steps=(*level.steps, ANY))
            for each in folders:
                deeper |= self._read(photo_folders(each), inside)
            # Folds that each have a test split hold the same photos, so they are not joined.
            is_split = any(each.split != (level.split or TRAIN) for each in deeper.values())
            if classes_in(deeper) & level.known or (are_parts and not is_split):
                return deeper
        return self._read_classes(folders, level)

    def _read_wrapper(self, folder: Folder, level: Level) -> Reading:
        may_be_split = level.split is None and not find_splits(photo_folders(folder), False)
        split = names.plain_split(folder.name) if may_be_split else None
        if reading := self._read(photo_folders(folder), level.inside(folder, split)):
            return reading
        # One folder of loose photos is unlabelled in a held-out split, as in test/unknown.
        if level.split or names.is_generic(folder.name) or names.split_name(folder.name):
            return {}
        return self._read_classes([folder], level)

    def _read_splits(self, splits: Splits, others: list[Folder], level: Level) -> Reading:
        """Reads each split, training first, since its classes show where the others' are."""
        has_train = TRAIN in splits.values()
        reading = {} if has_train else self._read(others, level)
        firsts: dict[int, Folder] = {}
        for folder in sorted(splits, key=lambda each: (splits[each], len(each.name))):
            known = level.known | (classes_in(reading) if splits[folder] != TRAIN else set())
            inside = replace(level.inside(folder, splits[folder]), known=known)
            if found := self._read(photo_folders(folder), inside):
                first = firsts.setdefault(splits[folder], folder)
                is_given = first.is_renamed or folder.is_renamed  # by data.splits
                if is_given or names.key_words(first.name) == names.key_words(folder.name):
                    reading |= found
                else:  # such as train_augmented beside train
                    self._ask_about_extra(folder, splits[folder])
        for folder in others if has_train else ():
            if len(inner := inner_names(folder)) > 1 or classes_in(reading) & {*inner, folder.name}:
                self._ask_about_extra(folder, TRAIN)
        return reading

    def _ask_about_extra(self, folder: Folder, split: int) -> None:
        splits = self.options.splits.resolved() if self.options.splits else {}
        splits.setdefault(SPLITS[split], []).append(folder.name)
        add = choice("splits", splits, f"{folder.count:,} more photos in the {SPLITS[split]} split")
        problem = f"{folder.path}, beside the splits, seems to hold labelled photos too"
        self.questions.append(Question(problem, self._skip_choice(folder.name), add))

    def _skip_choice(self, name: str) -> str:
        return choice("skip", [*(self.options.skip or ()), name], f"the set without {name}")

    def _read_classes(self, folders: Sequence[Folder], level: Level) -> Reading:
        twins = split_folders.classes_with_splits(folders) if level.split is None else {}
        labels = {each: twins.get(each, (each.name, level.split or TRAIN)) for each in folders}
        classes = {class_name(label) for label, _ in labels.values()}
        doubtful = set(filter(names.may_be_no_class, classes - level.known - self.kept))
        if len(classes) == 2:  # a lone class cannot be learned, so `test` beside `control` is one
            doubtful -= {"test", "Test", "none", "None"}
        if self.known and classes & self.known:
            labels = {f: pair for f, pair in labels.items() if class_name(pair[0]) not in doubtful}
        readings = {
            each: patterns.read_class(each, Assignment(class_name(label), split, level.origin))
            for each, (label, split) in labels.items()
        }
        if not (level.known or level.split):
            self._group_subfolders(readings, level)
        if doubtful and not level.known and level.split is None:
            self.questions.append(skip_question(self.tree.path, doubtful, classes, self.options))
        return {folder: each for reading in readings.values() for folder, each in reading.items()}

    def _group_subfolders(self, readings: dict[Folder, Reading], level: Level) -> None:
        """Takes the classes' subfolders for groups, such as patients, or asks what they are."""
        homes = {
            top: {f: patterns.steps_to(f, top) for f in reading if reading[f].split == TRAIN}
            for top, reading in readings.items()
        }
        lone = [s for each in homes.values() if len(each) == 1 for s in each.values() if s]
        is_level = 1 < len(set(lone)) < len(lone)  # as in patient1/benign and patient2/malignant
        wrappers = {t: () if is_level else commonprefix([*homes[t].values()]) for t in homes}  # noqa: RUF071
        below = {
            top: {folder: steps[len(wrappers[top]) :] for folder, steps in each.items()}
            for top, each in homes.items()
            if len(each) > 1 or (each and is_level)
        }
        if not below:
            return
        inner = [{steps[0] for steps in each.values() if steps} for each in below.values()]
        distinct, largest = set[str]().union(*inner), max(below, key=lambda each: each.count)
        is_shared, are_alike = sum(map(len, inner)) > len(distinct), len(below) == len(readings)
        depth = max(len(steps) for each in below.values() for steps in each.values())
        if are_alike and not is_shared and depth == 1 and min(map(len, inner)) >= LEAST_GROUPS:
            for top, folder, name in ((t, f, s) for t in below for f, s in below[t].items()):
                readings[top][folder] = replace(readings[top][folder], group="".join(name))
            return
        offers = _patterns(level.steps, wrappers[largest], depth, is_shared, largest.name)
        choices = [patterns.layout_choice(self.tree, "/".join(steps)) for steps in offers]
        if len(distinct) < 3:  # such as masks
            choices += map(self._skip_choice, sorted(distinct))
        if not are_alike and len(readings) > 2:  # such as the set unzipped again
            choices.append(self._skip_choice(largest.name))
        if is_shared and level.split is None:
            choices.append(splits_choice({each.name: each.count for each in readings}))
        problem = f"the subfolders of {largest.path} may be the classes, or groups such as patients"
        kind = GroupsQuestion if are_alike and not is_shared else Question
        self.questions.append(kind(f"{problem}, which must each stay in one split", *choices))


def _is_known(folder: Folder, known: Set[str]) -> bool:
    """Whether the folder is a known class, and not a `train` that holds the other classes."""
    is_split = names.split_name(folder.name) and inner_names(folder) & known
    return class_name(folder.name) in known and not is_split


def _patterns(
    above: Sequence[str], wrappers: Sequence[str], depth: int, is_shared: bool, largest: str
) -> Iterator[tuple[str, ...]]:
    """The readings of sibling folders that have subfolders `depth` deep, past their wrappers."""
    within = [SPLIT if names.split_name(w) else w if names.is_generic(w) else ANY for w in wrappers]
    levels = [(*within, *[ANY] * deeper) for deeper in range(min(depth, MAX_DEPTH))]
    yield from ((*above, CLASS, *steps, GROUP) for steps in levels)
    yield *above, CLASS
    yield from ((*above, ANY, *steps, CLASS) for steps in levels)
    if is_shared:
        yield *above, GROUP, *within, CLASS
    yield *above, largest, *within, CLASS
