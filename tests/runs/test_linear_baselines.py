"""The linear baselines and the ranking metrics on edge-case inputs."""

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from evowire.evaluation.linear import fit_predict_logistic, fit_predict_ridge
from evowire.evaluation.metrics import compute_ranking_metrics

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("target_count", [1, 2])
def test_ridge_recovers_a_linear_function_from_collinear_columns(target_count):
    x = np.random.default_rng(0).normal(size=(100, 5)).astype(np.float32)
    x[:, 3], x[:, 4] = x[:, 0], 1.0
    y = x[:, :target_count] + 5
    np.testing.assert_allclose(
        fit_predict_ridge(x[:80], y[:80], np.ones(80), x[80:]), y[80:], atol=1e-3
    )


def test_baselines_without_features_predict_weighted_mean():
    x = np.empty((4, 0))
    labels = np.array([0, 0, 2, 2])
    weights = np.array([1.0, 1.0, 3.0, 3.0])
    np.testing.assert_allclose(fit_predict_ridge(x, labels[:, None], weights, x[:1]), [[1.5]])
    np.testing.assert_allclose(
        fit_predict_logistic(x, labels, weights, x[:1]), [[0.25, 0.75]], atol=1e-3
    )


def test_logistic_regression_does_not_warn_with_one_row_per_class():
    x, labels = np.eye(30), np.arange(30)
    assert np.array_equal(fit_predict_logistic(x, labels, np.ones(30), x).argmax(axis=1), labels)


@pytest.mark.parametrize("decimals", [0, 1, 9])
def test_ranking_metrics_match_scikit_learn_with_ties_and_weights(decimals):
    rng = np.random.default_rng(0)
    probabilities = rng.random(500).round(decimals)
    is_positive = rng.random(500) < probabilities / 2 + 0.1
    weights = np.float32(rng.random(500))
    expected = [
        score_function(is_positive, probabilities, sample_weight=weights)
        for score_function in (roc_auc_score, average_precision_score)
    ]
    actual = compute_ranking_metrics(probabilities, is_positive, weights)
    assert actual == pytest.approx(expected, abs=1e-12)
