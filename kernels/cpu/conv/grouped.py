"""Groups too narrow to fill a vector are merged, as one group with block-diagonal weights."""

import numpy as np

from cudacnn.kernels.cpu.jit.kernel import Reshaped
from cudacnn.kernels.cpu.jit.target import CpuTarget
from cudacnn.kernels.ops import Gather
from cudacnn.kernels.tensor import Tensor


class MergedGroups:
    """`weights` and `groups` stand in for the layer's own. `columns` are a group's results."""

    def __init__(self, weights: Tensor, groups: int, columns: int, target: CpuTarget) -> None:
        _, taps, inputs, outputs = weights.shape
        is_depthwise = inputs == 1 and outputs == groups
        most = 1 if is_depthwise else max(target.lanes // columns, 1)
        self._count = max(count for count in range(1, most + 1) if groups % count == 0)
        self._own, self._outputs = weights, outputs // groups
        self.groups, self.weights = groups // self._count, weights
        if self._count > 1:
            self.weights = Tensor(weights.name, (1, taps, inputs * self._count, outputs))

    def spread(self) -> list[Gather]:
        """Makes the merged weights from the layer's own."""
        if self._count == 1:
            return []
        places = self._places()
        table = np.full(self.weights.size // self.weights.shape[1], -1)
        table[places] = np.arange(places.size)
        return [Gather((_by_tap(self._own),), _by_tap(self.weights), table)]

    def collect(self, accumulate: bool) -> list[Gather]:
        """Takes the layer's own gradient from the merged one."""
        if self._count == 1:
            return []
        own = _by_tap(self._own)
        return [Gather((_by_tap(self.weights),), own, self._places(), own if accumulate else None)]

    def _places(self) -> np.ndarray:
        """Where each of a tap's weights lies among the merged ones."""
        inputs, outputs = self._own.shape[2:]
        row, column = np.divmod(np.arange(inputs * outputs), outputs)
        return (column // self._outputs % self._count * inputs + row) * outputs + column


def _by_tap(weights: Tensor) -> Tensor:
    return Reshaped(weights, weights.shape[1:])
