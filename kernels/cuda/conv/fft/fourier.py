"""Launches convolution as a product of spectra."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cudacnn.kernels.cuda.common.packs import PACK, axis_defines, element_types, flat_launch
from cudacnn.kernels.cuda.launch import Call, Defines, Fft, GpuTarget, calls, ceil_div, stored_shape
from cudacnn.kernels.ops import FftConv, FftConvGradient, Triple, Window, spectrum_shape
from cudacnn.kernels.tensor import Real, Tensor

ORIGIN, UNIT = (0, 0, 0), (1, 1, 1)
TILE = 4  # of a spectral product, in one thread's registers


@dataclass(frozen=True)
class Placed:
    """A tensor's values as a lattice in the planes of a transform: a plane for each channel of
    each image, or for each filter."""

    tensor: Tensor
    grid: Triple
    start: Triple
    step: Triple
    filter_size: Triple | None = None

    @classmethod
    def filters(cls, weights: Tensor, grid: Triple, window: Window) -> "Placed":
        return cls(weights, grid, ORIGIN, window.dilation, window.size)

    @property
    def outers(self) -> int:
        return self.tensor.shape[2 if self.filter_size else 0]

    def new_spectrum(self) -> Tensor:
        shape = spectrum_shape(self.outers * self.tensor.channels, self.grid)
        return Tensor(f"{self.tensor.name}.spectrum", shape, np.dtype(np.complex64), padded=())

    def transform(
        self, spectrum: Tensor, target: GpuTarget, *, inverse: bool = False
    ) -> list[Call]:
        shape = (self.outers * self.tensor.channels, *self.grid)
        planes = Tensor(f"{self.tensor.name}.planes", shape, Real.FULL, padded=())
        stored, counts = stored_shape(self.tensor), self.filter_size or self.tensor.shape[1:4]
        if self.filter_size:
            stored_outers, outer_stride, point_stride = stored[2], stored[3], stored[2] * stored[3]
        else:
            stored_outers, outer_stride, point_stride = stored[0], math.prod(stored[1:]), stored[4]
        defines: Defines = {
            **element_types(target, tensor=self.tensor),
            **axis_defines(self.grid, counts, self.start, self.step),
            "OUTERS": self.outers,
            "STORED_OUTERS": stored_outers,
            "CHANNELS": self.tensor.channels,
            "OUTER_STRIDE": outer_stride,
            "POINT_STRIDE": point_stride,
        }
        kernel, points = ("from_planes", counts) if inverse else ("to_planes", self.grid)
        threads = stored_outers * math.prod(points) * stored[-1] // PACK
        move = flat_launch("conv/fft/planes.cu", kernel, defines, threads, self.tensor, planes)
        fft = Fft(planes, spectrum, inverse)
        return [fft, move] if inverse else [move, fft]


class Matrix(NamedTuple):
    """A spectrum's planes, as rows x columns."""

    spectrum: Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, spectrum: Tensor, rows: int) -> "Matrix":
        columns = spectrum.shape[0] // rows
        return cls(spectrum, (rows, columns), (columns, 1))

    def transposed(self) -> "Matrix":
        return Matrix(self.spectrum, self.shape[::-1], self.strides[::-1])


@calls.register
def _fft_conv(op: FftConv, target: GpuTarget) -> list[Call]:
    x = Placed(op.x, op.grid, op.window.padding, UNIT)
    weights = Placed.filters(op.weights, op.grid, op.window)
    y = Placed(op.y, op.grid, ORIGIN, op.window.stride)
    factors = Matrix.of(op.x_spectrum, x.outers), Matrix.of(op.weight_spectrum, weights.outers)
    return [
        *x.transform(op.x_spectrum, target),
        *weights.transform(op.weight_spectrum, target),
        *_multiply_into(y, *factors, target, conjugate=True),
    ]


@calls.register
def _fft_conv_gradient(op: FftConvGradient, target: GpuTarget) -> list[Call]:
    placed = Placed(op.dy, op.grid, ORIGIN, op.window.stride)
    dy = Matrix.of(placed.new_spectrum(), placed.outers)
    x = Matrix.of(op.x_spectrum, placed.outers)
    weights = Matrix.of(op.weight_spectrum, x.shape[1])
    work = placed.transform(dy.spectrum, target)
    if op.dx:
        dx = Placed(op.dx, op.grid, op.window.padding, UNIT)
        work += _multiply_into(dx, dy, weights.transposed(), target, conjugate=False)
    if op.d_weights:
        d_weights = Placed.filters(op.d_weights, op.grid, op.window)
        work += _multiply_into(d_weights, x.transposed(), dy, target, conjugate=True)
    return work


def _multiply_into(
    result: Placed, a: Matrix, b: Matrix, target: GpuTarget, *, conjugate: bool
) -> list[Call]:
    (rows, inner), columns, product = a.shape, b.shape[1], result.new_spectrum()
    frequencies = math.prod(product.shape[1:])
    defines = {
        "ROWS": rows,
        "INNER": inner,
        "COLUMNS": columns,
        "FREQUENCIES": frequencies,
        "A_ROW_STRIDE": a.strides[0],
        "A_INNER_STRIDE": a.strides[1],
        "B_INNER_STRIDE": b.strides[0],
        "B_COLUMN_STRIDE": b.strides[1],
        "CONJUGATE": int(conjugate),
        "TILE": TILE,
    }
    threads = frequencies * ceil_div(rows, TILE) * ceil_div(columns, TILE)
    spectra = (a.spectrum, b.spectrum, product)
    launch = flat_launch("conv/fft/product.cu", "spectral_product", defines, threads, *spectra)
    counted = replace(launch, flops=8 * product.size * inner)
    return [counted, *result.transform(product, target, inverse=True)]
