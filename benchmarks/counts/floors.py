"""The time for which a launch's work would keep each part of a card busy at its peak rate."""

from typing import NamedTuple

from benchmarks.counts.work import Work
from cudacnn.kernels.cuda.runtime.device import Card
from cudacnn.kernels.tensor import ceil_div

MMA_SYNC_SHARE = {90: 0.63}  # of the tensor cores' peak that mma.sync can reach, by capability
L2_BYTES_PER_CYCLE = {75: 20, 86: 13, 89: 13, 90: 40, 100: 40, 120: 13}  # for each SM; assumed
SCHEDULERS = 4  # in an SM


class Floors(NamedTuple):
    """The least time that each part of the card needs, in microseconds."""

    memory: float
    math: float
    L2: float
    issue: float


def busy_multiprocessors(work: Work, card: Card) -> float:
    """How many SMs have a tile, on average over the waves."""
    return work.tiles / ceil_div(work.tiles, card.multiprocessors)


def cycles_per_us(work: Work, card: Card) -> float:
    """The cycles of all the busy SMs together."""
    return busy_multiprocessors(work, card) * card.clock_hertz / 1e6


def floors_of(work: Work, card: Card) -> Floors:
    peak = card.ceilings("plain" if work.unit == "fp32" else "mma").flops_per_second
    peak *= MMA_SYNC_SHARE.get(card.capability, 1) if work.unit == "mma.sync" else 1
    cycles = cycles_per_us(work, card)
    return Floors(
        1e6 * work.bytes / card.bytes_per_second,
        1e6 * work.flops / peak * card.multiprocessors / busy_multiprocessors(work, card),
        work.copied_bytes / (L2_BYTES_PER_CYCLE[card.capability] * cycles),
        work.instructions / (SCHEDULERS * cycles),
    )
