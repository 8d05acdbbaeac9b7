"""Launches attention and its gradient. The wgmma tier runs the mma tier's kernels."""

import numpy as np

from cudacnn.kernels.cuda.launch import Argument, Call, Defines, GpuTarget, Launch, calls
from cudacnn.kernels.ops import Attention, AttentionGradient
from cudacnn.kernels.ops.attention import AttentionPass
from cudacnn.kernels.tensor import ceil_div

# Warps in a block and tokens in a streamed tile, the best first. Tiles are small because sequences
# are short, and a ViT's few extra tokens always start one more tile.
TILES = (4, 32), (4, 16), (1, 16)
ENOUGH_WARPS = 12  # on an SM; the gradient's registers allow no more


@calls.register
def _attention(op: Attention, target: GpuTarget) -> list[Call]:
    return [_launch("forward", op, (op.qkv, op.y, op.logsumexp), target, owned=1, products=2)]


@calls.register
def _attention_gradient(op: AttentionGradient, target: GpuTarget) -> list[Call]:
    deltas = op.logsumexp.like(f"{op.dy.name}.deltas")
    for_queries = op.qkv, op.y, op.logsumexp, op.dy, op.d_qkv, deltas
    for_keys = op.qkv, op.logsumexp, deltas, op.dy, op.d_qkv
    return [
        _launch("query_gradient", op, for_queries, target, owned=2, products=3),
        _launch("key_value_gradient", op, for_keys, target, owned=2, products=4),
    ]


def _launch(
    name: str,
    op: AttentionPass,
    tensors: tuple[Argument, ...],
    target: GpuTarget,
    owned: int,
    products: int,
) -> Launch:
    """Shared memory holds the block's tokens of `owned` tensors, and two stages of two others."""
    row_bytes = ceil_div(op.head_size, 16) * 16 * target.itemsize(op.qkv) + 16
    sizes = {(warps, tile): (16 * warps * owned + 4 * tile) * row_bytes for warps, tile in TILES}
    warps, tile = max(
        TILES, key=lambda t: min(target.shared_bytes // sizes[t] * t[0], ENOUGH_WARPS)
    )
    shared_bytes, own = sizes[warps, tile], 16
    # Twice the tokens for a warp halve the reads of the tiles. On an H100, that speeds a gradient.
    if owned == 2 and op.head_size <= 64 and target.tier == "wgmma":
        warps, own = warps // 2, 32
    defines: Defines = {
        "WORKING_TYPE": target.type_name(op.qkv),
        "HEAD_SIZE": op.head_size,
        "WARPS": warps,
        "WARP_TOKENS": own,
        "TILE_TOKENS": tile,
        "TURING": target.is_turing,
    }
    return Launch(
        f"attention/{name}.cu",
        "attention" if name == "forward" else f"attention_{name}",
        defines,
        (
            ceil_div(op.queries if name == "forward" else op.tokens, own * warps),
            op.heads,
            op.y.shape[0],
        ),
        (32 * warps,),
        (*tensors, np.int32(op.tokens), np.int32(op.queries), np.float32(op.scale)),
        shared_bytes,
        products * op.product_flops,
    )
