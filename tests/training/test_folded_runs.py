"""Whole runs whose batch norms are folded into convolutions, against runs that fold nothing."""

import pytest

from cudacnn.layers.plan import folding
from tests import tiny
from tests.devices import any_gpu
from tests.faults.running import command, needs_mpi

pytestmark = pytest.mark.slow
NETWORK = [
    {"name": "stem", "type": "Conv", "channels": 4, "kernel": 3, "bias": False},
    {"name": "stem_norm", "type": "BatchNorm", "activation": "tanh"},  # no kink for fp16 to cross
    {"name": "wide", "type": "Conv", "channels": 16, "kernel": 1},
    {"name": "norm", "type": "BatchNorm", "activation": "silu"},
    {"name": "head", "type": "SoftMax"},
]
# The CPU has the reference for a folded plan, though it never chooses one.
FOLD_ON_THE_CPU = """
from cudacnn.layers.plan import StepOptions, folding
from cudacnn.training.step import engine
folding.saving = lambda *_: print("folded") or 1e9
engine.StepOptions = lambda **options: StepOptions(**options | {"memory_bound": True})
"""


@pytest.fixture
def config(tmp_path):
    """The last batch of an epoch is short, and the norm is frozen in the second epoch."""
    train = {"epochs": 2, "batch_size": 6, "accumulate": 2, "lr": 0.02}
    groups = [{"match": "norm", "stop": 0.5}]
    return tiny.write_config(tmp_path, 40, network=NETWORK, train=train | {"groups": groups})


@pytest.mark.parametrize("precision, tolerance", [("fp32", 1e-4), ("fp16", 5e-3)])
@pytest.mark.uses_gpu
def test_with_accumulation_and_phases(cli, config, monkeypatch, precision, tolerance):
    momenta = set()
    monkeypatch.setattr(folding, "saving", lambda conv, norm, _: momenta.add(norm.momentum) or 1e9)
    cli("train", config, "--device", "cpu", "--output", "cpu")
    assert not momenta
    with any_gpu():
        cli("train", config, f"train.precision={precision}", "--output", "gpu")
    assert momenta == {0.1, None}
    found = tiny.tensors("gpu")  # in fp16 it has the loss scale too
    tiny.assert_tensors_close(found, tiny.tensors("cpu"), tolerance)


@needs_mpi
def test_on_two_ranks(cli, config):
    arguments = "train", config, "train.accumulate=1", "--device", "cpu", "--output"
    command(*arguments, "plain", ranks=2)
    assert "folded" in command(*arguments, "run", ranks=2, prelude=FOLD_ON_THE_CPU).stdout
    tiny.assert_close("run", "plain", 1e-4)
