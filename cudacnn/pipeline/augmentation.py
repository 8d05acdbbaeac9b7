"""Draws each training image's view. A draw depends on the image's key alone, never on its batch."""

import itertools
import math
import zlib

import numpy as np

from cudacnn.config.schema import RandAugment
from cudacnn.data.pixels import LUMA
from cudacnn.kernels import random, records
from cudacnn.pipeline.transforms import InputTransform, rotations

MAX_ASPECT = 4 / 3
DISCRETE_KEYS = {"crop", "shift", "flip", "flip_axes", "fill"}
COLOUR_KEYS = ("hue", "saturation", "brightness", "contrast")
MAX_FEW_VIEWS = 32
OPERATIONS = (
    "none", "shear_x", "shear_y", "move_x", "move_y", "rotate", "brightness",
    "saturation", "contrast", "sharpen", "posterize", "solarize", "stretch", "equalize",
)  # fmt: skip
RANDAUGMENT_RANGES = {"rotate": 30, "brightness": 0.9, "contrast": 0.9, "saturation": 0.9}


class Rng:
    """A counter-based RNG. Each purpose has its own stream, so augmentations are independent."""

    def __init__(self, keys: np.ndarray) -> None:
        self.keys = keys

    def unit(self, purpose: str, count: int = 0) -> np.ndarray:
        """One number in [0, 1) for each key, or a row of `count`."""
        keys = random.derive(self.keys, zlib.crc32(purpose.encode()))
        # Column-major, like the other n x 3 arrays here: NumPy is slow over a short inner axis.
        numbers = random.uniform(keys, np.arange(count or 1)[:, None]).T
        return numbers if count else numbers[:, 0]

    def signed(self, purpose: str, count: int = 0) -> np.ndarray:
        return 2.0 * self.unit(purpose, count) - 1


