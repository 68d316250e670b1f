"""Windows that each cover one whole recording, resampled to a common length."""

import numpy as np
import pandas as pd

from evowire.data.schema import Schema
from evowire.data.tables.frames import RECORDING_COLUMN
from evowire.data.window_array import WindowArray
from evowire.errors import InputError

_MAX_WINDOW_SIZE = 10_000  # as for --segment


def measure_recordings(frame: pd.DataFrame) -> tuple[int, int]:
    """Return the minimum and the median row count of the recordings in `frame`.

    Raise InputError if a recording has one row, or if the median is too long for a window.
    """
    lengths = frame[RECORDING_COLUMN].value_counts()
    if lengths.min() < 2:
        raise InputError(f"The recording {lengths.idxmin()} has only one row.")
    if lengths.median() > _MAX_WINDOW_SIZE:
        raise InputError(
            f"Without --segment each file is one window, of at most {_MAX_WINDOW_SIZE:,} rows, but "
            f"the median file has {lengths.median():,.0f}. Pass --segment N."
        )
    return int(lengths.min()), int(lengths.median())


def find_recording_bounds(
    segment_ids: np.ndarray, file_names: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the first and the last row of each segment, which must be a whole file.

    `file_names` has each row's file, or is None for the rows of a single table.
    """
    first_rows = np.flatnonzero(np.diff(segment_ids, prepend=-1))
    segment_files = pd.Index([] if file_names is None else file_names[first_rows])
    if segment_files.has_duplicates:
        file_name = segment_files[segment_files.duplicated()][0]
        raise InputError(
            f"Without --segment each file is one window, but {file_name} has a change of label or "
            "group, or a gap in time. To cut it, train with --segment N."
        )
    return first_rows, np.append(first_rows[1:], len(segment_ids)) - 1


def resample_recordings(
    samples: np.ndarray, first_rows: np.ndarray, last_rows: np.ndarray, schema: Schema
) -> WindowArray:
    """Return each recording in `samples`, shape (rows, columns), as one window of `schema`.

    Numbers are interpolated linearly, and a category takes the earlier sample's value.
    """
    (window_size,) = schema.axes
    positions = np.linspace(first_rows, last_rows, window_size, axis=1).ravel().round(6)
    values, later_values = samples[positions.astype(int)], samples[np.ceil(positions).astype(int)]
    is_numeric = np.array([not column.categories for column in schema.columns])
    values = np.where(
        is_numeric, values + (positions % 1)[:, None] * (later_values - values), values
    )
    return WindowArray(values, np.arange(len(first_rows)) * window_size, window_size)
