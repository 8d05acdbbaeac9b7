"""The workloads' networks in PyTorch."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from benchmarks import torch_backbones


def mnist() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 32, 5), nn.LeakyReLU(0.1), nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 5), nn.ReLU(), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(1024, 512), nn.ReLU(), nn.Dropout(0.5),
        nn.Linear(512, 10),
    )  # fmt: skip


class BranchedNin(nn.Module):
    """Two conv + NIN stages, then a dense branch beside a conv branch."""

    def __init__(self) -> None:
        super().__init__()
        self.trunk = nn.Sequential(
            nn.Conv2d(3, 32, 5, padding=2), nn.Conv2d(32, 128, 1), nn.ReLU(),
            nn.MaxPool2d(3, 2, ceil_mode=True),
            nn.Conv2d(128, 64, 5, padding=2), nn.Conv2d(64, 128, 1), nn.ReLU(),
            nn.MaxPool2d(3, 2, ceil_mode=True),
        )  # fmt: skip
        self.dense = nn.Sequential(
            nn.Flatten(), nn.Linear(128 * 36, 1024), nn.ReLU(), nn.Dropout(0.5)
        )
        self.conv = nn.Sequential(
            nn.Conv2d(128, 64, 3, padding=1), nn.ReLU(),
            nn.Conv2d(64, 128, 1), nn.ReLU(), nn.Flatten(),
        )  # fmt: skip
        self.head = nn.Linear(1024 + 128 * 36, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = self.trunk(images)
        return self.head(torch.cat([self.dense(features), self.conv(features)], 1))


def mnist_best() -> nn.Module:
    def unit(inputs: int, outputs: int, kernel: int = 3, padding: int = 0) -> nn.Module:
        conv = nn.Conv2d(inputs, outputs, kernel, padding=padding, bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))

    return nn.Sequential(
        unit(1, 64, 5), nn.MaxPool2d(2),
        unit(64, 128, padding=1), unit(128, 128), nn.MaxPool2d(2),
        unit(128, 256, padding=1), unit(256, 256),
        nn.Dropout(0.25), nn.Flatten(), nn.Linear(256 * 9, 10),
    )  # fmt: skip


def speedrun() -> nn.Module:
    stem = nn.Conv2d(3, 24, 2).requires_grad_(False)
    layers: list[nn.Module] = [stem, nn.GELU()]
    for inputs, outputs in (24, 64), (64, 256), (256, 256):
        layers += [
            nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.MaxPool2d(2),
            nn.BatchNorm2d(outputs), nn.GELU(),
            nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
            nn.BatchNorm2d(outputs), nn.GELU(),
        ]  # fmt: skip
    return nn.Sequential(*layers, nn.MaxPool2d(3), nn.Flatten(), nn.Linear(256, 10, bias=False))


class Residual(nn.Module):
    """Convolutions as (channels, kernel, stride), each with its batch norm, and a shortcut."""

    def __init__(self, channels: int, path: list[tuple[int, int, int]]) -> None:
        super().__init__()
        self.depth, inputs, stride = len(path), channels, max(step for *_, step in path)
        for number, (outputs, kernel, step) in enumerate(path, 1):
            self.add_module(
                f"conv{number}", nn.Conv2d(inputs, outputs, kernel, step, kernel // 2, bias=False)
            )
            self.add_module(f"bn{number}", nn.BatchNorm2d(outputs))
            inputs = outputs
        projection = nn.Conv2d(channels, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = (
            nn.Sequential(*projection) if (channels, stride) != (outputs, 1) else nn.Identity()
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = x
        for number in range(1, self.depth + 1):
            y = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(y))
            if number == self.depth:
                y += self.downsample(x)
            y = y.relu_()
        return y


def resnet(depth: int) -> nn.Sequential:
    """The usual architecture, under the names that timm's weights have."""
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False),
        bn1=nn.BatchNorm2d(64),
        relu=nn.ReLU(inplace=True),
        maxpool=nn.MaxPool2d(3, 2, 1),
    )
    channels = 64
    for stage, repeats in enumerate((2, 2, 2, 2) if depth == 18 else (3, 4, 6, 3)):
        width, blocks = 64 << stage, []
        for index in range(repeats):
            middle = width, 3, 2 if stage and not index else 1
            path = (
                [(width, 1, 1), middle, (4 * width, 1, 1)]
                if depth == 50
                else [middle, (width, 3, 1)]
            )
            blocks.append(Residual(channels, path))
            channels = path[-1][0]
        layers[f"layer{stage + 1}"] = nn.Sequential(*blocks)
    layers.update(
        avgpool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(channels, 1000)
    )
    return nn.Sequential(layers)


BY_RECIPE: dict[str, Callable[[], nn.Module]] = {
    "mnist": mnist,
    "mnist-best": mnist_best,
    "cifar10": BranchedNin,
    "cifar10-fast": speedrun,
    "resnet18": partial(resnet, 18),
    "resnet34": partial(resnet, 34),
    "resnet50": partial(resnet, 50),
    "convnext_tiny": torch_backbones.convnext_tiny,
    "dinov2_base": partial(torch_backbones.Dinov2, 768),
    "dinov2_small": partial(torch_backbones.Dinov2, 384),
    "efficientnet_b0": torch_backbones.efficientnet_b0,
    "mobilenetv3_large": torch_backbones.mobilenetv3_large,
    "mobilenetv3_small": torch_backbones.mobilenetv3_small,
}
