"""Runs that earlier releases trained on photos. scores.json holds what they then printed."""

import json
import shutil
from pathlib import Path

import pytest

from tests.data.layouts.release_sets import PATHS, write_sets

FIXTURES = Path(__file__).parents[2] / "fixtures"  # never regenerate them


def assert_scores(cli, model, pinned):
    result = json.loads(cli("test", model, "--json").stdout)
    assert {key: result[key] for key in pinned} == pytest.approx(pinned, abs=1e-4)


@pytest.mark.parametrize(("version", "name"), [(v, name) for v in PATHS for name in PATHS[v]])
@pytest.mark.parametrize("with_config", [False, True])
def test_they_test_and_resume_as_they_did(cli, tmp_path, version, name, with_config):
    write_sets(tmp_path)
    folder = FIXTURES / f"version{version}/photos"
    scores = json.loads((folder / "scores.json").read_text())[name]
    old = shutil.copy(folder / f"{name}.safetensors", tmp_path)
    assert_scores(cli, old, scores["trained"])
    cli("train", *[f"{name}.yaml"] * with_config, "train.epochs=3", "--resume", old)
    assert_scores(cli, f"Result/{name}/last.safetensors", scores["resumed"])
