"""The threshold of an anomaly score, and its metrics on the holdout rows and labeled anomalies."""

from collections.abc import Callable
from statistics import NormalDist

import numpy as np

from evowire.data.anomaly_rows import MAX_REFERENCE_ROWS
from evowire.data.anomaly_spec import MAX_SCORE
from evowire.data.dataset import MAX_SEARCH_TEST_ROWS, Dataset
from evowire.data.layouts import SegmentLayout
from evowire.data.schema import Schema
from evowire.evaluation.metrics import compute_ranking_metrics
from evowire.network.base import Network

THRESHOLD_METRIC = "threshold"  # Its column in front.csv.
FOREST_NAME = "isolation forest"
# A threshold lies above the normal scores by this range, so that rounding flags no tied rows.
_MARGIN_RANGE = (0.001, 0.05)
_MIN_LOGGED_SCORE = 0.3
_MAX_HOLDOUT_ROWS = 65_536
_HISTOGRAM_BIN_COUNT = 40
_HISTOGRAM_END_RANGE = (1.1, 3.0)  # In multiples of the threshold.

ScoreFunction = Callable[[np.ndarray], np.ndarray]  # from raw rows to shape (rows, 1 or 2)


def count_independent_test_rows(dataset: Dataset) -> float:
    """Return the number of test rows, or of test windows that would fit without overlap."""
    layout = dataset.schema.layout
    overlap = max(layout.size / layout.stride, 1) if isinstance(layout, SegmentLayout) else 1
    return min(len(dataset.test_indices), MAX_SEARCH_TEST_ROWS) / overlap


def compute_threshold(
    compute_scores: ScoreFunction, dataset: Dataset, false_positive_rate: float
) -> float:
    """Return the score that a new normal row exceeds with the probability `false_positive_rate`.

    It is the conformal quantile of the test rows. If those are too few for that rate, their
    highest score is raised as if their tail were log-normal.
    """
    scores = compute_scores(dataset.x[dataset.test_indices[:MAX_SEARCH_TEST_ROWS]])[:, 0]
    rank = round((len(scores) + 1) * (1 - false_positive_rate))
    threshold = np.sort(scores)[min(rank, len(scores)) - 1]
    gap = scores[scores > threshold].min(initial=threshold) - threshold
    lowest_rate = 1 / (max(count_independent_test_rows(dataset), 1) + 1)
    if false_positive_rate < lowest_rate:
        distance = NormalDist().inv_cdf(lowest_rate) - NormalDist().inv_cdf(false_positive_rate)
        log_scores = np.log(np.maximum(scores, _MIN_LOGGED_SCORE))
        threshold = np.exp(log_scores.max() + distance * log_scores.std())
    return float(min(threshold + np.clip(gap / 2, *_MARGIN_RANGE), MAX_SCORE - 1))


def evaluate_scores(
    compute_scores: ScoreFunction, threshold: float, dataset: Dataset
) -> dict[str, float]:
    """Return the false-positive rate and, if there are labeled anomalies, the ranking metrics."""
    row_indices = dataset.holdout_indices[:_MAX_HOLDOUT_ROWS]
    if not len(row_indices):
        return {}
    scores = compute_scores(dataset.x[row_indices])[:, 0]
    metrics = {"false_positive_rate": float(np.mean(scores > threshold))}
    if dataset.anomalies is not None:
        anomaly_scores = compute_scores(dataset.anomalies)[:, 0]
        metrics["detection_rate"] = float(np.mean(anomaly_scores > threshold))
        is_anomaly = np.arange(len(scores) + len(anomaly_scores)) >= len(scores)
        metrics["roc_auc"], _ = compute_ranking_metrics(
            np.r_[scores, anomaly_scores], is_anomaly, np.ones(len(is_anomaly))
        )
    return {f"holdout_{name}": value for name, value in metrics.items()}


def evaluate_network(
    network: Network, dataset: Dataset, false_positive_rate: float
) -> dict[str, float]:
    """Return the threshold and the holdout metrics of an anomaly `network`."""
    schema = dataset.schema

    def compute_scores(raw_rows: np.ndarray) -> np.ndarray:
        return network.predict_targets(raw_rows, schema)

    threshold = compute_threshold(compute_scores, dataset, false_positive_rate)
    metrics: dict[str, float] = {}
    if len(dataset.holdout_indices):
        loss = network.compute_mean_loss(dataset.holdout_rows, schema)
        metrics["holdout_error"] = schema.compute_error(loss)
        metrics["holdout_rows"] = len(dataset.holdout_indices)
    return (
        metrics
        | evaluate_scores(compute_scores, threshold, dataset)
        | {THRESHOLD_METRIC: threshold}
    )


def compute_score_histograms(
    network: Network, schema: Schema, dataset: Dataset
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return bin edges, and the fractions per bin of the evaluation rows and of any anomalies.

    The last bin includes all higher scores, such as those of the range check.
    """
    assert schema.anomaly
    _, row_indices = dataset.get_evaluation_split()
    rows_by_label = {"normal": dataset.x[row_indices[:_MAX_HOLDOUT_ROWS]]}
    if dataset.anomalies is not None:
        rows_by_label["labeled anomalies"] = dataset.anomalies
    scores_by_label = {
        label: network.predict_targets(raw_rows, schema)[:, 0]
        for label, raw_rows in rows_by_label.items()
    }
    all_scores = np.concatenate(list(scores_by_label.values()))
    threshold = schema.anomaly.threshold
    max_score = np.clip(all_scores.max(), *np.multiply(threshold, _HISTOGRAM_END_RANGE))
    bin_edges = np.linspace(min(all_scores.min(), threshold), max_score, _HISTOGRAM_BIN_COUNT + 1)
    return bin_edges, {
        label: np.histogram(np.minimum(scores, max_score), bin_edges)[0] / len(scores)
        for label, scores in scores_by_label.items()
    }


def evaluate_anomaly_baselines(
    dataset: Dataset, false_positive_rate: float
) -> dict[str, dict[str, float]]:
    """Return the holdout metrics of an isolation forest and of the neighbor distance."""
    from sklearn.ensemble import IsolationForest

    if dataset.anomalies is None or not len(dataset.holdout_indices):
        return {}
    encode_inputs = dataset.schema.encode_inputs
    forest = IsolationForest(random_state=0)
    forest.fit(dataset.encode_rows(dataset.train_indices[:MAX_REFERENCE_ROWS]).x)
    score_functions: dict[str, ScoreFunction] = {
        FOREST_NAME: lambda rows: -forest.score_samples(encode_inputs(rows))[:, None],
        "nearest neighbors": lambda rows: dataset.neighbor_scorer.compute_scores(
            encode_inputs(rows)
        ),
    }
    return {
        name: evaluate_scores(
            function, compute_threshold(function, dataset, false_positive_rate), dataset
        )
        for name, function in score_functions.items()
    }
