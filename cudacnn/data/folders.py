"""Walks a folder once, into a tree of the photos and other files in it."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec import Struct, field

from cudacnn.errors import InputError

IMAGE_SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff",
    ".avif", ".jp2", ".pbm", ".pgm", ".ppm", ".pnm", ".heic", ".heif",
)  # fmt: skip
ARRAY_SUFFIX = ".npy"  # for labelling what no image format holds: volumes, and many channels
SYSTEM_FILES = {
    "__macosx", "__pycache__", "thumbs.db", "ehthumbs.db", "desktop.ini", "@eadir", "icon\r",
    "lost+found", "$recycle.bin", "system volume information",
}  # fmt: skip


class Folder(Struct, eq=False):
    """A scanned folder. Its lists hold sorted full paths, without hidden and system files."""

    path: str
    name: str
    photos: list[str] = field(default_factory=list)
    other_files: list[str] = field(default_factory=list)
    subfolders: list["Folder"] = field(default_factory=list)
    count: int = 0  # of the photos at any depth
    error: str | None = None  # why it could not be listed

    @property
    def is_renamed(self) -> bool:
        return self.name != Path(self.path).name

    def walk(self) -> Iterator["Folder"]:
        """This folder, and then every folder below it."""
        yield self
        for subfolder in self.subfolders:
            yield from subfolder.walk()

    def all_photos(self) -> list[str]:
        return [photo for folder in self.walk() for photo in folder.photos]


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def stem_of(path: str) -> str:
    """The file's name, without its extension if that is an image's."""
    name = path.rpartition(os.sep)[2]
    return name.rpartition(".")[0] if is_image_name(name) else name


def in_name_order(paths: Iterable[str]) -> list[str]:
    """Sorts paths by name within each folder, with its files and subfolders interleaved."""
    return sorted(paths, key=lambda path: path.replace(os.sep, "\0"))


def scan(root: Path) -> Folder:
    """Walks a folder. A subfolder that cannot be read is left empty, with its `error` set."""
    tree = _scan(str(root), root.name, (root.resolve(),))
    if tree.error:
        raise InputError(f"cannot read {root}: {tree.error}")
    return tree


def _scan(path: str, name: str, real_ancestors: tuple[Path, ...]) -> Folder:
    folder = Folder(path, name)
    try:
        with os.scandir(path) as listing:
            entries = list(listing)
    except OSError as error:
        folder.error = error.strerror
        return folder
    # Unlike an entry's own method, isdir does not raise for a link that leads to itself.
    special = [entry for entry in entries if not entry.is_file(follow_symlinks=False)]
    subfolders = {entry.name: entry for entry in special if os.path.isdir(entry)}  # noqa: PTH112
    names = sorted(e.name for e in entries if e.name[0] != "." and e.name not in subfolders)
    prefix = path.rstrip(os.sep) + os.sep
    folder.photos = [prefix + each for each in names if each.lower().endswith(IMAGE_SUFFIXES)]
    if len(folder.photos) < len(names):
        others = (each for each in names if _is_visible(each) and not is_image_name(each))
        folder.other_files = [prefix + each for each in others]
    for entry in (subfolders[each] for each in sorted(subfolders) if _is_visible(each)):
        real = real_ancestors[-1] / entry.name
        if entry.is_symlink():
            real = real.resolve()
            if any(ancestor.is_relative_to(real) for ancestor in real_ancestors):
                continue  # it leads back up, and would be walked for ever
        folder.subfolders.append(_scan(entry.path, entry.name, (*real_ancestors, real)))
    folder.count = len(folder.photos) + sum(subfolder.count for subfolder in folder.subfolders)
    return folder


def _is_visible(name: str) -> bool:
    return name[0] != "." and name.lower() not in SYSTEM_FILES


def find_images(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Each file that is named, and the images at any depth in each folder, sorted."""
    found: list[Path] = []
    for path in map(Path, paths):
        try:
            path.stat()
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
        found += map(Path, images_in(path)) if path.is_dir() else [path]
    return found


def images_in(root: Path) -> list[str]:
    """As `find_images` for one folder, but quicker, since it makes no Path for each image."""
    tree = scan(root)
    files = tree.all_photos()
    for folder in tree.walk():
        if folder.error:
            raise InputError(f"cannot read {folder.path}: {folder.error}")
        files += [file for file in folder.other_files if file.endswith(ARRAY_SUFFIX)]
    return [file.removeprefix(os.curdir + os.sep) for file in in_name_order(files)]
