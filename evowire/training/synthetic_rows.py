"""Synthetic inputs that lie near the real rows, for the teacher to label."""

import numpy as np

from evowire.data.rows import Rows
from evowire.training.input_profile import InputProfile
from evowire.training.tree_models import limit_openmp_threads

_NEIGHBOR_COUNT_RANGE = (5, 50)
_ROWS_PER_NEIGHBOR = 50
_MAX_REFERENCE_ROWS = 8192  # Neighbors are found among this many rows, so the cost stays linear.
# A value's position on the line from a row (0) to its neighbor (1) is uniform in this range for the
# whole row, plus normal noise for each column.
_POSITION_RANGE = (-0.25, 0.75)
_POSITION_NOISE = 0.35
_JITTER = 0.2  # The standard deviation of the noise on an interpolated value, in scaled units.
# Each row's probability of copying a column is uniform in this range, clipped to [0, 1]. If all
# synthetic values were new, a student could tell the real rows by their values, and memorize them.
_COPY_PROBABILITY_RANGE = (-0.3, 1.5)
_NEIGHBOR_COPY_PROBABILITY = 0.4


def generate_synthetic_inputs(
    rows: Rows, profile: InputProfile, row_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the float32 inputs and the row weights of `row_count` synthetic rows.

    Each derives from one of `rows` and a near neighbor. A column is either copied from one of the
    two, or interpolated between them with noise. Indicators are always copied, all those of a
    column from the same row. No value leaves the range of `rows`.
    """
    x = rows.x
    neighbor_indices = _find_neighbors(x, profile)
    base_indices = rng.permutation(row_count) % len(x)
    neighbor_ranks = rng.integers(neighbor_indices.shape[1], size=row_count)
    base_inputs = x[base_indices]
    neighbor_inputs = x[neighbor_indices[base_indices, neighbor_ranks]]

    shape = (row_count, profile.column_ids.max() + 1)
    positions = _POSITION_NOISE * rng.standard_normal(shape, np.float32)
    positions += rng.uniform(*_POSITION_RANGE, (row_count, 1))
    copy_mask = rng.random(shape, np.float32) < rng.uniform(
        *_COPY_PROBABILITY_RANGE, (row_count, 1)
    )
    np.copyto(
        positions, rng.random(shape, np.float32) < _NEIGHBOR_COPY_PROBABILITY, where=copy_mask
    )
    jitter = _JITTER * rng.standard_normal(shape, np.float32)

    positions = positions[:, profile.column_ids]
    interpolated_inputs = base_inputs + positions * (neighbor_inputs - base_inputs)
    interpolated_inputs += jitter[:, profile.column_ids]
    inputs = np.where(
        copy_mask[:, profile.column_ids] | profile.indicator_mask,
        np.where(positions > 0.5, neighbor_inputs, base_inputs),
        interpolated_inputs.clip(x.min(axis=0), x.max(axis=0)),
    )
    return inputs, rows.weights[base_indices]


def _find_neighbors(x: np.ndarray, profile: InputProfile) -> np.ndarray:
    """Return the indices of each row's nearest rows in `x`, shape (rows, neighbors).

    A row can be its own neighbor. The more important inputs count more in the distance.
    """
    from sklearn.neighbors import NearestNeighbors

    input_weights = (profile.importances[profile.primary_inputs] + 1e-12) ** 0.25
    points = x[:, profile.primary_inputs] * (input_weights / input_weights.max()).astype(np.float32)
    neighbor_count = min(int(np.clip(len(x) // _ROWS_PER_NEIGHBOR, *_NEIGHBOR_COUNT_RANGE)), len(x))
    with limit_openmp_threads():
        index = NearestNeighbors(n_neighbors=neighbor_count, algorithm="brute")
        index.fit(points[:_MAX_REFERENCE_ROWS])
        return np.asarray(index.kneighbors(points, return_distance=False))
