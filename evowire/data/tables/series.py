"""Tables that hold several series: ordering their rows by group, and rejecting mixed series."""

from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from evowire.data.parsed_column import ParsedColumn
from evowire.data.tables.columns import find_column
from evowire.data.tables.id_detection import has_id_name
from evowire.data.tables.labels import encode_labels
from evowire.data.tables.sampling import compute_robust_std
from evowire.data.tables.timestamps import has_time_name, is_hour_column, is_year_column
from evowire.errors import InputError

# The numbers of values that a calendar field takes, such as quarters, weekdays and half hours.
CALENDAR_PERIODS = (4, 5, 7, 12, 24, 31, 48, 52, 53, 60, 96, 144, 288, 365, 366, 1440)
_MAX_KEY_COLUMNS = 4


def find_stored_columns(stored_names: Sequence[str], column_names: Sequence[str]) -> list[str]:
    """Return the `column_names` that match `stored_names`, omitting names without a match."""
    matches = [find_column(stored_name, column_names) for stored_name in stored_names]
    return [name for name in matches if name]


def encode_groups(
    frame: pd.DataFrame, column_names: Sequence[str], missing_markers: Sequence[str]
) -> np.ndarray:
    """Return each row's code for its values in `column_names`, or -1 if any of them is missing."""
    codes = np.zeros(len(frame), np.int64)
    is_missing = np.zeros(len(frame), bool)
    for name in column_names:
        column_codes = encode_labels(frame[name], missing_markers).codes
        is_missing |= column_codes < 0
        codes = np.unique(codes * (len(frame) + 1) + column_codes, return_inverse=True)[1]
    return np.where(is_missing, -1, codes)


def assign_run_ids(values: np.ndarray) -> np.ndarray:
    """Return for each row the id of its run of equal `values`, from 0."""
    codes = pd.factorize(values)[0]
    return np.cumsum(np.diff(codes, prepend=codes[:1]) != 0)


def find_series_keys(
    times: np.ndarray, group_codes: np.ndarray, columns: Sequence[ParsedColumn]
) -> list[ParsedColumn]:
    """Return up to 4 `columns` that distinguish rows with equal `times` and `group_codes`.

    The result is empty if under 25% of the rows are such duplicates, or if no low-cardinality
    combination of columns reduces that fraction below 1%.
    """
    has_time = ~np.isnan(times)
    keys = pd.DataFrame({"time": _cluster_times(times[has_time]), "group": group_codes[has_time]})
    duplicate_fraction = keys.duplicated().mean()
    if duplicate_fraction < 0.25:
        return []
    max_level_count = 2 * keys.value_counts().max()
    candidates = [
        column
        for column in columns
        if column.kind in ("category", "number", "time")
        and 1 < len(pd.unique(column.values)) <= max_level_count
    ]
    candidates.sort(key=lambda column: column.kind != "category" and not has_id_name(column.name))
    key_columns: list[ParsedColumn] = []
    while candidates and len(key_columns) < _MAX_KEY_COLUMNS:
        fractions = [
            keys.assign(candidate=column.values[has_time]).duplicated().mean()
            for column in candidates
        ]
        best_column = candidates.pop(int(np.argmin(fractions)))
        key_columns.append(best_column)
        keys[len(key_columns)] = best_column.values[has_time]
        if min(fractions) < 0.01:
            # Columns that vary at random also distinguish rows, but have far more combinations.
            series_count = len(keys.drop(columns=["time", "group"]).drop_duplicates())
            return key_columns if series_count <= max_level_count else []
    return []


def subdivides_time(times: np.ndarray, keys: Sequence[ParsedColumn]) -> bool:
    """Return whether `keys` are finer fields of the time, such as a date's hours."""
    for key in keys:
        level_count = len(pd.unique(key.values))
        subdivides_year = is_year_column(times) and level_count in (4, 12, 52, 53, 365, 366)
        is_named = has_time_name(key.name) and not has_id_name(key.name)
        if not (key.kind == "time" or is_named or is_hour_column(key) or subdivides_year):
            return False
    return True


def find_series_label(columns: Sequence[ParsedColumn], min_length: int) -> ParsedColumn | None:
    """Return the first categorical or id column in `columns` that identifies series, or None.

    Its values must each form one run, or repeat with a period not in `CALENDAR_PERIODS`. It needs
    at least `min_length` rows per distinct value, on average.
    """
    for column in columns:
        if column.kind != "category" and not _is_numeric_id(column):
            continue
        codes = pd.factorize(column.values)[0]
        level_count = int(codes.max()) + 1
        if level_count < 2 or len(codes) < min_length * level_count:
            continue
        if column.categories == ["False", "True"]:
            continue
        run_ids = assign_run_ids(codes)
        if run_ids[-1] + 1 == level_count:
            return column
        period = int(np.searchsorted(run_ids, level_count))
        if period not in CALENDAR_PERIODS and np.array_equal(codes[period:], codes[:-period]):
            return column
    return None


def _is_numeric_id(column: ParsedColumn) -> bool:
    """Return whether `column` has an id's name, or counts up by 1 through three values or more."""
    if column.kind != "number":
        return False
    level_steps = np.diff(pd.unique(column.values))
    return has_id_name(column.name) or (len(level_steps) >= 2 and bool((level_steps == 1).all()))


def build_series_error(keys: Sequence[ParsedColumn], group_columns: Collection[str]) -> InputError:
    names = [key.name for key in keys]
    group = ",".join([*group_columns, *names])
    return InputError(
        f"The table holds a series for each value of {' and '.join(map(repr, names))}. Pass "
        f"--group {group!r} to keep them apart, or --keep {names[0]!r} if the rows are one series."
    )


def _cluster_times(times: np.ndarray) -> np.ndarray:
    """Return a burst id per row if `times` form regularly spaced bursts, or else `times`.

    A burst is a run of rows whose steps are at most 10% of the 95th percentile of all steps.
    """
    steps = np.diff(times)
    if len(steps) < 10 or (steps <= 0).mean() > 0.25:
        return times
    threshold = 0.1 * np.quantile(steps, 0.95)
    long_steps = steps[steps > threshold]
    is_bursty = len(long_steps) < 0.55 * len(steps)
    if not (is_bursty and compute_robust_std(long_steps) < 0.1 * np.median(long_steps)):
        return times
    return np.cumsum(np.r_[False, steps > threshold])
