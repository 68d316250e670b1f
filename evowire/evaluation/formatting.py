"""Text for a run's metrics and warnings, shared by the terminal, the report and notebooks."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from evowire.data.dataset import Dataset
from evowire.data.schema import Schema

# With fewer test rows, the standard error of an error is about a quarter of its value.
_MIN_TEST_ROWS = 30
_MIN_TEST_ROWS_PER_CLASS = 5
_MAX_BASELINE_ERROR_RATIO = 1.01  # Above this ratio, a network counts as worse than the baseline.


class MetricDescription(NamedTuple):
    label_template: str  # {} is replaced by a target or class name.
    explanation: str
    is_percentage: bool = False


# The keys are the prefixes of metric names, after "holdout_".
METRIC_DESCRIPTIONS = {
    "error": MetricDescription(
        "holdout_error", "the test error, on rows that the search never used; report this one"
    ),
    "accuracy": MetricDescription("accuracy", "the fraction of correct predictions", True),
    "balanced_accuracy": MetricDescription("balanced accuracy", "the mean per-class recall", True),
    "false_positive_rate": MetricDescription(
        "false-positive rate", "the fraction of normal rows that are flagged", True
    ),
    "detection_rate": MetricDescription(
        "detection rate", "the fraction of labeled anomalies that are flagged", True
    ),
    "roc_auc": MetricDescription("ROC AUC", "the area under the ROC curve; 0.5 is random"),
    "average_precision": MetricDescription(
        "average precision", "over all thresholds; with two classes, for the positive class"
    ),
    "recall_": MetricDescription("recall of {}", "true positives / actual positives", True),
    "precision_": MetricDescription(
        "precision of {}", "true positives / predicted positives", True
    ),
    "coverage_": MetricDescription(
        "coverage of {}", "the fraction of rows at or below the prediction", True
    ),
    "rmse_": MetricDescription("RMSE of {}", "the root mean squared error"),
    "relative_error_": MetricDescription(
        "mean relative error of {}", "the absolute error divided by the actual value", True
    ),
    "worst_miss_": MetricDescription("max absolute error of {}", "in the target's units"),
    "worst_share_": MetricDescription(
        "max relative error of {}", "the absolute error divided by the actual value", True
    ),
    "r2_": MetricDescription("R² of {}", "the fraction of the variance that is explained"),
}


def format_number(value: float | None) -> str:
    if value is None or math.isnan(value):
        return "-"
    return str(value) if isinstance(value, int) else f"{value:.4g}"


def format_metrics(metrics: Mapping[str, float | None]) -> dict[str, tuple[str, str]]:
    """Return the formatted value and the explanation of each holdout metric, by display label."""
    formatted_metrics = {}
    for name, value in metrics.items():
        if value is None:  # A front row has this as its holdout_error without holdout rows.
            continue
        for prefix, description in METRIC_DESCRIPTIONS.items():
            suffix = name.removeprefix(f"holdout_{prefix}")
            if suffix == name or prefix.endswith("_") != bool(suffix):
                continue
            label = description.label_template.format(suffix)
            text = f"{value:.1%}" if description.is_percentage else format_number(value)
            formatted_metrics[label] = (text, description.explanation)
    return formatted_metrics


def build_result_warnings(
    holdout_error: float | None,
    baseline_metrics: Mapping[str, Mapping[str, float]],
    small_sample_warning: str,
) -> list[str]:
    """Return warnings: if `holdout_error` exceeds a baseline's by 1%, and `small_sample_warning`.

    `holdout_error` is the recommended network's, or None without holdout rows. An empty
    `small_sample_warning` is omitted.
    """
    better_baselines = []
    for name, metrics in baseline_metrics.items():
        if "holdout_error" not in metrics or holdout_error is None:
            continue
        if holdout_error > _MAX_BASELINE_ERROR_RATIO * metrics["holdout_error"]:
            better_baselines.append(f"{name} {format_number(metrics['holdout_error'])}")
    messages = []
    if better_baselines:
        messages.append(
            "The recommended network is worse than a baseline: "
            f"holdout_error {format_number(holdout_error)}; {', '.join(better_baselines)}."
        )
    if small_sample_warning:
        messages.append(small_sample_warning)
    return messages


def describe_retraining(metrics: Mapping[str, float]) -> str:
    """Return a sentence that compares a retrained network's `metrics` with the previous one's."""
    texts = []
    for prefix in ("cross_validated", "previous"):
        accuracy = metrics.get(f"{prefix}_accuracy")
        accuracy_text = "" if accuracy is None else f" (accuracy {accuracy:.1%})"
        texts.append(format_number(metrics[f"{prefix}_error"]) + accuracy_text)
    return "cross-validated error {} on the new rows, where the previous network has {}".format(
        *texts
    )


def describe_constraints(schema: Schema) -> list[str]:
    """Return a sentence for each direction in which `schema` constrains a column."""
    subject, sign = "The prediction", 1
    if schema.classes:
        class_code = 1 if schema.positive_class is None else schema.positive_class
        subject = f"The probability of {schema.classes[class_code]!r}"
        sign = 1 if class_code else -1
    sentences = []
    for direction, verb in ((sign, "falls"), (-sign, "rises")):
        indices = {item.column_index for item in schema.inputs if item.direction == direction}
        if names := [schema.columns[index].name for index in sorted(indices)]:
            sentences.append(f"{subject} never {verb} as {' or '.join(names)} rises.")
    return sentences


def describe_evaluation_rows(dataset: Dataset) -> str:
    """Return a label for the rows that confusion matrices, importance and fit plots use."""
    if len(dataset.holdout_indices):
        return "holdout rows"
    return "test rows, before any refit"


def build_small_sample_warning(dataset: Dataset) -> str:
    """Return a warning if there are under 30 test rows, or under 5 of any class, else "".

    With cross-validation, the train rows count as test rows too.
    """
    test_indices = dataset.test_indices if dataset.fold_ids is None else dataset.get_seen_indices()
    template = "The networks were selected on only {}, so the selection has high variance."
    if len(test_indices) < _MIN_TEST_ROWS:
        return template.format(f"{len(test_indices)} test rows")
    if classes := dataset.schema.classes:
        counts = [int((dataset.y[test_indices, 0] == code).sum()) for code in range(len(classes))]
        if min(counts) < _MIN_TEST_ROWS_PER_CLASS:
            minority_class = classes[counts.index(min(counts))]
            return template.format(f"{min(counts)} test rows of {minority_class!r}")
    return ""
