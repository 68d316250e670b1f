"""Holdout metrics: the error with its confidence interval, and per-target or per-class metrics."""

from importlib import import_module

import numpy as np

from evowire.data.dataset import Dataset
from evowire.data.schema import Schema

_CONFIDENCE_LEVEL = 0.95
# Limits rows × classes in the ranking metrics. More would not change the third digit.
_MAX_RANKED_VALUES = 400_000


def compute_confusion_matrix(
    probabilities: np.ndarray, y_true: np.ndarray, schema: Schema, weights: np.ndarray | None = None
) -> np.ndarray:
    """Return the weighted counts, shape (actual classes, predicted classes)."""
    class_count = len(schema.classes)
    cell_indices = y_true.astype(int) * class_count + schema.predict_class_codes(probabilities)
    return np.bincount(cell_indices, weights, class_count**2).reshape(class_count, class_count)


def _compute_confidence_interval(losses: np.ndarray, weights: np.ndarray) -> dict[str, float]:
    """Return the mean loss as "error", and its 95% confidence interval as "low" and "high".

    `losses` and `weights` are sums per independent cluster of rows; a single cluster gives no
    interval. The interval is Student's t on the jackknife of the log mean, because a percentile
    bootstrap has only 80% coverage with nine clusters.
    """
    from scipy.special import stdtrit  # SciPy is slow to import.

    mean = losses.sum() / weights.sum()
    cluster_count = len(losses)
    if cluster_count < 2:
        return {"error": mean}
    jackknife_means = (losses.sum() - losses) / (weights.sum() - weights)
    log_means = np.log(np.maximum(jackknife_means, 1e-3 * max(mean, 1e-30)))
    standard_error = log_means.std() * (cluster_count - 1) ** 0.5
    t_quantile = stdtrit(cluster_count - 1, (1 + _CONFIDENCE_LEVEL) / 2)
    factor = np.exp(min(t_quantile * standard_error, 30))
    return {"error": mean, "low": mean / factor, "high": mean * factor}


def compute_ranking_metrics(
    probabilities: np.ndarray, is_positive: np.ndarray, weights: np.ndarray
) -> tuple[float, float]:
    """Return the ROC AUC and the average precision of one class's `probabilities`, shape (rows,).

    `is_positive` marks the rows of that class. One sort serves both metrics, which is five times as
    fast as calling `roc_auc_score` and `average_precision_score`.
    """
    from sklearn import config_context
    from sklearn.metrics import confusion_matrix_at_thresholds

    with config_context(assume_finite=True, skip_parameter_validation=True):
        _, false_positives, _, true_positives, _ = confusion_matrix_at_thresholds(
            is_positive, probabilities, pos_label=True, sample_weight=weights
        )
    recalls = np.r_[0, true_positives / true_positives[-1]]
    false_positive_rates = np.r_[0, false_positives / false_positives[-1]]
    precisions = true_positives / (true_positives + false_positives)
    return float(np.trapezoid(recalls, false_positive_rates)), float(np.diff(recalls) @ precisions)


