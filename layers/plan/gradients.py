"""The backward pass, derived from the forward operations: one rule for each."""

import functools
import math
from collections.abc import Collection, Mapping

import numpy as np

from cudacnn.kernels import ops
from cudacnn.kernels.tensor import Real, Tensor


class Backward:
    """`destinations` says where the gradient of each parameter's tensor goes. Others are made as
    needed, and only for tensors in `needs_gradient`."""

    def __init__(
        self,
        forward: ops.Program,
        needs_gradient: Collection[Tensor],
        destinations: Mapping[Tensor, Tensor],
    ) -> None:
        self.needs_gradient, self.destinations = needs_gradient, destinations
        self.ops: list[ops.Op] = []
        self.gradients: dict[Tensor, Tensor] = {}
        self._written: set[Tensor] = set()
        self._norms = {
            norm.scale: norm
            for op in forward
            for norm in (op, getattr(op, "statistics", None))
            if isinstance(norm, ops.Statistics | ops.FrozenStatistics)
        }
        for op in reversed(forward):
            if isinstance(op, ops.Loss):
                self._add(op.logits, op.d_logits)
            elif isinstance(op, ops.SparsityPenalty):
                self._add(op.x, op.dx)
            elif dy := self.gradients.get(op.writes()[0]):
                self._differentiate(op, dy)

    def _fresh(self, x: Tensor | None) -> Tensor | None:
        if not (x and x in self.needs_gradient):
            return None
        return x.like(f"{x.name}:gradient", Real.WORKING)

    def _add(self, x: Tensor | None, share: Tensor | None) -> None:
        """One reader's share of the gradient of x."""
        if not (x and share and x in self.needs_gradient):
            return
        if x in self.gradients:
            total = share.like(share.name)
            self.ops.append(ops.Pointwise(share, total, addend=self.gradients[x]))
            share = total
        self.gradients[x] = share

    def _destination(self, parameter: Tensor | None) -> tuple[Tensor | None, bool]:
        """Where its gradient goes, and whether another use has already put a share there."""
        if not (parameter and parameter in self.needs_gradient):
            return None, False
        if parameter not in self.destinations:  # weights that an operation computes
            self.gradients[parameter] = parameter.like(f"{parameter.name}:gradient", Real.FULL)
            return self.gradients[parameter], False
        destination = self.destinations[parameter]
        again = destination in self._written
        self._written.add(destination)
        return destination, again

    @functools.singledispatchmethod
    def _differentiate(self, op: ops.Op, dy: Tensor) -> None:
        raise NotImplementedError(type(op).__name__)

    @_differentiate.register
    def _conv(self, op: ops.Conv, dy: Tensor) -> None:
        if (activation := _gate(op)) != ops.NO_ACTIVATION:
            gated = dy.like(dy.name)
            self.ops.append(ops.PointwiseGradient(dy, activation, dx=gated))
            dy = gated
        self._add(op.addend, dy)
        if dx := self._fresh(op.x):
            self.ops.append(ops.ConvInputGradient(dy, op.weights, dx, op.window, op.groups))
            self._add(op.x, dx)
        wanted = self._destination(op.weights), self._destination(op.bias)
        for accumulate in False, True:
            d_weights, d_bias = (d if again == accumulate else None for d, again in wanted)
            if d_weights or d_bias:
                self.ops.append(
                    ops.ConvWeightGradient(
                        op.x, dy, d_weights, d_bias, op.window, op.groups, accumulate
                    )
                )

    @_differentiate.register
    def _pointwise(self, op: ops.Pointwise, dy: Tensor) -> None:
        activation = _gate(op)
        if activation == ops.NO_ACTIVATION and not (op.scale or op.shift or op.pooling):
            self._add(op.x, dy)
            self._add(op.addend, dy)
            return
        norm = self._norms.get(op.scale) if op.scale else None
        d_scale, _ = self._destination(norm.gamma if norm else op.scale)
        d_shift, _ = self._destination(norm.beta if norm else op.shift)
        dx, d_addend = self._fresh(op.x), self._fresh(op.addend)
        shared = dx and d_addend and not op.scale
        step = norm.step if isinstance(norm, ops.Statistics) and dx else None
        recomputes = not op.function.backward_from_output
        reads_x = recomputes or d_scale or step or (op.pooling and not dx)
        self.ops.append(
            ops.PointwiseGradient(
                dy,
                activation,
                op.pooling,
                op.argmax,
                x=op.x if reads_x else None,
                scale=op.scale,
                shift=op.shift if reads_x else None,
                addend=op.addend if recomputes or (reads_x and not d_addend) else None,
                mean=norm.mean if norm and reads_x else None,
                inverse_std=norm.inverse_std if norm and reads_x else None,
                step=step,
                dx=dx,
                d_addend=None if shared else d_addend,
                d_scale=d_scale,
                d_shift=d_shift,
            )
        )
        self._add(op.x, dx)
        self._add(op.addend, dx if shared else d_addend)

    @_differentiate.register
    def _merge(self, op: ops.Merge, dy: Tensor) -> None:
        da, db = self._fresh(op.a), self._fresh(op.b)
        if op.mode != "sum" and op.b:
            self.ops.append(ops.MergeGradient(op.a, op.b, dy, da, db, op.mode))
        for x, dx, weight in zip((op.a, op.b), (da, db), op.weights, strict=True):
            if op.mode != "sum":
                self._add(x, dx)
            elif weight == 1:
                self._add(x, dy)
            elif dx:
                self.ops.append(ops.Merge(dy, None, dx, weights=(weight, 0)))
                self._add(x, dx)

    @_differentiate.register
    def _gather(self, op: ops.Gather, dy: Tensor) -> None:
        # No table repeats an element, so the gradient is the gather that undoes it.
        sizes = [math.prod(source.shape[1:]) for source in op.sources]
        inverse = np.full(sum(sizes) + 1, -1, np.int32)
        inverse[op.table.ravel()] = np.arange(op.table.size)
        for source, table in zip(op.sources, np.split(inverse, np.cumsum(sizes)), strict=False):
            table = table.reshape(source.shape[1:])
            if source in self.destinations:
                total, again = self._destination(source)
                if total:
                    self.ops.append(ops.Gather((dy,), total, table, total if again else None))
            elif dx := self._fresh(source):
                self.ops.append(ops.Gather((dy,), dx, table))
                self._add(source, dx)

    @_differentiate.register
    def _response_norm(self, op: ops.ResponseNorm, dy: Tensor) -> None:
        if dx := self._fresh(op.x):
            self.ops.append(ops.ResponseNormGradient(op.x, dy, dx, op.response))
            self._add(op.x, dx)

    @_differentiate.register
    def _mix(self, op: ops.MixWeights, dy: Tensor) -> None:
        (d_weights, _), (d_mix, _) = self._destination(op.weights), self._destination(op.mix)
        self.ops.append(
            ops.MixWeightsGradient(op.weights, op.connected, op.mix, dy, d_weights, d_mix)
        )

    @_differentiate.register
    def _fft(self, op: ops.FftConv, dy: Tensor) -> None:
        dx, (d_weights, _) = self._fresh(op.x), self._destination(op.weights)
        spectra = op.x_spectrum, op.weight_spectrum
        self.ops.append(ops.FftConvGradient(*spectra, dy, dx, d_weights, op.window, op.grid))
        self._add(op.x, dx)


def _gate(op: ops.Conv | ops.Pointwise) -> ops.ActivationBackward:
    told_by_output = op.function.backward_from_output and op.function != ops.IDENTITY
    return ops.ActivationBackward(op.function, op.dropout, op.y if told_by_output else None)
