"""Baseline models, trained on the same rows and input features as the networks."""

from dataclasses import replace

import numpy as np

from evowire.data.dataset import MAX_SEARCH_TRAIN_ROWS, Dataset
from evowire.data.layouts import ForecastLayout
from evowire.data.rows import Rows
from evowire.data.schema import Schema
from evowire.evaluation.linear import (
    fit_predict_logistic,
    fit_predict_poisson,
    fit_predict_quantile,
    fit_predict_ridge,
)
from evowire.evaluation.metrics import HoldoutEvaluator
from evowire.evaluation.naive_forecasts import evaluate_naive_forecasts
from evowire.losses import LOG_LINK
from evowire.parallel.fork_pool import open_fork_pool
from evowire.training.tree_models import TreeModel, fit_boosting, ignore_class_count_warning

BOOSTING_NAME = "gradient boosting"
# The maximum number of values in one image or sequence, which a baseline takes as a flat row.
_MAX_LINEAR_VALUES = 4096
_MAX_BOOSTING_VALUES = 256


def _is_applicable(dataset: Dataset, max_values: int) -> bool:
    """Return whether `dataset` has holdout rows, targets, and rows that a baseline can read.

    It cannot read graphs, or images and sequences of more than `max_values` values.
    """
    schema = dataset.schema
    is_too_wide = not schema.has_flat_inputs and dataset.x[0].size > max_values
    is_readable = not is_too_wide and schema.layout.name != "graph"
    return bool(len(dataset.holdout_indices)) and schema.has_targets and is_readable


def _sample_flat_rows(dataset: Dataset, row_indices: np.ndarray) -> Rows:
    max_rows = 2 * MAX_SEARCH_TRAIN_ROWS // (1 if dataset.schema.has_flat_inputs else 8)
    rows = dataset.sample_rows(row_indices, max_rows)
    return replace(rows, x=rows.x.reshape(len(rows), -1))


def evaluate_linear_baseline(dataset: Dataset, refit: bool) -> dict[str, float]:
    """Return the holdout metrics of a linear model, or `{}` if none applies.

    With `refit`, it trains on the train and test rows, as the refitted networks do.
    """
    if not _is_applicable(dataset, _MAX_LINEAR_VALUES):
        return {}
    evaluator = HoldoutEvaluator(dataset)
    schema = dataset.schema
    rows = _sample_flat_rows(
        dataset, dataset.get_seen_indices() if refit else dataset.train_indices
    )
    holdout_x = evaluator.rows.x.reshape(len(evaluator.rows), -1)
    if schema.has_window_features and isinstance(schema.layout, ForecastLayout):
        lag_indices = _find_lag_features(schema)
        rows = replace(rows, x=rows.x[:, lag_indices])
        holdout_x = holdout_x[:, lag_indices]
    return evaluator.compute_metrics(_fit_predict_linear(rows, holdout_x))


def _fit_boosting_baseline(dataset: Dataset, refit: bool, job_count: int) -> TreeModel:
    """Return gradient boosting, with as many rounds as early stopping on the test rows gives.

    With `refit`, it trains again on the train and test rows, unless the train rows were sampled.
    """
    train_rows = _sample_flat_rows(dataset, dataset.train_indices)
    test_rows = _sample_flat_rows(dataset, dataset.test_indices)
    with open_fork_pool(job_count, use_thread_fallback=False) as parallel_map:
        model = fit_boosting(train_rows, test_rows, 0, parallel_map)
        if refit and len(train_rows) == len(dataset.train_indices):
            seen_rows = _sample_flat_rows(dataset, dataset.get_seen_indices())
            return fit_boosting(seen_rows, model.round_count, 0, parallel_map)
    return model


def evaluate_boosting_baseline(
    dataset: Dataset, refit: bool, model: TreeModel | None = None, job_count: int = 1
) -> dict[str, float]:
    """Return the holdout metrics of gradient boosting, or `{}` if it does not apply.

    It is fitted here unless `model` is given.
    """
    if not _is_applicable(dataset, _MAX_BOOSTING_VALUES):
        return {}
    model = model or _fit_boosting_baseline(dataset, refit, job_count)
    evaluator = HoldoutEvaluator(dataset)
    holdout_x = evaluator.rows.x.reshape(len(evaluator.rows), -1)
    return evaluator.compute_metrics(model.predict(holdout_x))


@ignore_class_count_warning()
def evaluate_baselines(
    dataset: Dataset, refit: bool, boosting_model: TreeModel | None = None, job_count: int = 1
) -> dict[str, dict[str, float]]:
    """Return the holdout metrics by name: linear model, boosting, naive forecasts, majority class.

    A baseline that does not apply is absent or maps to `{}`. With `refit`, the first two train on
    the train and test rows. `boosting_model` is the teacher's, which saves fitting another.
    """
    schema = dataset.schema
    metrics = {
        "linear model": evaluate_linear_baseline(dataset, refit),
        BOOSTING_NAME: evaluate_boosting_baseline(dataset, refit, boosting_model, job_count),
    }
    metrics |= evaluate_naive_forecasts(dataset)
    if schema.classes:
        class_totals = dataset.compute_class_totals(dataset.get_seen_indices()).clip(1e-3)
        class_totals = class_totals * (schema.class_weights or 1)
        prior = class_totals / class_totals.sum()
        probabilities = np.tile(prior, (len(dataset.holdout_indices), 1))
        metrics["majority class"] = HoldoutEvaluator(dataset).compute_metrics(
            schema.to_network_outputs(probabilities)
        )
    return metrics


def _find_lag_features(schema: Schema) -> list[int]:
    """Return the indices of the input features that are single lagged values."""
    return [
        index
        for index, feature in enumerate(schema.inputs)
        if feature.window_feature
        and feature.window_feature.step_count == 1
        and not feature.window_feature.difference_order
        and not feature.clips_outliers
        and (feature.log_offset is None or schema.targets[0].is_log_scaled)
    ]


def _fit_predict_linear(train_rows: Rows, new_x: np.ndarray) -> np.ndarray:
    """Fit a linear model, and return scaled targets or logits for `new_x`, like a network."""
    link = train_rows.loss.link
    arguments = (train_rows.x, train_rows.y, train_rows.weights, new_x)
    if link is LOG_LINK:
        return link.to_outputs(fit_predict_poisson(*arguments))
    if train_rows.loss.quantile:
        return fit_predict_quantile(*arguments, train_rows.loss.quantile)
    if not train_rows.is_classification:
        return fit_predict_ridge(*arguments)
    labels = train_rows.class_codes
    class_count = train_rows.y.shape[1] + link.reference_class_count
    probabilities = np.full((len(new_x), class_count), 1e-7)
    train_classes = np.unique(labels)
    if len(train_classes) > 1:
        probabilities[:, train_classes] += fit_predict_logistic(
            train_rows.x, labels, train_rows.weights, new_x
        )
    else:
        probabilities[:, train_classes] += 1.0
    if link.reference_class_count:
        return np.log(probabilities[:, 1:] / probabilities[:, :1])
    return np.log(probabilities)
