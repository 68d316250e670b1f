"""Align a table's rows to a time index: convert to local time, impute times, and find gaps."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from evowire.data.parsed_column import ParsedColumn
from evowire.data.tables import sampling, times
from evowire.data.tables.cells import LOCATION_INDEX_NAME, LOCATION_LINE_BITS, format_cell_location
from evowire.data.tables.columns import find_column
from evowire.data.tables.frames import Table
from evowire.data.tables.table_profile import TableProfile
from evowire.data.tables.time_detection import compute_steps
from evowire.data.tables.timestamps import Timestamps, decode_timestamps
from evowire.data.time_index import SECONDS_PER_DAY, TimeIndex, format_duration
from evowire.errors import InputError

_COLUMN_KINDS = {"date": ("date",), "date and time": ("date", "time"), "duration": ("time",)}
_COLUMN_KINDS["date and hour"] = ("date", "number")


@dataclass(frozen=True)
class TimeAxis:
    """The times of a table's rows.

    `series_ids`, `times` and `local_seconds` are in `row_order`; `timestamps` is in table order.
    """

    index: TimeIndex
    timestamps: Timestamps
    cells: pd.Series  # of the index's first column, in the table's order
    row_order: np.ndarray  # the table's rows, series by series
    series_ids: np.ndarray
    times: np.ndarray  # in the unit of the index's steps
    local_seconds: np.ndarray | None  # the wall-clock time since 1970, if the rows have dates

    @property
    def name(self) -> str:
        return self.timestamps.name

    @property
    def steps(self) -> np.ndarray:
        return compute_steps(self.times, self.series_ids)

    def count_intervals(self) -> np.ndarray:
        """Return the number of sampling intervals between consecutive rows, shape (rows - 1,).

        It is 1 for adjacent rows, at least 2 for a gap, 0 between series and -1 for a backward
        step.
        """
        return sampling.count_intervals(self.index, self.steps, self.local_seconds)

    def allow_timer_steps(self) -> TimeAxis:
        """Return an axis refitted so that the step from `sampling.find_timer_step` is not a gap.

        Return `self` if there is no such step, or if it is already within `index.max_step`.
        """
        timer_step = sampling.find_timer_step(self.steps)
        if timer_step is None or timer_step <= self.index.max_step:
            return self
        return replace(self, index=sampling.fit_interval(self.index, self.steps, 1.25 * timer_step))

    def describe_cell(self, row_index: int) -> str:
        return format_cell_location(self.cells, int(self.row_order[row_index]))

    def _find_mismatched_file(self) -> tuple[int, float] | None:
        """In a directory's table, return a row and the interval of the file that deviates most."""
        if self.cells.index.name != LOCATION_INDEX_NAME:
            return None
        file_indices = self.cells.index.to_numpy()[self.row_order] >> LOCATION_LINE_BITS
        starts = np.flatnonzero(np.diff(file_indices, prepend=-1))
        mismatches = []
        for start, steps in zip(
            starts, np.split(np.append(self.steps, 0), starts[1:]), strict=True
        ):
            if mismatch := sampling.find_other_interval(self.index, steps[:-1]):
                row_index, interval = mismatch
                deviation = abs(interval - self.index.interval) / (interval + self.index.interval)
                mismatches.append((deviation, int(start + row_index), interval))
        return max(mismatches)[1:] if mismatches else None

    def check_interval(self, reference: str) -> None:
        """Raise InputError if rows deviate from the index's interval.

        `reference` names the source of that interval in the message, such as "the training rows".
        """
        index, steps = self.index, self.steps
        if index.weekmask and self.local_seconds is not None and (steps == 0).mean() > 0.1:
            median_step = float(np.median(np.abs(np.diff(self.local_seconds))))
            row_index = int((steps == 0).argmax())
            interval = format_duration(median_step)
        elif mismatch := self._find_mismatched_file() or sampling.find_other_interval(index, steps):
            row_index, actual_interval = mismatch
            interval = index.format_interval(actual_interval)
        else:
            return
        raise InputError(
            f"From {self.describe_cell(row_index)}, the sampling interval is {interval}, but that "
            f"of {reference} is {index.format_interval()}. Resample the rows to one interval."
        )


def is_descending(times: np.ndarray, series_ids: np.ndarray) -> bool:
    steps = compute_steps(times, series_ids)
    return bool((steps < 0).sum() > (steps > 0).sum())


def fit_time_axis(
    table: Table, timestamps: Timestamps, row_order: np.ndarray, series_ids: np.ndarray
) -> TimeAxis:
    """Return the time axis of `timestamps`, with its interval, time zone and weekmask estimated.

    `timestamps` must ascend in `row_order` within each series. `series_ids` are in that order.
    """
    index = TimeIndex(timestamps.columns, timestamps.encoding, interval=1.0, max_step=1.5)
    cells = _get_cells(table, timestamps)
    offsets = _read_utc_offsets(cells, timestamps)
    if not np.isnan(offsets).all():
        distinct_offsets = np.unique(offsets[~np.isnan(offsets)]).tolist()
        zone_name = getattr(getattr(cells.dtype, "tz", None), "key", None)
        index = replace(index, time_zone=zone_name, utc_offsets=tuple(distinct_offsets))
    steps = compute_steps(_unwrap_days(timestamps, row_order), series_ids)
    if timestamps.has_dates:
        local_seconds = timestamps.values + np.nan_to_num(offsets)
        index = replace(index, weekmask=sampling.find_weekmask(local_seconds, steps))
    if not index.weekmask:
        index = sampling.fit_interval(index, steps, sampling.estimate_max_step(steps))
    return build_time_axis(table, timestamps, index, row_order, series_ids)


