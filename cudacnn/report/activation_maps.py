"""Class-activation maps: where in an image the evidence for a class lies.

The network is cut where its feature maps stop being laid out like the image. Each cell of a map at
the cut counts for its values times the gradient of the class's logit. Under global average pooling
and a head, that is exactly Zhou's CAM. Unlike Grad-CAM, it does not average the gradient over the
map, so it also holds under dense layers, whose weights differ from place to place (HiResCAM).
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cudacnn.kernels import ops
from cudacnn.kernels.cpu import CpuBackend
from cudacnn.kernels.tensor import Tensor
from cudacnn.layers import Network, moves
from cudacnn.layers.builder import Builder
from cudacnn.layers.parameters import Weights
from cudacnn.layers.plan.gradients import Backward


class Placement(NamedTuple):
    """Along each axis, cell i of a map is centred on the image's pixel `origin + i * step`."""

    origin: np.ndarray
    step: np.ndarray


class ActivationMap:
    """Runs on the CPU, an image at a time. `layers` is empty where no map would mean anything."""

    def __init__(self, network: Network, arrays: Mapping[str, np.ndarray]) -> None:
        self._net = net = network.lower(1, Weights())
        net.weights.fill(net.parameters, arrays)
        forward, maps = [*map(_with_argmax, net.ops)], net.features()
        self._backend, self._placements = CpuBackend(), _placements(net, maps)
        self._seeds = [head.logits.like("seed") for head in net.heads]
        above_cut = [op for op in forward if op.writes()[0] not in self._placements]
        losses = [
            ops.Loss(head.logits, net.targets, net.step, seed, seed)
            for head, seed in zip(net.heads, self._seeds, strict=True)
        ]  # never run: they only tell `Backward` where to start
        backward = Backward([*above_cut, *losses], maps, {})
        self._cut = {
            x: dx
            for x, dx in backward.gradients.items()
            if x in self._placements and x is not net.images
        }
        self.layers = sorted({x.name for x in self._cut})
        for tensor in net.images, *self._seeds, *self._cut, *self._cut.values():
            tensor.persistent = True
        [self._run] = self._backend.load([forward + backward.ops])

    def heat(self, image: np.ndarray, label: int) -> np.ndarray | None:
        """D x H x W from 0 to 1, for an image as the network takes it."""
        if not self.layers:
            return None
        backend, heat = self._backend, np.zeros(image.shape[:3])
        backend.write(self._net.images, image[None])
        for seed in self._seeds:
            backend.write(seed, (np.arange(seed.size) == label).reshape(seed.shape))
        self._run()
        for x, dx in self._cut.items():
            cells = (backend.read(x)() * backend.read(dx)()).sum(-1)[0]
            heat += _spread(np.nan_to_num(cells, posinf=0), self._placements[x], heat.shape)
        return heat.clip(0) / max(heat.max(), 1e-30)


def _with_argmax(op: ops.Op) -> ops.Op:
    """A pass for testing leaves out what the gradient of max pooling needs."""
    if isinstance(op, ops.Pointwise) and op.pooling and op.pooling.mode in ("max", "min"):
        return replace(op, argmax=op.y.like("argmax", np.dtype(np.int32)))
    return op


def _spread(cells: np.ndarray, placement: Placement, grid: tuple[int, ...]) -> np.ndarray:
    """Evidence per pixel, interpolated between the cells' centres."""
    for axis, (origin, step, length) in enumerate(zip(*placement, grid, strict=True)):
        at = ((np.arange(length) - origin) / step).clip(0, cells.shape[axis] - 1)
        nearness = (1 - np.abs(at[:, None] - np.arange(cells.shape[axis]))).clip(0)
        cells = np.moveaxis(np.tensordot(nearness / step, cells, (1, axis)), 0, axis)
    return cells


def _placements(net: Builder, maps: set[Tensor]) -> dict[Tensor, Placement]:
    """Of every map that has several cells, still in the image's order."""
    placements = {net.images: Placement(np.zeros(3), np.ones(3))}
    for op in net.ops:
        y = op.writes()[0]
        sources = [placements.get(x) for x in op.reads() if x in maps]
        placed = [source for source in sources if source]
        if not placed or len(placed) < len(sources) or y.shape[1:4] == (1, 1, 1):
            continue
        origin, step = placed[0]
        agree = all(
            (other.step == step).all() and (abs(other.origin - origin) <= step).all()
            for other in placed
        )
        if agree and (placement := _through(op, origin, step)):
            placements[y] = placement
    return placements


def _through(op: ops.Op, origin: np.ndarray, step: np.ndarray) -> Placement | None:
    match op:
        case (
            ops.Conv(window=window)
            | ops.FftConv(window=window)
            | ops.Pointwise(pooling=ops.Pooling(window=window))
        ):
            first_centre = np.subtract(window.span, 1) / 2 - window.padding
            return Placement(origin + step * first_centre, step * window.stride)
        case moves.Rearrange():
            for move in op.moves:
                match move:
                    case moves.Slice(axis, start):
                        origin = origin + step * start * (np.arange(1, 4) == axis)
                    case moves.Pad(margins):
                        origin = origin - step * margins[1:]
                    case _ if move != moves.Concat(0):
                        return None
    return Placement(origin, step)
