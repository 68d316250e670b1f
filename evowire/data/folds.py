"""Cross-validation folds of a dataset's train and test rows. The holdout rows are in none."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from evowire.data.count_targets import fit_count_targets
from evowire.data.dataset import Dataset
from evowire.data.layouts import ForecastLayout
from evowire.data.scaling import fit_target_scaling
from evowire.data.splits import build_random_split
from evowire.data.window_array import WindowArray
from evowire.errors import InputError

# In a chronological split, this fraction of the rows precedes the first fold.
_INITIAL_TIME_FRACTION = 0.5
_MIN_TRAIN_ROWS = 5


def assign_folds(cluster_ids: np.ndarray, class_codes: np.ndarray, fold_count: int) -> np.ndarray:
    """Return each row's fold. Clusters are dealt to the folds in turn, one class after another.

    `cluster_ids` and `class_codes` have shape (rows,), in shuffled order.
    """
    order = np.argsort(class_codes, kind="stable")
    fold_ids = np.empty(len(order), int)
    fold_ids[order] = pd.factorize(cluster_ids[order])[0] % fold_count
    return fold_ids


def iter_fold_datasets(dataset: Dataset, fold_count: int, seed: int) -> Iterator[Dataset]:
    """Yield for each fold a dataset whose holdout rows are that fold, with a split of the others.

    Groups, duplicates and segments stay within one fold. If `dataset` is split chronologically,
    the folds are consecutive periods, and each has only earlier train and test rows. Raise
    InputError if there are too few rows or groups.
    """
    test_fraction = len(dataset.test_indices) / len(dataset.get_seen_indices())
    if dataset.time_ranks is None:
        splits = _iter_random_splits(dataset, fold_count, test_fraction, seed)
    else:
        splits = _iter_chronological_splits(dataset, dataset.time_ranks, fold_count, test_fraction)
    for train_indices, test_indices, holdout_indices in splits:
        test_indices = _drop_overlapping_windows(dataset, test_indices, holdout_indices)
        evaluation_indices = np.concatenate([test_indices, holdout_indices])
        train_indices = _drop_overlapping_windows(dataset, train_indices, evaluation_indices)
        if len(train_indices) < _MIN_TRAIN_ROWS or not (len(test_indices) and len(holdout_indices)):
            raise InputError(
                f"--folds {fold_count} leaves a fold with {len(train_indices)} train, "
                f"{len(test_indices)} test and {len(holdout_indices)} held-out rows. Use fewer."
            )
        yield _rescale_targets(
            replace(
                dataset,
                train_indices=train_indices,
                test_indices=test_indices,
                holdout_indices=holdout_indices,
            )
        )


def _iter_random_splits(
    dataset: Dataset, fold_count: int, test_fraction: float, seed: int
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield the train, test and holdout indices of each fold."""
    seen_indices = dataset.get_seen_indices()
    cluster_ids = dataset.get_cluster_ids(seen_indices)
    cluster_count = cluster_ids.max() + 1
    if cluster_count < max(fold_count, 4):
        raise InputError(
            f"--folds {fold_count} needs {max(fold_count, 4)} groups of train and test rows, and "
            f"there are {cluster_count}."
        )
    class_codes = np.zeros(len(seen_indices), int)
    if dataset.schema.classes:
        class_codes = dataset.y[seen_indices, 0].astype(int)
    fold_ids = assign_folds(cluster_ids, class_codes, fold_count)
    fractions = np.array([1 - test_fraction, test_fraction])
    for fold in range(fold_count):
        row_mask = fold_ids != fold
        group_ids = pd.factorize(cluster_ids[row_mask])[0]
        split = build_random_split(group_ids, class_codes[row_mask], fractions, seed)
        other_indices = seen_indices[row_mask]
        yield (
            other_indices[split.train_indices],
            other_indices[split.test_indices],
            seen_indices[~row_mask],
        )


def _iter_chronological_splits(
    dataset: Dataset, time_ranks: np.ndarray, fold_count: int, test_fraction: float
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield the train, test and holdout indices of each fold. Equal `time_ranks` stay together."""
    seen_indices = dataset.get_seen_indices()
    ranks = time_ranks[seen_indices]
    start_levels = np.linspace(_INITIAL_TIME_FRACTION, 1, fold_count, endpoint=False)
    starts = np.quantile(ranks, start_levels, method="higher")
    for start, stop in zip(starts, [*starts[1:], np.inf], strict=True):
        earlier_mask = ranks < start
        test_start = start
        if earlier_mask.any():
            test_start = np.quantile(ranks[earlier_mask], 1 - test_fraction, method="higher")
        yield (
            seen_indices[ranks < test_start],
            seen_indices[earlier_mask & (ranks >= test_start)],
            seen_indices[~earlier_mask & (ranks < stop)],
        )


def _drop_overlapping_windows(
    dataset: Dataset, row_indices: np.ndarray, evaluation_indices: np.ndarray
) -> np.ndarray:
    """Return `row_indices` without the windows that share a sample with `evaluation_indices`.

    In a forecast only the forecast steps count, since later windows may read earlier targets.
    """
    windows = dataset.x
    if not isinstance(windows, WindowArray) or not len(evaluation_indices):
        return row_indices
    layout = dataset.schema.layout
    length = layout.horizon if isinstance(layout, ForecastLayout) else windows.window_size
    evaluation_starts = np.sort(windows.start_indices[evaluation_indices])
    starts = windows.start_indices[row_indices]
    first_overlap = np.searchsorted(evaluation_starts, starts - length, "right")
    overlap_stop = np.searchsorted(evaluation_starts, starts + length)
    return np.asarray(row_indices[first_overlap == overlap_stop])


def _rescale_targets(dataset: Dataset) -> Dataset:
    """Return `dataset` with each numeric target's scaling and limits fitted on its own split."""
    if dataset.schema.classes:
        return dataset
    if dataset.schema.has_log_link:
        return fit_count_targets(dataset)
    targets = []
    for index, target in enumerate(dataset.schema.targets):
        train_values, test_values = (
            rows.y[:, index].astype(float) * target.scale + target.shift
            for rows in (dataset.train_rows, dataset.test_rows)
        )
        fitted = fit_target_scaling(target.name, train_values, test_values, False)
        limits = fitted.output_limits if target.output_limits else None
        targets.append(
            replace(target, shift=fitted.shift, scale=fitted.scale, output_limits=limits)
        )
    return replace(dataset, schema=replace(dataset.schema, targets=tuple(targets)))
