"""Reads an .npz file, under our names for its arrays, MedMNIST's or Keras's."""

import math
import zipfile
from collections.abc import Set
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from numpy.lib import format as npy

from cudacnn.data.arrays import Arrays, Part, join, reading_file
from cudacnn.data.layouts.labels import are_labelled
from cudacnn.data.layouts.names import plain_split, words
from cudacnn.data.limits import check_claim
from cudacnn.data.options import DataOptions
from cudacnn.data.samples import TRAIN, abridged
from cudacnn.errors import InputError

IMAGE_WORDS = ("images", "x", "image", "imgs", "data", "inputs")  # the first one found wins
LABEL_WORDS = ("labels", "y", "label", "targets", "target")
EXTRAS = ("train_weights", "classes")


def read_npz(path: Path, axes: str, options: DataOptions, known: Set[str]) -> Arrays:
    with reading_file(path), zipfile.ZipFile(path) as archive:
        members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
        pairs = _pairs(path, [key for key in members if key != members[key].filename])
        wanted = [key for _, *keys in pairs for key in keys] + [k for k in EXTRAS if k in members]
        check_claim(path, sum(members[key].file_size for key in wanted))
        arrays = {key: _npy(archive, members[key]) for key in wanted}
    parts = [
        Part(f"{images} and {labels}", split, arrays[images], arrays[labels])
        for split, images, labels in pairs
        if arrays[images].size or arrays[labels].size
    ]
    if not parts:
        raise InputError(f"{path} holds no images")
    pixels, samples = join(path, parts, axes, options.multilabel)
    if ignored := [key for key in members if key not in wanted]:
        samples.notes.append(f"ignored arrays: {abridged(ignored)}")
    if "train_weights" in arrays:
        weights = _weights(path, arrays["train_weights"], samples.splits == TRAIN)
        samples = replace(samples, weights=weights)
    if samples.classes is None and "classes" in arrays:
        with reading_file(path):
            names = tuple(arrays["classes"].astype(str).ravel().tolist())
        return pixels, replace(samples, classes=names)
    if samples.labels.ndim == 1:  # a label may say that there is none
        texts = np.array(samples.classes)[samples.labels] if samples.classes else samples.labels
        named = replace(samples, labels=texts.astype(str).astype(object))
        kept = are_labelled(str(path), named, options, known)
        samples, pixels = samples.select(kept), pixels if kept.all() else pixels[kept]
        if samples.classes:
            classes, labels = np.unique(texts[kept], return_inverse=True)
            samples = replace(samples, labels=labels, classes=tuple(classes.tolist()))
    return pixels, samples


def _pairs(path: Path, keys: list[str]) -> list[tuple[int, str, str]]:
    """Each split, with the keys of its images and of its labels."""
    images, labels = _by_prefix(keys, IMAGE_WORDS), _by_prefix(keys, LABEL_WORDS)
    if len(images) > 1:  # beside x_train and x_test, a plain `x` is the two together
        images.pop("", None)
        labels.pop("", None)
    if not keys:
        raise InputError(f"{path} is a zip archive, not an .npz file; unpack it")
    if not images:
        needs = "needs train_images and train_labels, or x_train and y_train"
        raise InputError(f"{path} holds {abridged(keys)}, but an .npz {needs}")
    for prefix in images.keys() ^ labels.keys():
        present, absent = (images, "labels") if prefix in images else (labels, "images")
        missing = f"{prefix}_{absent}".lstrip("_")
        raise InputError(f"{path} has {present[prefix]}, but no {missing} to go with it")
    return sorted((plain_split(p) or TRAIN, images[p], labels[p]) for p in images)


def _by_prefix(keys: list[str], spellings: tuple[str, ...]) -> dict[str, str]:
    """The keys that have one of these words, by the rest of the key: a split, or nothing."""
    found: dict[str, str] = {}
    for spelling in spellings:
        for key in (key for key in keys if spelling in words(key)):
            rest = [word for word in words(key) if word != spelling]
            if not rest or (len(rest) == 1 and plain_split(rest[0]) is not None):
                found.setdefault("".join(rest), key)
    return found


def _weights(path: Path, given: np.ndarray, training: np.ndarray) -> np.ndarray:
    if given.size != training.sum():
        raise InputError(f"{path} has {given.size} train_weights for {training.sum()} images")
    if given.dtype.kind not in "buif" or not np.all((given >= 0) & (given < np.float32(1e30))):
        raise InputError(f"{path}: train_weights must be finite numbers, none negative")
    weights = np.ones(len(training), np.float32)
    weights[training] = given.ravel()
    return weights


def _npy(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{member.filename} is not compressed as NumPy does it")
    with archive.open(member) as file:
        first_version = npy.read_magic(file) == (1, 0)
        header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
        shape, _, dtype = header(file)
        if dtype.hasobject:
            problem = "holds Python objects, which are never unpickled"
            raise ValueError(f"{member.filename} {problem}; save text labels with astype(str)")
        if math.prod(shape) * max(1, dtype.itemsize) > member.file_size:
            raise ValueError(f"{member.filename} claims the shape {shape}, but holds less")
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)
