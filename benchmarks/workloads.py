"""The networks that speed is judged on, as cudacnn trains them and as PyTorch does."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from cudacnn.config import Config, parse_config
from cudacnn.data import Dataset
from cudacnn.data.synthetic import noise

if TYPE_CHECKING:
    from torch import nn


class Workload(Struct, frozen=True):
    recipe: str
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

    def dataset(self, batches: int = 1) -> Dataset:
        return noise(batches * self.batch, self.side, self.channels, self.classes)

    def in_torch(self) -> "nn.Module":
        from benchmarks.torch_networks import BY_RECIPE  # PyTorch takes seconds to import

        return BY_RECIPE[self.recipe]()


WORKLOADS = {
    "mnist": Workload("mnist", 128, 28, channels=1),
    "nin": Workload("cifar10", 128, 24),
    "speedrun": Workload(
        "cifar10-fast",
        2000,
        32,
        overrides=["network.stem.frozen=true"]
        + [
            f"blocks.Stage.layers.norm{n}.{setting}"
            for n in (1, 2)
            for setting in ("scale=true", "activation=gelu")
        ],
    ),
    "resnet18": Workload("resnet18", 256, 224, classes=1000),
    "resnet50": Workload("resnet50", 256, 224, classes=1000),
    "convnext_tiny": Workload("convnext_tiny", 128, 224, classes=1000),
    "efficientnet_b0": Workload("efficientnet_b0", 256, 224, classes=1000),
}
