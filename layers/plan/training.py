"""The programs of a training step: next batch, augment, forward, loss, backward, update."""

from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np
from msgspec import Struct, field

from cudacnn.kernels import ops, records
from cudacnn.kernels.tensor import Real, Tensor, constant
from cudacnn.layers.graph import Graph
from cudacnn.layers.network import Network
from cudacnn.layers.plan.autodiff import Backward
from cudacnn.layers.plan.folding import fold
from cudacnn.layers.plan.fusion import fuse
from cudacnn.layers.plan.hoisting import hoist
from cudacnn.layers.plan.lowering import operations
from cudacnn.layers.plan.state import OptimizerSpec, State
from cudacnn.layers.plan.trunk import Source, start_pass
from cudacnn.layers.plan.updates import update_early

BUCKET_ELEMENTS = 1 << 21  # an all-reduce that saturates the links, yet overlaps with backward


class StepOptions(Struct, frozen=True):
    batch: int  # images in one micro-batch of one rank
    slots: int = 2  # micro-batches that the queues hold
    views: int = 1
    view_type: np.dtype = records.VIEW
    ranks: int = 1
    accumulates: bool = False
    smoothing: float = 0.0
    target_table: np.ndarray | None = None  # see `ops.Loss`
    multilabel: bool = False
    clip: float | None = None
    beta2: float = 0.999
    muon_iterations: int = 5
    fused: bool = True
    memory_bound: bool = True  # as a GPU is, so that more FLOPs and launches may buy fewer bytes


class Phase(Struct, frozen=True):
    """The programs for one set of trainable parameters. `prepare` runs once, at the start.

    With gradient accumulation, `step` runs a micro-batch and `update` follows the last of them.
    Otherwise `step` includes the update, and `update` is empty.
    """

    prepare: list[ops.Op]
    step: list[ops.Op]
    update: list[ops.Op] = field(default_factory=list)


