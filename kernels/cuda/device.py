"""The plain data that crosses between the back end and its driver."""

from dataclasses import dataclass, field

from cudacnn.kernels.cuda.launch import Target, Tier


@dataclass(frozen=True)
class Card:
    name: str
    capability: int
    multiprocessors: int
    shared_bytes: int  # the most that one block can have
    clock_hertz: float
    bytes_per_second: float

    def target(self, tier: Tier) -> Target:
        return Target(self.capability, self.multiprocessors, self.shared_bytes, tier)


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
