import numpy as np
import pytest

from cudacnn.inference.metrics import Scores
from cudacnn.report.charts import confusion, precision_recall


def test_the_commonest_mistake_is_right_among_very_many_classes():
    probabilities = np.zeros((1, 100_000), np.float32)
    probabilities[0, 99_998] = 1
    scores = Scores.of(probabilities, np.array([99_999], np.int32))
    assert confusion(scores)[0] == [(99_999, 99_998, 1)]


def test_a_precision_recall_line_encloses_the_average_precision():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 12, 900)
    scores = Scores.of(rng.random((900, 12)) + np.eye(12)[labels] * np.linspace(1, 0, 12), labels)
    lines = precision_recall(scores)
    assert [line.column for line in lines] == [*range(4, 12)]
    for line in lines:
        recall, precision = np.array([p.split(",") for p in line.points.split()], float).T / 100
        assert np.trapezoid(precision, recall) == pytest.approx(line.average_precision, abs=0.002)
