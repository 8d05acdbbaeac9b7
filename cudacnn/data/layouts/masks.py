"""Tells segmentation masks from photos, and from classes such as `mask` and `no_mask`."""

import re
from collections.abc import Set
from contextlib import suppress
from pathlib import Path

import numpy as np

from cudacnn.data.decode import decode
from cudacnn.data.folders import Folder, folders_of_namesakes, stem_of
from cudacnn.data.layouts.names import is_generic, split_name, vocabulary, words
from cudacnn.data.layouts.split_folders import inner_names
from cudacnn.errors import InputError

MASK_WORDS = vocabulary(
    "mask masks segmentation segmentations segmented trimap trimaps annotation annotations "
    "labels gt groundtruth truth"
)
WORN_WORDS = vocabulary("with without no non not incorrect")  # of masks on faces
MASK_ENDING = re.compile(r"[-_. ](masks?|seg|segmentation|gt|superpixels)([-_ ]?\d+)?$", re.I)
MASK_MARKER = re.compile(rf"^mask[-_ ]?|{MASK_ENDING.pattern}", re.I)
PHOTO_MARKER = re.compile(r"^(image|img)[-_ ]?|[-_ ](image|img)$", re.I)
MAX_MASK_LEVELS, LEVELS_SHARE = 4, 0.95  # nearly all of a mask's pixels have one of a few values
MASKS_PER_PHOTO = 4  # at most
MASK_HINTS = ("mask", "seg", "gt", "superpixels")


def remove_masks(tree: Folder, classes: Set[str] = frozenset()) -> list[str]:
    """Takes the masks out of the tree, and returns their paths. A model's `classes` stay."""
    masks = []
    for folder in tree.walk():
        candidates = [each for each in folder.subfolders if each.name not in classes]
        for subfolder in [each for each in candidates if _holds_masks(each, folder)]:
            masks += subfolder.all_photos()
            subfolder.photos, subfolder.subfolders = [], []
            if not subfolder.other_files:  # `annotations` may hold tables too
                folder.subfolders.remove(subfolder)
        if beside := _masks_beside_photos(folder):
            folder.photos = [photo for photo in folder.photos if photo not in beside]
            masks += sorted(beside)
    for folder in reversed(list(tree.walk())):
        folder.count = len(folder.photos) + sum(each.count for each in folder.subfolders)
    return masks


def _masks_beside_photos(folder: Folder) -> set[str]:
    """Such as scan_mask.png beside scan.png."""
    # Most folders have none, which one search through all their names shows quickly.
    names = "".join(folder.photos).replace(folder.path, "").lower()
    if not any(hint in names for hint in MASK_HINTS):
        return set()
    # Among photos of face masks, mask_1.jpg is as much a photo as 1.jpg.
    marker = MASK_ENDING if "mask" in folder.name.lower() else MASK_MARKER
    stems = {photo: stem_of(photo) for photo in folder.photos}
    unmarked = {PHOTO_MARKER.sub("", stem) for stem in stems.values() if not marker.search(stem)}
    return {
        photo
        for photo, stem in stems.items()
        if marker.search(stem) and PHOTO_MARKER.sub("", marker.sub("", stem)) in unmarked
    }


def _is_mask_name(name: str) -> bool:
    return not MASK_WORDS.isdisjoint(words(name)) and WORN_WORDS.isdisjoint(words(name))


def _holds_masks(folder: Folder, parent: Folder) -> bool:
    """The name is not enough: the photos that the masks belong to must be there too."""
    if not (folder.count and _is_mask_name(folder.name)):
        return False
    siblings = [each for each in parent.subfolders if each.count and not _is_mask_name(each.name)]
    if any("mask" in sibling.name.lower() for sibling in siblings):
        return False
    if folder.count > MASKS_PER_PHOTO * (len(parent.photos) + sum(each.count for each in siblings)):
        return False
    generic = [is_generic(sibling.name) for sibling in siblings]
    if any(generic) and (all(generic) or all(_have_few_levels(folder))):
        return True  # but real/, photo/ and mask/ are classes, as their pixels show
    if split_name(folder.name) and any(split_name(sibling.name) for sibling in siblings):
        return True
    twins = {MASK_ENDING.sub("", each.name) for each in parent.subfolders if each not in siblings}
    if len(twins & {sibling.name for sibling in siblings}) > 1:
        return True  # cat_masks beside cat, and dog_masks beside dog
    # Otherwise most of its files must be named after photos.
    stems = {MASK_ENDING.sub("", stem_of(photo)) for photo in folder.all_photos()}
    if 2 * len(stems & set(map(stem_of, parent.photos))) > len(stems):
        return True
    photo_folders = [each for sibling in siblings for each in sibling.walk()]
    if len(inner_names(folder) & {each.name for each in photo_folders}) > 1:
        return True  # it repeats their class folders
    # Classes may all hold a 1.jpg, but a mask has exactly one photo, and masks span the classes.
    if len(paired := folders_of_namesakes(stems, photo_folders)) != 1:
        return bool(paired)
    # Only the pixels tell scans/ beside masks/ from gloves/ beside masks/, or lie/ beside truth/.
    answers = _have_few_levels(folder)
    return all(answers) if answers else "mask" not in folder.name.lower()


def _have_few_levels(folder: Folder) -> list[bool]:
    """Whether each of its first readable images does, as a mask has."""
    answers = []
    for path in folder.all_photos()[:3]:
        with suppress(InputError):
            pixels = decode(Path(path), lambda photo: photo.pixels[..., 0])
            counts = np.sort(np.unique(pixels, return_counts=True)[1])
            answers.append(bool(counts[-MAX_MASK_LEVELS:].sum() >= LEVELS_SHARE * pixels.size))
    return answers
