"""The headings that give a table's column its role."""

import re
from collections.abc import Sequence

# For each role, the first spelling that a table has wins.
HEADINGS = {
    "path": ("path", "filepath", "imagepath", "file", "filename", "image", "imagename"),
    "label": ("label", "labels", "class", "classname", "category", "target"),
    "weight": ("weight",),
    "group": ("group",),
    "split": ("split",),
}
# The rest are tried only for a role that those leave open.
ID_HEADINGS = (
    *HEADINGS["path"],
    "filepaths", "imageid", "imgid", "imagefile", "img", "imgname", "imageindex", "fileid",
    "idcode", "isicid", "id", "name",
)  # fmt: skip
LABEL_HEADINGS = (
    "labelname", "classes", "dx", "diagnosis", "species", "breed", "finding", "findinglabels",
    "tags", "classid", "classindex", "labelid", "categoryid",
)  # fmt: skip
OTHER_HEADINGS = ("fold", "kfold", "index", "width", "height", "channels", "bytes", "date")
SPLIT_HEADINGS = ("set", "subset", "dataset", "partition", "usage", "phase", "datasplit")


def plain_heading(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


def first_of(spellings: Sequence[str], header: Sequence[str]) -> int | None:
    plain = list(map(plain_heading, header))
    return next((plain.index(spelling) for spelling in spellings if spelling in plain), None)


def named_columns(header: Sequence[str]) -> dict[str, int]:
    found = {role: first_of(spellings, header) for role, spellings in HEADINGS.items()}
    return {role: at for role, at in found.items() if at is not None}
