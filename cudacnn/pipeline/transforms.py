"""How stored images become the network's input: the crop, and the records that `Augment` reads."""

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np
from msgspec import Struct

from cudacnn.config import AugmentOptions
from cudacnn.data import Preprocessing
from cudacnn.kernels import ops, records
from cudacnn.kernels.tensor import Tensor
from cudacnn.layers.geometry import triple


class InputTransform(Struct, frozen=True):
    """The geometry of the network's input, and its records. Triples are (depth, height, width)."""

    preprocessing: Preprocessing
    augment: AugmentOptions

    @property
    def stored(self) -> np.ndarray:
        return np.array(self.preprocessing.shape[:3])

    @property
    def crop(self) -> np.ndarray:
        return np.array(triple(self.augment.crop, self.preprocessing.shape[0], 0))

    @property
    def grid(self) -> np.ndarray:
        """The size of the network's input."""
        return self.stored - self.crop

    @property
    def centre(self) -> np.ndarray:
        """The centre of the centre crop, in the stored image's coordinates."""
        return self.crop // 2 + (self.grid - 1) / 2

    @property
    def mirror(self) -> np.ndarray:
        return np.array([axis in self.augment.flip_axes for axis in ("depth", "height", "width")])

    @property
    def recolours(self) -> bool:
        augment = self.augment
        jitter = augment.brightness, augment.contrast, augment.saturation, augment.hue
        return augment.randaugment is not None or any(jitter)

    @property
    def has_boxes(self) -> bool:
        return bool(self.augment.cutout) or self.augment.mixes

    @property
    def view_type(self) -> np.dtype:
        """The type of a training image's records."""
        return records.EDITED_VIEW if self.recolours or self.has_boxes else records.VIEW

    def shrunk_grid(self, size: float | None) -> np.ndarray:
        """The grid with `size` as its shorter side or, below 1, as its scale. None leaves it."""
        depth, *plane = self.grid
        size = size or min(plane)
        ratio = size if size < 1 else size / min(plane)
        return np.array([depth, *(max(round(side * ratio), 1) for side in plane)])

    def shrink(self, views: np.ndarray, size: float | None) -> None:
        """Makes views that were drawn for the full grid show the same scene on a smaller one."""
        if size is None:
            return
        steps = self.grid / self.shrunk_grid(size)
        warps = views["warp"]
        for row, axis in itertools.product((1, 2), repeat=2):
            # Output pixel p becomes the full grid's (p + 1/2) * step - 1/2.
            warps[..., row, 3] += warps[..., row, axis] * (steps[axis] - 1) / 2
            warps[..., row, axis] *= steps[axis]
        if self.has_boxes:
            views["box"] = np.rint(views["box"] / steps[1:].repeat(2))

    def views(
        self,
        depth_steps: np.ndarray,
        planes: np.ndarray,
        centres: np.ndarray,
        out: np.ndarray | None = None,
    ) -> np.ndarray:
        """Affine warps from output pixels to stored ones, about `centres`.

        Each scales the depth, and maps the height-width plane by one of `planes` (n x 2 x 2).
        """
        views = np.empty(len(centres), records.VIEW) if out is None else out
        plain = np.zeros(1, views.dtype)
        if views.dtype == records.EDITED_VIEW:
            plain["colour"] = np.eye(3, 4)
        raw = np.dtype((np.void, views.itemsize))  # NumPy copies records field by field
        views.view(raw)[:] = plain.view(raw)
        warps, middle = views["warp"], ((self.grid - 1) / 2).tolist()
        # An entry at a time, since NumPy is slow over a short inner axis.
        warps[:, 0, 0], warps[:, 0, 3] = depth_steps, centres[:, 0] - depth_steps * middle[0]
        for row in 1, 2:
            by_y, by_x = planes[:, row - 1].T
            warps[:, row, 1], warps[:, row, 2] = by_y, by_x
            warps[:, row, 3] = centres[:, row] - by_y * middle[1] - by_x * middle[2]
        return views

    def source(self, images: Tensor, training: bool) -> Callable[..., ops.Augment]:
        preprocessing, augment = self.preprocessing, self.augment
        source = functools.partial(
            ops.Augment,
            images,
            full_scale=preprocessing.full_scale,
            mean=preprocessing.mean,
            std=preprocessing.std,
            fill=augment.fill,
        )
        if not training:
            return source
        return functools.partial(
            source,
            elastic=augment.elastic,
            noise=augment.noise,
            retouch=augment.randaugment is not None,
            recolour=self.recolours,
        )


def rotations(degrees: np.ndarray) -> np.ndarray:
    """Rotation matrices for the height-width plane: n x 2 x 2."""
    radians = degrees * (math.pi / 180)
    cos, sin = np.cos(radians), np.sin(radians)
    return np.array([[cos, -sin], [sin, cos]]).T  # each entry is contiguous
