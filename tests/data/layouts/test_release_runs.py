"""Runs that earlier releases trained on photos. scores.json holds what they then printed."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from cudacnn.data.load import load_dataset
from cudacnn.data.provenance import Provenance
from cudacnn.runs.checkpoint import read_checkpoint
from tests.data.layouts.release_sets import PATHS, write_sets

FIXTURES = Path(__file__).parents[2] / "fixtures"  # never regenerate them


def assert_scores(cli, model, pinned):
    result = json.loads(cli("test", model, "--json").stdout)
    assert {key: result[key] for key in pinned} == pytest.approx(pinned, abs=1e-4)


@pytest.mark.parametrize(("version", "name"), [(v, name) for v in PATHS for name in PATHS[v]])
def test_they_test_and_resume_as_they_did(cli, tmp_path, version, name):
    write_sets(tmp_path)
    folder = FIXTURES / f"version{version}/photos"
    scores = json.loads((folder / "scores.json").read_text())[name]
    old = shutil.copy(folder / f"{name}.safetensors", tmp_path)
    assert_scores(cli, old, scores["trained"])
    for config in [], [f"{name}.yaml"]:
        cli("train", *config, "train.epochs=3", "--resume", old)
        assert_scores(cli, f"Result/{name}/last.safetensors", scores["resumed"])
        shutil.rmtree("Result")


@pytest.mark.parametrize("name", ["dropped_class", "weighted"])
def test_later_folds_go_on_from_one_that_was_drawn_under_earlier_rules(tmp_path, monkeypatch, name):
    write_sets(tmp_path)
    monkeypatch.chdir(tmp_path)
    first = read_checkpoint(FIXTURES / f"version2/photos/{name}.safetensors").provenance
    folds = [first]
    for fold in 2, 3:
        options = first.options.model_copy(update={"folds": 3, "fold": fold})
        data = load_dataset(options, earlier_folds=folds)
        assert (data.classes, data.fingerprint["test"]) == (
            first.classes,
            first.fingerprint["test"],
        )
        assert (data.train.weights is not None) == (name == "weighted")
        folds.append(Provenance.of(options, data))
        assert load_dataset(options, resumed=folds[-1]).fingerprint == data.fingerprint
    validated = np.concatenate([fold.images.validation for fold in folds])
    assert sorted(validated) == sorted(first.images.seen)
