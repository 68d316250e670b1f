"""The rows on which an anomaly network trains: normal and corrupted ones, with their distances."""

from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from evowire.data.anomaly_spec import MAX_SCORE
from evowire.data.rows import Rows
from evowire.data.schema import Schema

MAX_REFERENCE_ROWS = 8192
_NEIGHBOR_COUNT = 5
_MIN_TYPICAL_DISTANCE = 0.1  # In few or discrete columns, the neighbors are almost identical.
# Real anomalies mostly keep the correlations, so most corruptions do too.
_NOISE_PROBABILITY, _RANGE_PROBABILITY = 0.25, 0.15
_MIN_NOISE, _MAX_NOISE = 0.5, 10.0  # in standard deviations
_MAX_STRETCH = 1.5  # in differences of two rows
# A row's weight falls with this power of its score above 1, so that the error is nearly relative.
_WEIGHT_EXPONENT = 2.0


class NeighborScorer:
    """Scores scaled inputs by their mean distance to the nearest of `reference_inputs`."""

    def __init__(self, reference_inputs: np.ndarray) -> None:
        from sklearn.neighbors import NearestNeighbors  # scikit-learn is slow to import.

        neighbor_count = min(_NEIGHBOR_COUNT, len(reference_inputs) - 1)
        self._index = NearestNeighbors(n_neighbors=neighbor_count, algorithm="brute")
        self._index.fit(reference_inputs)
        distances = self._measure_distances(None)  # No row is its own neighbor here.
        self._typical_distance = max(float(distances.mean()), _MIN_TYPICAL_DISTANCE)
        self.reference_scores = self._to_scores(distances)

    def _measure_distances(self, x: np.ndarray | None) -> np.ndarray:
        with threadpool_limits(1):  # A pool of OpenMP threads would break a later fork.
            distances, _ = self._index.kneighbors(x)
        return np.asarray(distances.mean(axis=1))

    def _to_scores(self, distances: np.ndarray) -> np.ndarray:
        scores = np.minimum(distances / self._typical_distance, MAX_SCORE)
        return np.asarray(scores[:, None], np.float32)

    def compute_scores(self, x: np.ndarray) -> np.ndarray:
        """Return the scores of the scaled inputs `x`, shape (rows, 1). A typical row has 1."""
        return self._to_scores(self._measure_distances(x))


def _sample_column_masks(schema: Schema, row_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return a mask of shape (rows, inputs) that selects at least one column, and mostly few."""
    source_ids: dict[object, int] = {}  # A category's indicators change together.
    group_ids = [
        source_ids.setdefault((feature.column_index, feature.window_feature), len(source_ids))
        for feature in schema.inputs
    ]
    keys = rng.random((row_count, len(source_ids)), np.float32)
    max_keys = np.maximum(rng.random((row_count, 1)) ** 2, keys.min(axis=1, keepdims=True))
    return np.asarray((keys <= max_keys)[:, group_ids])


def _corrupt_inputs(
    x: np.ndarray, schema: Schema, row_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return `row_count` copies of rows of `x`, each with one of three kinds of corruption.

    Some of its columns get noise; or they move towards a random point of their range, or to another
    row's category; or the whole row moves along the difference of two others.
    """
    base, other, third = x[rng.integers(len(x), size=(3, row_count))]
    is_numeric = np.array([feature.match_value is None for feature in schema.inputs])
    mask = _sample_column_masks(schema, row_count, rng)
    strengths, kinds = rng.random((2, row_count, 1), np.float32)
    noise = rng.standard_normal(base.shape, np.float32) * (mask & is_numeric)
    points = x.min(axis=0) + np.ptp(x, axis=0) * rng.random(base.shape, np.float32)
    moved_values = np.where(is_numeric, base + strengths * (points - base), other)
    corrupted = np.select(
        [kinds < _NOISE_PROBABILITY, kinds < _NOISE_PROBABILITY + _RANGE_PROBABILITY],
        [
            base + noise * _MIN_NOISE * (_MAX_NOISE / _MIN_NOISE) ** strengths,
            np.where(mask, moved_values, base),
        ],
        base + _MAX_STRETCH * strengths * (other - third) * is_numeric,
    )
    low, high = np.transpose([feature.encoded_bounds for feature in schema.inputs])
    return np.asarray(corrupted.clip(low, high), np.float32)


def add_corrupted_rows(
    rows: Rows,
    scores: np.ndarray,
    scorer: NeighborScorer,
    schema: Schema,
    corrupted_count: int,
    seed: int,
) -> Rows:
    """Return the normal `rows` with `scores` as their targets, shuffled with corrupted ones."""
    x = _corrupt_inputs(rows.x, schema, corrupted_count, np.random.default_rng(seed))
    corrupted_weights = np.full(len(x), rows.weights.sum() / len(x), np.float32)
    corrupted_rows = Rows(x, scorer.compute_scores(x), corrupted_weights, rows.loss)
    merged_rows = replace(rows, y=scores).merge_rows(corrupted_rows)
    weights = merged_rows.weights / np.maximum(merged_rows.y[:, 0], 1) ** _WEIGHT_EXPONENT
    return replace(rows, x=merged_rows.x, y=merged_rows.y, weights=weights / weights.mean())
