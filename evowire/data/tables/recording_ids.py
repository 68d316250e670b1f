"""Detection of a recording's id and counter columns, which can leak its label."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pandas as pd

from evowire.data.parsed_column import ParsedColumn
from evowire.data.splits import Split
from evowire.data.tables.id_detection import compute_explained_fraction, has_id_name
from evowire.data.tables.series import assign_run_ids
from evowire.data.tables.table_profile import TableProfile
from evowire.data.tables.time_detection import has_timer_rate
from evowire.data.tables.timestamps import is_sorted
from evowire.errors import InputError

_MIN_EXPLAINED_FRACTION = 0.05  # of the target's variation; a column below it leaks little
_MIN_COUNTER_VALUES = 5  # fewer consecutive integers may be the levels of a setting
_TREND_LAG = 8  # rows over which a timer rises despite any jitter
_TREND_BIN_COUNT = 1000
_SORTED_BIN_COUNT, _MIN_SORTED_FRACTION = 4, 0.25


@dataclass(frozen=True)
class _RunLengthSummary:
    """Statistics of a column's runs of equal consecutive values."""

    values: np.ndarray  # of each run
    median_length: float
    level_count: int

    @classmethod
    def from_values(cls, values: np.ndarray) -> _RunLengthSummary:
        lengths = np.bincount(assign_run_ids(values))
        run_values = values[lengths.cumsum() - 1]
        return cls(run_values, float(np.median(lengths)), len(pd.unique(run_values)))

    @property
    def is_one_per_value(self) -> bool:
        return self.level_count > 1 and len(self.values) <= 1.2 * self.level_count

    @property
    def is_dense_counter(self) -> bool:
        steps = np.diff(np.unique(self.values))
        return self.level_count >= _MIN_COUNTER_VALUES and bool((steps == 1).mean() > 0.6)

    @property
    def is_falling(self) -> bool:
        return self.level_count > 2 and bool((np.diff(self.values) < 0).mean() > 0.9)

    @property
    def is_rising(self) -> bool:
        return self.level_count > 2 and bool((np.diff(self.values) > 0).mean() > 0.9)


def find_id_columns(
    profile: TableProfile, row_order: np.ndarray, window_size: int, input_names: Collection[str]
) -> list[str]:
    """Return the names of the columns that identify a recording, except `input_names`.

    In `row_order`, such a column has runs of equal values with a median length of at least
    `window_size`. It also has an id name, a distinct label or counter per run, or holds dates.
    """
    names = []
    for name, column in profile.parsed_columns.items():
        if (
            name in input_names
            or column.kind == "left out"
            or not _has_rare_changes(column, row_order)
        ):
            continue
        runs = _RunLengthSummary.from_values(column.values[row_order])
        if runs.median_length < window_size or runs.level_count < 2:
            continue
        if column.kind == "number" and (runs.values % 1 > 0).any():
            continue
        is_text = column.kind == "category" and column.categories != ["False", "True"]
        is_counter = runs.is_dense_counter and not runs.is_falling
        is_unique = runs.is_one_per_value and (is_text or is_counter)
        is_start_time = name in profile.timestamp_columns and column.kind == "date"
        if has_id_name(name) or is_unique or is_start_time:
            names.append(name)
    return names


def check_no_leak(
    column: ParsedColumn,
    y: np.ndarray,
    is_classification: bool,
    split: Split,
    row_order: np.ndarray,
    window_size: int,
) -> None:
    """Raise InputError if `column` may be an id or a time, and leaks `y` across `split`."""
    values = column.values[row_order]
    runs = _RunLengthSummary.from_values(values) if _has_rare_changes(column, row_order) else None
    is_per_recording = (
        runs is not None and runs.level_count > 1 and runs.median_length >= window_size / 2
    )
    if runs and is_per_recording:
        can_leak = _can_id_leak(column, runs, y, is_classification, split)
    else:
        can_leak = _can_trend_leak(column, row_order, y, is_classification, split)
    if not can_leak:
        return
    name = repr(column.name)
    group_hint = f"--group {name} to test on unseen values, " if is_per_recording else ""
    raise InputError(
        f"Column {name} may be an id or a time, and the target follows it, so a network could "
        f"memorize the target. Pass {group_hint}--ignore {name} to leave it out, or --keep {name} "
        "if it is a real input."
    )


def _has_rare_changes(column: ParsedColumn, row_order: np.ndarray) -> bool:
    steps = np.diff(column.values[row_order])
    return len(steps) > 0 and bool((np.abs(steps) > 0).mean() < 0.5)


def _can_id_leak(
    column: ParsedColumn,
    runs: _RunLengthSummary,
    y: np.ndarray,
    is_classification: bool,
    split: Split,
) -> bool:
    explained_fraction = compute_explained_fraction(
        np.nan_to_num(column.values), y, is_classification
    )
    determines_target = explained_fraction > 1 - 1e-9
    if explained_fraction < _MIN_EXPLAINED_FRACTION or (runs.is_falling and not determines_target):
        return False  # a quantized sensor may fall, but does not change just where the label does
    is_seen = (
        np.isin(column.values[split.test_indices], column.values[split.train_indices]).mean() > 0.1
    )
    if is_seen and not split.is_chronological and (determines_target or runs.is_one_per_value):
        return True
    if column.kind == "category" or not runs.is_one_per_value:
        return bool(is_seen and determines_target)
    # Unseen ids still lie between, or in step with, those of the training rows.
    is_monotonic = runs.is_rising or runs.is_falling
    return runs.is_dense_counter or (is_monotonic and not split.is_chronological)


def _has_rising_trend(values: np.ndarray) -> bool:
    sampled_values = values[::_TREND_LAG]
    steps = np.diff(sampled_values)
    return is_sorted(sampled_values) and bool((steps > 0).sum() > (steps < 0).sum())


def _can_trend_leak(
    column: ParsedColumn,
    row_order: np.ndarray,
    y: np.ndarray,
    is_classification: bool,
    split: Split,
) -> bool:
    """Return whether `column` trends like a time, and its quantile bins predict the target `y`.

    The result is False for a categorical `column` or a chronological `split`.
    """
    if column.kind == "category" or split.is_chronological:
        return False
    if _has_rising_trend(column.values) or _has_rising_trend(column.values[row_order]):
        bin_count = min(_TREND_BIN_COUNT, len(y) // _TREND_LAG)
        min_fraction = _MIN_EXPLAINED_FRACTION
    elif has_timer_rate(column.values):
        # It may be a falling sensor, so only a target that is sorted along it counts.
        bin_count, min_fraction = _SORTED_BIN_COUNT, _MIN_SORTED_FRACTION
    else:
        return False
    ranks = pd.Series(column.values).rank(pct=True).fillna(0).to_numpy()
    bins = (ranks * bin_count).astype(int)
    return compute_explained_fraction(bins, y, is_classification) > min_fraction
