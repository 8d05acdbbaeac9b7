"""RandAugment's tone curves on both back ends, against the formulas of `ops.Augment`."""

import numpy as np
import pytest

from cudacnn.kernels import ops, records
from cudacnn.kernels.cpu import CpuBackend
from cudacnn.kernels.tensor import Tensor, constant
from tests.kernels.harness import backends

TONES = [
    (records.TONE_NONE, 0), (records.TONE_STRETCH, 0), (records.TONE_EQUALIZE, 0),
    *((records.TONE_POSTERIZE, bits) for bits in (1, 4, 8)),
    *((records.TONE_SOLARIZE, threshold) for threshold in (0, 128, 255, 256)),
]  # fmt: skip
NOISE = np.random.default_rng(0).integers(50, 201, (20, 20))
PLANES = {
    "grey": NOISE,
    "mostly black": np.where(NOISE < 170, 0, NOISE),
    "mostly white": np.where(NOISE < 170, 255, NOISE),
    "one black pixel": np.where(np.arange(400).reshape(20, 20), NOISE, 0),
    "every level": np.arange(400).reshape(20, 20) % 256,
    "two levels": 255 * (NOISE > 100),
    "all black": 0 * NOISE,
    "all white": 0 * NOISE + 255,
}


def toned(plane, tone, level):
    low, high = plane.min(), plane.max()
    if tone == records.TONE_STRETCH and low < high:
        return (plane - low) * 255 // (high - low)
    if tone == records.TONE_EQUALIZE and low < high:
        at_or_below, lowest = (plane[..., None] >= plane.ravel()).sum(-1), (plane == low).sum()
        return (at_or_below - lowest) * 255 // (plane.size - lowest)
    if tone == records.TONE_POSTERIZE:
        return plane >> (8 - level) << (8 - level)
    return np.where((tone == records.TONE_SOLARIZE) & (plane >= level), 255 - plane, plane)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_each_curve_on_each_kind_of_channel(device):
    backend = CpuBackend("fp32") if device == "cpu" else backends("plain")[-1]
    image = np.stack(list(PLANES.values()), -1).astype(np.uint8)[None, None]
    views = np.zeros((len(TONES), 1), records.EDITED_VIEW)
    views["warp"], (views["tone"][:, 0], views["tone_level"][:, 0]) = (
        np.eye(3, 4),
        np.array(TONES).T,
    )
    targets = constant("targets", np.zeros(len(TONES), records.TARGET))
    y = Tensor("y", (len(TONES), *image.shape[1:]), persistent=True)
    given = constant("images", image), constant("views", views), targets
    in_levels = (0.0,) * len(PLANES), (1 / 255,) * len(PLANES)
    backend.load([[ops.Augment(*given, y, 255.0, *in_levels, retouch=True)]])[0]()

    for tone, result in zip(TONES, backend.read(y)(), strict=True):
        for channel, (name, plane) in enumerate(PLANES.items()):
            found, expected = result[0, ..., channel], toned(plane, *tone)
            np.testing.assert_allclose(found, expected, atol=1e-3, err_msg=f"{tone} of {name}")
