"""Aligning a table's rows to a forecast's grid, and rejecting unordered or mixed series."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from evowire.data.layouts import ForecastLayout
from evowire.data.parsed_column import ParsedColumn, WarningNote
from evowire.data.tables import sampling, series
from evowire.data.tables.cells import format_cell_location
from evowire.data.tables.frames import Table
from evowire.data.tables.id_detection import has_id_name
from evowire.data.tables.series_grid import SeriesGrid, build_grid
from evowire.data.tables.table_profile import TableProfile
from evowire.data.tables.time_axis import (
    TimeAxis,
    build_time_axis,
    fit_time_axis,
    has_same_unit,
    is_descending,
    read_stored_timestamps,
)
from evowire.data.tables.time_detection import (
    compute_steps,
    find_repeated_counters,
    find_time_candidates,
    has_repeats,
)
from evowire.data.tables.timestamps import (
    Timestamps,
    has_time_name,
    is_year_column,
)
from evowire.errors import InputError

_MAX_FILLED_STEPS = 3  # the length of a long public holiday
_MIN_GAP_COUNT = 3  # with so many gaps in time, the errors reflect forecasts after a filled gap
_MIN_EXAMPLE_COUNT = 20
_MIN_WINDOW_FRACTION = 0.25  # of the rows; with fewer windows, short gaps are filled
_ORDERED_HINT = "pass --ordered to treat the rows as evenly spaced in their current order"


@dataclass(frozen=True)
class SeriesTable:
    """A table with its rows grouped into series.

    `row_order` holds the row indices sorted by group, and `series_ids` their group codes.
    """

    table: Table
    profile: TableProfile
    group_columns: Sequence[str]
    group_codes: np.ndarray  # in the table's order
    row_order: np.ndarray
    series_ids: np.ndarray
    excluded_columns: Collection[str]  # the columns that are known to be inputs, not times or ids


@dataclass(frozen=True)
class TrainingGrid:
    grid: SeriesGrid
    respects_time: bool  # False if --ordered overrides the time index
    time_columns: set[str]  # the columns whose later values are outside the training range
    notes: list[str]


def group_rows(
    table: Table,
    profile: TableProfile,
    group_columns: Sequence[str],
    missing_markers: Sequence[str],
    excluded_columns: Collection[str],
) -> SeriesTable:
    group_codes = series.encode_groups(table.frame, group_columns, missing_markers)
    if (group_codes < 0).any():
        cell_location = format_cell_location(
            table.frame[group_columns[0]], int((group_codes < 0).argmax())
        )
        raise InputError(f"The row of {cell_location} has no group, so its series is unknown.")
    row_order = np.argsort(group_codes, kind="stable")
    return SeriesTable(
        table,
        profile,
        group_columns,
        group_codes,
        row_order,
        group_codes[row_order],
        excluded_columns,
    )


def fit_training_grid(
    rows: SeriesTable, window_size: int, horizon: int, ordered: bool
) -> TrainingGrid:
    """Detect the time index of `rows`, and return their grid with notes for the user.

    `window_size` and `horizon`, in rows, determine how gaps are filled. Raise InputError for mixed
    series, unsorted rows or irregular sampling. With `ordered`, only descending dates or durations
    raise it; in the other cases, the rows are treated as evenly spaced.
    """
    candidates = find_time_candidates(
        rows.profile, rows.row_order, rows.series_ids, rows.excluded_columns
    )
    index_candidates = [
        candidate for candidate in candidates if not _is_cyclic_input(candidate, rows)
    ]
    time_columns = {timestamps.columns[0] for timestamps in rows.profile.timestamp_candidates}
    axis = None
    if index_candidates and not is_descending(
        index_candidates[0].values[rows.row_order], rows.series_ids
    ):
        time_columns.add(index_candidates[0].columns[0])
        axis = fit_time_axis(rows.table, index_candidates[0], rows.row_order, rows.series_ids)
        if axis.index.encoding != "number" and not axis.index.weekmask and axis.index.interval <= 1:
            axis = axis.allow_timer_steps()  # the timestamps may be rounded to the second
    try:
        _check_one_series_per_group(rows, candidates, window_size)
        _check_direction(rows, index_candidates[0] if index_candidates else None)
        notes: list[str] = []
        if axis:
            _check_order(axis)
            axis.check_interval("the other rows")
            axis, notes = _fit_gap_handling(axis, window_size, horizon)
    except InputError:
        # A forecast cannot use rows in descending time order, even with --ordered.
        if not ordered or (
            index_candidates and not axis and index_candidates[0].encoding != "number"
        ):
            raise
        grid = build_grid(rows.row_order, rows.series_ids, axis, respects_gaps=False)
        return TrainingGrid(grid, False, time_columns, [])
    grid = build_grid(rows.row_order, rows.series_ids, axis, respects_gaps=True)
    return TrainingGrid(grid, bool(axis) or not ordered, time_columns, notes)


def build_prediction_grid(rows: SeriesTable, layout: ForecastLayout) -> SeriesGrid:
    """Return the grid of the prediction `rows`, using `layout.time_index` if they have its unit.

    If `layout.respects_time`, raise InputError for mixed series, unsorted rows, or a sampling
    interval other than that of the training rows.
    """
    index = layout.time_index
    order = (rows.row_order, rows.series_ids)
    stored_timestamps = read_stored_timestamps(rows.profile, index) if index else None
    candidates = find_time_candidates(rows.profile, *order, rows.excluded_columns)
    index_candidates = [
        candidate for candidate in candidates if not _is_cyclic_input(candidate, rows)
    ]
    timestamps = stored_timestamps or next(
        iter(index_candidates or rows.profile.timestamp_candidates), None
    )
    if layout.respects_time:
        _check_one_series_per_group(
            rows, [stored_timestamps] if stored_timestamps else candidates, layout.size
        )
        _check_direction(rows, timestamps)
    if timestamps is None:
        return build_grid(*order, None, respects_gaps=False)
    if index and has_same_unit(timestamps, index):
        axis = build_time_axis(rows.table, timestamps, index, *order)
        if layout.respects_time:
            _check_order(axis)
            axis.check_interval("the training rows")
        return build_grid(*order, axis, respects_gaps=layout.respects_time)
    if not (compute_steps(timestamps.values[rows.row_order], rows.series_ids) > 0).any():
        return build_grid(*order, None, respects_gaps=False)
    axis = fit_time_axis(rows.table, timestamps, *order)
    if layout.respects_time and timestamps.has_dates:
        _check_order(axis)
    # A run without a time index has its calendar in UTC.
    utc_index = replace(axis.index, time_zone=None, utc_offsets=(0.0,))
    axis = build_time_axis(rows.table, timestamps, utc_index, *order)
    return build_grid(*order, axis, respects_gaps=False)


def _is_cyclic_input(candidate: Timestamps, rows: SeriesTable) -> bool:
    """Return whether numeric `candidate` is a counter that resets, such as the hour of day.

    Such a column is an input feature, not a time index.
    """
    if candidate.encoding != "number" or candidate in rows.profile.timestamp_candidates:
        return False
    steps = compute_steps(candidate.values[rows.row_order], rows.series_ids)
    median_step = np.median(np.abs(steps[~np.isnan(steps) & (steps != 0)]))
    has_restarts = (steps < -median_step).any() and (steps > 0).any()
    is_time = has_time_name(candidate.name) or is_year_column(candidate.values)
    return bool(has_restarts and (_is_calendar_cycle(candidate) or not is_time))


def _is_calendar_cycle(candidate: Timestamps) -> bool:
    values = pd.Series(candidate.values)
    is_counter = candidate.encoding == "number" and not is_year_column(candidate.values)
    return is_counter and values.nunique() in series.CALENDAR_PERIODS


def _check_one_series_per_group(
    rows: SeriesTable, candidates: Sequence[Timestamps], window_size: int
) -> None:
    inputs = [
        column
        for name, column in rows.profile.parsed_columns.items()
        if name not in rows.excluded_columns
    ]
    if candidates and candidates[0].encoding != "number":
        keys = pd.DataFrame({"time": candidates[0].values, "group": rows.group_codes})
        candidates = candidates if keys.duplicated().mean() > 0.25 else candidates[:1]
    else:
        candidates = [
            *candidates,
            *rows.profile.timestamp_candidates,
            *find_repeated_counters(inputs),
        ]
    has_unique_times = False
    for timestamps in candidates:
        other_columns = [column for column in inputs if column.name not in timestamps.columns]
        key_columns = series.find_series_keys(timestamps.values, rows.group_codes, other_columns)
        if not key_columns:
            has_unique_times |= timestamps.encoding != "number" or has_time_name(timestamps.name)
            continue
        is_labelled = any(key.kind == "category" or has_id_name(key.name) for key in key_columns)
        is_cycle = _is_calendar_cycle(timestamps) and not has_repeats(timestamps.values)
        if series.subdivides_time(timestamps.values, key_columns) or (is_cycle and not is_labelled):
            return
        raise series.build_series_error(key_columns, rows.group_columns)
    if not has_unique_times:
        _check_no_series_label(rows, inputs, window_size)
    elif has_repeats(candidates[0].values[rows.row_order]):
        _check_repeats_are_rounded_times(rows, candidates[0])


def _check_no_series_label(
    rows: SeriesTable, inputs: Sequence[ParsedColumn], window_size: int
) -> None:
    """Raise InputError if ungrouped `rows` have a column in `inputs` that identifies series.

    The series must average more than `window_size` rows.
    """
    if rows.group_columns:
        return
    if label := series.find_series_label(inputs, min_length=window_size + 1):
        raise series.build_series_error([label], ())


def _check_repeats_are_rounded_times(rows: SeriesTable, timestamps: Timestamps) -> None:
    """Raise InputError if repeated `timestamps` suggest several series.

    Repeats are allowed if the encoding is "number", the median nonzero step is at most 60 s, the
    median repeat count is one of `CALENDAR_PERIODS` and at least 24, or the profile has a column of
    `rows.excluded_columns`.
    """
    steps = np.abs(compute_steps(timestamps.values[rows.row_order], rows.series_ids))
    if timestamps.encoding == "number" or not (steps > 0).any():
        return
    repeat_count = round(np.median(np.bincount(series.assign_run_ids(timestamps.values))))
    is_subdaily = repeat_count >= 24 and repeat_count in series.CALENDAR_PERIODS
    has_excluded_column = any(name in rows.profile.parsed_columns for name in rows.excluded_columns)
    if np.median(steps[steps > 0]) > 60 and not (is_subdaily or has_excluded_column):
        raise InputError(
            f"Several rows have each value of {timestamps.name!r}, so the table may hold several "
            f"series. Name their column with --group, or {_ORDERED_HINT}."
        )


def _check_direction(rows: SeriesTable, timestamps: Timestamps | None) -> None:
    """Raise InputError for a descending time index, or for unsorted dates."""
    if timestamps and is_descending(timestamps.values[rows.row_order], rows.series_ids):
        steps = compute_steps(timestamps.values[rows.row_order], rows.series_ids)
        if (steps > 0).sum() <= 0.25 * (steps < 0).sum():
            message = f"By {timestamps.name!r}, the newest rows come first. Sort them oldest first"
            if timestamps.encoding == "number":
                message += f", or pass --keep {timestamps.name!r} if that column is not a time"
            raise InputError(f"{message}.")
    if timestamps and (
        timestamps.encoding != "number" or timestamps in rows.profile.timestamp_candidates
    ):
        return
    for dates in rows.profile.timestamp_candidates[:1]:
        is_backward_step = compute_steps(dates.values[rows.row_order], rows.series_ids) < 0
        if is_backward_step.any():
            cells = rows.table.frame.get(dates.columns[0], rows.table.datetime_index)
            raise _build_order_error(
                format_cell_location(cells, int(rows.row_order[is_backward_step.argmax() + 1]))
            )


def _check_order(axis: TimeAxis) -> None:
    is_backward_step = axis.count_intervals() < 0
    if is_backward_step.any():
        raise _build_order_error(axis.describe_cell(int(is_backward_step.argmax()) + 1))


def _build_order_error(cell_description: str) -> InputError:
    return InputError(
        f"{cell_description} is earlier than the row above. For --window, sort the rows oldest "
        f"first, name each series with --group, or {_ORDERED_HINT}."
    )


def _fit_gap_handling(axis: TimeAxis, window_size: int, horizon: int) -> tuple[TimeAxis, list[str]]:
    """Return `axis` with a gap-handling policy set in its index, and notes for the user.

    The policies, where applicable, are: none, forward-filling short gaps, and ignoring overnight
    breaks. The first to keep 25% of the gapless example count is selected, or else the one that
    keeps most. Raise InputError if gaps reduce the example count below 20.
    """
    index = axis.index
    is_gap = axis.count_intervals() > 1
    notes = [f"The time index is {axis.name!r}, with an interval of {index.format_interval()}."]
    if not is_gap.any():
        return axis, notes
    index_variants = {"": index}
    if is_gap.sum() >= _MIN_GAP_COUNT:
        fill_explanation = (
            f" Up to {_MAX_FILLED_STEPS} consecutive missing rows are forward-filled."
        )
        index_variants = {} if index.weekmask else index_variants
        index_variants[fill_explanation] = replace(index, max_filled_steps=_MAX_FILLED_STEPS)
    if axis.local_seconds is not None and not index.weekmask:
        overnight_break = sampling.find_overnight_break(axis.local_seconds, is_gap)
        if overnight_break:
            overnight_explanation = (
                " A day's first row counts as adjacent to the last row of the day before."
            )
            index_variants[overnight_explanation] = replace(index, overnight_break=overnight_break)
    gapless_count = _count_examples(axis, window_size, horizon, respects_gaps=False)
    example_counts = {}
    for explanation, variant in index_variants.items():
        example_counts[explanation] = _count_examples(
            replace(axis, index=variant), window_size, horizon, True
        )
        if example_counts[explanation] >= _MIN_WINDOW_FRACTION * gapless_count:
            break
    explanation = max(example_counts, key=example_counts.__getitem__)
    if example_counts[explanation] < min(gapless_count, _MIN_EXAMPLE_COUNT):
        raise InputError(
            f"{axis.name!r} has {is_gap.sum():,} gaps at an interval of {index.format_interval()}, "
            f"which leave only {example_counts[explanation]} complete windows. Use a shorter "
            f"--window, resample the rows, or {_ORDERED_HINT}."
        )
    message = f"{axis.name!r} has {is_gap.sum():,} gaps.{explanation}"
    lost_count = gapless_count - example_counts[explanation]
    if lost_count:
        message += f" {lost_count:,} rows next to a gap have no complete window, and are left out."
    return replace(axis, index=index_variants[explanation]), [*notes, WarningNote(message)]


def _count_examples(axis: TimeAxis, window_size: int, horizon: int, respects_gaps: bool) -> int:
    grid = build_grid(axis.row_order, axis.series_ids, axis, respects_gaps)
    return int(grid.find_examples(window_size, horizon).sum())
