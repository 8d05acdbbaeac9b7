"""Finds maps that are pooled whole and multiplied by a gate, and gives them their own operations.

Whatever computes the gate from the pooled map is left alone. Where the map is an activated batch
norm, a training step then passes over tensors of its size 8 times, where it would take 16:

    forward    Squeeze reads x; Excite reads x and writes y
    backward   GateGradient reads x and dy; SqueezeExciteGradient reads both and writes dx
"""

from collections import defaultdict
from dataclasses import dataclass, replace

from cudacnn.kernels import ops
from cudacnn.kernels.tensor import Real, Tensor
from cudacnn.layers.plan.fusion.pairs import fuse_pairs, pointwise_of, stages

Replacements = dict[ops.Op, list[ops.Op]]


class Dataflow:
    """The operation that writes each tensor, and those that read it."""

    def __init__(self, program: ops.Program) -> None:
        self.writers = {tensor: op for op in program for tensor in op.writes()}
        self.readers: dict[Tensor, list[ops.Op]] = defaultdict(list)
        for op in program:
            for tensor in op.reads():
                self.readers[tensor].append(op)


@dataclass(frozen=True)
class Block:
    """The unfused operations of one block. A gradient is None if nothing needs it."""

    pool: ops.Pointwise
    product: ops.Broadcast
    gate_gradient: ops.Reduce | None
    unpool: ops.PointwiseGradient | None
    map_gradient: ops.Broadcast | None  # it adds the pooling's term to the product's


def fuse_squeeze_excite(program: ops.Program) -> list[ops.Op]:
    flow = Dataflow(program)
    replacements: Replacements = {}
    for op in program:
        if isinstance(op, ops.Broadcast) and (block := _block_of(op, flow)):
            replacements |= _fused(block, flow)
    if not replacements:
        return list(program)
    return fuse_pairs([new for op in program for new in replacements.get(op, [op])], _residual)


def _block_of(product: ops.Broadcast, flow: Dataflow) -> Block | None:
    """None unless the product is by a gate, and one global pooling also reads its map."""
    maps, gate = product.factor, product.x
    if not (maps and product.scale == 1 and maps.shape[0] <= ops.MAX_GATED_IMAGES):
        return None
    pools = [op for op in flow.readers[maps] if _pools_whole(op, maps)]
    if len(pools) != 1 or not isinstance(pools[0], ops.Pointwise) or gate.shape != pools[0].y.shape:
        return None
    reductions = [
        op for op in flow.readers[maps] if isinstance(op, ops.Reduce) and op.factor is maps
    ]
    gradients = [
        op
        for op in flow.readers[gate]
        if isinstance(op, ops.Broadcast) and op is not product and op.x is gate
    ]
    if len(reductions) > 1 or len(gradients) > len(reductions):
        return None
    if not reductions:
        return Block(pools[0], product, None, None, None)
    if reductions[0].y.shape != gate.shape or reductions[0].scale != 1:
        return None
    if not gradients:
        return Block(pools[0], product, reductions[0], None, None)
    (gradient,), term = gradients, gradients[0].addend
    unpool = flow.writers.get(term) if term and flow.readers[term] == gradients else None
    if (
        gradient.factor is reductions[0].x
        and isinstance(unpool, ops.PointwiseGradient)
        and _only_unpools(unpool, pools[0])
    ):
        return Block(pools[0], product, reductions[0], unpool, gradient)
    return None


def _pools_whole(op: ops.Op, maps: Tensor) -> bool:
    """Whether `op` sums or averages each channel of `maps`, and does nothing else."""
    if not (isinstance(op, ops.Pointwise) and op.pooling and op.x is maps and _is_alone(op)):
        return False
    return list(stages(op)) == ["pooling"] and op.sums_whole_images


def _only_unpools(op: ops.PointwiseGradient, pool: ops.Pointwise) -> bool:
    others = op.scaling, op.d_addend, op.d_shift, op.consumer
    is_its_own = op.unpooling is not None and op.unpooling.pooling is pool.pooling
    return is_its_own and op.activation == ops.NO_ACTIVATION and not any(others)


def _is_alone(op: ops.Pointwise) -> bool:
    """Whether it writes nothing but its y."""
    return op.writes() == [op.y]


def _fused(block: Block, flow: Dataflow) -> Replacements:
    pool, product = block.pool, block.product
    assert pool.pooling
    weight = pool.pooling.tap_weight
    chain, chain_gradient = _recomputable_chain(block, flow)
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
    if not (isinstance(chain, ops.Pointwise) and _is_alone(chain) and not chain.consumer):
        return None, None
    # A shift alone passes its gradient on as it is, so no operation would be the chain's own.
    if stages(chain).keys() - {"scale", "shift", "function"} or list(stages(chain)) == ["shift"]:
        return None, None
    if block.map_gradient:
        gradient, *others = flow.readers[block.map_gradient.y]
        if others or not isinstance(gradient, ops.PointwiseGradient):
            return None, None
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
