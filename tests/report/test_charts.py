import numpy as np

from cudacnn.inference.metrics import Scores
from cudacnn.report.charts import confusion


def test_the_commonest_mistake_is_right_among_very_many_classes():
    probabilities = np.zeros((1, 100_000), np.float32)
    probabilities[0, 99_998] = 1
    scores = Scores.of(probabilities, np.array([99_999], np.int32))
    assert confusion(scores)[0] == [(99_999, 99_998, 1)]
