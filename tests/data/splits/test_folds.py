import numpy as np
import pytest

from cudacnn.data.splits.folds import assign_folds


def counts_of(labels, assigned, folds):
    counts = np.zeros((labels.max() + 1, folds), int)
    np.add.at(counts, (labels, assigned), 1)
    return counts


@pytest.mark.parametrize("folds", [2, 3, 7])
def test_classes_and_folds_are_as_even_as_can_be(folds):
    labels = np.repeat(np.arange(12), [100, 31, 7, 2, *[1] * 8])
    keys = np.random.default_rng(0).integers(0, 2**63, len(labels), np.uint64)
    assigned = assign_folds(labels, keys, folds)
    counts = counts_of(labels, assigned, folds)
    assert np.ptp(counts, axis=1).max() <= 1 and np.ptp(counts.sum(0)) <= 1
    order = np.random.default_rng(1).permutation(len(labels))
    np.testing.assert_array_equal(assign_folds(labels[order], keys[order], folds), assigned[order])


@pytest.mark.parametrize("mixed", [False, True], ids=["of one class", "of several"])
def test_groups_stay_whole_and_classes_nearly_even(mixed):
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(150), rng.integers(1, 12, 150))
    labels = rng.choice(3, len(groups), p=[0.7, 0.2, 0.1])
    labels = labels if mixed else labels[groups]
    assigned = assign_folds(labels, rng.integers(0, 2**63, 150, np.uint64)[groups], 5)
    assert len(set(zip(groups, assigned, strict=True))) == 150
    counts = counts_of(labels, assigned, 5)
    assert np.ptp(counts, axis=1).max() <= 6


def test_as_many_groups_as_folds_leave_none_empty():
    labels, keys = np.array([0, 0, 1, 1, 2, 3]), np.array([5, 5, 6, 6, 7, 8], np.uint64)
    assert set(assign_folds(labels, keys, 4)) == {0, 1, 2, 3}
