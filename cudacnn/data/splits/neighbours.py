"""Finds each thumbnail's nearest neighbours under mirrors, turns and crops, in near-linear time.

A descriptor is the lowest spatial frequencies of an image's middle. It is linear in the pixels,
so one matrix product gives an image's descriptor under every warp.
"""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from cudacnn.data.parallel import parallel_map
from cudacnn.data.splits import groups
from cudacnn.data.splits.alignment import gaussian
from cudacnn.data.workers import in_worker

COARSE = 12  # the side of the pixels that descriptors are computed from
FREQUENCIES = 32  # the length of a descriptor
MIDDLE = 0.72  # the share of a side that a descriptor covers, so that it survives a crop
EXHAUSTIVE = 640  # up to this many images are compared all against all
RUN = 48  # among more, each image is compared with this many consecutive files,
LEAF = 128  # and with a leaf of up to this many images in each tree
TREES = 3
SLIGHT_WARPS = 18  # the first of `warps()`; a tree does not bring copies together under the rest
COSINES_AT_ONCE = 1 << 18  # they fit in a core's cache
VIEWS_PER_TASK = 1 << 15  # images times warps
FAR = 3  # further than any two descriptors are

NEIGHBOUR = np.dtype([("position", np.int32), ("distance", np.float32)])
Block = tuple[np.ndarray, int]  # images to compare, and the number of warps to try


@functools.cache
def warps() -> np.ndarray:
    """The warps to try. The grid is only fine enough for alignment to converge from a point."""

    def warp(degrees: float, scale: float = 1, x: float = 0, y: float = 0) -> np.ndarray:
        cos, sin = scale * np.cos(np.radians(degrees)), scale * np.sin(np.radians(degrees))
        return np.array([[cos, -sin, x], [sin, cos, y], [0, 0, 1]], np.float32)

    plain = [warp(degrees, scale) for degrees in (0, -12, 12) for scale in (1, 0.83, 1.2)]
    plain += [warp(-24), warp(24)]
    plain += [warp(turn + tilt) for turn in (90, 180, 270) for tilt in (0, -12, 12)]
    for shift in list(itertools.product((0, -0.14, 0.14), repeat=2))[1:]:
        plain += [warp(0, scale, *shift) for scale in (1, 0.83, 1.2)]
        plain += [warp(degrees, 1, *shift) for degrees in (-12, 12)]
    mirror = np.diag(np.array([-1, 1, 1], np.float32))
    return np.stack([each for one in plain for each in (one, mirror @ one)])


def coarsened(thumbnails: np.ndarray) -> np.ndarray:
    """Shrinks thumbnails to images x COARSE², each with a mean of 0 and a norm of 1."""
    weights = gaussian(2 * _midpoints(COARSE) - 1, 1.2)
    pixels = (weights @ thumbnails.astype(np.float32) @ weights.T).reshape(len(thumbnails), -1)
    return _unit(pixels - pixels.mean(1, keepdims=True))


