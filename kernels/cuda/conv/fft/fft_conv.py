"""Launches convolution by FFT: transforms, a complex GEMM for each frequency, and an inverse."""

import math
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from cudacnn.kernels.cuda.common.packs import PACK, axis_defines, element_types, flat_launch
from cudacnn.kernels.cuda.launch import Call, Defines, Fft, GpuTarget, calls, stored_shape
from cudacnn.kernels.ops import FftConv, FftConvGradient, Triple, Window, spectrum_shape
from cudacnn.kernels.tensor import Real, Tensor, ceil_div

ORIGIN, UNIT = (0, 0, 0), (1, 1, 1)
TILE = 4  # the side of the tile that one thread of complex_gemm.cu computes


class Planes(Struct, frozen=True):
    """Where a tensor's values lie in the planes that are transformed; see planes.cu.

    There is a plane for each channel of each image, or for each filter. On each axis of the
    transform's `grid`, value i lies at start + i * stride.
    """

    tensor: Tensor
    grid: Triple
    start: Triple
    stride: Triple
    filter_size: Triple | None = None

    @classmethod
    def filters(cls, weights: Tensor, grid: Triple, window: Window) -> "Planes":
        return cls(weights, grid, ORIGIN, window.dilation, window.size)

    @property
    def outer(self) -> int:
        return self.tensor.shape[2 if self.filter_size else 0]

    def new_spectrum(self) -> Tensor:
        shape = spectrum_shape(self.outer * self.tensor.channels, self.grid)
        return Tensor(f"{self.tensor.name}.spectrum", shape, np.dtype(np.complex64), padded=())

    def transform(
        self, spectrum: Tensor, target: GpuTarget, *, inverse: bool = False
    ) -> list[Call]:
        shape = (self.outer * self.tensor.channels, *self.grid)
        planes = Tensor(f"{self.tensor.name}.planes", shape, Real.FULL, padded=())
        stored, counts = stored_shape(self.tensor), self.filter_size or self.tensor.shape[1:4]
        if self.filter_size:
            padded_outer, outer_stride, point_stride = stored[2], stored[3], stored[2] * stored[3]
        else:
            padded_outer, outer_stride, point_stride = stored[0], math.prod(stored[1:]), stored[4]
        defines: Defines = {
            **element_types(target, tensor=self.tensor),
            **axis_defines(self.grid, counts, self.start, self.stride),
            "OUTER": self.outer,
            "PADDED_OUTER": padded_outer,
            "CHANNELS": self.tensor.channels,
            "OUTER_STRIDE": outer_stride,
            "POINT_STRIDE": point_stride,
        }
        kernel, points = ("from_planes", counts) if inverse else ("to_planes", self.grid)
        threads = padded_outer * math.prod(points) * stored[-1] // PACK
        transpose = flat_launch("conv/fft/planes.cu", kernel, defines, threads, self.tensor, planes)
        fft = Fft(planes, spectrum, inverse)
        return [fft, transpose] if inverse else [transpose, fft]


class Matrix(NamedTuple):
    """A spectrum as a matrix, each element of which is a plane."""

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
    x = Planes(op.x, op.grid, op.window.padding, UNIT)
    weights = Planes.filters(op.weights, op.grid, op.window)
    y = Planes(op.y, op.grid, ORIGIN, op.window.stride)
    operands = Matrix.of(op.x_spectrum, x.outer), Matrix.of(op.weight_spectrum, weights.outer)
    return [
        *x.transform(op.x_spectrum, target),
        *weights.transform(op.weight_spectrum, target),
        *_multiply_into(y, *operands, target, conjugate=True),
    ]


@calls.register
def _fft_conv_gradient(op: FftConvGradient, target: GpuTarget) -> list[Call]:
    dy_planes = Planes(op.dy, op.grid, ORIGIN, op.window.stride)
    dy = Matrix.of(dy_planes.new_spectrum(), dy_planes.outer)
    x = Matrix.of(op.x_spectrum, dy_planes.outer)
    weights = Matrix.of(op.weight_spectrum, x.shape[1])
    launches = dy_planes.transform(dy.spectrum, target)
    if op.dx:
        dx = Planes(op.dx, op.grid, op.window.padding, UNIT)
        launches += _multiply_into(dx, dy, weights.transposed(), target, conjugate=False)
    if op.d_weights:
        d_weights = Planes.filters(op.d_weights, op.grid, op.window)
        launches += _multiply_into(d_weights, x.transposed(), dy, target, conjugate=True)
    return launches


def _multiply_into(
    result: Planes, a: Matrix, b: Matrix, target: GpuTarget, *, conjugate: bool
) -> list[Call]:
    (m, k), n, c = a.shape, b.shape[1], result.new_spectrum()
    frequencies = math.prod(c.shape[1:])
    defines = {
        "GEMM_M": m,
        "GEMM_K": k,
        "GEMM_N": n,
        "FREQUENCIES": frequencies,
        "A_STRIDE_M": a.strides[0],
        "A_STRIDE_K": a.strides[1],
        "B_STRIDE_K": b.strides[0],
        "B_STRIDE_N": b.strides[1],
        "CONJUGATE": int(conjugate),
        "TILE": TILE,
    }
    threads = frequencies * ceil_div(m, TILE) * ceil_div(n, TILE)
    spectra = (a.spectrum, b.spectrum, c)
    launch = flat_launch("conv/fft/complex_gemm.cu", "complex_gemm", defines, threads, *spectra)
    counted = replace(launch, flops=8 * c.size * k)
    return [counted, *result.transform(c, target, inverse=True)]
