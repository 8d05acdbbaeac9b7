"""Data-sheet figures of real cards, and a back end for each that needs no hardware."""

from collections.abc import Callable

import numpy as np

from cudacnn.config import Config
from cudacnn.kernels.cuda import choose_tier
from cudacnn.kernels.cuda.runtime.backend import CudaBackend
from cudacnn.kernels.cuda.runtime.device import Card, Span

CARDS = {
    "t4": Card("Tesla T4", 75, 40, 64 << 10, 1.59e9, 0.32e12),
    "3060": Card("GeForce RTX 3060", 86, 28, 99 << 10, 1.78e9, 0.36e12),
    "4090": Card("GeForce RTX 4090", 89, 128, 99 << 10, 2.52e9, 1.008e12),
    "h100": Card("H100", 90, 132, 227 << 10, 1.83e9, 3.35e12),
    "b200": Card("B200", 100, 148, 227 << 10, 1.86e9, 8e12),
    "5090": Card("GeForce RTX 5090", 120, 170, 99 << 10, 2.41e9, 1.792e12),
}


class IdleDriver:
    """A driver whose GPU runs nothing and is always finished. Every read gives zeros."""

    index, cuda_major = 0, 13

    def __init__(self, card: Card) -> None:
        self.card = card

    def __getattr__(self, name: str) -> Callable[..., bool]:
        return lambda *arguments: True

    def free_bytes(self) -> int:
        return 80 << 30

    def allocate(self, size: int) -> Span:
        return Span(256, size, None)

    def pinned(self, size: int) -> np.ndarray:
        return np.zeros(size, np.uint8)

    def capture(self, *arguments: object) -> Callable[[], None]:
        return lambda: None

    graph = capture


def idle_backend(card: Card, config: Config) -> CudaBackend:
    """A back end that runs nothing, in the tier that the config would get on that card."""
    tier = choose_tier(card.capability, config.train.precision, config.train.hopper)
    return CudaBackend(IdleDriver(card), tier)