class TrainingPlan:
    """The host fills rows of the `queues`, and points `cursor` at the first.

    Each micro-batch reads one row, and writes one in each of the `head_logs` and `penalty_logs`.
    """

    def __init__(self, state: State, source: Source, options: StepOptions) -> None:
        self.state, self.source, self.options = state, source, options
        groups = max((spec.group for spec in state.optimizer_specs.values()), default=0) + 1
        self.cursor = _persistent("cursor", (1,), np.dtype(np.int32))
        self.views = _persistent("views", (options.batch, options.views), options.view_type)
        self.rates = _persistent("rates", (groups,), records.RATE)
        self.step = _persistent("step", (1,), records.STEP)
        self.targets = _persistent("targets", (options.batch,), records.TARGET)
        currents = self.step, self.targets, self.views, self.rates
        self.queues = tuple(
            _persistent(f"{t.name}:queue", (options.slots, *t.shape), t.dtype) for t in currents
        )
        heads = state.network.traced.heads
        self.head_logs = [_persistent("loss", (options.slots, options.batch, 2)) for _ in heads]
        self.penalty_logs: list[Tensor] = []  # only a training pass has penalties, so it adds these
        table = options.target_table
        self.target_table = None if table is None else constant("target_table", table, (-1,))
        self.totals = state.trained.arena_like(":total") if options.accumulates else state.gradients

    def phase(
        self,
        learning: Collection[str],
        source: Source | None = None,
        network: Network | None = None,
    ) -> Phase:
        """The programs that train the `learning` parameters.

        A `source` replaces the plan's, and a resized `network` the state's.
        """
        state = self.state
        fixed = state.trained.tensors(state.network.parameters.keys() - set(learning))
        once, passes = hoist(self.gradients(learning, source, network), fixed)
        prepare = [*state.casts[:1], *once]
        optimizer_specs = {
            name: state.optimizer_specs[name] for name in state.optimizer_specs if name in learning
        }
        if not self.options.accumulates:
            step = self._reduced(passes, optimizer_specs) + self._update(optimizer_specs)
            # An update that waited for an all-reduce would hold up the work behind it.
            overlaps = self.options.memory_bound and self.options.ranks == 1
            return Phase(prepare, update_early(step) if overlaps else step)
        passes.append(ops.Accumulate(state.gradients, self.totals, self.step))
        return Phase(
            prepare, passes, self._reduced([], optimizer_specs) + self._update(optimizer_specs)
        )

    def gradients(
        self,
        learning: Collection[str],
        source: Source | None = None,
        network: Network | None = None,
    ) -> list[ops.Op]:
        """The forward and backward passes, with gradients for the `learning` parameters."""
        options, state = self.options, self.state
        net = (network or state.network).lower(
            options.batch, state.trained, learning, True, (self.step, self.targets)
        )
        inputs = start_pass(net, source or self.source, self.views)
        losses = self._losses(net)
        seeds = [
            (loss.logits, loss.d_logits) if isinstance(loss, ops.Loss) else (loss.x, loss.dx)
            for loss in reversed(losses)
        ]
        destinations = {
            tensor: gradient
            for name, gradient in state.by_name(state.gradients).items()
            if name in learning and net.parameters[name].kind != "statistic"
            for tensor in state.trained.tensors([name])
        }
        if options.fused and options.memory_bound:
            fold(net, destinations, state.precision)
        backward = Backward(net, seeds, destinations)
        currents = net.step, net.targets, self.views, self.rates
        forward = [
            ops.NextBatch(self.cursor, self.queues, currents),
            *inputs,
            *operations(net, backward.ops),
            *losses,
        ]
        if not options.fused:
            return forward + backward.ops
        return fuse(forward, backward, options.memory_bound)

    def _losses(self, net: Graph) -> list[ops.Loss | ops.SparsityPenalty]:
        """The losses and penalties. Each writes its input's gradient, where backward starts."""
        losses: list[ops.Loss | ops.SparsityPenalty] = []
        smoothing, scale = self.options.smoothing, self.state.loss_scale
        for head, log in zip(net.heads, self.head_logs, strict=True):
            d_logits = head.logits.like(f"{head.logits.name}:gradient", Real.WORKING)
            tensors = head.logits, net.targets, net.step, d_logits, log
            kind = "binary_cross_entropy" if self.options.multilabel else head.loss
            losses.append(
                ops.Loss(*tensors, kind, smoothing, head.weight, scale, self.target_table)
            )
        self.penalty_logs = self.penalty_logs or [
            _persistent("penalty", (self.options.slots, each.x.channels)) for each in net.penalties
        ]
        for penalty, log in zip(net.penalties, self.penalty_logs, strict=True):
            tensors = penalty.x, net.targets, net.step, penalty.x.like(penalty.x.name), log
            losses.append(ops.SparsityPenalty(*tensors, penalty.target, penalty.weight, scale))
        return losses

    def _reduced(self, program: list[ops.Op], learning: Collection[str]) -> list[ops.Op]:
        """All-reduces each bucket of gradients as soon as its last gradient is written."""
        if self.options.ranks == 1:
            return program
        finished = {tensor: index for index, op in enumerate(program) for tensor in op.writes()}
        buckets: list[list[Tensor]] = [[]]
        for name, part in reversed(self.state.by_name(self.totals).items()):
            is_small = self.state.network.parameters[name].kind != "weight"
            if name in learning or (is_small and buckets[-1]):
                buckets[-1].insert(0, part)
            if buckets[-1] and (
                sum(t.size for t in buckets[-1]) >= BUCKET_ELEMENTS or part is not buckets[-1][0]
            ):
                buckets.append([])
        ready: dict[int, list[ops.Op]] = defaultdict(list)  # by the operation that they follow
        for bucket in filter(None, buckets):
            ready[max(finished.get(part, -1) for part in bucket)].append(
                ops.AllReduce(tuple(bucket))
            )
        reduced = ready[-1]
        for index, op in enumerate(program):
            reduced += [op, *ready[index]]
        return reduced

    def _update(self, optimizer_specs: Mapping[str, OptimizerSpec]) -> list[ops.Op]:
        state, options, step = self.state, self.options, self.step
        gradients, velocities = state.by_name(self.totals), state.by_name(state.momentum)
        scale = state.loss_scale
        # This follows the all-reduce, so an overflow on one rank skips the step on all of them.
        program: list[ops.Op] = [ops.UnscaleGradients(self.totals, scale)] if scale else []
        if any(spec.optimizer == "normalized" for spec in optimizer_specs.values()):
            program.append(ops.ClipGradNorm(self.totals, 1.0, exactly=True))
        if options.clip:
            program.append(ops.ClipGradNorm(self.totals, options.clip))
        matrices, rules = [], dict.fromkeys(gradients, ops.Rule())
        for name, spec in optimizer_specs.items():
            group, decay = spec.group, spec.decay
            match spec.optimizer:
                case "muon":
                    tensors = state.trained.full[name], gradients[name], velocities[name]
                    matrices.append(ops.MuonMatrix(*tensors, group))
                    rules[name] = ops.Rule("descend", group, decay)
                case "sdca":
                    duals = state.duals[name]
                    pull = decay * duals.shape[0]
                    program.append(
                        ops.DualStep(gradients[name], duals, step, self.rates, group, pull, scale)
                    )
                    rules[name] = ops.Rule("descend", group)
                case "normalized":
                    rules[name] = ops.Rule("sgd", group, decay)
                case kind:
                    rules[name] = ops.Rule(kind, group, decay, options.beta2)
        if matrices:
            program.append(
                ops.Orthogonalize(tuple(matrices), self.rates, options.muon_iterations, scale)
            )
        update = ops.Update(
            tuple(rules.values()), self.rates, step,
            self.totals, state.values, state.working,
            state.momentum, state.second_moment, state.average, scale,
        )  # fmt: skip
        return [*program, update]


def _persistent(name: str, shape: tuple[int, ...], dtype: Real | np.dtype = Real.FULL) -> Tensor:
    return Tensor(name, shape, dtype, (), persistent=True)
