"""Convert a table passed to `predict` into the raw rows that a run's networks take."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from evowire.data.schema import DateOrder, DecimalSeparator, Schema
from evowire.data.schema_fields import Column
from evowire.data.tables import times
from evowire.data.tables.cells import Dialect
from evowire.data.tables.columns import find_column, validate_parsed_cells
from evowire.data.tables.directories import read_recordings
from evowire.data.tables.files import read_table
from evowire.data.tables.frames import LAYOUT_HINT, Table
from evowire.data.tables.labels import match_categories, parse_booleans
from evowire.data.tables.positions import name_columns_by_position
from evowire.errors import InputError


def read_prediction_table(
    data: Any,
    schema: Schema,
    recording_names: Sequence[str] = (),
    decimal: DecimalSeparator | None = None,
    dates: DateOrder | None = None,
    **read_options: Any,
) -> tuple[Table, Dialect]:
    """Return `data` as a table, and its dialect. Unnamed columns get the names in `schema`.

    With `recording_names`, `data` is their directory. `decimal` and `dates` override the number and
    date formats. `read_options` are passed to `read_table`.
    """
    if isinstance(data, np.ndarray) and data.ndim == 1 and len(schema.columns) > 1:
        data = data if data.dtype.names else data[None]

    def read_file(source: Any) -> Table:
        table = read_table(
            source, expected_names=schema.table_columns, keep_empty_rows=True, **read_options
        )
        if table.has_column_names:
            return table
        frame = name_columns_by_position(table, schema)
        return Table(frame, is_semicolon_separated=table.is_semicolon_separated)

    if recording_names:
        table = read_recordings(Path(data).expanduser(), recording_names, read_file)
    else:
        table = read_file(data)
    dialect = Dialect(
        schema.missing_markers, decimal, dates or schema.date_order, table.is_semicolon_separated
    )
    dialect.infer_decimal_separator(table.frame[name] for name in table.frame)
    dialect.decimal_separator = dialect.decimal_separator or schema.decimal_separator
    return table, dialect


def read_raw_rows(
    table: Table, dialect: Dialect, columns: Sequence[Column], column_indices: Sequence[int]
) -> np.ndarray:
    """Return raw values, shape (rows, columns). Columns outside `column_indices` are zero."""
    names = list(table.frame.columns)
    raw_rows = np.zeros((len(table.frame), len(columns)), order="F")
    for column_index in column_indices:
        column = columns[column_index]
        matched_name = find_column(column.name, names)
        if not matched_name:
            required_names = ", ".join(columns[index].name for index in column_indices[:30])
            message = (
                f"The data has no column {column.name!r}. The network reads: {required_names}."
            )
            has_known_column = any(find_column(known.name, names) for known in columns)
            if table.column_positions and not has_known_column:
                message += f" {LAYOUT_HINT}"
            raise InputError(message)
        values = _parse_column_values(table.frame[matched_name], column, dialect)
        raw_rows[:, column_index] = values - column.origin
    return raw_rows


def _parse_column_values(cells: pd.Series, column: Column, dialect: Dialect) -> np.ndarray:
    """Return `cells` as floats, parsed as `column.kind`. Raise InputError for an invalid cell."""
    if column.kind == "category":
        return match_categories(cells, column.categories, dialect.missing_markers)
    if column.kind == "date":
        train_midpoint = column.origin + (column.train_min + column.train_max) / 2
        if dates := times.parse_dates(cells, dialect, train_midpoint):
            return validate_parsed_cells(cells, dates, "date")
    if column.kind == "time" and (durations := times.parse_durations(cells, dialect)):
        return validate_parsed_cells(cells, durations, "time")
    parsed = dialect.parse_numbers(cells)
    if parsed.invalid_mask.any():
        booleans = parse_booleans(cells, dialect.missing_markers)
        if booleans is not None:
            return booleans
    return validate_parsed_cells(cells, parsed, column.kind)
