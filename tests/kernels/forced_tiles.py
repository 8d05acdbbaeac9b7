"""Makes the convolution launchers choose a given tile, however small the layer."""

import contextlib
from unittest import mock

from msgspec.structs import replace

from cudacnn.kernels.cuda.conv.sm90.im2col import FPROP_TILES, WgmmaTile
from cudacnn.kernels.cuda.conv.sm90.wgrad_tiles import WGRAD_SHAPES, WgradTile
from cudacnn.kernels.cuda.gemm import tiles
from cudacnn.kernels.cuda.gemm.tiles import SplitK


def forced_tile(tile):
    """Forces the choice of a tile, and so of the kernel. A wgmma pass gets one that it has."""

    def choose(options, _):
        own = tile
        if isinstance(tile, WgmmaTile) and options[0][0].epilogue:
            same = (each for each in FPROP_TILES if (each.m, each.n) == (tile.m, tile.n))
            own = replace(next(same, FPROP_TILES[0]), stages=tile.stages)
        elif isinstance(tile, WgmmaTile):
            m, n = (tile.m, tile.n) if (tile.m, tile.n) in WGRAD_SHAPES else WGRAD_SHAPES[-1]
            own = WgradTile(m, n, m // 16, 1, tile.k, tile.stages, split_k=tile.split_k)
        return next(gemm for gemm, offered in options if type(offered) is type(own)), own

    return mock.patch.object(tiles, "choose", choose)


def forced_on_hopper(tier, tile):
    """A small layer would get the mma tier's kernels in the wgmma tier too."""
    return forced_tile(tile) if tier == "wgmma" else contextlib.nullcontext()


def forced_method(method, index=0, **changes):
    """Forces the choice of one of the tiles that fit a layer, among those of one kind of kernel."""

    def choose(options, _):
        own = [option for option in options if getattr(option[1], "method", "") == method]
        gemm, tile = own[index % len(own)]
        return gemm, replace(tile, **changes)

    return mock.patch.object(tiles, "choose", choose)


def wgmma_tile(m, n, consumers, splits=1, ping_pong=False):
    return replace(WgmmaTile.of(m, n, consumers, ping_pong), stages=3, split_k=SplitK(splits))


PING_PONG = wgmma_tile(128, 64, 2, ping_pong=True)
