"""The comparison is fair only if PyTorch is given the same networks."""

import math

import pytest
import torch

from benchmarks.cpu import predicting, training
from benchmarks.workloads import Workload
from cudacnn.training.step.engine import Engine

NETWORKS = training.NETWORKS | {
    name: Workload(name, 2, predicting.SIDE, classes=1000) for name in predicting.NETWORKS
}


@pytest.mark.parametrize(
    "name", [n if n == "plain" else pytest.param(n, marks=pytest.mark.slow) for n in NETWORKS]
)
def test_both_sides_have_weights_of_the_same_sizes(name):
    workload = NETWORKS[name]
    network = Engine(workload.config(), workload.dataset(), "fp32", streams=False).network
    ours = [math.prod(each.shape) for each in network.parameters.values() if each.kind == "weight"]
    with torch.device("meta"):
        model = workload.in_torch()
        images = torch.empty(2, workload.channels, workload.side, workload.side)
        assert model(images).shape == (2, workload.classes)
    weights = (each for name, each in model.named_parameters() if name.endswith("weight"))
    assert sorted(ours) == sorted(each.numel() for each in weights if each.ndim > 1)
