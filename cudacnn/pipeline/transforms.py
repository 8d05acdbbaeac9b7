"""How stored images become the network's input: the crop, and the records that `Augment` reads."""

import functools
from dataclasses import dataclass

import numpy as np

from cudacnn.config import AugmentOptions, Config
from cudacnn.data import Preprocessing
from cudacnn.kernels import ops, records
from cudacnn.kernels.tensor import Tensor
from cudacnn.layers import Network, NetworkError
from cudacnn.layers.geometry import describe, triple
from cudacnn.layers.plan.inference import Source


@dataclass(frozen=True)
class InputTransform:
    """Triples are (depth, height, width)."""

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
        return self.stored - self.crop

    @property
    def centre(self) -> np.ndarray:
        """Of the plain view, in the stored image."""
        return self.crop // 2 + (self.grid - 1) / 2

    @property
    def mirror(self) -> np.ndarray:
        return np.array([axis in self.augment.flip_axes for axis in ("depth", "height", "width")])

    def views(self, linear: np.ndarray, centres: np.ndarray) -> np.ndarray:
        """Views whose middles are at `centres`, and whose steps are `linear` (n x 3 x 3) ones."""
        views = np.zeros(len(linear), records.VIEW)
        views["warp"][:, :, :3] = linear
        views["warp"][:, :, 3] = centres - linear @ ((self.grid - 1) / 2)
        views["colour"] = np.eye(3, 4)
        return views

    def source(self, images: Tensor, training: bool) -> Source:
        numbers, augment = self.preprocessing, self.augment
        source = functools.partial(
            ops.Augment,
            images,
            full_scale=numbers.full_scale,
            mean=numbers.mean,
            std=numbers.std,
            fill=augment.fill,
        )
        if not training:
            return source
        jitter = augment.brightness, augment.contrast, augment.saturation, augment.hue
        retouch = augment.randaugment is not None
        return functools.partial(
            source,
            elastic=augment.elastic,
            noise=augment.noise,
            retouch=retouch,
            recolour=retouch or any(jitter),
        )


def rotations(degrees: np.ndarray) -> np.ndarray:
    """In the plane of height and width."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    matrices = np.tile(np.eye(3), (len(degrees), 1, 1))
    matrices[:, 1, 1], matrices[:, 1, 2], matrices[:, 2, 1], matrices[:, 2, 2] = cos, sin, -sin, cos
    return matrices


def build_network(config: Config, transform: InputTransform, classes: int) -> Network:
    shape, augment = transform.preprocessing.shape, config.augment
    if (transform.grid < 1).any():
        raise config.error("augment.crop", f"`crop` leaves nothing of images of {describe(shape)}")
    for key in ("saturation", "hue"):
        if getattr(augment, key) and shape[3] != 3:
            raise config.error(f"augment.{key}", f"`{key}` needs colour images")
    if "depth" in augment.flip_axes and shape[0] == 1:
        raise config.error("augment.flip_axes", "only volumes have a depth to flip")
    for key in ("shift", "cutout"):
        if getattr(augment, key) >= max(shape[1:3]):
            problem = f"`{key}` is as large as images of {describe(shape)}"
            raise config.error(f"augment.{key}", problem)
    try:
        return Network(config.layers, (*transform.grid.tolist(), shape[3]), classes)
    except NetworkError as error:
        raise config.network_error(error) from None
