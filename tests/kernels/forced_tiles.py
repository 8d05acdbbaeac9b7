"""Makes the convolution launchers choose a given tile, however small the layer."""

from dataclasses import replace
from unittest import mock

from cudacnn.kernels.cuda.conv.sm90.halo import HaloTile
from cudacnn.kernels.cuda.conv.sm90.im2col import WgmmaTile
from cudacnn.kernels.cuda.gemm import tiles
from cudacnn.kernels.cuda.gemm.tiles import SplitK


def forced_tile(tile):
    """Forces the choice of a tile, and so of the kernel."""

    def choose(options, _):
        gemm = next(gemm for gemm, offered in options if type(offered) is type(tile))
        if getattr(tile, "stationary_bytes", 0):
            return gemm, replace(tile, stationary_bytes=2 * gemm.k * tile.n)
        return gemm, tile

    return mock.patch.object(tiles, "choose", choose)


def forced_halo_tile(index):
    """Forces the choice of one of the halo tiles."""

    def choose(options, _):
        halos = [option for option in options if isinstance(option[1], HaloTile)]
        return halos[index]

    return mock.patch.object(tiles, "choose", choose)


def wgmma_tile(m, n, consumers, splits=1, weight_stationary=False):
    return WgmmaTile(m, n, 4 * consumers, 1, 64, 3, 1, SplitK(splits), int(weight_stationary))
