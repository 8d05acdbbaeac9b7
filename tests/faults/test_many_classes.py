"""Memory must not grow with classes squared, or with images times classes."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from cudacnn.inference import metrics
from tests import tiny
from tests.faults.running import metrics as metrics_of


@pytest.mark.parametrize("classes, scored, chunk_values, most_bytes", [
    (6_000, 3000, 1 << 18, 70e6),  # with smaller chunks; one array of all probabilities has 72 MB
    pytest.param(100_000, 1000, metrics.CHUNK_VALUES, 400e6, marks=pytest.mark.slow),
])  # fmt: skip
def test_training_the_report_and_test_stay_in_bounded_memory(
    cli, tmp_path, monkeypatch, classes, scored, chunk_values, most_bytes
):
    monkeypatch.setattr(metrics, "CHUNK_VALUES", chunk_values)
    config = tiny.write_config(
        tmp_path,
        data={"validation": 0},
        network=[{"type": "SoftMax"}],
        train={"epochs": 1, "batch_size": 64},
        report=True,
    )
    rng, arrays = np.random.default_rng(0), {"classes": np.arange(classes).astype(str)}
    for split, count in ("train", 256), ("test", scored):
        arrays[f"{split}_images"] = rng.integers(0, 256, (count, 3, 3), np.uint8)
        arrays[f"{split}_labels"] = rng.integers(0, classes, count)
    np.savez("tiny.npz", **arrays)
    tracemalloc.start()
    try:
        cli("train", config)
        result = cli.json("test")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (result["images"], len(result["classes"])) == (scored, classes)
    assert peak < most_bytes
    assert Path("Result/tiny/report.html").stat().st_size < 1e6


def test_scores_do_not_depend_on_the_chunks(cli, config, unbroken, monkeypatch):
    test = "test", unbroken, unbroken, "--vote", "--json"
    whole = json.loads(cli(*test).stdout)
    monkeypatch.setattr(metrics, "CHUNK_VALUES", 15)
    chunked = json.loads(cli(*test).stdout)
    assert chunked["classes"] == whole["classes"] and chunked["models"] == whole["models"]
    assert chunked["loss"] == pytest.approx(whole["loss"], rel=1e-5)
    cli("train", config, "--output", "chunked")
    assert metrics_of("chunked")[-1] == pytest.approx(metrics_of(unbroken)[-1], rel=1e-5)
