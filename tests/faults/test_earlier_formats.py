"""Checkpoints that earlier releases wrote open, answer as they did, and resume.

Never regenerate the fixtures: they stand for users' old runs.
"""

import json
import shutil

import numpy as np
import pytest

import cudacnn
from cudacnn.data import Preprocessing
from cudacnn.runs.checkpoint import read_checkpoint, read_record, read_tensors
from cudacnn.runs.folders import find_model
from cudacnn.runs.migration import FORMAT_VERSION, upgrade
from cudacnn.training.finishing import calibration_of
from tests import tiny
from tests.faults.running import ROOT, metrics

FIXTURES = ROOT / "tests/fixtures"


def assert_predicts(model, pinned):
    predictions = cudacnn.load(model, "cpu").predict(np.load("tiny.npz")["test_images"][:4])
    np.testing.assert_allclose(tiny.probabilities(predictions), pinned, atol=1e-4)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION))
def test_it_opens_and_resumes_within_its_epoch(cli, tmp_path, version):
    shutil.copy(FIXTURES / "version1/tiny.npz", tmp_path)
    old = shutil.copy(FIXTURES / f"version{version}/stopped.safetensors", tmp_path)
    pinned = json.loads((FIXTURES / f"version{version}/probabilities.json").read_text())
    assert_predicts(old, pinned["stopped"])
    resumed = cli("train", "--resume", old, "--device", "cpu").stderr
    assert "resuming at epoch 2, step" in resumed and "applying the change" not in resumed
    assert len(metrics("Result/tiny")) == 3
    last = tmp_path / "Result/tiny/last.safetensors"
    assert_predicts(last, pinned["finished"])
    assert read_tensors(last)[0]["format_version"] == str(FORMAT_VERSION)


@pytest.mark.parametrize(
    ("version", "layout", "views"), [(1, "plain", "combinations"), (2, "auto", None)]
)
def test_its_config_keeps_the_defaults_of_its_release(version, layout, views):
    path = FIXTURES / f"version{version}/stopped.safetensors"
    checkpoint = read_checkpoint(path)
    assert (checkpoint.config.data.layout, checkpoint.config.vote.views) == (layout, views)
    assert read_record(path) == checkpoint.record


def test_an_earlier_run_is_calibrated_only_on_request(cli, tmp_path):
    shutil.copy(FIXTURES / "version1/tiny.npz", tmp_path)
    cli("train", "--resume", shutil.copy(FIXTURES / "version2/stopped.safetensors", tmp_path))
    assert not calibration_of(read_checkpoint(find_model("Result/tiny")))
    cli("train", "--resume", "Result/tiny", "calibrate=true")
    assert calibration_of(read_checkpoint(find_model("Result/tiny")))


@pytest.mark.parametrize(("mean", "std", "black"), [(0.4, 0.3, 0), (0.0, 0.9, None)])
def test_the_moments_of_floats_without_a_range_show_whether_they_have_a_black(mean, std, black):
    stored = {"shape": [1, 4, 4, 1], "dtype": "float32", "full_scale": 1.0, "fit": "crop"}
    fields = {
        "preprocessing": stored | {"mean": [mean], "std": [std]},
        "progress": {"finished": None},
        "config": "",
    }
    upgrade(FIXTURES / "old.safetensors", 2, fields, {})
    assert Preprocessing.from_json(json.dumps(fields["preprocessing"])).black == black
