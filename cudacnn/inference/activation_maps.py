"""Class-activation maps: where in an image the evidence for a class lies.

The network is cut where its feature maps stop being laid out like the image. Each cell of a map at
the cut counts for its values times the gradient of the class's logit. Under global average pooling
and a head, that is exactly Zhou's CAM. Unlike Grad-CAM, it does not average the gradient over the
map, so it also holds under dense layers, whose weights differ from place to place (HiResCAM).

A vision transformer is cut before its last attention, which is where the patches last reach the
class token.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from cudacnn.kernels import ops
from cudacnn.kernels.backend import Backend
from cudacnn.kernels.tensor import Real, Tensor
from cudacnn.layers import DATA, Network, moves, primitives
from cudacnn.layers.graph import Graph
from cudacnn.layers.parameters import Weights
from cudacnn.layers.plan.autodiff import Backward
from cudacnn.layers.plan.lowering import operations


class Grid(NamedTuple):
    """Along each axis, cell i of a map is centred on the image's pixel `origin + i * step`."""

    origin: np.ndarray
    step: np.ndarray
    patches: tuple[int, ...] = ()  # the D x H x W of the cells, if they end a sequence of tokens


class ActivationMap:
    """Runs only the layers above the cut, an image at a time, on the outputs of `inputs`.

    `layers` are the inputs whose cells count. There are none where no map would mean anything.
    """

    def __init__(
        self, network: Network, arrays: Mapping[str, np.ndarray], backend: Backend
    ) -> None:
        self._net = net = network.lower(1, Weights(backend.precision))
        self._arrays, self._backend, self._grids = arrays, backend, _grids(net)
        names = {x: name for name, x in reversed(net.outputs.items()) if x in self._grids}
        needed, self._above_cut = {head.logits for head in net.heads}, list[primitives.Primitive]()
        for primitive in reversed(net.primitives):
            if primitive.y in needed and primitive.y not in names:
                needed.update(primitive.inputs)
                self._above_cut.insert(0, primitive)
        self.inputs = {name: x for x, name in names.items() if x in needed}
        self.layers = sorted(self.inputs.keys() - {DATA})

    @functools.cached_property
    def _loaded(self) -> tuple[Callable[[], None], list[Tensor], dict[Tensor, Tensor]]:
        """The program, the logits' gradients that it reads, and the cut's that it writes."""
        net = self._net
        seeds = {head.logits: head.logits.like("seed", Real.WORKING) for head in net.heads}
        cut = [self.inputs[name] for name in self.layers]
        gradients = {x: x.like("gradient", Real.WORKING) for x in cut}
        backward = Backward(net, seeds.items(), gradients, self._above_cut).ops
        for tensor in *self.inputs.values(), *seeds.values(), *gradients.values():
            tensor.persistent = True
        net.weights.fill(net.parameters, self._arrays)
        [run] = self._backend.load([operations(net, backward, self._above_cut) + backward])
        return run, [*seeds.values()], gradients

    def heat(self, outputs: Mapping[str, np.ndarray], label: int) -> np.ndarray:
        """A D x H x W map from 0 to 1, given one image's `outputs` of the layers in `inputs`."""
        run, seeds, gradients = self._loaded
        backend, heat = self._backend, np.zeros(self._net.images.shape[1:4])
        for name, x in self.inputs.items():
            backend.write(x, outputs[name][None])
        for seed in seeds:
            backend.write(seed, (np.arange(seed.size) == label).reshape(seed.shape))
        run()
        for name in self.layers:
            x = self.inputs[name]
            cells = (outputs[name] * backend.read(gradients[x])()[0]).sum(-1)
            heat += _spread(np.nan_to_num(cells, posinf=0), self._grids[x], heat.shape)
        return heat.clip(0) / max(heat.max(), 1e-30)


def _spread(cells: np.ndarray, grid: Grid, size: tuple[int, ...]) -> np.ndarray:
    """Evidence per pixel, interpolated between the cells' centres."""
    if grid.patches:
        cells = cells.ravel()[-math.prod(grid.patches) :].reshape(grid.patches)
    for axis, (origin, step, length) in enumerate(zip(grid.origin, grid.step, size, strict=True)):
        at = ((np.arange(length) - origin) / step).clip(0, cells.shape[axis] - 1)
        nearness = (1 - np.abs(at[:, None] - np.arange(cells.shape[axis]))).clip(0)
        cells = np.moveaxis(np.tensordot(nearness / step, cells, (1, axis)), 0, axis)
    return cells


def _grids(net: Graph) -> dict[Tensor, Grid]:
    """The grid of every map that has several cells, still in the image's order."""
    grids = {net.images: Grid(np.zeros(3), np.ones(3))}
    attentions = [p for p in net.primitives if isinstance(p, primitives.Attention)]
    from_images = {net.images}
    for primitive in net.primitives:
        y, inputs = primitive.y, [x for x in primitive.inputs if x in from_images]
        if inputs:
            from_images.add(y)
        # An input of one cell is a gate that is broadcast over the map, so it moves nothing.
        maps = [x for x in inputs if x.shape[1:4] != (1, 1, 1)]
        sources = [grids.get(x) for x in maps]
        placed = [source for source in sources if source]
        if not placed or len(placed) < len(sources) or y.shape[1:4] == (1, 1, 1):
            continue
        origin, step, patches = placed[0]
        if patches and primitive in attentions[-1:]:
            continue
        agree = all(
            (other.step == step).all() and (abs(other.origin - origin) <= step).all()
            for other in placed
        )
        if agree and (grid := _through(primitive, placed[0])):
            grids[y] = grid
    return grids


def _through(p: primitives.Primitive, grid: Grid) -> Grid | None:
    """The grid of the primitive's output, or None if that is no longer laid out like the image."""
    origin, step, patches = grid
    match p:
        case primitives.Gather(moves=(moves.Reshape((_, 1, 1, -1)), moves.Concat(3))):
            return Grid(origin, step, patches or p.sources[-1].shape[1:4])  # as Tokens does
        case _ if patches:
            return grid if p.y.shape[1:4] == p.inputs[0].shape[1:4] else None
        case (
            primitives.Convolve(window=window) | primitives.Pool(pooling=ops.Pooling(window=window))
        ):
            first_centre = np.subtract(window.span, 1) / 2 - window.padding
            return Grid(origin + step * first_centre, step * window.stride)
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
    return Grid(origin, step)
