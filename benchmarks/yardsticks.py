"""The networks that speed is judged on, as cudacnn trains them and as PyTorch does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import nn

from benchmarks import torch_networks
from cudacnn.config import Config, parse_config
from cudacnn.data import Dataset, DataSplit, Preprocessing


@dataclass(frozen=True)
class Yardstick:
    recipe: str
    in_torch: Callable[[], nn.Module]
    batch: int
    side: int
    channels: int = 3
    classes: int = 10
    overrides: Sequence[str] = ()

    def config(self, *overrides: str) -> Config:
        """The recipe's network alone: no augmentation, and SGD with momentum."""
        train = f"{{batch_size: {self.batch}, lr: 1e-4, momentum: 0.9}}"
        text = f"{{data: {{}}, network: {self.recipe}, train: {train}}}"
        return parse_config(text, overrides=[*self.overrides, *overrides])


def noise(images: int, side: int, channels: int, classes: int) -> Dataset:
    """Never zeros, which can run faster than real data."""
    rng, shape = np.random.default_rng(0), (1, side, side, channels)
    pixels = rng.integers(0, 256, (images, *shape), np.uint8)
    numbers = Preprocessing(
        shape=shape, dtype="uint8", full_scale=255.0, fit="crop",
        mean=(0.5,) * channels, std=(0.29,) * channels,
    )  # fmt: skip
    split = DataSplit(pixels, np.arange(images), rng.integers(classes, size=images))
    return Dataset(tuple(map(str, range(classes))), numbers, split, None, None, {})


YARDSTICKS = {
    "mnist": Yardstick("mnist", torch_networks.mnist, 128, 28, channels=1),
    "nin": Yardstick("cifar10", torch_networks.BranchedNin, 128, 24),
    "speedrun": Yardstick(
        "cifar10-fast",
        torch_networks.speedrun,
        2000,
        32,
        overrides=["network.stem.frozen=true"]
        + [f"blocks.Stage.layers.norm{n}.scale=true" for n in (1, 2)],
    ),
    "resnet18": Yardstick("resnet18", partial(torch_networks.resnet, 18), 256, 224, classes=1000),
    "resnet50": Yardstick("resnet50", partial(torch_networks.resnet, 50), 256, 224, classes=1000),
}
