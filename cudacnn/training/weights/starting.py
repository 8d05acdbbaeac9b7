"""The weights that a new run starts from, and the normalisation that they expect."""

import math

import numpy as np
from msgspec.structs import replace

from cudacnn.config import Config
from cudacnn.data import Dataset
from cudacnn.layers import Network
from cudacnn.layers.dense import SoftMax
from cudacnn.training.weights.pretrained import Pretrained

SAMPLE_VALUES = 1 << 22  # for whitening: over a million patches


def with_normalisation(dataset: Dataset, pretrained: Pretrained) -> Dataset:
    """Gives the data the mean and deviation that the pretrained filters expect, if those fit."""
    if len(pretrained.mean) != dataset.preprocessing.shape[3]:
        return dataset
    known = replace(dataset.preprocessing, mean=pretrained.mean, std=pretrained.std)
    return replace(dataset, preprocessing=known)


def normalised(dataset: Dataset, samples: np.ndarray) -> np.ndarray:
    split, preprocessing = dataset.train, dataset.preprocessing
    images = split.read(split.rows[samples]) / np.float32(preprocessing.full_scale)
    # A whole image of each, since NumPy is slow over a short inner axis.
    images -= np.full(images.shape[1:], preprocessing.mean, np.float32)
    images /= np.full(images.shape[1:], preprocessing.std, np.float32)
    return images


def starting_arrays(
    config: Config, dataset: Dataset, network: Network, pretrained: Pretrained | None = None
) -> dict[str, np.ndarray]:
    def sample() -> np.ndarray:
        count = len(dataset.train)
        stride = math.ceil(count * dataset.train.images[0].size / SAMPLE_VALUES)
        return normalised(dataset, np.arange(0, count, stride))

    given = pretrained.parameters_for(config, network, dataset.classes) if pretrained else {}
    drawn = network.initial_values(config.train.seed, sample, network.parameters.keys() - given)
    if pretrained:
        # A few images cannot train a head's random start away: it stays as noise in the logits.
        heads = [layer for layer in network.layers if isinstance(layer, SoftMax)]
        plain = [head for head in heads if head.init == "uniform" and not head.init_scale]
        for name in drawn.keys() & {f"{head.name}.weight" for head in plain}:
            drawn[name] = np.zeros_like(drawn[name])
    return given | drawn
