"""Retraining a network on new rows, with the prior's strength chosen by cross-validation."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from evowire.data.dataset import MAX_SEARCH_TRAIN_ROWS, Dataset
from evowire.data.folds import assign_folds
from evowire.data.labeled_rows import LabeledRows
from evowire.data.layouts import WindowLayout
from evowire.data.rows import Rows
from evowire.data.schema import Schema
from evowire.errors import InputError
from evowire.laws.network import LawNetwork
from evowire.laws.retraining import AnchoredLawFitter
from evowire.network.graph import FeedforwardNetwork
from evowire.training.anchored_fit import AnchoredFitter
from evowire.training.compiled.engine import load_kernels

MIN_ROWS = 3
_PRIOR_STRENGTHS = 10.0 ** np.arange(3, -7, -1)
_MAX_LEAVE_ONE_OUT_ROWS = 20
_FOLD_COUNT = 5
_MIN_GROUP_COUNT = 3  # With fewer groups, rows are assigned to folds regardless of their group.
_MAX_LOSS_RATIO = 1.5  # Above this multiple of the best loss, weaker priors only overfit more.
_REFERENCE_ROW_COUNT = 1024


@dataclass(frozen=True)
class Retraining:
    dataset: Dataset  # the new rows
    network: FeedforwardNetwork  # trained on all of them
    evaluation_network: FeedforwardNetwork  # trained without `dataset.test_indices`
    train_error: float
    metrics: dict[str, float]


def _assign_folds(examples: LabeledRows, schema: Schema) -> np.ndarray:
    """Return each example's fold. Groups and duplicates stay in one, and windows form blocks."""
    row_count = len(examples.y)
    class_codes = examples.y[:, 0].astype(int) if schema.classes else np.zeros(row_count, int)
    cluster_ids = examples.duplicate_ids
    if schema.layout.name != "window" and len(np.unique(examples.group_ids)) >= _MIN_GROUP_COUNT:
        cluster_ids = examples.group_ids
    elif schema.axes:
        fold_ids = np.zeros(row_count, int)
        for key in np.unique(np.c_[examples.group_ids, class_codes], axis=0):
            mask = (np.c_[examples.group_ids, class_codes] == key).all(axis=1)
            fold_ids[mask] = np.arange(mask.sum()) * _FOLD_COUNT // mask.sum()
        return fold_ids
    elif cluster_ids.max() + 1 < MIN_ROWS:
        cluster_ids = np.arange(row_count)
    order = np.random.default_rng(0).permutation(row_count)
    fold_count = row_count if row_count <= _MAX_LEAVE_ONE_OUT_ROWS else _FOLD_COUNT
    return assign_folds(cluster_ids[order], class_codes[order], fold_count)[np.argsort(order)]


def _find_training_mask(
    table_rows: np.ndarray, evaluation_mask: np.ndarray, schema: Schema
) -> np.ndarray:
    """Return a mask of the examples that share no table row with those in `evaluation_mask`."""
    layout = schema.layout
    if not isinstance(layout, WindowLayout):
        return ~evaluation_mask
    reach = layout.steps_per_target if layout.name == "window" else layout.size
    if getattr(layout, "is_whole_recording", False):
        reach = 1
    evaluation_rows = np.sort(table_rows[evaluation_mask])
    first_overlap = np.searchsorted(evaluation_rows, table_rows - reach, "right")
    return np.asarray(first_overlap == np.searchsorted(evaluation_rows, table_rows + reach))


class _PathFitter:
    """Fits `anchor` under each of `_PRIOR_STRENGTHS` in turn, starting from the previous fit."""

    def __init__(self, anchor: FeedforwardNetwork, schema: Schema, reference_rows: Rows) -> None:
        self.schema = schema
        self.fitter: Any
        if isinstance(anchor, LawNetwork):
            self.fitter = AnchoredLawFitter(anchor, reference_rows, schema)
        else:
            self.fitter = AnchoredFitter(anchor.to_graph(), reference_rows, schema.input_directions)
        self._input_bounds = np.array([feature.encoded_bounds for feature in schema.inputs]).T

    def fit_step(self, network: Any, rows: Rows, prior_strength: float) -> Any:
        """Return `network` fitted on `rows`, or itself if the result could overflow."""
        fitted_network = self.fitter.fit(network, rows, prior_strength) if len(rows) else network
        is_safe = fitted_network.is_law or fitted_network.is_overflow_safe(*self._input_bounds)
        return fitted_network if is_safe else network

    def fit_path(self, rows: Rows, step_count: int) -> Any:
        network = self.fitter.anchor
        for prior_strength in _PRIOR_STRENGTHS[:step_count]:
            network = self.fit_step(network, rows, prior_strength)
        return network

    def predict_out_of_fold(
        self, rows: Rows, folds: list[tuple[np.ndarray, np.ndarray]]
    ) -> np.ndarray:
        """Return outputs of shape (steps, rows, outputs). Step 0 has those of the anchor.

        Each of `folds` is a training mask and an evaluation mask.
        """
        networks = [self.fitter.anchor] * len(folds)
        outputs = [self.fitter.anchor.compute_clipped_outputs(rows, self.schema)]
        losses = [rows.compute_mean_loss(outputs[0])]
        for prior_strength in _PRIOR_STRENGTHS:
            outputs.append(np.empty_like(outputs[0]))
            for index, (training_mask, evaluation_mask) in enumerate(folds):
                training_rows = rows.select_rows(training_mask)
                networks[index] = self.fit_step(networks[index], training_rows, prior_strength)
                outputs[-1][evaluation_mask] = networks[index].compute_clipped_outputs(
                    rows.select_rows(evaluation_mask), self.schema
                )
            losses.append(rows.compute_mean_loss(outputs[-1]))
            if min(losses[-2:]) > _MAX_LOSS_RATIO * min(losses):
                break
        return np.array(outputs)


