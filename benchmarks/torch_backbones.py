"""ConvNeXt-T, DINOv2, EfficientNet-B0 and MobileNetV3-Large, built as timm builds them."""

import torch
from torch import nn


class Skip(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


class Gate(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * super().forward(x.mean((2, 3), keepdim=True))


class ChannelsLast(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ChannelScale(nn.Module):
    def __init__(self, channels: int, start: float = 1e-6) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.full((channels,), start))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.gamma


def convnext_tiny() -> nn.Module:
    layers: list[nn.Module] = [nn.Conv2d(3, 96, 4, 4), ChannelsLast(nn.LayerNorm(96))]
    for width, depth in (96, 3), (192, 3), (384, 9), (768, 3):
        if width > 96:
            layers += [ChannelsLast(nn.LayerNorm(width // 2)), nn.Conv2d(width // 2, width, 2, 2)]
        for _ in range(depth):
            mlp = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
            mixing = ChannelsLast(nn.LayerNorm(width), *mlp, ChannelScale(width))
            layers.append(Skip(nn.Conv2d(width, width, 7, padding=3, groups=width), mixing))
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LayerNorm(768), nn.Linear(768, 1000)
    return nn.Sequential(*layers, *head)


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        results = nn.functional.scaled_dot_product_attention(q, k, v)
        return self.proj(results.transpose(1, 2).flatten(2))


class Dinov2(nn.Module):
    """For 224 pixels. As with timm's `img_size`, the position embedding has the patches' grid."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, 14, 14)
        self.positions = nn.Parameter(0.02 * torch.randn(1, 16 * 16, width))
        self.tokens = nn.Parameter(0.02 * torch.randn(1, 5, width))
        self.blocks = nn.Sequential()
        for _ in range(12):
            mlp = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
            for branch in [Attention(width)], mlp:
                self.blocks.append(Skip(nn.LayerNorm(width), *branch, ChannelScale(width, 0.1)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 1000)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = self.patches(images).flatten(2).mT + self.positions
        x = torch.cat([self.tokens.expand(len(x), -1, -1), x], 1)
        return self.head(self.norm(self.blocks(x))[:, 0])


def _normalized(
    inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1
) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]


def _inverted_residual(
    channels: tuple[int, int, int, int], kernel: int, stride: int, functions: list[type[nn.Module]]
) -> nn.Module:
    """Channels: inputs, expanded, squeezed (or 0) and outputs. The last two functions are SE's."""
    (inputs, width, squeezed, outputs), (activation, inner, gate) = channels, functions
    layers = [*_normalized(inputs, width), activation(inplace=True)] if width != inputs else []
    layers += [*_normalized(width, width, kernel, stride, width), activation(inplace=True)]
    if squeezed:
        layers.append(
            Gate(nn.Conv2d(width, squeezed, 1), inner(), nn.Conv2d(squeezed, width, 1), gate())
        )
    block = Skip if (inputs, stride) == (outputs, 1) else nn.Sequential
    return block(*layers, *_normalized(width, outputs))


def efficientnet_b0() -> nn.Module:
    layers, inputs = [*_normalized(3, 32, 3, 2), nn.SiLU(inplace=True)], 32
    for outputs, repeats, kernel, stride in (
        (16, 1, 3, 1), (24, 2, 3, 2), (40, 2, 5, 2), (80, 3, 3, 2),
        (112, 3, 5, 1), (192, 4, 5, 2), (320, 1, 3, 1),
    ):  # fmt: skip
        for index in range(repeats):
            channels = inputs, inputs if outputs == 16 else 6 * inputs, inputs // 4, outputs
            functions = [nn.SiLU, nn.SiLU, nn.Sigmoid]
            layers.append(_inverted_residual(channels, kernel, 1 if index else stride, functions))
            inputs = outputs
    head = nn.SiLU(inplace=True), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000)
    return nn.Sequential(*layers, *_normalized(320, 1280), *head)


def _mobilenetv3(blocks: list[tuple[int, ...]], relu_below: int, features: int) -> nn.Module:
    """Each block has its expanded, squeezed and output channels, its kernel and its stride."""
    layers, inputs = [*_normalized(3, 16, 3, 2), nn.Hardswish(inplace=True)], 16
    for width, squeezed, outputs, kernel, stride in blocks:
        functions = [nn.ReLU if outputs < relu_below else nn.Hardswish, nn.ReLU, nn.Hardsigmoid]
        layers.append(
            _inverted_residual((inputs, width, squeezed, outputs), kernel, stride, functions)
        )
        inputs = outputs
    width = 6 * inputs
    layers += [*_normalized(inputs, width), nn.Hardswish(inplace=True), nn.AdaptiveAvgPool2d(1)]
    head = nn.Conv2d(width, features, 1), nn.Hardswish(), nn.Flatten(), nn.Linear(features, 1000)
    return nn.Sequential(*layers, *head)


def mobilenetv3_large() -> nn.Module:
    return _mobilenetv3([
        (16, 0, 16, 3, 1), (64, 0, 24, 3, 2), (72, 0, 24, 3, 1),
        (72, 24, 40, 5, 2), (120, 32, 40, 5, 1), (120, 32, 40, 5, 1),
        (240, 0, 80, 3, 2), (200, 0, 80, 3, 1), (184, 0, 80, 3, 1), (184, 0, 80, 3, 1),
        (480, 120, 112, 3, 1), (672, 168, 112, 3, 1),
        (672, 168, 160, 5, 2), (960, 240, 160, 5, 1), (960, 240, 160, 5, 1),
    ], relu_below=80, features=1280)  # fmt: skip


def mobilenetv3_small() -> nn.Module:
    return _mobilenetv3([
        (16, 8, 16, 3, 2), (72, 0, 24, 3, 2), (88, 0, 24, 3, 1),
        (96, 24, 40, 5, 2), (240, 64, 40, 5, 1), (240, 64, 40, 5, 1),
        (120, 32, 48, 5, 1), (144, 40, 48, 5, 1),
        (288, 72, 96, 5, 2), (576, 144, 96, 5, 1), (576, 144, 96, 5, 1),
    ], relu_below=40, features=1024)  # fmt: skip
