"""Random images in place of a data set, for planning and timing a network without its data."""

import numpy as np
from msgspec.structs import replace

from cudacnn.data.classes import classes_of
from cudacnn.data.dataset import Dataset, DataSplit, Preprocessing
from cudacnn.data.decode import decode
from cudacnn.data.options import DataOptions
from cudacnn.data.samples import SPLITS
from cudacnn.data.sources import Source

# Side, channels, classes, and images before a validation split is taken from them.
NAMED_DATASETS = {
    "quickstart": (28, 1, 10, 5_000),
    "mnist": (28, 1, 10, 60_000),
    "fashion-mnist": (28, 1, 10, 60_000),
    "cifar10": (32, 3, 10, 50_000),
    "cifar100": (32, 3, 100, 50_000),
}
PHOTOS = (224, 3, 10, 5_000)  # assumed of a recipe that trains on the user's own
SAMPLED_PHOTOS = 3

Shape = tuple[int, int, int, int]  # depth, height, width, channels


def noise(images: int, side: int, channels: int, classes: int) -> Dataset:
    """A data set of random pixels, since hardware can run faster on zeros than on real data."""
    return _noise(images, (1, side, side, channels), tuple(map(str, range(classes))))


def _noise(images: int, shape: Shape, classes: tuple[str, ...]) -> Dataset:
    rng, channels = np.random.default_rng(0), shape[3]
    pixels = rng.integers(0, 256, (images, *shape), np.uint8)
    preprocessing = Preprocessing(
        shape=shape, dtype="uint8", full_scale=255.0, fit="crop",
        mean=(0.5,) * channels, std=(0.29,) * channels,
    )  # fmt: skip
    rows, labels = np.arange(images), rng.integers(len(classes), size=images)
    split = DataSplit(pixels, rows, labels, digests=rows.astype(np.uint64))
    return Dataset(classes, preprocessing, split, None, None, {})


def dataset_like(options: DataOptions, source: Source | None = None) -> Dataset:
    """A data set with about the shapes and counts that the data will have, but only one image.

    They come from the `source`, if the data has been listed, and otherwise from its name.
    """
    if source:
        depth, height, width, channels = _likely_shape(source)
        classes = classes_of(source.samples)
        images, validation, test = np.bincount(source.samples.splits, minlength=len(SPLITS))
        images -= 0 if test else round(options.test * images)
    else:
        side, channels, count, images = NAMED_DATASETS.get(options.dataset or "", PHOTOS)
        depth, height, width, classes, validation = 1, side, side, tuple(map(str, range(count))), 0
    total = images + validation
    if options.folds:
        validation = total // options.folds
    elif not validation:
        validation = round(options.validation * total)
    height, width = options.height_width or (height, width)
    dataset = _noise(1, (depth, height, width, options.channels or channels), classes)

    def split(size: int) -> DataSplit:
        labels = np.arange(size) % len(classes)
        if options.multilabel:
            labels = labels[:, None] == np.arange(len(classes))
        rows = np.zeros(size, int)
        return DataSplit(dataset.train.images, rows, labels, digests=rows.astype(np.uint64))

    return replace(
        dataset,
        train=split(total - validation),
        validation=split(validation) if validation else None,
    )


def _likely_shape(source: Source) -> tuple[int, ...]:
    if source.arrays is not None:
        return source.arrays.shape[1:]
    assert source.samples.paths is not None
    paths = source.samples.paths[:: len(source.samples.paths) // SAMPLED_PHOTOS + 1]
    shapes = [decode(path, lambda photo: photo.pixels.shape[-3:]) for path in paths]
    return 1, *max(shapes, key=lambda shape: shape[2])  # some of a colour set may be grey
