"""Lists the tiles that could run a pass as an implicit GEMM, for `tiles.choose`.

The lists are cached, since a network repeats its layers' shapes and planning delays every command.
"""

import functools

from cudacnn.kernels.cuda.conv.few_channels import tiles as few_channels
from cudacnn.kernels.cuda.conv.geometry import Geometry
from cudacnn.kernels.cuda.conv.sm90 import halo, im2col, wgrad_tiles
from cudacnn.kernels.cuda.gemm.tiles import (
    FEW_CHANNELS,
    EpilogueCost,
    GemmShape,
    Option,
    element_bytes,
    gemm_options,
)
from cudacnn.kernels.cuda.launch import GpuTarget
from cudacnn.kernels.tensor import ceil_div


@functools.cache
def fprop_dgrad_options(
    geometry: Geometry, epilogue: EpilogueCost, target: GpuTarget
) -> tuple[Option, ...]:
    window_size = geometry.taps * geometry.source_channels // geometry.gemm_groups
    gemm = GemmShape(
        geometry.pixels,
        geometry.destination_channels,
        ceil_div(window_size, geometry.phases),  # on average
        geometry.phases,
        epilogue,
        operand_bytes=_source_size(geometry) * element_bytes(target),
        narrow_taps=_narrow_taps(geometry),
    )
    options: list[Option] = []
    if im2col.supports(geometry, target):
        options += im2col.fprop_dgrad_options(geometry, gemm, target)
        options += halo.fprop_dgrad_options(geometry, gemm, target)
    if few_channels.supports(geometry, target):
        options += few_channels.fprop_options(geometry, gemm, target)
    return *gemm_options(gemm, target, options, geometry.tile_fits_group), *options


@functools.cache
def wgrad_options(
    geometry: Geometry, weight_rows: int, has_bias: bool, target: GpuTarget
) -> tuple[Option, ...]:
    gemm = wgrad_shape(geometry, weight_rows + has_bias, target)
    options: list[Option] = []
    if weight_rows and im2col.supports(geometry, target):
        options += wgrad_tiles.wgrad_options(geometry, gemm, has_bias, target)
    if weight_rows and few_channels.supports(geometry, target):
        options += few_channels.wgrad_options(geometry, gemm, target)
    return *gemm_options(gemm, target, options, geometry.tile_fits_group), *options


def wgrad_shape(geometry: Geometry, rows: int, target: GpuTarget) -> GemmShape:
    elements = _source_size(geometry) + geometry.pixels * geometry.out_channels
    return GemmShape(
        rows,
        geometry.out_channels,
        geometry.pixels,
        windows_along_k=geometry.taps > 1,
        operand_bytes=elements * element_bytes(target),
        narrow_taps=_narrow_taps(geometry),
    )


def _narrow_taps(geometry: Geometry) -> int:
    is_narrow = geometry.source_channels // geometry.gemm_groups <= FEW_CHANNELS
    return ceil_div(geometry.taps, geometry.phases) if is_narrow else 0


def _source_size(geometry: Geometry) -> int:
    """The elements that are read. A stride that is longer than the filter skips some."""
    return min(geometry.source_pixels, geometry.pixels * geometry.taps) * geometry.source_channels
