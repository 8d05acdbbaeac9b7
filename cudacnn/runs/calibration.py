"""What a model learns after its weights: how to scale and decide, and what its images are like.

Checkpoints hold it as tensors whose names start with `calibration:`.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from msgspec import Struct

PREFIX = "calibration:"
DESCRIPTORS = ("direction", "features", "pixels", "layout")  # see inference/novelty.py
BY_CLASS = ("bias", "class_weights", "thresholds")


class Gaussian(NamedTuple):
    """A mean for each class, and one shared covariance that is low-rank plus isotropic.

    Up to a factor, the squared Mahalanobis distance of an offset d is |d|^2 - |axes @ d|^2.
    """

    means: np.ndarray  # classes x width
    axes: np.ndarray  # rank x width, perhaps of rank 0; orthogonal, and each shorter than 1
    limit: np.ndarray  # one number: an image that is farther than this from every mean is unknown


class HeldOutPredictions(NamedTuple):
    """Calibrated predictions for images that the model did not learn from, to choose thresholds."""

    probabilities: np.ndarray  # images x classes
    labels: np.ndarray  # as a DataSplit has them
    digests: np.ndarray


class Calibration(Struct, frozen=True):
    """The defaults leave a network's answers as they are."""

    temperature: float = 1.0
    bias: np.ndarray | float = 0.0  # for each class; it undoes the weights of training
    class_weights: np.ndarray | float = 1.0  # the label has the highest probability times weight
    thresholds: np.ndarray | float = 0.5  # in a multi-label model, the probability that each needs
    gaussians: tuple[Gaussian, ...] = ()  # one for each of DESCRIPTORS
    held_out: HeldOutPredictions | None = None

    def scaled(self, logits: np.ndarray) -> np.ndarray:
        return logits / self.temperature + self.bias

    @staticmethod
    def from_tensors(tensors: Mapping[str, np.ndarray]) -> "Calibration":
        def group(name: str, fields: tuple[str, ...]) -> list[np.ndarray]:
            return [tensors[key] for f in fields if (key := f"{PREFIX}{name}.{f}") in tensors]

        if f"{PREFIX}temperature" not in tensors:
            return Calibration()
        held_out = group("held_out", HeldOutPredictions._fields)
        return Calibration(
            tensors[f"{PREFIX}temperature"].item(),
            **{name: tensors[key] for name in BY_CLASS if (key := PREFIX + name) in tensors},
            gaussians=tuple(Gaussian(*group(name, Gaussian._fields)) for name in DESCRIPTORS),
            held_out=HeldOutPredictions(*held_out) if held_out else None,
        )

    def tensors(self) -> dict[str, np.ndarray]:
        numbers = "temperature", *BY_CLASS
        tensors = {name: np.array(getattr(self, name), np.float32, ndmin=1) for name in numbers}
        groups = [*zip(DESCRIPTORS, self.gaussians, strict=True), ("held_out", self.held_out)]
        for name, group in groups:
            if group:
                tensors |= {f"{name}.{field}": array for field, array in group._asdict().items()}
        return {PREFIX + name: array for name, array in tensors.items()}
