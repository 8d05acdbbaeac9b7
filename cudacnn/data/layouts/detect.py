"""Tells a data set's format from its contents, and lists it."""

from collections.abc import Set
from dataclasses import replace
from pathlib import Path

import numpy as np

from cudacnn.data.arrays import AXES
from cudacnn.data.folders import Folder, scan
from cudacnn.data.layouts.cells import NoPhotosListed
from cudacnn.data.layouts.npz import read_npz
from cudacnn.data.layouts.patterns import classes_in, read_plain
from cudacnn.data.layouts.photo_folder import list_photos
from cudacnn.data.layouts.published import read_published
from cudacnn.data.layouts.table import list_table
from cudacnn.data.layouts.unsupported import refuse_known_formats
from cudacnn.data.options import DataOptions
from cudacnn.data.samples import Samples, class_name
from cudacnn.errors import InputError

EXPECTED = (
    "a folder of photos for each class, a CSV of paths and labels, an .npz file, "
    "or a folder of idx or binary CIFAR files"
)
Listing = tuple[np.ndarray | None, Samples]  # with the images, if a file held them as arrays


def list_training_data(path: Path, options: DataOptions) -> Listing:
    arrays, samples = _list(path, options, frozenset())
    if arrays is not None and (options.images or options.columns):
        raise InputError(f"data.images and data.columns are for tables, but {path} holds arrays")
    return arrays, _with_class_names(samples, options.classes) if options.classes else samples


def list_test_data(path: Path, trained_on: DataOptions, classes: Set[str]) -> Listing:
    """Data for a trained model, whose classes and `data:` section only settle what is in doubt."""
    beside = trained_on.model_copy(update={"images": None})
    is_elsewhere = trained_on.images and not _has_its_photos(path, beside, classes)
    arrays, samples = _list(path, trained_on if is_elsewhere else beside, classes)
    if arrays is None and trained_on.classes and all(map(str.isdecimal, set(samples.labels))):
        samples = _with_class_names(samples, trained_on.classes)
    return arrays, samples


def _has_its_photos(path: Path, options: DataOptions, classes: Set[str]) -> bool:
    try:
        paths = _list(path, options, classes)[1].paths
    except NoPhotosListed:
        return False
    return paths is None or any(Path(photo).is_file() for photo in paths)


def _list(path: Path, options: DataOptions, known: Set[str]) -> Listing:
    path = path.resolve() if ".." in path.parts else path.absolute()
    try:
        if path.is_dir():
            arrays, samples = _list_folder(scan(path), options, known)
        else:
            arrays, samples = _list_file(path, options, known)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from None
    if len(samples.labels) == 0:
        first = "".join(f" ({file}: {why})" for file, why in samples.skipped[:1])
        raise InputError(f"found no labelled images in {path}{first}; it should be {EXPECTED}")
    return arrays, samples


def _list_file(path: Path, options: DataOptions, known: Set[str]) -> Listing:
    with path.open("rb") as file:
        is_zip = file.read(4) in (b"PK\3\4", b"PK\5\6")
    if is_zip and path.suffix.lower() not in (".xlsx", ".ods", ".pt", ".pth"):
        return read_npz(path, _array_layout(options, known), options.multilabel)
    if "-idx" not in path.name:
        refuse_known_formats([path])
    options = _for_photos(options, known)
    if options.layout not in ("auto", "plain"):
        raise InputError(f"data.layout={options.layout} is not for a table, which {path} is")
    return None, list_table(path, options, known)


def _list_folder(tree: Folder, options: DataOptions, known: Set[str]) -> Listing:
    has_class_folders = len(classes_in(read_plain(tree))) > 1
    is_plain = _for_photos(options, known).layout == "plain"
    folder = tree
    while True:  # down through the wrappers that an unpacked download leaves
        files = [Path(file) for file in folder.other_files]
        if published := read_published(files, _array_layout(options, known)):
            return published
        if has_class_folders:
            break
        data = [file for file in files if file.suffix.lower() in (".csv", ".tsv", ".npz")]
        has_npz = any(file.suffix.lower() == ".npz" for file in data)
        if data and (is_plain or has_npz) and (folder is tree or not tree.count):
            if len(data) == 1:
                return _list_file(data[0], options, known)
            names = ", ".join(file.name for file in data)
            raise InputError(
                f"{folder.path} holds several data files ({names}); give the path of one"
            )
        if len(folder.subfolders) != 1:
            break
        folder = folder.subfolders[0]
    if not tree.count and not options.images:
        refuse_known_formats(Path(file) for each in tree.walk() for file in each.other_files)
    return None, list_photos(tree, _for_photos(options, known), known)


def _for_photos(options: DataOptions, known: Set[str]) -> DataOptions:
    """A model's `data.layout` describes its own folders, not the ones that it is tested on."""
    return options.model_copy(update={"layout": "auto"}) if known else options


def _array_layout(options: DataOptions, known: Set[str]) -> str:
    return "auto" if known and options.layout not in ("plain", *AXES) else options.layout


def _with_class_names(samples: Samples, names: list[str]) -> Samples:
    if samples.paths is None:
        return replace(samples, classes=tuple(names))
    labels = set(samples.labels)
    if not all(map(str.isdecimal, labels)):
        raise InputError("data.classes names integer labels, but these photos' classes have names")
    if (largest := max(map(int, labels))) >= len(names):
        covered = f"the {len(names)} class names cover only 0 to {len(names) - 1}"
        raise InputError(f"the data has the label {largest}, but {covered}")
    named = {label: class_name(names[int(label)]) for label in labels}
    renamed = np.array([named[label] for label in samples.labels], object)
    return replace(samples, labels=renamed, classes=tuple(names))
