"""Tells a data set's format from its contents, and lists it."""

from collections.abc import Set
from functools import partial
from pathlib import Path

import numpy as np

from cudacnn.data.arrays import AXES
from cudacnn.data.classes import with_class_names
from cudacnn.data.download import QUICKSTART
from cudacnn.data.folders import Folder, scan
from cudacnn.data.layouts.cells import NoPhotosListed
from cudacnn.data.layouts.labels import are_labelled
from cudacnn.data.layouts.multilabel import with_flags
from cudacnn.data.layouts.npz import read_npz
from cudacnn.data.layouts.patterns import classes_in, read_plain
from cudacnn.data.layouts.photo_folder import list_photos
from cudacnn.data.layouts.published import read_published
from cudacnn.data.layouts.table import list_table
from cudacnn.data.layouts.unsupported import refuse_known_formats
from cudacnn.data.options import DataOptions
from cudacnn.data.samples import Samples
from cudacnn.data.unpacked import unpacked_once
from cudacnn.errors import InputError

EXPECTED = "a folder for each class, a CSV of paths and labels, an .npz file, or idx or CIFAR files"
Listing = tuple[np.ndarray | None, Samples]  # with the images, if a file held them as arrays


def list_training_data(path: Path, options: DataOptions, known: Set[str]) -> Listing:
    arrays, samples = _list(path, options, known, options.layout)
    if arrays is not None and (options.images or options.columns):
        raise InputError(f"data.images and data.columns are for tables, but {path} holds arrays")
    return arrays, with_class_names(samples, options.classes) if options.classes else samples


def list_test_data(path: Path, trained_on: DataOptions, classes: Set[str]) -> Listing:
    """Lists data for a trained model, whose classes and `data:` section settle what is in doubt."""
    axes = trained_on.layout if trained_on.layout in ("plain", *AXES) else "auto"
    options = trained_on.model_copy(update={"layout": "auto"})  # a pattern is for its own folders
    try:
        arrays, samples = _list(path, options.model_copy(update={"images": None}), classes, axes)
        is_here = samples.paths is None or any(map(Path.is_file, map(Path, samples.paths)))
    except NoPhotosListed:
        if not options.images:
            raise
        is_here = False
    if options.images and not is_here:
        arrays, samples = _list(path, options, classes, axes)
    if arrays is None and options.classes and all(map(str.isdecimal, samples.label_names)):
        samples = with_class_names(samples, options.classes)
    return arrays, samples


def _list(path: Path, options: DataOptions, known: Set[str], axes: str) -> Listing:
    """Lists a folder or a file. `axes` is the `data.layout` for arrays."""
    path = path.resolve() if ".." in path.parts else path.absolute()
    try:
        read = partial(_list_folder, scan(path)) if path.is_dir() else partial(_list_file, path)
        arrays, samples = read(options, known, axes)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from None
    if arrays is None:
        samples = with_flags(samples.select(are_labelled(str(path), samples, options, known)))
    if len(samples.labels) == 0:
        first = "".join(f" ({file}: {why})" for file, why in samples.skipped[:1])
        raise InputError(f"found no labelled images in {path}{first}; it should be {EXPECTED}")
    return arrays, samples


def _list_file(path: Path, options: DataOptions, known: Set[str], axes: str) -> Listing:
    with path.open("rb") as file:
        is_zip = file.read(4) in (b"PK\3\4", b"PK\5\6")
    if is_zip and path.suffix.lower() not in (".xlsx", ".ods", ".pt", ".pth"):
        read = partial(read_npz, path, axes, options, known)
        return unpacked_once([path], axes, read) if path == QUICKSTART else read()
    if "-idx" not in path.name:
        refuse_known_formats([path])
    if options.layout not in ("auto", "plain"):
        raise InputError(f"data.layout={options.layout} is not for a table, which {path} is")
    return None, list_table(path, options, known)


def _list_folder(tree: Folder, options: DataOptions, known: Set[str], axes: str) -> Listing:
    has_class_folders = len(classes_in(read_plain(tree))) > 1
    folder = tree
    while True:  # down through the wrappers that an unpacked download leaves
        files = [Path(file) for file in folder.other_files]
        if published := read_published(files, axes):
            return published
        if has_class_folders:
            break
        data = [file for file in files if file.suffix.lower() in (".csv", ".tsv", ".npz")]
        has_npz = any(file.suffix.lower() == ".npz" for file in data)
        if data and (options.layout == "plain" or has_npz) and (folder is tree or not tree.count):
            if len(data) == 1:
                return _list_file(data[0], options, known, axes)
            names = ", ".join(file.name for file in data)
            raise InputError(f"{folder.path} holds several data files ({names}); give one's path")
        if len(folder.subfolders) != 1:
            break
        folder = folder.subfolders[0]
    if not tree.count and not options.images:
        refuse_known_formats(Path(file) for each in tree.walk() for file in each.other_files)
    return None, list_photos(tree, options, known)
