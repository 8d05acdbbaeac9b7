"""Chooses between the plain matrix product, Winograd's inner product and 16-bit integers."""

from types import ModuleType
from typing import NamedTuple

import numpy as np

from cudacnn.kernels.cpu.conv import gemm, inner_product, int16
from cudacnn.kernels.cpu.conv.gemm import Filters, Gemm, Matrix, Panels, Taps
from cudacnn.kernels.cpu.conv.inner_product import LANES, WIDTH
from cudacnn.kernels.cpu.jit.control import loop
from cudacnn.kernels.cpu.jit.kernel import Launch, Scratch, kernel
from cudacnn.kernels.cpu.jit.pointers import Pointer
from cudacnn.kernels.cpu.jit.target import CpuTarget
from cudacnn.kernels.cpu.jit.values import Int, Size, Value
from cudacnn.kernels.cpu.lowering import Chunks, unravel, workspace
from cudacnn.kernels.tensor import Tensor

FEWEST_ROWS, FEWEST_STEPS = 48, 64  # that repay balancing
MOST_STEPS = 4608  # K is not divided, and a longer panel would leave the L2 cache


def balanced_method(target: CpuTarget, is_gradient: bool) -> ModuleType | None:
    """The module of a quicker product, whose rows and columns are first scaled by their norms."""
    if target.real != np.float32:
        return None
    if is_gradient and target.int16_gradients:
        return int16
    return inner_product if target.has_separate_adders else None


class Tiling(NamedTuple):
    """A kernel's compile-time constant. `balanced` is None for the plain product."""

    height: int
    width: int
    balanced: ModuleType | None = None

    @classmethod
    def of(
        cls,
        rows: int,
        planned: int,
        k_size: int,
        columns: int,
        target: CpuTarget,
        is_gradient: bool = False,
    ) -> "Tiling":
        """The choice of algorithm changes the rounding, so it depends only on `planned` rows."""
        method = balanced_method(target, is_gradient)
        is_long = FEWEST_STEPS <= k_size <= MOST_STEPS and k_size % LANES == 0
        if method and is_long and planned >= FEWEST_ROWS and columns >= method.FEWEST_COLUMNS:
            return cls(method.HEIGHT, WIDTH, method)
        return cls(*gemm.tile_shape(rows, columns, target))

    def packed_rows(self, k_size: Size) -> Size:
        return self.balanced.packed_rows(k_size) if self.balanced else k_size

    def pack(self, filters: Filters) -> tuple[Tensor, Launch]:
        """The packed weights, and the launch that packs them."""
        if not self.balanced:
            return filters.pack(self.width)
        (channels, columns), taps = filters.shape, len(filters.taps)
        panels = Chunks(columns, WIDTH)
        tasks, size = filters.groups * panels.tasks, self.packed_rows(taps * channels) * WIDTH
        packed, panel = workspace(tasks * size), Scratch(taps * channels * WIDTH)
        arguments = filters.in_kernel(), taps, panels, panel, packed, size
        return packed, _pack_balanced(tasks, *arguments, method=self.balanced)

    def gemm(
        self, a: Matrix, b: Pointer, c: Pointer, rows: Int, k_size: Int, adds: Value | bool = False
    ) -> Gemm:
        kind = (self.balanced or gemm).Gemm
        return kind(a, b, c, rows, k_size, self.width, adds, self.height)


@kernel
def _pack_balanced(
    task: Value,
    weights: Taps,
    taps: Value,
    panels: Chunks,
    panel: Pointer,
    packed: Pointer,
    size: Value,
    *,
    method: ModuleType,
) -> None:
    (group, number), k_size = unravel(task, panels), taps * weights.k_size
    for tap in loop(taps):
        rows, columns = (0, weights.k_size), panels.bounds(number)
        weights.pack(group, tap, rows, columns, Panels(panel, k_size, WIDTH))
    method.balance_panel(panel, WIDTH, k_size, packed + task * size)
