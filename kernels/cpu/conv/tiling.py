"""Chooses between the plain matrix product and Winograd's inner product, and their tiles."""

from typing import NamedTuple

from cudacnn.kernels.cpu.conv import gemm, inner_product
from cudacnn.kernels.cpu.conv.gemm import Gemm, Matrix
from cudacnn.kernels.cpu.jit.kernel import Launch
from cudacnn.kernels.cpu.jit.pointers import Pointer
from cudacnn.kernels.cpu.jit.target import CpuTarget
from cudacnn.kernels.cpu.jit.values import Int, Value
from cudacnn.kernels.tensor import Tensor


class Tiling(NamedTuple):
    """A kernel's compile-time constant. The inner product's operands are `balanced`."""

    height: int
    width: int
    balanced: bool = False

    @classmethod
    def of(cls, rows: int, planned: int, k_size: int, columns: int, target: CpuTarget) -> "Tiling":
        """The choice of algorithm changes the rounding, so it depends only on `planned` rows."""
        if inner_product.pays(planned, k_size, columns, target):
            return cls(inner_product.HEIGHT, inner_product.WIDTH, balanced=True)
        return cls(*gemm.tile_shape(rows, columns, target))

    @property
    def spare(self) -> int:
        """The rows that follow each panel."""
        return inner_product.SPARE if self.balanced else 0

    def balancing(self, packed: Tensor, k_size: int) -> list[Launch]:
        return [inner_product.balancing(packed, k_size)] if self.balanced else []

    def gemm(
        self, a: Matrix, b: Pointer, c: Pointer, rows: Int, k_size: Int, adds: Value | bool = False
    ) -> Gemm:
        kind = inner_product.Gemm if self.balanced else Gemm
        return kind(a, b, c, rows, k_size, self.width, adds, self.height)
