"""Lists photos that are kept a folder to a class."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from cudacnn.data.samples import SPLIT_SPELLINGS, TRAIN, Samples, class_name
from cudacnn.errors import InputError

# OpenCV cannot read HEIC, but such a photo should be named as unreadable, not passed over.
IMAGE_SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff",
    ".avif", ".jp2", ".pbm", ".pgm", ".ppm", ".pnm", ".heic", ".heif",
)  # fmt: skip
ARRAY_SUFFIX = ".npy"  # for labelling what no image format holds: volumes, and many channels
LITTER = {"__macosx", "__pycache__", "thumbs.db", "ehthumbs.db", "desktop.ini", "@eadir", "icon\r"}


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def find_images(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Each file that is named, and the images at any depth in each folder, sorted."""
    found = []
    for path in map(Path, paths):
        try:
            if path.is_dir():
                files = _walk(str(path))
                found += [Path(f) for f in files if is_image_name(f) or f.endswith(ARRAY_SUFFIX)]
            else:
                path.stat()
                found.append(path)
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    return found


def visible_entries(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        visible = [e for e in entries if e.name[0] != "." and e.name.lower() not in LITTER]
    return sorted(visible, key=lambda entry: entry.name)


def _walk(folder: str, ancestors: tuple[Path, ...] = ()) -> Iterator[str]:
    real = Path(folder).resolve()
    for entry in visible_entries(folder):
        if not entry.is_dir():
            yield entry.path
        elif not any(up.is_relative_to(Path(entry).resolve()) for up in (real, *ancestors)):
            yield from _walk(entry.path, (real, *ancestors))  # links are followed, but not upwards


def list_folder(root: Path) -> Samples:
    folders = [entry for entry in visible_entries(root) if entry.is_dir()]
    named = {
        e.path: SPLIT_SPELLINGS[n] for e in folders if (n := e.name.lower()) in SPLIT_SPELLINGS
    }
    # A lone folder called `test` among the classes is a class, unless it has classes of its own.
    nested = any(entry.is_dir() for folder in named for entry in visible_entries(folder))
    is_split = nested or len(named) == len(folders) > 1
    paths: list[str] = []
    labels: list[str] = []
    splits: list[int] = []
    findings = [
        f"Left out {entry.path}: it is not a train, val or test folder"
        for entry in folders
        if is_split and entry.path not in named
    ]
    for folder, split in (named if is_split else {str(root): TRAIN}).items():
        for entry in visible_entries(folder):
            if not entry.is_dir():
                if is_image_name(entry.name):
                    findings.append(f"Skipped {entry.path}: it is in no class folder")
                continue
            files = list(_walk(entry.path))
            images = [file for file in files if is_image_name(file)]
            findings += [
                f"Skipped {f}: not named as an image" for f in files if not is_image_name(f)
            ]
            if not images:
                findings.append(f"Left out {entry.path}: the folder has no images")
            paths += images
            labels += [class_name(entry.name)] * len(images)
            splits += [split] * len(images)
    return Samples(
        np.array(labels, object), np.array(splits), paths=np.array(paths, object), findings=findings
    )
