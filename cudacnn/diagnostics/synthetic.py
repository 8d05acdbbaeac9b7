"""Random images in place of a data set, for planning and timing a network without its data."""

from dataclasses import replace

import numpy as np

from cudacnn.config import Config
from cudacnn.data import Dataset, DataSplit, Preprocessing

# Side, channels, classes, and images before a validation split is taken from them.
NAMED_DATASETS = {
    "quickstart": (28, 1, 10, 5_000),
    "mnist": (28, 1, 10, 60_000),
    "fashion-mnist": (28, 1, 10, 60_000),
    "cifar10": (32, 3, 10, 50_000),
    "cifar100": (32, 3, 100, 50_000),
}
PHOTOS = (224, 3, 10, 5_000)  # assumed of a recipe that trains on the user's own


def noise(images: int, side: int, channels: int, classes: int) -> Dataset:
    """Random pixels, because hardware can run faster on zeros than on real data."""
    rng, shape = np.random.default_rng(0), (1, side, side, channels)
    pixels = rng.integers(0, 256, (images, *shape), np.uint8)
    preprocessing = Preprocessing(
        shape=shape, dtype="uint8", full_scale=255.0, fit="crop",
        mean=(0.5,) * channels, std=(0.29,) * channels,
    )  # fmt: skip
    split = DataSplit(pixels, np.arange(images), rng.integers(classes, size=images))
    return Dataset(tuple(map(str, range(classes))), preprocessing, split, None, None, {})


def dataset_like(config: Config) -> Dataset:
    """Has the shapes and counts of the config's data, but stores only one image."""
    data = config.data
    side, channels, classes, images = NAMED_DATASETS[data.dataset] if data.dataset else PHOTOS
    side = max(data.height_width or [side])
    dataset = noise(1, side, data.channels or channels, classes)

    def split(count: int) -> DataSplit:
        return DataSplit(dataset.train.images, np.zeros(count, int), np.arange(count) % classes)

    held_out = round(data.validation * images)
    validation = split(held_out) if held_out else None
    return replace(dataset, train=split(images - held_out), validation=validation)
