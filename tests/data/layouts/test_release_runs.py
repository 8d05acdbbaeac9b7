"""Runs that release 0.1 trained on photos. scores.json holds what that release then printed."""

import json
import shutil
from pathlib import Path

import pytest

from tests.data.layouts.release_sets import PATHS, write_sets

FIXTURES = Path(__file__).parents[2] / "fixtures/version1/photos"  # never regenerate them
SCORES = json.loads((FIXTURES / "scores.json").read_text())


def assert_scores(cli, model, pinned):
    result = json.loads(cli("test", model, "--json").stdout)
    assert {key: result[key] for key in pinned} == pytest.approx(pinned, abs=1e-4)


@pytest.mark.parametrize("name", PATHS)
@pytest.mark.parametrize("with_config", [False, True])
def test_they_test_and_resume_as_they_did(cli, tmp_path, name, with_config):
    write_sets(tmp_path)
    old = shutil.copy(FIXTURES / f"{name}.safetensors", tmp_path)
    assert_scores(cli, old, SCORES[name]["trained"])
    cli("train", *[f"{name}.yaml"] * with_config, "train.epochs=3", "--resume", old)
    assert_scores(cli, f"Result/{name}/last.safetensors", SCORES[name]["resumed"])
