"""Detect candidates for a table's time index among its timestamp and numeric columns."""

from collections.abc import Collection, Iterable

import numpy as np
import pandas as pd

from evowire.data.parsed_column import ParsedColumn
from evowire.data.tables.id_detection import has_id_name
from evowire.data.tables.sampling import compute_robust_std
from evowire.data.tables.table_profile import TableProfile
from evowire.data.tables.timestamps import (
    Timestamps,
    decode_timestamps,
    has_time_name,
    is_sorted,
    is_time_name,
    is_year_column,
)

_DRIFT_LAG = 32  # rows over which a timer's jitter does not accumulate, unlike a sensor's changes


def find_time_candidates(
    profile: TableProfile,
    row_order: np.ndarray,
    series_ids: np.ndarray,
    excluded_columns: Collection[str],
) -> list[Timestamps]:
    """Return the time index candidates in `profile`: timestamps, durations, then numeric timers.

    Each is mostly monotonic within each series in `row_order`. `series_ids` are in that order. A
    column in `excluded_columns` qualifies only if it is in `profile.timestamp_candidates`.
    """
    candidates = [
        timestamps
        for timestamps in profile.timestamp_candidates
        if _is_sorted_within_series(timestamps.values[row_order], series_ids)
    ]
    timestamp_columns = {
        name for timestamps in profile.timestamp_candidates for name in timestamps.columns
    }
    counters = []
    for name, column in profile.parsed_columns.items():
        if name in timestamp_columns or name in excluded_columns:
            continue
        if column.kind == "time":
            if _is_sorted_within_series(column.values[row_order], series_ids):
                candidates.append(decode_timestamps("duration", [column]))
        elif column.kind == "number" and not has_id_name(name):
            ordered_column = ParsedColumn(name, "number", column.values[row_order])
            if _is_timer_column(ordered_column, series_ids):
                counters.append(decode_timestamps("number", [column]))
    return candidates + sorted(counters, key=_rank_counter)


def find_repeated_counters(columns: Iterable[ParsedColumn]) -> list[Timestamps]:
    """Return as `Timestamps` the numeric `columns` that satisfy `has_repeats` and `is_sorted`."""
    return [
        decode_timestamps("number", [column])
        for column in columns
        if column.kind == "number" and has_repeats(column.values) and is_sorted(column.values)
    ]


def has_timer_rate(values: np.ndarray) -> bool:
    """Return whether `values` decrease at a constant rate that has two significant digits."""
    steps = -np.diff(values[~np.isnan(values)])
    if not len(steps) or (median_step := float(np.median(steps))) <= 0:
        return False
    is_round = _is_round_step(float(steps.mean()), len(steps))
    return is_round and _has_constant_rate(steps, median_step)


def compute_steps(times: np.ndarray, series_ids: np.ndarray) -> np.ndarray:
    """Return the differences of consecutive `times`, with NaN between two series."""
    return np.where(np.diff(series_ids) == 0, np.diff(times), np.nan)


def has_repeats(times: np.ndarray) -> bool:
    """Return whether over a quarter of the rows have the time of the row before."""
    return len(times) > 1 and bool((np.diff(times) == 0).mean() > 0.25)


def _is_sorted_within_series(times: np.ndarray, series_ids: np.ndarray) -> bool:
    """Return whether `times` are mostly monotonic within each of `series_ids`.

    At least 3 steps, and at least 80% of the nonzero steps, must have the same sign.
    """
    steps = compute_steps(times, series_ids)
    minority, majority = sorted([(steps > 0).sum(), (steps < 0).sum()])
    return bool(majority >= 3 and minority <= 0.25 * majority)


def _is_timer_column(column: ParsedColumn, series_ids: np.ndarray) -> bool:
    """Return whether the numeric `column` measures elapsed time within each of `series_ids`.

    It must be mostly monotonic, and have a constant rate or a time name. A decreasing column must
    also satisfy `is_time_name` or `_is_reversed_timer`.
    """
    if not _is_sorted_within_series(column.values, series_ids):
        return False
    steps = compute_steps(column.values, series_ids)
    steps = steps[~np.isnan(steps)]
    is_descending = (steps < 0).sum() > (steps > 0).sum()
    steps = -steps if is_descending else steps
    median_step = float(np.median(steps[steps > 0]))
    is_exact = np.isclose(steps[steps > 0], median_step, rtol=1e-6, atol=0).mean() > 0.5
    # A word such as "min" or "at" occurs in sensors' names too, and sensors often fall.
    is_named = is_time_name(column.name) if is_descending else has_time_name(column.name)
    if (steps == 0).mean() > 0.45:
        return bool(is_named and is_exact)
    if is_descending and not is_named:
        return _is_reversed_timer(column.values, steps, median_step, bool(is_exact))
    if is_exact or (is_named and is_sorted(column.values)):
        return True
    return _has_constant_rate(steps, median_step)


def _is_reversed_timer(
    values: np.ndarray, steps: np.ndarray, median_step: float, is_exact: bool
) -> bool:
    """Return whether decreasing `values` are years, count down by 1, or reach 0 at a round rate.

    `steps` are the negated differences, and `median_step` is the median of the positive ones.
    `is_exact` states that most positive steps equal it. `_is_round_step` defines a round rate.
    """
    if (steps == 0).mean() > 0.05:
        return False
    if is_exact and (is_year_column(values) or median_step == 1):
        return True
    step = median_step if is_exact else float(steps.mean())
    ends_at_zero = abs(np.nanmin(values)) < step / 2
    is_regular = _is_round_step(step, len(steps)) and _has_constant_rate(steps, median_step)
    return bool(ends_at_zero and is_regular)


def _is_round_step(step: float, step_count: int) -> bool:
    """Return whether `step` equals its rounding to two significant digits.

    The relative tolerance is `0.5 / step_count`.
    """
    return bool(np.isclose(float(f"{step:.2g}"), step, rtol=0.5 / step_count, atol=0))


def _has_constant_rate(steps: np.ndarray, median_step: float) -> bool:
    if compute_robust_std(steps) < 0.1 * median_step:
        return True
    if len(steps) < 4 * _DRIFT_LAG:
        return False
    # Gaps and restarts count as one step, so that only the rate between them is tested.
    times = np.where(np.abs(steps - median_step) < 2 * median_step, steps, median_step).cumsum()
    return compute_robust_std(times[_DRIFT_LAG:] - times[:-_DRIFT_LAG]) < 0.7 * median_step


def _rank_counter(counter: Timestamps) -> tuple[bool, bool, bool]:
    """Return a sort key that prefers a time name or years, then ascending, then non-unit steps."""
    steps = pd.Series(counter.values).dropna().diff().dropna()
    is_time = has_time_name(counter.name) or is_year_column(counter.values)
    return not is_time, bool(steps.median() < 0), bool((steps == 1).all())
