"""Estimates the time of a launch and of a step from their work, in microseconds.

A launch keeps memory and the SMs busy for times that follow from its work, and the two overlap,
though never fully. Launches on different streams share the same memory and SMs, so their busy
times add up. The streams hide only the latency of launches that are not in the longest chain.
"""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec import Struct

from benchmarks.counts.floors import cycles_per_us, floors_of
from benchmarks.counts.profiles import Profile, Record
from benchmarks.counts.work import work_of
from cudacnn.kernels.cuda.runtime.device import Card

FITTED = Path(__file__).with_name("constants.json")


class Constants(Struct, frozen=True):
    """The defaults are round guesses, from which `benchmarks.counts.fit` starts."""

    # The share of each peak rate that a kernel reaches while nothing else holds it back.
    memory: float = 0.9
    streaming_memory: float = 0.9  # in place of `memory`, for element-wise and wgmma kernels
    l2: float = 1.0
    wgmma: float = 0.8
    mma_sync: float = 0.8
    issue: float = 0.6  # of the schedulers' slots, and of the fp32 pipes
    cached_megabytes: float = 10.0  # of a launch's bytes, which L2 still holds; at most half
    overlap: float = 3.0  # p, in the p-norm of two times that overlap: 1 would add them up
    # An SM's cycles for an accumulator's way through the epilogue, and for one tap of one pixel.
    wgmma_epilogue_cycles: float = 0.1
    mma_sync_epilogue_cycles: float = 0.2
    gather_cycles: float = 1.0
    softmax_cycles: float = 0.2  # for one of attention's scores
    # How long dgrad's epilogue waits for its loads, divided by their time at memory's peak rate.
    epilogue_loads: float = 1.0
    reduction_level_us: float = 2.0
    # Sustained steps meet the power limit. This much of the tensor cores' time is then added.
    throttling: float = 0.1
    latency_us: float = 2.0  # of any launch
    events_us: float = 3.0  # that timing a launch between two events adds

    @classmethod
    def fitted(cls) -> "Constants":
        return cls(**json.loads(FITTED.read_text("utf-8"))["constants"])

    def overlapped(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return (a**self.overlap + b**self.overlap) ** (1 / self.overlap)


class Launches:
    """The work of some launches on a card, as arrays."""

    def __init__(self, records: Sequence[Record], card: Card) -> None:
        works = list(map(work_of, records))

        def column(name: str) -> np.ndarray:
            return np.array([getattr(work, name) for work in works])

        cycles = np.array([cycles_per_us(work, card) for work in works])
        self.memory, self.math, self.l2, self.issue = np.array(
            [floors_of(w, card) for w in works]
        ).T
        self.is_wgmma, self.is_fp32 = column("unit") == "wgmma", column("unit") == "fp32"
        self.megabyte_us = 1e12 / card.bytes_per_second
        self.loads = column("epilogue_bytes") / 1e6 * self.megabyte_us
        self.accumulators, self.gathers = (
            column("accumulators") / cycles,
            column("gathers") / cycles,
        )
        self.scores = column("softmax_scores") / cycles
        self.hides_epilogue = column("hides_epilogue").astype(bool)
        self.levels = column("reduction_levels")

    def busy(self, c: Constants) -> np.ndarray:
        """Each one's time without its latency."""
        cached = np.minimum(c.cached_megabytes * self.megabyte_us, self.memory / 2)
        streams = self.is_wgmma | (self.math == 0)
        memory = (self.memory - cached) / np.where(streams, c.streaming_memory, c.memory)
        share = np.select([self.is_wgmma, self.is_fp32], [c.wgmma, c.issue], c.mma_sync)
        main_loop = np.max([self.math / share, self.l2 / c.l2, self.issue / c.issue], 0)
        main_loop += c.gather_cycles * self.gathers + c.softmax_cycles * self.scores
        cycles = np.where(self.is_wgmma, c.wgmma_epilogue_cycles, c.mma_sync_epilogue_cycles)
        epilogue = cycles * self.accumulators + c.epilogue_loads * self.loads
        hidden = c.overlapped(main_loop, epilogue)
        computing = np.where(self.hides_epilogue & self.is_wgmma, hidden, main_loop + epilogue)
        return c.overlapped(memory, computing) + c.reduction_level_us * self.levels

    def alone(self, c: Constants) -> np.ndarray:
        """Each one's time on an otherwise idle GPU."""
        return self.busy(c) + c.latency_us

    def in_a_graph(self, c: Constants, longest_chain: int) -> float:
        throttled = c.throttling * self.math * ~self.is_fp32
        return float((self.busy(c) + throttled).sum()) + c.latency_us * longest_chain


def step_ms(step: Profile, card: Card, constants: Constants) -> float:
    return Launches(step.launches, card).in_a_graph(constants, step.longest_chain) / 1e3
