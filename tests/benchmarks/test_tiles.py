"""The comparison of tiles, over the stand-in for CUDA. No figure here is a GPU's."""

import json
import subprocess
import sys

import pytest

from benchmarks.acceptance.runner import ROOT
from benchmarks.tiles import runner_up, shape_of
from cudacnn.kernels.cuda.gemm import tiles
from cudacnn.kernels.cuda.runtime.survey import H100
from tests.emulator import standin


def test_runners_up_have_other_shapes_until_none_is_left():
    gemm = tiles.GemmShape(4096, 256, 1024)
    options = tiles.gemm_options(gemm, H100)
    shapes = set(map(shape_of, options))
    ranked = [runner_up(rank, options, H100) for rank in range(len(shapes) + 1)]
    assert ranked[0] == tiles.choose(options, H100) and ranked[-1] == ranked[-2]
    assert set(map(shape_of, ranked)) == shapes


@pytest.mark.slow
@pytest.mark.uses_gpu
def test_every_convolution_is_tried_with_each_rival(tmp_path):
    pytest.importorskip("cupy")
    saved = tmp_path / "trials.json"
    command = [sys.executable, "-m", "benchmarks.tiles", "mnist", "--rivals=1", "--json", saved]
    output = subprocess.check_output(command, cwd=ROOT, env=standin.environment(dry=True))
    trials = json.loads(saved.read_text())
    assert len(trials) == 5 and all(name in output.decode() for name in trials)
    assert all(first[1] != second[1] for first, second in trials.values())
