"""Class-activation maps: where in an image the evidence for a class lies.

The network is cut where its feature maps stop being laid out like the image. Each cell of a map at
the cut counts for its values times the gradient of the class's logit. Under global average pooling
and a head, that is exactly Zhou's CAM. Unlike Grad-CAM, it does not average the gradient over the
map, so it also holds under dense layers, whose weights differ from place to place (HiResCAM).
"""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from cudacnn.kernels import ops
from cudacnn.kernels.backend import Backend
from cudacnn.kernels.tensor import Real, Tensor
from cudacnn.layers import Network, moves, primitives
from cudacnn.layers.graph import Graph
from cudacnn.layers.parameters import Weights
from cudacnn.layers.plan.autodiff import Backward
from cudacnn.layers.plan.lowering import operations


class Placement(NamedTuple):
    """Along each axis, cell i of a map is centred on the image's pixel `origin + i * step`."""

    origin: np.ndarray
    step: np.ndarray


class ActivationMap:
    """Runs an image at a time. `layers` is empty where no map would mean anything."""

    def __init__(
        self, network: Network, arrays: Mapping[str, np.ndarray], backend: Backend
    ) -> None:
        self._net = net = network.lower(1, Weights(backend.precision))
        self._backend, self._placements = backend, _placements(net)
        self._seeds = [head.logits.like("seed", Real.WORKING) for head in net.heads]
        above_cut = [each for each in net.primitives if each.y not in self._placements]
        gradients = {
            x: x.like("gradient", Real.WORKING) for x in self._placements if x is not net.images
        }
        seeds = zip((head.logits for head in net.heads), self._seeds, strict=True)
        backward = Backward(net, seeds, gradients, above_cut).ops
        written = {tensor for op in backward for tensor in op.writes()}
        self._cut = {x: dx for x, dx in gradients.items() if dx in written}
        self.layers = sorted({x.name for x in self._cut})
        for tensor in net.images, *self._seeds, *self._cut, *self._cut.values():
            tensor.persistent = True
        self._arrays, self._backward = arrays, backward

    @functools.cached_property
    def _run(self) -> Callable[[], None]:
        """Loaded for the first map, since a report with no mistakes draws none."""
        net = self._net
        net.weights.fill(net.parameters, self._arrays)
        return self._backend.load([operations(net, self._backward) + self._backward])[0]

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


def _spread(cells: np.ndarray, placement: Placement, grid: tuple[int, ...]) -> np.ndarray:
    """Evidence per pixel, interpolated between the cells' centres."""
    for axis, (origin, step, length) in enumerate(zip(*placement, grid, strict=True)):
        at = ((np.arange(length) - origin) / step).clip(0, cells.shape[axis] - 1)
        nearness = (1 - np.abs(at[:, None] - np.arange(cells.shape[axis]))).clip(0)
        cells = np.moveaxis(np.tensordot(nearness / step, cells, (1, axis)), 0, axis)
    return cells


def _placements(net: Graph) -> dict[Tensor, Placement]:
    """Of every map that has several cells, still in the image's order."""
    placements = {net.images: Placement(np.zeros(3), np.ones(3))}
    for primitive in net.primitives:
        y = primitive.y
        # An input of one cell is a gate that is broadcast over the map, so it moves nothing.
        maps = [x for x in primitive.inputs if x in net.features and x.shape[1:4] != (1, 1, 1)]
        sources = [placements.get(x) for x in maps]
        placed = [source for source in sources if source]
        if not placed or len(placed) < len(sources) or y.shape[1:4] == (1, 1, 1):
            continue
        origin, step = placed[0]
        agree = all(
            (other.step == step).all() and (abs(other.origin - origin) <= step).all()
            for other in placed
        )
        if agree and (placement := _through(primitive, origin, step)):
            placements[y] = placement
    return placements


def _through(p: primitives.Primitive, origin: np.ndarray, step: np.ndarray) -> Placement | None:
    match p:
        case (
            primitives.Convolve(window=window) | primitives.Pool(pooling=ops.Pooling(window=window))
        ):
            first_centre = np.subtract(window.span, 1) / 2 - window.padding
            return Placement(origin + step * first_centre, step * window.stride)
        case primitives.Gather():
            if p.moves is None:
                return None
            for move in p.moves:
                match move:
                    case moves.Slice(axis, start):
                        origin = origin + step * start * (np.arange(1, 4) == axis)
                    case moves.Pad(margins):
                        origin = origin - step * margins[1:]
                    case _ if move != moves.Concat(0):
                        return None
    return Placement(origin, step)
