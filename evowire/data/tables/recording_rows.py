"""Sorting a recording's rows by time, and finding its runs of adjacent samples."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from evowire.data.layouts import SegmentLayout
from evowire.data.tables import series
from evowire.data.tables.frames import Table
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
from evowire.data.tables.timestamps import Timestamps, has_time_name
from evowire.errors import InputError

_MAX_TIMER_RESOLUTION = 60.0  # seconds; times that repeat for longer are a recording's start


@dataclass(frozen=True)
class RecordingRows:
    row_order: np.ndarray  # the table's rows in time order, with interleaved groups separated
    series_ids: np.ndarray  # in `row_order`: the id of each run of one group
    time_axis: TimeAxis | None
    time_columns: set[str]  # all time columns, including those that are not the index

    def assign_segment_ids(self, *columns: np.ndarray) -> np.ndarray:
        """Return segment ids in `row_order`. A time gap or a change in `columns` ends a segment."""
        is_boundary = np.diff(self.series_ids) != 0
        if self.time_axis:
            is_boundary |= self.time_axis.count_intervals() != 1
        for values in columns:
            is_boundary |= np.diff(series.assign_run_ids(values[self.row_order])) != 0
        return np.r_[0, is_boundary.cumsum()][: len(self.row_order)]


def fit_recording_rows(
    table: Table,
    profile: TableProfile,
    group_columns: Sequence[str],
    group_codes: np.ndarray,
    window_size: int,
    input_names: Collection[str],
) -> RecordingRows:
    """Detect the time index of `table`, and return its row order, series ids and time axis.

    Rows in descending time order are reversed. A counter that resets more than once per
    `window_size` rows is not an index, nor is a column in `input_names` unless it holds timestamps.
    Raise InputError if series are interleaved within a group.
    """
    row_order, series_ids = _order_groups(group_codes)
    candidates = find_time_candidates(profile, row_order, series_ids, input_names)
    time_columns = set(profile.timestamp_columns)
    index_candidates: list[Timestamps] = []
    for timestamps in candidates:
        values = timestamps.values[row_order]
        is_certain = timestamps.encoding != "number" or has_time_name(timestamps.name)
        if is_certain or not is_descending(values, series_ids) or not index_candidates:
            if is_certain or not _wraps_within_windows(values, series_ids, window_size):
                time_columns.update(timestamps.columns)
            if _can_be_index(timestamps, values, series_ids, window_size):
                index_candidates.append(timestamps)
    shared_times = candidates or find_repeated_counters(profile.parsed_columns.values())
    _check_not_interleaved(
        profile, shared_times, group_columns, group_codes, row_order, input_names
    )
    if not index_candidates:
        return RecordingRows(row_order, series_ids, None, time_columns)
    # A time with unique values is preferred to one with repeats, unless it is only a row counter.
    timestamps = min(
        index_candidates, key=lambda candidate: _rank_index(candidate.values[row_order])
    )
    descending = is_descending(timestamps.values[row_order], series_ids)
    if descending:
        row_order, series_ids = _reverse_rows(row_order, series_ids)
    axis = fit_time_axis(table, timestamps, row_order, series_ids)
    axis = replace(axis, index=replace(axis.index, descending=descending))
    rows = RecordingRows(row_order, series_ids, axis, time_columns)
    lengths = np.bincount(rows.assign_segment_ids())
    if lengths[lengths >= window_size].sum() < 0.5 * len(row_order) and not axis.index.weekmask:
        return replace(rows, time_axis=axis.allow_timer_steps())
    return rows


def order_prediction_rows(
    table: Table,
    profile: TableProfile,
    group_columns: Sequence[str],
    group_codes: np.ndarray,
    layout: SegmentLayout,
) -> RecordingRows:
    """Return the row order, series ids and time axis of the prediction `table`.

    If the columns of `layout.time_index` are absent, a time index is detected in `table`. Raise
    InputError for interleaved series, an unknown row direction or a different sampling interval.
    """
    index = layout.time_index
    timestamps = read_stored_timestamps(profile, index) if index else None
    if timestamps is None:
        rows = fit_recording_rows(table, profile, group_columns, group_codes, layout.size, ())
        timestamps = rows.time_axis.timestamps if rows.time_axis else None
        if index and index.descending and timestamps is None:
            raise InputError(
                f"The training rows had the newest first, so new rows need the column "
                f"{index.columns[0]!r} to show their order."
            )
        if not (index and timestamps and has_same_unit(timestamps, index)):
            return rows
    assert index
    row_order, series_ids = _order_groups(group_codes)
    _check_not_interleaved(profile, [timestamps], group_columns, group_codes, row_order, ())
    if is_descending(timestamps.values[row_order], series_ids):
        row_order, series_ids = _reverse_rows(row_order, series_ids)
    axis = build_time_axis(table, timestamps, index, row_order, series_ids)
    axis.check_interval("the training rows")
    return RecordingRows(row_order, series_ids, axis, set(timestamps.columns))


def _order_groups(group_codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the row indices, and the id of each run of equal `group_codes` in that order.

    Rows are stably sorted by group only if the group changes at over 25% of the rows.
    """
    row_order = np.arange(len(group_codes))
    if np.count_nonzero(np.diff(group_codes)) > 0.25 * len(group_codes):
        row_order = np.argsort(group_codes, kind="stable")
    return row_order, series.assign_run_ids(group_codes[row_order])