class HoldoutEvaluator:
    """Computes metrics for any model's outputs on the holdout rows."""

    def __init__(self, dataset: Dataset, schema: Schema | None = None) -> None:
        """Load the holdout rows of `dataset`.

        `schema` defaults to `dataset.schema`, and may differ from it in the decision threshold and
        the positive class.
        """
        holdout_indices = dataset.holdout_indices
        self.dataset = dataset
        self.schema = schema or dataset.schema
        self.rows = dataset.holdout_rows
        self.raw_rows = dataset.x[holdout_indices] if self.schema.has_window_features else None
        self.y_true = dataset.y[holdout_indices]
        self.sample_weights = dataset.sample_weights[holdout_indices]
        self.cluster_ids = dataset.get_cluster_ids(holdout_indices)
        if self.schema.classes and len(self.rows):
            # The import takes 0.6 s, so it is done once here instead of in each forked worker.
            import_module("sklearn.metrics")

    def compute_metrics(self, outputs: np.ndarray) -> dict[str, float]:
        """Return the "holdout_*" metrics of `outputs`, or `{}` without holdout rows.

        `outputs` are scaled targets or logits, with one row per holdout row.
        """
        rows = self.rows
        schema = self.schema
        if not len(rows):
            return {}
        outputs = rows.apply_floors(outputs)
        if rows.loss.is_mean_based:
            row_losses = rows.loss.compute_row_losses(outputs, rows.y) * rows.weights
            means = _compute_confidence_interval(
                np.bincount(self.cluster_ids, row_losses),
                np.bincount(self.cluster_ids, rows.weights),
            )
            losses = {name: rows.loss.transform_mean(float(mean)) for name, mean in means.items()}
        else:
            losses = {"error": rows.compute_mean_loss(outputs)}
        metrics = {name: schema.compute_error(loss) for name, loss in losses.items()}
        metrics["rows"] = len(rows)
        if schema.has_targets:
            predictions = schema.decode_outputs(outputs, self.raw_rows)
            if schema.classes:
                metrics |= self._compute_classification_metrics(predictions)
            else:
                metrics |= self._compute_regression_metrics(predictions)
        return {f"holdout_{name}": value for name, value in metrics.items()}

    def _compute_regression_metrics(self, predictions: np.ndarray) -> dict[str, float]:
        metrics = {}
        targets = self.schema.targets
        for target, y_pred, y_true in zip(targets, predictions.T, self.y_true.T, strict=True):
            name = target.name
            absolute_errors = abs(y_pred - y_true)
            mse = self._compute_weighted_mean(absolute_errors**2)
            if target.is_log_scaled or len(targets) > 1 or self.rows.loss.is_surrogate:
                metrics[f"rmse_{name}"] = mse**0.5
            if self.rows.loss.tilt:
                metrics[f"coverage_{name}"] = self._compute_weighted_mean(y_true <= y_pred)
            if target.is_log_scaled and not self.schema.has_log_link:
                relative_errors = absolute_errors / y_true
                metrics[f"relative_error_{name}"] = self._compute_weighted_mean(relative_errors)
            metrics[f"worst_miss_{name}"] = float(absolute_errors.max())
            if y_true.min() > 0:
                metrics[f"worst_share_{name}"] = float((absolute_errors / y_true).max())
            if np.ptp(y_true) > 0:
                deviations = y_true - self._compute_weighted_mean(y_true)
                metrics[f"r2_{name}"] = 1 - mse / self._compute_weighted_mean(deviations**2)
        return metrics

    def _compute_classification_metrics(self, probabilities: np.ndarray) -> dict[str, float]:
        """Return overall and per-class metrics. Macro averages skip classes without support."""
        y_true = self.y_true[:, 0]
        classes = self.schema.classes
        matrix = compute_confusion_matrix(probabilities, y_true, self.schema, self.sample_weights)
        support = matrix.sum(axis=1)
        true_positives = matrix.diagonal()
        recalls = true_positives / support.clip(1e-30)
        precisions = true_positives / matrix.sum(axis=0).clip(1e-30)
        metrics = {
            "accuracy": true_positives.sum() / support.sum(),
            "balanced_accuracy": recalls[support > 0].mean(),
        }
        row_slice = slice(_MAX_RANKED_VALUES // len(classes))
        class_codes = list(range(len(classes)))
        if len(classes) == 2:
            class_codes = [self.dataset.get_positive_class(self.schema)]
        ranking_metrics = []
        for code in class_codes:
            is_positive = y_true[row_slice] == code
            if 0 < is_positive.sum() < len(is_positive):
                ranking_metrics.append(
                    compute_ranking_metrics(
                        probabilities[row_slice, code], is_positive, self.sample_weights[row_slice]
                    )
                )
        if ranking_metrics:
            metrics["roc_auc"], metrics["average_precision"] = np.mean(ranking_metrics, axis=0)
        for code in np.flatnonzero(support).tolist():
            metrics[f"recall_{classes[code]}"] = recalls[code]
            metrics[f"precision_{classes[code]}"] = precisions[code]
        return {name: float(value) for name, value in metrics.items()}

    def _compute_weighted_mean(self, values: np.ndarray) -> float:
        return float(np.average(values, weights=self.sample_weights))