def nearest(pixels: np.ndarray, classes: list[np.ndarray], count: int) -> np.ndarray:
    """NEIGHBOUR records for coarsened images, within their classes: images x `count`.

    The nearest is first, and the distance is 1 minus the cosine. Every class needs two images. In
    a small one, the furthest neighbour is repeated.
    """
    best = np.zeros((len(pixels), count), NEIGHBOUR)
    best["position"], best["distance"] = -1, FAR
    blocks = [block for members in classes for block in _blocks(pixels, members)]
    work = np.cumsum([len(block) * warp_count for block, warp_count in blocks])
    tasks = [[blocks[at] for at in each] for each in groups.members(work // VIEWS_PER_TASK)]

    def search(task: list[Block]) -> list[np.ndarray]:
        return in_worker(_nearest_in_each, [(pixels[block], n) for block, n in task], count)

    results = itertools.chain.from_iterable(parallel_map(search, tasks))
    for (block, _), found in zip(blocks, results, strict=True):
        found["position"] = block[found["position"]]
        known = best[block]
        repeats = (found["position"][:, :, None] == known["position"][:, None]).any(2)
        found["distance"][repeats] = FAR
        both = np.hstack([known, found])
        order = np.argsort(both["distance"], 1, kind="stable")[:, :count]
        best[block] = np.take_along_axis(both, order, 1)
    for rank in range(1, count):
        missing = best["distance"][:, rank] == FAR
        best[missing, rank] = best[missing, rank - 1]
    return best


def best_warps(pixels: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each pair of coarsened images, the warp that makes the first most like the second."""
    unwarped = others @ _descriptor_weights()[:, :FREQUENCIES]
    return warps()[np.vecdot(_descriptors(pixels, len(warps())), unwarped[:, None]).argmax(1)]


def _descriptors(pixels: np.ndarray, warp_count: int) -> np.ndarray:
    """Each image's descriptor under the first warps: images x warps x FREQUENCIES."""
    weights = _descriptor_weights()[:, : warp_count * FREQUENCIES]
    return _unit((pixels @ weights).reshape(len(pixels), warp_count, FREQUENCIES))


def _nearest_in_each(blocks: list[Block], count: int) -> list[np.ndarray]:
    return [_nearest_within(pixels, min(count, len(pixels) - 1), n) for pixels, n in blocks]


def _nearest_within(pixels: np.ndarray, count: int, warp_count: int) -> np.ndarray:
    images, found = len(pixels), np.empty((len(pixels), count), NEIGHBOUR)
    views = _descriptors(pixels, warp_count)
    unwarped = np.ascontiguousarray(views[:, 0].T)
    for part in np.array_split(np.arange(images), images**2 * warp_count // COSINES_AT_ONCE + 1):
        cosines = (views[part].reshape(-1, FREQUENCIES) @ unwarped).reshape(len(part), -1, images)
        distances, rows = 1 - cosines.max(1), np.arange(len(part))[:, None]
        distances[rows, part[:, None]] = FAR
        closest = np.argsort(distances, 1)[:, :count]
        found["position"][part], found["distance"][part] = closest, distances[rows, closest]
    return found


def _blocks(pixels: np.ndarray, members: np.ndarray) -> Iterator[Block]:
    """Sets of a class's images among which copies are likely.

    They are runs of files, since copies often have similar names, and leaves of random trees.
    """
    overlap = RUN // 6
    if len(members) <= EXHAUSTIVE:
        yield members, len(warps())
        return
    for start in range(0, len(members) - overlap, RUN - overlap):
        yield members[start : start + RUN], len(warps())
    rng = np.random.default_rng(0)
    for _ in range(TREES):
        yield from ((leaf, SLIGHT_WARPS) for leaf in _leaves(pixels, members, rng))


def _leaves(
    pixels: np.ndarray, members: np.ndarray, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """A random projection tree's leaves. Symmetric directions keep mirror images together."""
    if len(members) <= LEAF:
        yield members
        return
    a, b = pixels[rng.choice(members, 2, replace=False)].reshape(2, COARSE, COARSE)
    direction = ((a - b) + (a - b)[:, ::-1]).ravel()
    order = members[np.argsort(pixels[members] @ direction, kind="stable")]
    for half in np.array_split(order, 2):
        yield from _leaves(pixels, half, rng)


@functools.cache
def _descriptor_weights() -> np.ndarray:
    """COARSE² x (warps x FREQUENCIES): bilinear sampling under each warp, and then a DCT."""
    steps, centres = _midpoints(10), 2 * _midpoints(COARSE) - 1
    x, y = (grid.ravel() for grid in np.meshgrid(*[(2 * steps - 1) * MIDDLE] * 2))
    points = (warps()[:, :2] @ np.stack([x, y, np.ones_like(x)])).clip(centres[0], centres[-1])
    across, down = np.maximum(1 - abs(points[..., None] - centres) * COARSE / 2, 0).swapaxes(0, 1)
    sampling = (down[..., :, None] * across[..., None, :]).reshape(len(warps()), len(x), -1)

    waves = [np.cos(np.pi * k * steps) / (1 if k else np.sqrt(2)) for k in range(7)]
    lowest = sorted(itertools.product(range(7), repeat=2), key=lambda uv: math.hypot(*uv))
    # Photos are strongest at the lowest frequencies, which would drown the others.
    basis = [np.outer(waves[v], waves[u]).ravel() * np.hypot(u, v) ** 0.7 for u, v in lowest]
    weights = np.array(basis[1 : FREQUENCIES + 1]) @ sampling
    return np.ascontiguousarray(weights.reshape(-1, COARSE**2).T, np.float32)


def _midpoints(cells: int) -> np.ndarray:
    return (np.arange(cells) + 0.5) / cells


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.sqrt(np.vecdot(vectors, vectors) + 1e-6)[..., None]