def _reverse_rows(row_order: np.ndarray, series_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return row_order[::-1], series_ids[-1] - series_ids[::-1]


def _wraps_within_windows(values: np.ndarray, series_ids: np.ndarray, window_size: int) -> bool:
    """Return whether `values` reset more than once per `window_size` rows, on average.

    A reset is a step against the main direction that exceeds 2 median steps.
    """
    steps = compute_steps(values, series_ids)
    median_step = np.median(np.abs(steps[np.abs(steps) > 0]))
    backward_steps = steps if is_descending(values, series_ids) else -steps
    return bool(np.count_nonzero(backward_steps > 2 * median_step) * window_size > len(values))


def _can_be_index(
    timestamps: Timestamps, values: np.ndarray, series_ids: np.ndarray, window_size: int
) -> bool:
    if timestamps.encoding == "number" and _wraps_within_windows(values, series_ids, window_size):
        return False
    if not has_repeats(values):
        return True
    steps = np.abs(compute_steps(values, series_ids))
    resolution = np.median(steps[steps > 0])
    repeat_count = np.median(np.bincount(series.assign_run_ids(values)))
    is_rounded = resolution in (1.0, _MAX_TIMER_RESOLUTION) and timestamps.encoding != "number"
    return bool(repeat_count < window_size or is_rounded or (resolution == 1 and values[0] > 1e8))


def _rank_index(values: np.ndarray) -> int:
    if (np.abs(np.diff(values)) == 1).all():
        return 2
    return int(has_repeats(values))


def _check_not_interleaved(
    profile: TableProfile,
    candidates: Sequence[Timestamps],
    group_columns: Sequence[str],
    group_codes: np.ndarray,
    row_order: np.ndarray,
    input_names: Collection[str],
) -> None:
    """Raise InputError if rows of several series are interleaved within one group.

    This is detected if frequently changing columns, other than `input_names` and time fields,
    distinguish the rows that share a time in `candidates[0]`.
    """
    time_names = {name for timestamps in candidates for name in timestamps.columns}
    alternating_columns = [
        column
        for name, column in profile.parsed_columns.items()
        if name not in input_names
        and name not in time_names
        and column.kind in ("category", "number")
        and np.count_nonzero(np.diff(column.values[row_order])) > 0.25 * len(row_order)
    ]
    for timestamps in candidates[:1]:
        # Each restart of the time begins another recording, whose times may repeat earlier ones.
        steps = np.diff(timestamps.values[row_order], prepend=np.nan)
        is_backward_step = steps > 0 if (steps < 0).sum() > (steps > 0).sum() else steps < 0
        recording_ids = np.empty(len(row_order), np.int64)
        recording_ids[row_order] = (
            is_backward_step.cumsum() * (group_codes.max() + 2) + group_codes[row_order]
        )
        key_columns = series.find_series_keys(timestamps.values, recording_ids, alternating_columns)
        if key_columns and not series.subdivides_time(timestamps.values, key_columns):
            raise series.build_series_error(key_columns, group_columns)
