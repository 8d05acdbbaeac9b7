"""Lays out each task's images as train/CLASS/ and test/CLASS/, which both sides can read."""

import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from cudacnn.data import find_images
from cudacnn.data.load import load_dataset
from cudacnn.data.options import DataOptions

FEW, FASHION_TRAIN, FASHION_TEST = 20, 100, 200  # images a class


def divide_photos(photos: Path, per_class: int | None, seed: int, folder: Path) -> None:
    """Gives that many of each class for training, or nine tenths, and tests on all the others."""
    rng = np.random.default_rng(seed)
    for source in sorted(path for path in photos.iterdir() if path.is_dir()):
        files = rng.permutation(find_images([source]))
        given = per_class or round(0.9 * len(files))
        for rank, photo in enumerate(files):
            target = folder / ("train" if rank < given else "test") / source.name
            target.mkdir(parents=True, exist_ok=True)
            shutil.copy(photo, target)


def take_unlabelled(task: Path, count: int, seed: int) -> Path:
    """Moves that many of a task's test photos into one folder, under names that hide the class."""
    (folder := task / "unlabelled").mkdir()
    photos = np.random.default_rng(seed).permutation(find_images([task / "test"]))
    for number, photo in enumerate(photos[:count]):
        photo.rename(folder / f"{number}{photo.suffix}")
    return folder


def warm_up_task(photos: Path, scratch: Path) -> Path:
    """A run on this downloads the weights, compiles kernels and reads the libraries from disk."""
    divide_photos(photos, FEW, 0, folder := scratch / "warm-up")
    shutil.rmtree(folder / "test")
    shutil.copytree(folder / "train", folder / "test")
    return folder


def draw_fashion(path: Path | None, seed: int, folder: Path) -> None:
    """Saves PNG files: a draw from the training images, and the same test images for each seed."""
    source = {"path": str(path)} if path else {"dataset": "fashion-mnist"}
    dataset, rng = load_dataset(DataOptions(**source, validation=0)), np.random.default_rng(seed)
    for name, split in dataset.splits.items():
        for label in range(len(dataset.classes)):
            rows = split.rows[split.labels == label]
            rows = rng.permutation(rows)[:FASHION_TRAIN] if name == "train" else rows[:FASHION_TEST]
            (target := folder / name / str(label)).mkdir(parents=True)
            for row, image in zip(rows, split.read(rows), strict=True):
                Image.fromarray(image[0, ..., 0]).save(target / f"{row}.png")
