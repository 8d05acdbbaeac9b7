"""Operations that load a batch, and that rearrange elements."""

from typing import Literal

import numpy as np
from msgspec import Struct

from cudacnn.kernels.ops.base import Op
from cudacnn.kernels.tensor import Tensor

ELASTIC_SIGMA, ELASTIC_RADIUS = 4.0, 10
NOISE_SALT = 0xFFFF  # input noise's RNG salt; every dropout salt is larger


class NextBatch(Op, frozen=True):
    """Copies row `cursor` of each queue to its current tensor, then adds 1 to the int32 cursor.

    Rows are a whole number of 4-byte words.
    """

    WRITES = ("cursor", "currents")
    cursor: Tensor
    queues: tuple[Tensor, ...]
    currents: tuple[Tensor, ...]


class Unfold(Struct, frozen=True):
    """Lays a filter row's taps side by side, so that a few channels still fill a matrix tile.

    Channel t * C + c of column j is channel c of column j * stride - padding + t of an image
    `width` wide, or 0 outside it.
    """

    width: int
    taps: int
    stride: int
    padding: int


class Augment(Op, frozen=True):
    """Makes a batch y from stored images (M x D x H x W x C, unpadded; uint8, uint16 or float32).

    `views` is N x 1 VIEW records, or N x 1 or N x 2 EDITED_VIEW records, which `retouch`,
    `recolour` and the boxes need. Output pixel p of one view is made in this order:

    1. q = warp @ p, plus `elastic` times a field along y and along x. Field a (0 for y) is
       2 * uniform(view key, a, row * width + column) - 1 on the output grid and 0 outside it,
       blurred by a Gaussian of ELASTIC_SIGMA that is cut at ELASTIC_RADIUS and sums to 1.
    2. v = the stored image / full_scale at q: nearest in z, bilinear in y and x. Past an edge
       lies `fill`; `reflect` does not repeat the edge pixel.
    3. With `retouch`, stored pixels first pass through the view's tone curve, if it has one, as
       level = round(255 v) clipped to 0...255, and over 255 again afterwards. Per channel of
       the stored image, in integer arithmetic: STRETCH is (level - lowest) * 255 // (highest -
       lowest); EQUALIZE is (pixels at or below level - pixels at lowest) * 255 // (pixels -
       pixels at lowest); both leave a flat channel alone. POSTERIZE keeps the top tone_level
       bits; SOLARIZE takes levels >= tone_level from 255. Then v += sharpen * (v - the mean of
       the four samples half a pixel diagonally from q).
    4. With `recolour`, v = colour @ (v, 1) for three channels, else colour[0, 0] * v +
       colour[0, 3]; integer images are then clipped to [0, 1].
    5. v = (v - mean) / std.

    The first view is 0 inside its box (cutout). Inside the second's box, the result is moved
    towards it by its `share` (mixup, CutMix). Last, element i of D x H x W x C gains
    noise * (2 * uniform(target key, NOISE_SALT, i) - 1).
    """

    WRITES = ("y",)
    images: Tensor
    views: Tensor
    targets: Tensor
    y: Tensor
    full_scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    fill: Literal["reflect", "edge", "black"] = "reflect"
    elastic: float = 0.0
    noise: float = 0.0
    retouch: bool = False
    recolour: bool = False
    unfold: Unfold | None = None


class LoadFeatures(Op, frozen=True):
    """Makes a batch y from cached features: y[n].flat[i] = table[views[n].image, column + i].

    `table` is M x F float32, unpadded. `views` is N x 1 VIEW records.
    """

    WRITES = ("y",)
    table: Tensor
    views: Tensor
    y: Tensor
    column: int = 0


class Gather(Op, frozen=True):
    """Every reshape, permutation, slice, padding and concatenation, and their gradients.

    Flatten each row (first index) of the sources, without padding, and concatenate them:
    y[row].flat[i] is element table[i] of that, or 0 where table[i] is -1, plus addend[row].flat[i].
    The table may repeat an element. The sources share one dtype, which may differ from that of y
    and of the addend. The addend may be y itself.
    """

    WRITES = ("y",)
    sources: tuple[Tensor, ...]
    y: Tensor
    table: np.ndarray
    addend: Tensor | None = None
