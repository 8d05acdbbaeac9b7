"""Records what timm's own networks give, so that the tests of our recipes need no timm or download.

With timm installed, `python -m tests.layers.backbones` writes the fixture again.
"""

import json
import math
import zlib
from pathlib import Path
from unittest import mock

import numpy as np

FIXTURE = Path(__file__).parents[1] / "fixtures" / "timm_logits.json"
IN_TIMM = {
    "convnext_tiny": "convnext_tiny",
    "dinov2_base": "vit_base_patch14_reg4_dinov2",
    "dinov2_small": "vit_small_patch14_reg4_dinov2",
    "efficientnet_b0": "efficientnet_b0",
    "mobilenetv3_large": "mobilenetv3_large_100",
    "mobilenetv3_small": "mobilenetv3_small_100",
}
CLASSES = 5


def uniform(name, shape):
    """From -1 to 1. NumPy promises that RandomState's stream never changes."""
    return np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)


def shape_for(recipe):
    return (1, 42, 70, 3) if "dinov2" in recipe else (1, 64, 64, 3)


def images(recipe):
    return uniform("images", (2, *shape_for(recipe))).astype(np.float32)


def weights(shapes):
    """Each depends on its name and shape, so the logits differ unless all of those agree."""

    def draw(name, shape):
        if len(shape) > 1:
            return uniform(name, shape) * math.sqrt(4 / math.prod(shape[1:]))
        return uniform(name, shape) / 4 + (not name.endswith(("bias", "running_mean")))

    return {name: draw(name, shape) for name, shape in shapes.items()}


def record(name):
    import timm
    import torch

    any_size = {"dynamic_img_size": True} if "dinov2" in name else {}
    model = timm.create_model(name, num_classes=CLASSES, **any_size).double().eval()
    shapes = {key: tuple(t.shape) for key, t in model.state_dict().items() if t.ndim}
    model.load_state_dict({k: torch.tensor(v) for k, v in weights(shapes).items()}, strict=False)
    with mock.patch.object(torch.Tensor, "float", torch.Tensor.double):  # timm resamples in float32
        logits = model(torch.tensor(images(name)[:, 0]).double().movedim(3, 1))
    return {"shapes": digest(shapes), "logits": logits.tolist()}


def digest(shapes):
    return zlib.crc32(repr(sorted(shapes.items())).encode())


if __name__ == "__main__":
    FIXTURE.write_text(json.dumps({k: record(v) for k, v in IN_TIMM.items()}, indent=1) + "\n")
