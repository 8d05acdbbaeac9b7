import numpy as np
import pytest

from cudacnn.training.linear_probe import Ridge, fit_probe


def clusters(counts, distance, seed=0, width=200):
    """Each class is shifted along an axis of its own, in unit noise about a large common mean."""
    labels = np.repeat(np.arange(len(counts)), counts)
    noise = np.random.default_rng(seed).standard_normal((len(labels), width))
    return 30 + noise + distance * np.eye(width)[labels].dot(rotation(width)), labels


def rotation(width):
    return np.linalg.qr(np.random.default_rng(9).standard_normal((width, width)))[0]


def fitted(features, labels, classes, weights=None):
    weights = np.ones(len(labels)) if weights is None else weights
    return fit_probe(features, labels, classes, weights, np.arange(len(labels)) % 5)


@pytest.mark.parametrize("images", [8, 40], ids=["dual", "primal"])
def test_ridge_converges_to_weighted_least_squares(images):
    rng = np.random.default_rng(0)
    x, y, weights = rng.normal(3, 2, (images, 12)), rng.random((images, 2)), rng.random(images)
    weight, bias = Ridge(x, y, weights).solve(1e-10)
    design, root = np.column_stack([x, np.ones(images)]), np.sqrt(weights)[:, None]
    expected = design @ np.linalg.lstsq(design * root, y * root)[0]
    np.testing.assert_allclose(x @ weight + bias, expected, atol=1e-5)


def test_random_labels_are_fitted_but_score_at_chance_out_of_fold():
    features, labels = clusters([40, 40], distance=0)
    probe = fitted(features, labels, 2)
    assert (probe.logits(features).argmax(1) == labels).mean() > 0.9
    assert (probe.out_of_fold.argmax(1) == labels).mean() < 0.65


def test_a_rare_class_is_found_about_as_often_as_a_common_one():
    features, labels = clusters([8, 150], distance=4)
    probe = fitted(features, labels, 2, 1 / np.bincount(labels)[labels])
    new, truth = clusters([500, 500], distance=4, seed=1)
    right = probe.logits(new).argmax(1) == truth
    assert min(right[:500].mean(), right[500:].mean()) > 0.9


def test_the_scale_of_the_features_does_not_matter():
    features, labels = clusters([20, 20, 20], distance=3)
    faint = 5 + features / 1000
    logits = [fitted(each, labels, 3).logits(each) for each in (features, faint)]
    np.testing.assert_allclose(*logits, atol=1e-2)


def test_one_image_of_each_class_gives_a_head_but_no_evidence():
    features, labels = clusters([1, 1, 1], distance=30)
    probe = fitted(features, labels, 3)
    assert not probe.scored.any()
    assert probe.logits(clusters([1, 1, 1], 30, seed=1)[0]).argmax(1).tolist() == [0, 1, 2]


def test_identical_features_and_an_empty_class_give_finite_logits():
    probe = fitted(np.ones((10, 4), np.float32), np.arange(10) % 2, 3)
    assert all(np.isfinite(each).all() for each in probe)


def test_each_of_several_labels_gets_its_own_odds():
    def draw(seed):
        rng = np.random.default_rng(seed)
        flags = rng.random((400, 3)) < [0.5, 0.1, 0]
        return rng.standard_normal((400, 20)) + 3 * flags @ rotation(20)[:3], flags

    probe, (new, truth) = fitted(*draw(0), 3), draw(1)
    probabilities = 1 / (1 + np.exp(-probe.logits(new)))
    np.testing.assert_allclose(probabilities.mean(0), truth.mean(0), atol=0.04)
    assert ((probabilities > 0.5) == truth).mean(0).min() > 0.9
