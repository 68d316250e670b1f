"""Cutting a table of new rows into the examples of a schema: rows, or windows of rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from evowire.data.layouts import ForecastLayout, SegmentLayout
from evowire.data.schema import Schema
from evowire.data.tables.cells import LOCATION_INDEX_NAME, Dialect
from evowire.data.tables.frames import RECORDING_COLUMN, Table
from evowire.data.tables.prediction_rows import read_raw_rows
from evowire.data.tables.segments import read_raw_segments
from evowire.data.tables.windows import read_raw_windows


def read_raw_examples(
    table: Table, dialect: Dialect, schema: Schema, column_indices: Sequence[int]
) -> tuple[np.ndarray, dict[str, Any]]:
    """Return the raw rows or windows of `table`, and the columns that identify them, by name."""
    layout = schema.layout
    file_columns = {}
    if table.frame.index.name == LOCATION_INDEX_NAME:
        file_columns[RECORDING_COLUMN] = table.frame[RECORDING_COLUMN].to_numpy()
    if isinstance(layout, ForecastLayout):
        # Each file is a series, and a single table needs no column that names its file.
        group_columns = [name for name in layout.group_columns if name != RECORDING_COLUMN]
        layout = replace(
            layout, group_columns=(*group_columns, *file_columns.keys() & {RECORDING_COLUMN})
        )
        return read_raw_windows(table, dialect, schema, layout)
    if isinstance(layout, SegmentLayout):
        return read_raw_segments(table, dialect, schema, layout, column_indices)
    return read_raw_rows(table, dialect, schema.columns, column_indices), file_columns


def find_example_rows(table: Table, locations: dict[str, Any], schema: Schema) -> np.ndarray:
    """Return the row of `table` that has each example's target, for `read_raw_examples`' result."""
    if not isinstance(schema.layout, SegmentLayout):
        return np.arange(schema.layout.warmup_row_count, len(table.frame))
    if RECORDING_COLUMN not in locations:
        return np.asarray(locations["last_row"])
    names, first_rows = np.unique(table.frame[RECORDING_COLUMN].to_numpy(), return_index=True)
    file_indices = names.searchsorted(locations[RECORDING_COLUMN])
    return np.asarray(first_rows[file_indices] + locations["last_row"])