def build_time_axis(
    table: Table,
    timestamps: Timestamps,
    index: TimeIndex,
    row_order: np.ndarray,
    series_ids: np.ndarray,
) -> TimeAxis:
    """Return the time axis of `timestamps` in `row_order`, using the already fitted `index`.

    A missing time is imputed as the previous row's time plus one sampling interval.
    """
    cells = _get_cells(table, timestamps)
    values = _unwrap_days(timestamps, row_order)
    if not timestamps.has_dates:
        values = _fill_times(values, series_ids, index.interval)
        return TimeAxis(index, timestamps, cells, row_order, series_ids, values, None)
    local_seconds = _convert_to_local_time(cells, timestamps, index)[row_order]
    if index.weekmask:
        has_time = ~np.isnan(values)
        dates = (local_seconds[has_time] // SECONDS_PER_DAY).astype(int).astype("datetime64[D]")
        values[has_time] = np.busday_count("1970-01-01", dates, index.weekmask)
        values = _fill_times(values, series_ids, 1.0)
        filled_dates = np.busday_offset("1970-01-01", values.astype(int), "forward", index.weekmask)
        local_seconds = np.where(
            has_time, local_seconds, filled_dates.astype(float) * SECONDS_PER_DAY
        )
    else:
        values = _fill_times(values, series_ids, index.interval)
        local_seconds = _fill_times(local_seconds, series_ids, index.interval)
    return TimeAxis(index, timestamps, cells, row_order, series_ids, values, local_seconds)


def read_stored_timestamps(profile: TableProfile, index: TimeIndex) -> Timestamps | None:
    """Decode the columns of a run's `index` in new rows; None if they are absent or empty."""
    kinds = _COLUMN_KINDS.get(index.encoding, ("number",) * len(index.columns))
    columns: list[ParsedColumn] = []
    for stored_name, kind in zip(index.columns, kinds, strict=True):
        name = find_column(stored_name, list(profile.parsed_columns))
        if name in profile.parse_errors and profile.parsed_columns[name].kind != kind:
            raise profile.parse_errors[name]
        if name is None or profile.parsed_columns[name].kind != kind:
            return None
        columns.append(profile.parsed_columns[name])
    timestamps = decode_timestamps(index.encoding, columns)
    return None if np.isnan(timestamps.values).all() else timestamps


def has_same_unit(timestamps: Timestamps, index: TimeIndex) -> bool:
    """Return whether the interval of `index` can be compared with the steps of `timestamps`."""
    if "number" in (timestamps.encoding, index.encoding):
        is_same_column = find_column(index.columns[0], timestamps.columns) is not None
        return timestamps.encoding == index.encoding and is_same_column
    return timestamps.has_dates or not index.weekmask


def _get_cells(table: Table, timestamps: Timestamps) -> pd.Series:
    return table.frame.get(timestamps.columns[0], table.datetime_index)


def _unwrap_days(timestamps: Timestamps, row_order: np.ndarray) -> np.ndarray:
    """Return `timestamps.values` in `row_order`, adding a day to times of day at each midnight."""
    values = timestamps.values[row_order]
    if timestamps.encoding != "duration" or np.nanmax(values) > SECONDS_PER_DAY:
        return values
    passes_midnight = np.diff(pd.Series(values).ffill(), prepend=np.nan) < -SECONDS_PER_DAY / 2
    return np.asarray(values + SECONDS_PER_DAY * passes_midnight.cumsum())


def _fill_times(values: np.ndarray, series_ids: np.ndarray, interval: float) -> np.ndarray:
    is_missing = np.isnan(values)
    if not is_missing.any():
        return values
    elapsed = interval * np.arange(len(values))
    origins = pd.Series(values - elapsed).groupby(series_ids).ffill().bfill().ffill()
    return np.where(is_missing, origins.to_numpy() + elapsed, values)


def _read_utc_offsets(cells: pd.Series, timestamps: Timestamps) -> np.ndarray:
    if timestamps.encoding != "date":
        return np.full(len(cells), np.nan)
    return times.read_utc_offsets(cells)


def _convert_to_local_time(
    cells: pd.Series, timestamps: Timestamps, index: TimeIndex
) -> np.ndarray:
    """Return `timestamps` as wall-clock seconds since 1970 in the time zone of `index`.

    `cells` without a time zone are assumed to be local already. Raise InputError if `cells` are in
    UTC and `index` has several nonzero offsets but no zone name to convert them with.
    """
    offsets = _read_utc_offsets(cells, timestamps)
    has_zone = ~np.isnan(offsets)
    if index.time_zone:
        instants = pd.to_datetime(pd.Series(timestamps.values), unit="s", utc=True)
        offsets = times.read_utc_offsets(instants.dt.tz_convert(index.time_zone))
    elif len(index.utc_offsets) == 1 and np.nanmin(offsets, initial=np.inf) == 0:
        offsets = np.full(len(cells), index.utc_offsets[0])
    elif index.utc_offsets == (0.0,):
        offsets = np.zeros(len(cells))
    elif index.utc_offsets and 0 not in index.utc_offsets and (offsets == 0).any():
        location = format_cell_location(cells, int((offsets == 0).argmax()))
        raise InputError(
            f"{location} is in UTC, but the training rows were in local time. Give the dates with "
            "their local offset."
        )
    return np.asarray(timestamps.values + np.where(has_zone, offsets, 0.0))
