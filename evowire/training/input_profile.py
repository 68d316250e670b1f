"""Which inputs matter to the teacher and its students, and at which thresholds."""

from dataclasses import dataclass
from math import ceil

import numpy as np

from evowire.data.rows import Rows
from evowire.data.schema import Schema
from evowire.training.tree_models import get_forest_targets

_TREE_COUNT = 8
_MAX_LEAF_COUNT = 64
_MAX_ROWS_PER_TREE = 4000
_MAX_PRIMARY_INPUTS = 256  # A wide network has a synapse from each of them to dozens of neurons.
# A logarithmic or clipped copy replaces an input if its kurtosis is below this fraction of that's.
_KURTOSIS_RATIO = 0.7


@dataclass(frozen=True)
class InputProfile:
    """Statistics of the inputs, from a small random forest on the training rows.

    Attributes:
        column_ids: An id from 0 for each input, equal for those of one column or window feature.
        indicator_mask: Whether each input has at most two values.
        primary_inputs: The indices of the inputs that wide networks and trees read, in ascending
            order. Of a value's logarithmic and clipped copies, only the least heavy-tailed is one.
        split_inputs: The input index of each split in the forest.
        split_thresholds: The threshold of each split, in scaled units.
        split_gains: The decrease in weighted impurity by each split, which is positive.
    """

    column_ids: np.ndarray
    indicator_mask: np.ndarray
    primary_inputs: np.ndarray
    split_inputs: np.ndarray
    split_thresholds: np.ndarray
    split_gains: np.ndarray

    @classmethod
    def from_rows(cls, rows: Rows, schema: Schema, seed: int) -> InputProfile:
        x = rows.x
        ids_by_column: dict[object, int] = {}
        column_ids = [
            ids_by_column.setdefault(
                (feature.column_index, feature.window_feature), len(ids_by_column)
            )
            for feature in schema.inputs
        ]
        indicator_mask = ((x == x.min(axis=0)) | (x == x.max(axis=0))).all(axis=0)
        primary_inputs = _select_light_tailed_inputs(x[:_MAX_ROWS_PER_TREE], schema)
        split_inputs, thresholds, gains = _find_forest_splits(rows, primary_inputs, seed)
        if len(primary_inputs) > _MAX_PRIMARY_INPUTS:
            importances = np.bincount(split_inputs, gains, x.shape[1])[primary_inputs]
            ranking = np.argsort(-importances, kind="stable")
            primary_inputs = np.sort(primary_inputs[ranking[:_MAX_PRIMARY_INPUTS]])
        return cls(
            np.array(column_ids), indicator_mask, primary_inputs, split_inputs, thresholds, gains
        )

    @property
    def importances(self) -> np.ndarray:
        """The total gain of the splits on each input, shape (inputs,)."""
        return np.bincount(self.split_inputs, self.split_gains, len(self.column_ids)).astype(float)


def _select_light_tailed_inputs(x: np.ndarray, schema: Schema) -> np.ndarray:
    """Return the ascending indices of the inputs, with only one of the copies of each value."""
    squared_deviations = (x - x.mean(axis=0, dtype=float)) ** 2
    kurtosis = (squared_deviations**2).mean(axis=0) / (squared_deviations.mean(axis=0) ** 2 + 1e-30)
    indices_by_value: dict[object, int] = {}
    for index, feature in enumerate(schema.inputs):
        key = (feature.column_index, feature.window_feature, feature.match_value)
        if kurtosis[index] < _KURTOSIS_RATIO * kurtosis[indices_by_value.setdefault(key, index)]:
            indices_by_value[key] = index
    return np.sort(list(indices_by_value.values()))


def _find_forest_splits(
    rows: Rows, input_indices: np.ndarray, seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the input index, threshold and gain of each split of a forest on `input_indices`."""
    from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

    forest = (RandomForestClassifier if rows.is_classification else RandomForestRegressor)(
        _TREE_COUNT,
        max_leaf_nodes=_MAX_LEAF_COUNT,
        max_features=min(ceil(0.4 * len(input_indices)), _MAX_PRIMARY_INPUTS // 2),
        min_samples_leaf=3,
        max_samples=min(len(rows), _MAX_ROWS_PER_TREE),
        random_state=seed,
    )
    forest.fit(rows.x[:, input_indices], get_forest_targets(rows), rows.weights)
    split_inputs, thresholds, gains = [], [], []
    for estimator in forest.estimators_:
        tree = estimator.tree_
        nodes = np.flatnonzero(tree.children_left > 0)
        impurities = tree.impurity * tree.weighted_n_node_samples
        child_impurities = impurities[tree.children_left] + impurities[tree.children_right]
        split_inputs.append(input_indices[tree.feature[nodes]])
        thresholds.append(tree.threshold[nodes])
        gains.append(np.maximum(impurities - child_impurities, 1e-12)[nodes])
    return np.concatenate(split_inputs), np.concatenate(thresholds), np.concatenate(gains)