def draw_views(
    transform: InputTransform,
    keys: np.ndarray,
    flips: np.ndarray | None = None,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Draws a view for each key. `flips` (n x 3) gives each axis's flip; by default, at random."""
    augment, rng, count = transform.augment, Rng(keys), len(keys)
    steps, centres = np.ones((count, 3), np.float32, "F"), np.empty((count, 3), np.float32, "F")
    centres[:] = ((transform.grid - 1) / 2).astype(np.float32)
    if transform.crop.any():
        centres += np.floor(rng.unit("crop", 3) * (transform.crop + 1))
    if augment.resized_crop:
        steps[:, 1:], centres[:, 1:] = _resized_crop(transform, rng, augment.resized_crop)
    if augment.shift:
        shifts = np.floor(rng.unit("shift", 3) * (2 * augment.shift + 1)) - augment.shift
        centres += shifts * (transform.stored > 1)
    if augment.scale:
        steps[:, 1:] /= 1 + augment.scale * rng.signed("scale", 2)
    if augment.flip:
        flipped = (rng.unit("flip", 3) < 0.5 if flips is None else flips) & transform.mirror
        steps *= 1 - 2 * flipped.astype(np.int8)

    limits = {key: getattr(augment, key) for key in ("rotate", *COLOUR_KEYS)}
    none = np.zeros(count, np.float32)
    amounts = {key: limit * rng.signed(key) if limit else none for key, limit in limits.items()}
    chosen = _randaugment(rng, augment.randaugment) if augment.randaugment else {}
    for key in chosen.keys() & RANDAUGMENT_RANGES:
        amounts[key] = amounts[key] + RANDAUGMENT_RANGES[key] * chosen[key]
    planes = rotations(amounts["rotate"])
    planes *= steps[:, None, 1:]
    if chosen:
        planes[:, :, 0] += 0.3 * chosen["shear_x"][:, None] * planes[:, :, 1]
        planes[:, :, 1] += 0.3 * chosen["shear_y"][:, None] * planes[:, :, 0]
        centres[:, 1:] += (
            0.45 * np.stack([chosen["move_y"], chosen["move_x"]], 1) * transform.grid[1:]
        )

    views = np.empty(count, transform.view_type) if out is None else out
    transform.views(steps[:, 0], planes, centres, views)
    views["key"] = keys
    if transform.recolours:
        _recolour(transform, views, *(amounts[key] for key in COLOUR_KEYS))
    if chosen:
        _retouch(views, chosen)
    if augment.cutout:
        views["box"] = boxes(transform, rng, "cutout", np.full((count, 2), augment.cutout))
    return views


def few_views(transform: InputTransform) -> np.ndarray | None:
    """Every view that `draw_views` can give, or None if there are many."""
    augment = transform.augment
    if augment.model_dump(exclude_defaults=True).keys() - DISCRETE_KEYS:
        return None
    shifts = augment.shift * (transform.stored > 1)
    offsets = [range(-s, crop + s + 1) for crop, s in zip(transform.crop, shifts, strict=True)]
    steps = [(1, -1) if augment.flip and mirrors else (1,) for mirrors in transform.mirror]
    if math.prod(map(len, offsets + steps)) > MAX_FEW_VIEWS:
        return None
    choices = np.array(list(itertools.product(*offsets, *steps)), float)
    planes = np.eye(2) * choices[:, None, 4:]
    return transform.views(choices[:, 3], planes, (transform.grid - 1) / 2 + choices[:, :3])


def mix_in(
    transform: InputTransform, keys: np.ndarray, partners: np.ndarray, draws: np.ndarray
) -> None:
    """Sets the partners' boxes and shares, from beta draws (n x 2: mixup's and CutMix's)."""
    augment, rng, plane = transform.augment, Rng(keys), transform.grid[1:]
    cuts = rng.unit("cut") < (0.5 if augment.mixup and augment.cutmix else bool(augment.cutmix))
    patches = boxes(transform, rng, "cutmix", np.rint(np.sqrt(draws[:, 1:]) * plane))
    partners["box"] = np.where(cuts[:, None], patches, [0, plane[0], 0, plane[1]])
    partners["share"] = np.where(cuts, 1, draws[:, 0])


def mixed_fractions(partners: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """The fraction of each mixed image that comes from its partner."""
    top, bottom, left, right = partners["box"].T
    return partners["share"] * (bottom - top) * (right - left) / grid[1:].prod()


def boxes(transform: InputTransform, rng: Rng, purpose: str, sizes: np.ndarray) -> np.ndarray:
    """Boxes of those sizes, centred at random pixels and clipped to the image."""
    plane = transform.grid[1:]
    starts = np.floor(rng.unit(purpose, 2) * plane) - sizes // 2
    return np.stack([starts.clip(0, plane), (starts + sizes).clip(0, plane)], 2).reshape(-1, 4)


def _resized_crop(
    transform: InputTransform, rng: Rng, least: float
) -> tuple[np.ndarray, np.ndarray]:
    side = np.sqrt(least + (1 - least) * rng.unit("area"))
    aspect = np.sqrt(MAX_ASPECT ** rng.signed("aspect"))
    sizes = np.minimum(np.stack([side / aspect, side * aspect], 1), 1) * transform.stored[1:]
    corners = rng.unit("corner", 2) * (transform.stored[1:] - sizes)
    return sizes / transform.grid[1:], corners + (sizes - 1) / 2


def _randaugment(rng: Rng, options: RandAugment) -> dict[str, np.ndarray]:
    """Each operation's strength for each image, as a signed fraction of its maximum."""
    picks = (rng.unit("operation", options.operations) * len(OPERATIONS)).astype(int)
    signs = np.copysign(options.magnitude / 30, rng.signed("direction", len(OPERATIONS)))
    return {name: signs[:, i] * (picks == i).any(1) for i, name in enumerate(OPERATIONS)}


def _retouch(views: np.ndarray, chosen: dict[str, np.ndarray]) -> None:
    views["sharpen"] = 0.9 * chosen["sharpen"]
    for name, tone, weakest, reach in (
        ("posterize", records.TONE_POSTERIZE, 8, 4),
        ("solarize", records.TONE_SOLARIZE, 256, 256),
        ("stretch", records.TONE_STRETCH, 0, 0),
        ("equalize", records.TONE_EQUALIZE, 0, 0),
    ):
        picked = chosen[name] != 0
        views["tone"][picked] = tone
        views["tone_level"][picked] = np.rint(weakest - reach * abs(chosen[name][picked]))


def _recolour(
    transform: InputTransform,
    views: np.ndarray,
    hue: np.ndarray,
    saturation: np.ndarray,
    brightness: np.ndarray,
    contrast: np.ndarray,
) -> None:
    """Sets the colour matrices. Hue turns about the grey axis, and contrast about the mean."""
    gain, slope = np.maximum(1 + brightness, 0), np.maximum(1 + contrast, 0)
    scale, offset = gain * slope, gain * (1 - slope) * np.mean(transform.preprocessing.mean)
    colours, augment = views["colour"], transform.augment
    for channel in range(3):
        colours[:, channel, channel], colours[:, channel, 3] = scale, offset
    mixes_channels = augment.hue or augment.saturation or augment.randaugment
    if mixes_channels and transform.preprocessing.shape[3] == 3:
        angles, identity = 2 * np.pi * hue[:, None, None], np.eye(3)
        cos, sin = np.cos(angles), np.sin(angles)
        turn = cos * identity + (1 - cos) / 3 + sin * np.cross(identity, np.full(3, 3**-0.5))
        saturate = identity + np.maximum(saturation, -1)[:, None, None] * (identity - LUMA)
        colours[:, :, :3] = scale[:, None, None] * (saturate @ turn)