def _select_step(outputs_by_step: np.ndarray, rows: Rows, row_mask: np.ndarray) -> int:
    selected_rows = rows.select_rows(row_mask)
    losses = [selected_rows.compute_mean_loss(outputs[row_mask]) for outputs in outputs_by_step]
    return int(np.nanargmin(losses))


def _compute_metrics(
    prefix: str, outputs: np.ndarray, rows: Rows, schema: Schema
) -> dict[str, float]:
    metrics = {f"{prefix}_error": schema.compute_error(rows.compute_mean_loss(outputs))}
    if schema.classes:
        is_correct = schema.predict_class_codes(schema.decode_outputs(outputs)) == rows.class_codes
        metrics[f"{prefix}_accuracy"] = float(is_correct.mean())
    return metrics


def _build_reference_rows(dataset: Dataset) -> Rows:
    """Return rows of the distribution that the network was first trained on."""
    if old_dataset := dataset.calibration_dataset:
        return old_dataset.encode_rows(old_dataset.get_seen_indices()[:_REFERENCE_ROW_COUNT])
    schema = dataset.schema
    x = schema.encode_inputs(schema.generate_synthetic_rows(_REFERENCE_ROW_COUNT))
    y = np.zeros((len(x), schema.network_shape[1]), np.float32)
    return Rows(x, y, np.ones(len(x), np.float32), schema.loss)


@np.errstate(all="ignore")
def retrain_network(
    anchor: FeedforwardNetwork,
    schema: Schema,
    examples: LabeledRows,
    source_name: str,
    old_dataset: Dataset | None,
) -> Retraining:
    """Return `anchor` retrained on `examples`. `old_dataset` is its run's, if that is available.

    Each fold is scored under the prior that is best on the other folds. Raise InputError if there
    are fewer than `MIN_ROWS` examples, or if they form only one fold.
    """
    fold_ids = _assign_folds(examples, schema) if len(examples.y) >= MIN_ROWS else np.zeros(1, int)
    if not fold_ids.any():
        raise InputError(
            f"Retraining needs at least {MIN_ROWS} examples with a target, enough to "
            f"cross-validate, and {source_name} has {len(examples.y)}."
        )
    order = np.random.default_rng(0).permutation(len(fold_ids))
    is_test = fold_ids[order] % _FOLD_COUNT == 0
    weights = (examples.weights / examples.weights.mean()).astype(np.float32)
    split_indices = (order[~is_test], order[is_test], order[:0])
    dataset = Dataset(schema, source_name, (), examples.x, examples.y, weights, *split_indices)
    if old_dataset:
        dataset = replace(
            dataset, calibration_dataset=old_dataset.calibration_dataset or old_dataset
        )

    order = order[:MAX_SEARCH_TRAIN_ROWS]
    rows, fold_ids, table_rows = (
        dataset.encode_rows(order),
        fold_ids[order],
        examples.table_rows[order],
    )
    evaluation_masks = [fold_ids == fold for fold in np.unique(fold_ids)]
    folds = [(_find_training_mask(table_rows, mask, schema), mask) for mask in evaluation_masks]
    load_kernels()
    with threadpool_limits(1):
        fitter = _PathFitter(anchor, schema, _build_reference_rows(dataset))
        outputs_by_step = fitter.predict_out_of_fold(rows, folds)
        outputs = np.empty_like(outputs_by_step[0])
        for mask in evaluation_masks:
            outputs[mask] = outputs_by_step[_select_step(outputs_by_step, rows, ~mask)][mask]
        step_count = _select_step(outputs_by_step, rows, np.ones(len(rows), bool))
        train_mask = _find_training_mask(table_rows, is_test[: len(rows)], schema)
        network, evaluation_network = (
            fitter.fit_path(fitted_rows, step_count)
            for fitted_rows in (rows, rows.select_rows(train_mask))
        )
    if not anchor.is_law:  # A dense stack stays one.
        network, evaluation_network = (
            anchor.replace_weights(graph.weights) for graph in (network, evaluation_network)
        )
    metrics = _compute_metrics("cross_validated", outputs, rows, schema)
    metrics |= _compute_metrics("previous", outputs_by_step[0], rows, schema)
    train_error = schema.compute_error(network.compute_mean_loss(rows, schema))
    return Retraining(dataset, network, evaluation_network, train_error, metrics)
