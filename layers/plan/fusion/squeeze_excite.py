"""Finds maps that are pooled whole and multiplied by a gate, and gives them their own operations.

Whatever computes the gate from the pooled map is left alone. Where the map is an activated batch
norm, a training step then passes over tensors of its size 8 times, where it would take 16:

    forward    Squeeze reads x; Excite reads x and writes y
    backward   GateGradient reads x and dy; SqueezeExciteGradient reads both and writes dx
"""

from msgspec import Struct
from msgspec.structs import replace

from cudacnn.kernels import ops
from cudacnn.kernels.tensor import Real, Tensor
from cudacnn.layers.plan.fusion.pairs import (
    Dataflow,
    Replacements,
    fuse_pairs,
    pointwise_of,
    rewritten,
    stages,
)


class Block(Struct, frozen=True):
    """The unfused operations of one block. A gradient is None if nothing needs it."""

    pool: ops.Pointwise
    product: ops.Broadcast
    gate_gradient: ops.Reduce | None = None
    unpool: ops.PointwiseGradient | None = None
    map_gradient: ops.Broadcast | None = None  # it adds the pooling's term to the product's


def fuse_squeeze_excite(program: ops.Program, recomputes: bool = True) -> list[ops.Op]:
    """Fuses each block. Without `recomputes` its map is still stored, which suits a CPU."""
    flow = Dataflow(program)
    replacements: Replacements = {}
    for op in program:
        if isinstance(op, ops.Broadcast) and (block := _block_of(op, flow)):
            chain = _recomputable_chain(block, flow) if recomputes else (None, None)
            replacements |= _fused(block, *chain)
    if not replacements:
        return list(program)
    return fuse_pairs(rewritten(program, replacements), _residual)


def _block_of(product: ops.Broadcast, flow: Dataflow) -> Block | None:
    """The block of a product, if that is by a gate, and a global pooling also reads its map."""
    maps, gate = product.factor, product.x
    if not (maps and product.scale == 1 and maps.shape[0] <= ops.MAX_GATED_IMAGES):
        return None
    readers = flow.readers[maps]
    pools = [op for op in readers if isinstance(op, ops.Pointwise) and op.global_pooling]
    if len(pools) != 1 or pools[0].y.shape != gate.shape:
        return None
    gate_gradients = [op for op in readers if isinstance(op, ops.Reduce) and op.factor is maps]
    map_gradients = [
        op for op in flow.readers[gate] if isinstance(op, ops.Broadcast) and op is not product
    ]
    match gate_gradients, map_gradients:
        case [], []:
            return Block(pools[0], product)
        case [ops.Reduce(scale=1) as reduction], [] if reduction.y.shape == gate.shape:
            return Block(pools[0], product, reduction)
        case [ops.Reduce(scale=1) as reduction], [ops.Broadcast(addend=Tensor() as term) as total]:
            unpool = flow.writers.get(term)
            if (
                reduction.y.shape == gate.shape
                and (total.x, total.factor, total.scale) == (gate, reduction.x, 1)
                and isinstance(unpool, ops.PointwiseGradient)
                and unpool.global_pooling == pools[0].pooling
                and flow.readers[term] == [total]
            ):
                return Block(pools[0], product, reduction, unpool, total)
    return None


def _fused(
    block: Block, chain: ops.Pointwise | None, chain_gradient: ops.PointwiseGradient | None
) -> Replacements:
    """Any `chain` that writes the map, and its gradient, become part of the new operations."""
    pool, product = block.pool, block.product
    assert pool.pooling
    weight = pool.pooling.tap_weight
    fused: Replacements = {op: [] for op in (chain, chain_gradient, block.unpool) if op}
    source = ops.Activated(pool.x)
    if chain:
        source = ops.Activated(chain.x, chain.scale, chain.shift, chain.function)
    fused[pool] = [ops.Squeeze(source, pool.y, weight)]
    fused[product] = [ops.Excite(source, product.x, product.y, product.addend)]
    if not block.gate_gradient:
        return fused

    dy, image_sums = block.gate_gradient.x, None
    if block.map_gradient and block.unpool:
        gradient = ops.SqueezeExciteGradient(
            source, dy, product.x, block.unpool.dy, weight, block.map_gradient.y
        )
        after: list[ops.Op] = []
        if last := chain_gradient:
            if last.d_shift or last.d_scale or last.batch_norm:
                shape = dy.shape[0], 4, dy.channels
                image_sums = Tensor(f"{dy.name}:sums", shape, Real.FULL)
            gradient = replace(
                gradient,
                dx=last.dx,
                image_sums=image_sums,
                scaling=last.scaling,
                d_shift=last.d_shift,
            )
            after = last.unfused()[1:]
        fused[block.map_gradient] = [gradient, *after]
    fused[block.gate_gradient] = [ops.GateGradient(source, dy, block.gate_gradient.y, image_sums)]
    return fused


def _recomputable_chain(
    block: Block, flow: Dataflow
) -> tuple[ops.Pointwise | None, ops.PointwiseGradient | None]:
    """The pass that writes the block's map, and its gradient, if nothing else needs that map."""
    maps = block.pool.x
    chain, gradient = flow.writers.get(maps), None
    if not (isinstance(chain, ops.Pointwise) and chain.writes() == [maps] and not chain.consumer):
        return None, None
    # A shift alone passes its gradient on as it is, so no operation would be the chain's own.
    if stages(chain).keys() - {"scale", "shift", "function"} or list(stages(chain)) == ["shift"]:
        return None, None
    if block.map_gradient:
        reader, *others = flow.readers[block.map_gradient.y]
        if others or not isinstance(reader, ops.PointwiseGradient):
            return None, None
        gradient = reader
    own = block.pool, block.product, block.gate_gradient, gradient
    is_private = not maps.persistent and maps is not block.product.addend
    if is_private and all(op in own for op in flow.readers[maps]):
        return chain, gradient
    return None, None


def _residual(excite: ops.Op, after: ops.Op, link: Tensor) -> list[ops.Op]:
    """An SE-ResNet's sum and activation, which follow the product."""
    second = pointwise_of(after, link)
    if (
        isinstance(excite, ops.Excite)
        and second
        and not (second.statistics or second.consumer)
        and stages(second).keys() <= ({"function"} if excite.addend else {"addend", "function"})
        and excite.source.function == excite.function == ops.IDENTITY
    ):
        addend = excite.addend or second.addend
        return [
            replace(excite, y=second.y, addend=addend, function=second.function, mask=second.mask)
        ]
    return []
