"""The plain data that crosses between the back end and its driver."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from cudacnn.kernels.backend import Ceilings
from cudacnn.kernels.cuda.launch import GpuTarget, Tier

Enqueue = Callable[[Any], object]  # queues one call on a stream

# FLOPs a multiprocessor and cycle, by capability, from NVIDIA's descriptions of each architecture.
FP32_FLOPS, OTHER_FP32_FLOPS = {75: 128, 80: 128}, 256
BF16_FLOPS, OTHER_BF16_FLOPS = {80: 2048, 90: 4096, 100: 8192, 103: 8192}, 1024


@dataclass(frozen=True)
class Card:
    name: str
    capability: int
    multiprocessors: int
    shared_bytes: int  # the most that one block can have
    clock_hertz: float
    bytes_per_second: float

    def target(self, tier: Tier) -> GpuTarget:
        return GpuTarget(self.capability, self.multiprocessors, self.shared_bytes, tier)

    def ceilings(self, tier: Tier) -> Ceilings:
        """Peaks on paper, at the top clock. GeForce tensor cores sum in fp32 at half rate."""
        if tier == "plain":
            flops = FP32_FLOPS.get(self.capability, OTHER_FP32_FLOPS)
        else:
            flops = BF16_FLOPS.get(self.capability, OTHER_BF16_FLOPS)
            flops //= 2 if "GeForce" in self.name else 1
        return Ceilings(self.bytes_per_second, flops * self.multiprocessors * self.clock_hertz)


@dataclass(frozen=True)
class Span:
    """Bytes on the device. They stay allocated for as long as `owner` lives."""

    address: int
    size: int
    owner: object = field(compare=False, repr=False)

    def part(self, offset: int, size: int) -> "Span":
        if not 0 <= offset <= offset + size <= self.size:
            raise IndexError(f"bytes {offset} to {offset + size} are not among {self.size}")
        return Span(self.address + offset, size, self.owner)
