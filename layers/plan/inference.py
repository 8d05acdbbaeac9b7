"""The programs that turn a batch of stored images into logits."""

from collections.abc import Callable, Sequence

from cudacnn.kernels import ops, records
from cudacnn.kernels.tensor import Real, Tensor
from cudacnn.layers.plan.fusion import fuse
from cudacnn.layers.plan.hoisting import hoist
from cudacnn.layers.plan.lowering import operations
from cudacnn.layers.plan.state import State

# `ops.Augment` with every argument bound except views, targets, y and unfold.
Source = Callable[..., ops.Augment]


class InferencePlan:
    """Run `prepare` whenever the weights have changed. Then write `views`, run `forward`, and read
    each head's `logits` and the `features`: the outputs of the layers that `keep` names."""

    def __init__(
        self, state: State, source: Source, batch: int, keep: Sequence[str] = (), fused: bool = True
    ) -> None:
        net = state.network.lower(batch, state.tested, unfold=True)
        self.batch = batch
        self.views = Tensor("views", (batch, 1), records.VIEW, (), persistent=True)
        self.logits = [head.logits for head in net.heads]
        self.features = [net.outputs[name].like(name, Real.FULL) for name in keep]
        for tensor in self.logits + self.features:
            tensor.persistent = True
        program = [
            source(views=self.views, targets=net.targets, y=net.images, unfold=net.unfold),
            *operations(net),
            *(ops.Merge(net.outputs[copy.name], None, copy) for copy in self.features),
        ]
        program = fuse(program) if fused else program
        once, self.forward = hoist(program, state.tested.tensors(state.network.parameters))
        self.prepare = [*state.casts[-1:], *once]
