"""The programs that turn a batch of stored images into logits."""

from collections.abc import Sequence

from msgspec.structs import replace

from cudacnn.kernels import ops, records
from cudacnn.kernels.tensor import Real, Tensor
from cudacnn.layers.network import DATA
from cudacnn.layers.plan.fusion import fuse
from cudacnn.layers.plan.hoisting import hoist
from cudacnn.layers.plan.lowering import operations
from cudacnn.layers.plan.state import State
from cudacnn.layers.plan.trunk import Source, Trunk, start_pass


class InferencePlan:
    """Run `prepare` whenever the weights have changed. Then write `views`, run `forward`, and read
    each head's `logits` and the `features`: the outputs of the layers that `keep` names.

    With a `trunk`, it computes only that, and the `features` are the trunk's outputs.
    """

    def __init__(
        self,
        state: State,
        source: Source,
        batch: int,
        keep: Sequence[str] = (),
        fused: bool = True,
        trunk: Trunk | None = None,
    ) -> None:
        weights = state.trained if trunk else state.tested
        net = state.network.lower(batch, weights, unfold=True)
        if trunk:
            net.primitives = [p for p in net.primitives if p.y.name in trunk.layers]
            net.heads, keep = [], trunk.outputs
        self.batch = batch
        self.views = Tensor("views", (batch, 1), records.VIEW, (), persistent=True)
        self.logits = [head.logits for head in net.heads]
        self.features = [net.outputs[name].like(name, Real.FULL) for name in keep]
        for tensor in self.logits + self.features:
            tensor.persistent = True
        start = start_pass(net, source, self.views)
        if net.unfold and DATA in keep:  # the first layer reads the images in another layout
            [augment] = start
            assert isinstance(augment, ops.Augment)
            start.append(replace(augment, y=net.outputs[DATA], unfold=None))
        program = [
            *start,
            *operations(net),
            *(ops.Merge(net.outputs[copy.name], None, copy) for copy in self.features),
        ]
        program = fuse(program) if fused else program
        once, self.forward = hoist(program, weights.tensors(state.network.parameters))
        self.prepare = [*(state.casts[:1] if trunk else state.casts[-1:]), *once]
