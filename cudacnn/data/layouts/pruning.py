"""Takes out of a tree what the user's keys, or its plain structure, say is not in the set."""

import re
from collections.abc import Set
from pathlib import Path

from cudacnn.data.folders import Folder, stem_of
from cudacnn.data.layouts.names import is_unlabelled
from cudacnn.data.options import DataOptions
from cudacnn.data.samples import Skipped, class_name

MASK_ENDING = re.compile(r"_(mask|seg|segmentation|gt)(_\d+)?\.\w+$")
UNLABELLED = "it is in "  # and then the name of the folder


def prune(tree: Folder, options: DataOptions, known: Set[str]) -> list[Skipped]:
    """Takes photos out of the tree and returns them. It also renames `data.splits`' folders."""
    skipped: list[Skipped] = []
    for folder in tree.walk():
        filled = [each for each in folder.subfolders if each.count]
        for each in filled if folder.photos or len(filled) > 1 else ():  # never a mere wrapper
            if why := _why_left_out(each, folder, options, known):
                skipped += [(photo, why) for photo in each.all_photos()]
                folder.subfolders.remove(each)
        for each in folder.subfolders if options.splits else ():
            each.name = options.split_called(each.name)
        if masks := _masks_beside_photos(folder):
            folder.photos = [photo for photo in folder.photos if photo not in masks]
            skipped += [(mask, "it is a mask") for mask in sorted(masks)]
    for folder in reversed(list(tree.walk())):
        folder.count = len(folder.photos) + sum(each.count for each in folder.subfolders)
    return skipped


def _why_left_out(folder: Folder, parent: Folder, options: DataOptions, known: Set[str]) -> str:
    if (name := class_name(folder.name)) in known or name in (options.keep or ()):
        return ""
    if options.unlabelled and Path(folder.path) == Path(options.unlabelled).absolute():
        return "data.unlabelled holds it"
    if name in (options.skip or ()):
        return f"data.skip names {name}"
    if is_unlabelled(name):
        return UNLABELLED + name
    has_images = any(each.name.lower() == "images" for each in parent.subfolders)
    return "it is a mask" if name.lower() == "masks" and has_images else ""


def _masks_beside_photos(folder: Folder) -> set[str]:
    """The masks that lie beside their photos, such as scan_mask.png beside scan.png."""
    marked = list(filter(MASK_ENDING.search, folder.photos))
    stems = set(map(stem_of, folder.photos)) if marked else ()
    return {photo for photo in marked if stem_of(MASK_ENDING.sub(".png", photo)) in stems}
