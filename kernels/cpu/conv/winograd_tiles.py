"""Winograd's tiles: as they lie in a tensor, and as they lie in scratch memory once transformed."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from cudacnn.kernels.cpu.conv import gemm
from cudacnn.kernels.cpu.conv.problem import Correlation
from cudacnn.kernels.cpu.conv.winograd_transforms import TILE, transform
from cudacnn.kernels.cpu.grid import Grid
from cudacnn.kernels.cpu.jit.control import loop, vectors
from cudacnn.kernels.cpu.jit.kernel import Scratch, pointer
from cudacnn.kernels.cpu.jit.pointers import Pointer
from cudacnn.kernels.cpu.jit.target import CpuTarget
from cudacnn.kernels.cpu.jit.values import Int, Value, inside
from cudacnn.kernels.cpu.lowering import zeros
from cudacnn.kernels.tensor import ceil_div

Channels = tuple[Int, Int]  # the first, and how many


def _tile_grid(problem: Correlation) -> tuple[int, int, int]:
    depth, height, width = (axis.length for axis in problem.axes)
    return depth, ceil_div(height, TILE), ceil_div(width, TILE)


def tile_count(problem: Correlation) -> int:
    return problem.x.shape[0] * math.prod(_tile_grid(problem))


class Stack(NamedTuple):
    """One matrix for each position in a tile, with a row for each tile."""

    start: Pointer
    stride: Int
    row_stride: Int

    @classmethod
    def of(cls, matrices: int, rows: int, row_stride: int, target: CpuTarget) -> "Stack":
        stride = gemm.row_stride(rows * row_stride, target)
        return cls(pointer(Scratch(matrices * stride)), stride, row_stride)

    def matrix(self, position: Int) -> Pointer:
        return self.start + position * self.stride

    def moved(self, row: Int, column: Int = 0) -> "Stack":
        return self._replace(start=self.start + (row * self.row_stride + column))

    def tile(self, row: Int, side: int) -> Callable[[Int, Int], Pointer]:
        return lambda i, j: self.moved(row).matrix(i * side + j)


class Tiles(NamedTuple):
    """Square tiles of a tensor that start TILE apart. Pixels outside it are zeros."""

    pixels: Pointer
    grid: Grid
    channels: Int
    tiles: Grid
    offset: tuple[Int, ...]  # of the first tile
    zeros: Pointer

    @classmethod
    def of(cls, problem: Correlation) -> list["Tiles"]:
        """The tiles of the input and of the output."""
        offsets = tuple(axis.offsets[0] for axis in problem.axes), (0, 0, 0)
        tiles = Grid(*_tile_grid(problem))
        return [
            cls(pointer(x), Grid.of(x), x.channels, tiles, offset, pointer(zeros(x.channels)))
            for x, offset in zip((problem.x, problem.y), offsets, strict=True)
        ]

    def corner(self, tile: Value) -> tuple[Value, Value, Value, Value]:
        image, z, y = self.tiles.locate(tile // self.tiles.width)
        dz, dy, dx = self.offset
        return image, z + dz, y * TILE + dy, tile % self.tiles.width * TILE + dx

    def indices(self, tile: Value, skipped: int, channels: Channels) -> Iterator[Value]:
        """Loops over the vectors of TILE x TILE pixels, after `skipped` rows and columns."""
        image, z, top, left = self.corner(tile)
        for i in loop(TILE):
            start = self.grid.pixel(image, z, top + skipped + i, left + skipped) * self.channels
            for offset in vectors(channels[1]):
                for j in range(TILE):
                    yield start + j * self.channels + channels[0] + offset

    def transform(
        self,
        matrix: np.ndarray,
        tile: Value,
        plane: Int,
        channels: Channels,
        to: Stack,
        intermediate: Pointer,
    ) -> None:
        image, z, top, left = self.corner(tile)

        def pixel(i: Int, j: Int) -> Pointer:
            present = self.grid.has_line(z + plane, top + i) & inside(left + j, self.grid.width)
            start = (
                self.pixels + self.grid.pixel(image, z + plane, top + i, left + j) * self.channels
            )
            return start.or_else(present, self.zeros) + channels[0]

        for i, j, column, vector in transform(matrix, pixel, channels[1], intermediate):
            to.matrix(i * len(matrix) + j).store(column, vector)
