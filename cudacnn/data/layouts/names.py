"""What the name of a folder, a label or a column says. docs/layouts.md has each list of words."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from cudacnn.data.samples import SPLIT_SPELLINGS, TEST, TRAIN

SPLIT_WORDS = SPLIT_SPELLINGS | {"trainval": TRAIN}
SPLIT_WORDS |= dict.fromkeys(("eval", "evaluation", "holdout"), TEST)
FILLER = re.compile(r"(dataset|data|set|images?|photos?|\d)+$")  # says nothing of the contents
PART_WORDS = ("fold", "part", "batch")

# These two never decide a reading. They only raise a question.
PLACEHOLDER = re.compile(
    r"na|nan|nil|null|none|missing|unk|unknown|undefined|ignored?|tbd|todo|(un|no|not|to|tobe|needs)"
    r"(label|sort|class|categor|assign|annotat|tag|review)(s|y|[lg]?ed|ified|i[sz]ed|e|ions?)?"
)
DOUBTFUL_ENDINGS = (
    "test", "testing", "val", "validation", "eval", "evaluation", "holdout", "pred", "predict",
    "prediction", "predictions", "inference", "all", "masks", "annotations", "thumbnails",
)  # fmt: skip

# For each role, the first heading that a table has wins.
HEADINGS = {
    "path": ("path", "filepath", "imagepath", "file", "filename", "image", "imagename"),
    "label": ("label", "labels", "class", "classname", "category", "target"),
    "weight": ("sampleweight",),
    "group": ("group",),
    "split": ("split",),
}
# The rest are tried only for a role that those leave open.
LABEL_HEADINGS = ("labelname", "dx", "diagnosis", "species", "breed", "tags", "classid", "labelid")
OTHER_HEADINGS = ("fold", "kfold", "index", "width", "height", "weight", "date")  # never the label
PEOPLE = ("patient", "subject", "participant", "person", "donor", "mrn")
THINGS = (
    "user", "animal", "case", "lesion", "study", "slide", "series", "scan", "video", "session",
)  # fmt: skip
ID_ENDINGS = ("id", "uid", "instanceuid", "no", "number", "name")


class SplitName(NamedTuple):
    split: int
    rest: tuple[str, ...]  # the words that say more than the split: `seg` in seg_train_images


@lru_cache(maxsize=4096)
def words(name: str) -> tuple[str, ...]:
    """A name's words and numbers, in lower case: `seg_trainSet2` has four."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return tuple(re.findall(r"\d+|[^\W\d_]+", spaced.casefold()))


def key_words(name: str) -> tuple[str, ...]:
    """The words without their fillers: `Training_set` and `testdata2` each have one."""
    return tuple(filter(None, (FILLER.sub("", word) for word in words(name))))


def split_name(name: str) -> SplitName | None:
    """The split whose word a name has, if any. Only its contents show that a folder is one."""
    splits = {SPLIT_WORDS[word] for word in key_words(name) if word in SPLIT_WORDS}
    if not splits or {TRAIN, TEST} <= splits:
        return None
    return SplitName(min(splits), tuple(w for w in key_words(name) if w not in SPLIT_WORDS))


def plain_split(name: str) -> int | None:
    """The split of a name that says nothing else, such as `Training set`."""
    named = split_name(name)
    return named.split if named and not named.rest else None


def is_generic(name: str) -> bool:
    """Whether a name is nothing but fillers, such as `images` or `data_2`."""
    return not key_words(name) and any(map(str.isalpha, name))


def is_part(name: str) -> bool:
    """Whether a name is that of a numbered piece of a set, such as `fold_1` or `images_002`."""
    is_numbered = len(words(name)) > 1 and words(name)[-1].isdecimal()
    return is_numbered and (is_generic(name) or words(name)[-2] in PART_WORDS)


def is_unlabelled(name: str) -> bool:
    return key_words(name) in (("unlabeled",), ("unlabelled",))


def may_be_no_label(name: str) -> bool:
    """Whether a name may be a placeholder, such as `NA`, `no_label` or `?`."""
    return bool(re.fullmatch(r"[-?]+", name) or PLACEHOLDER.fullmatch("".join(key_words(name))))


def may_be_no_class(folder: str) -> bool:
    """Whether a folder may be no class, such as `kaggle_test`, `seg_pred` or `to_sort`."""
    return may_be_no_label(folder) or "".join(key_words(folder)[-1:]) in DOUBTFUL_ENDINGS


def first_of(spellings: Sequence[str], header: Sequence[str]) -> int | None:
    """The column of the first spelling that the header has, ignoring case and punctuation."""
    plain = ["".join(words(heading)) for heading in header]
    return next((plain.index(spelling) for spelling in spellings if spelling in plain), None)


def label_heading(heading: str) -> str:
    """What `label`, `label2` and `secondary_labels` have in common. Empty for other headings."""
    stem = re.sub(r"^second(ary)?|(?<!s)s?\d*$|\d+$", "", "".join(words(heading)))
    return stem if stem in (*HEADINGS["label"], "tag") else ""


def may_name_photos(heading: str) -> bool:
    """Whether numbers under a heading may be photos' names, as under `id`, `image_id` or `file`."""
    return bool(re.search(r"^(id|image|img|file|path|name$)|id$", "".join(words(heading))))
