import numpy as np
import pytest

from cudacnn.inference.metrics import MAX_CLASSES_FOR_AUC, Scores


def test_roc_auc_counts_the_pairs_that_are_ranked_rightly():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 3, 50)
    probabilities = (rng.random((50, 4)) + np.eye(4)[labels] / 3).round(1)  # with many ties
    scores = Scores.joined([Scores.of(probabilities[p], labels[p]) for p in np.s_[:20, 20:]])
    expected = [
        np.mean(np.sign(column[labels == c, None] - column[labels != c])) / 2 + 0.5
        for c, column in enumerate(probabilities.T[:3])
    ]
    np.testing.assert_allclose(scores.class_roc_auc, [*expected, np.nan])
    assert scores.roc_auc == pytest.approx(np.mean(expected))


def test_the_figures_of_a_score():
    answers = np.eye(4)[[0, 0, 0, 1, 1, 0, 2, 0]] * 0.6 + [0.1, 0.15, 0.1, 0.05]
    scores = Scores.of(answers, np.array([0, 0, 0, 0, 1, 1, 2, 2]))
    assert (scores.accuracy, scores.top(2)) == (5 / 8, 6 / 8)
    assert scores.balanced_accuracy == pytest.approx(7 / 12)
    assert scores.interval == pytest.approx((0.3057, 0.8632), abs=1e-4)
    np.testing.assert_allclose(scores.precision, [3 / 5, 1 / 2, 1, np.nan])
    np.testing.assert_allclose(scores.recall, [3 / 4, 1 / 2, 1 / 2, np.nan])
    np.testing.assert_allclose(scores.class_f1, [2 / 3, 1 / 2, 2 / 3, np.nan])
    np.testing.assert_allclose(scores.class_specificity, [2 / 4, 5 / 6, 1, 1])
    assert scores.specificity == pytest.approx((2 / 4 + 5 / 6 + 1) / 3)


def test_what_is_undefined_is_nan():
    alone = Scores.of(np.eye(2)[[0, 1]], np.array([0, 0]))
    many = Scores.of(np.eye(MAX_CLASSES_FOR_AUC + 1)[:2], np.array([0, 1]))
    assert np.isnan([alone.roc_auc, alone.specificity, many.roc_auc]).all()


def test_average_precision_is_the_mean_precision_at_each_positive():
    rng = np.random.default_rng(0)
    labels = rng.random((60, 3)) < [0.5, 0.1, 0]
    probabilities = (rng.random((60, 3)) * 0.8 + labels / 5).round(1)
    scores = Scores.joined([Scores.of(probabilities[p], labels[p]) for p in np.s_[:20, 20:]])
    expected = [
        np.mean([truth[column >= p].mean() for p in column[truth]])
        for column, truth in zip(probabilities.T[:2], labels.T, strict=False)
    ]
    np.testing.assert_allclose(scores.class_average_precision, [*expected, np.nan])
    assert scores.mean_average_precision == pytest.approx(np.mean(expected))


def test_several_labels_are_scored_one_by_one():
    labels = np.array([[1, 1], [1, 0], [0, 0], [0, 1]], bool)
    scores = Scores.of(np.array([[0.9, 0.8], [0.6, 0.7], [0.1, 0.2], [0.3, 0.4]]), labels)
    assert (scores.accuracy, scores.f1, scores.balanced_accuracy) == (0.5, 0.75, 0.75)
    np.testing.assert_allclose(scores.confidence, [0.8, 0.6, 0.8, 0.6])
    np.testing.assert_allclose(scores.recall_intervals[1], [0.0945, 0.9055], atol=1e-4)
