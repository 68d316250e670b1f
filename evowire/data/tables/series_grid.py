"""Evenly spaced rows of one or more series, from which forecast windows are extracted."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from evowire.data.tables.time_axis import TimeAxis
from evowire.data.time_index import SECONDS_PER_DAY


@dataclass(frozen=True)
class SeriesGrid:
    """Evenly spaced rows, sorted by series and then by time. Arrays have shape (grid rows,)."""

    table_rows: np.ndarray
    is_filled: np.ndarray  # a copy of the row before, substituted for a missing timestamp
    series_ids: np.ndarray
    block_ids: np.ndarray  # a block is a run of adjacent grid rows
    time_steps: np.ndarray  # intervals since the earliest row
    time_axis: TimeAxis | None
    axis_rows: np.ndarray  # the index into the arrays of `time_axis`

    @cached_property
    def local_days(self) -> np.ndarray | None:
        """Each row's local date and time, in days since 1970."""
        if self.time_axis is None or self.time_axis.local_seconds is None:
            return None
        return np.asarray(self.time_axis.local_seconds[self.axis_rows] / SECONDS_PER_DAY)

    def shift_rows(self, cells: pd.Series, row_count: int) -> pd.Series:
        """Return the cells `row_count` grid rows later in the same block, or else NaN."""
        return cells.shift(-row_count).where(self.count_following_rows() >= row_count)

    def count_following_rows(self) -> np.ndarray:
        """Return for each row the number of later rows in its block."""
        block_ends = np.searchsorted(self.block_ids, self.block_ids, "right")
        return np.asarray(block_ends - np.arange(len(block_ends)) - 1)

    def has_window(self, window_size: int) -> np.ndarray:
        """Return a mask of the observed rows preceded by `window_size` grid rows of their block.

        The immediately preceding row must not be forward-filled, unless the index has a weekmask.
        """
        offsets = np.arange(len(self.block_ids)) - np.searchsorted(self.block_ids, self.block_ids)
        has_window = (offsets >= window_size) & ~self.is_filled
        if self.time_axis and not self.time_axis.index.weekmask:
            has_window[1:] &= ~self.is_filled[:-1]
        return np.asarray(has_window)

    def find_examples(self, window_size: int, horizon: int) -> np.ndarray:
        """Return a mask of the grid rows that can be the first forecast step of an example.

        Such a row satisfies `has_window(window_size)`, and starts `horizon` rows of one block, none
        of which is forward-filled.
        """
        filled_counts = np.r_[0, self.is_filled.cumsum()]
        ends = np.minimum(np.arange(len(self.is_filled)) + horizon, len(self.is_filled))
        is_observed = filled_counts[ends] == filled_counts[:-1]
        fits_horizon = self.count_following_rows() >= horizon - 1
        return np.asarray(self.has_window(window_size) & fits_horizon & is_observed)


def build_grid(
    row_order: np.ndarray, series_ids: np.ndarray, axis: TimeAxis | None, respects_gaps: bool
) -> SeriesGrid:
    """Return the grid of the table rows in `row_order`; `series_ids` are in that order.

    With `axis` and `respects_gaps`, a gap of up to `axis.index.max_filled_steps` rows is
    forward-filled, and a longer one starts a new block. Otherwise each series is one block.
    """
    interval_counts = (np.diff(series_ids) == 0).astype(np.int64)
    fill_counts = np.zeros(len(row_order), np.int64)
    if axis and respects_gaps:
        interval_counts = axis.count_intervals()
        is_filled_gap = (interval_counts > 1) & (interval_counts <= axis.index.max_filled_steps + 1)
        fill_counts[:-1] = np.where(is_filled_gap, interval_counts - 1, 0)
    starts_block = interval_counts != fill_counts[:-1] + 1
    block_ids = np.r_[0, starts_block.cumsum()]
    positions = np.r_[0, interval_counts.cumsum()]
    first_rows = np.searchsorted(series_ids, series_ids)
    positions -= positions[first_rows]
    if axis and respects_gaps:
        start_times = axis.times[first_rows] - axis.times[first_rows].min()
        positions += (start_times / axis.index.interval).round().astype(np.int64)
    rows = np.repeat(np.arange(len(row_order)), fill_counts + 1)
    copy_numbers = np.arange(len(rows)) - np.searchsorted(rows, rows)
    return SeriesGrid(
        table_rows=row_order[rows],
        is_filled=copy_numbers > 0,
        series_ids=series_ids[rows],
        block_ids=block_ids[rows],
        time_steps=positions[rows] + copy_numbers,
        time_axis=axis,
        axis_rows=rows,
    )
