"""Parse all columns of a table, so that the split does not depend on the selected inputs."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from evowire.data.parsed_column import ParsedColumn
from evowire.data.tables import times
from evowire.data.tables.cells import Dialect
from evowire.data.tables.columns import NOTE_FREE_TEXT, parse_categorical_column, parse_input_column
from evowire.data.tables.frames import Table
from evowire.data.tables.id_detection import IdAssessment, assess_id_column
from evowire.data.tables.timestamps import Timestamps, find_timestamps, is_sorted
from evowire.errors import InputError


@dataclass(frozen=True)
class TableProfile:
    parsed_columns: dict[str, ParsedColumn]
    parse_errors: dict[str, InputError]  # raised only if the column is used as an input
    id_assessments: dict[str, IdAssessment]
    timestamp_candidates: list[Timestamps]  # all candidates for the rows' time index

    @property
    def sorted_timestamps(self) -> Timestamps | None:
        """The first timestamp candidate whose values satisfy `is_sorted`, or None."""
        for timestamps in self.timestamp_candidates:
            if is_sorted(timestamps.values):
                return timestamps
        return None

    @property
    def timestamp_columns(self) -> set[str]:
        return {name for timestamps in self.timestamp_candidates for name in timestamps.columns}

    def find_row_counters(self) -> set[str]:
        """Return the names of the sorted columns of distinct integers that number the rows."""
        return {
            name
            for name, column in self.parsed_columns.items()
            if self.id_assessments[name].is_row_counter and is_sorted(column.values)
        }

    def drop_columns(self, column_names: Collection[str]) -> TableProfile:
        parsed_columns = {
            name: column for name, column in self.parsed_columns.items() if name not in column_names
        }
        return replace(self, parsed_columns=parsed_columns)

    @property
    def duplicate_key_columns(self) -> list[np.ndarray]:
        """The columns that identify duplicate rows: all except free text and row counters."""
        return [
            column.values
            for name, column in self.parsed_columns.items()
            if column.note != NOTE_FREE_TEXT and not self.id_assessments[name].is_row_counter
        ]


def profile_table(
    table: Table,
    column_names: Collection[str],
    categorical_names: Collection[str],
    dialect: Dialect,
    y: np.ndarray | None = None,
    is_classification: bool = False,
) -> TableProfile:
    """Parse the columns in `column_names`, and detect the timestamps and ids among them.

    Columns in `categorical_names` are parsed as categories. `y` is the first target, shape
    (rows,), and is used to detect target leakage through ids.
    """
    parsed_columns = {}
    parse_errors = {}
    for name in column_names:
        cells = table.frame[name]
        try:
            if name in categorical_names:
                parsed_columns[name] = parse_categorical_column(cells, dialect)
            else:
                parsed_columns[name] = parse_input_column(cells, dialect)
        except InputError as error:
            parsed_columns[name] = _parse_invalid_column(cells, dialect)
            parse_errors[name] = error

    candidate_columns = list(parsed_columns.values())
    if table.datetime_index is not None:
        candidate_columns.insert(0, parse_input_column(table.datetime_index, dialect))
    timestamp_candidates = list(find_timestamps(candidate_columns))

    exempt_names = {timestamps.columns[0] for timestamps in timestamp_candidates}
    exempt_names |= parse_errors.keys()
    first_generated_name = None if table.has_column_names else table.frame.columns[0]
    id_assessments = {}
    for name, column in parsed_columns.items():
        if table.is_flattened_tensor or name in exempt_names:
            id_assessments[name] = IdAssessment()
        else:
            id_assessments[name] = assess_id_column(
                column, y, is_classification, name == first_generated_name, parsed_columns.values()
            )
    return TableProfile(parsed_columns, parse_errors, id_assessments, timestamp_candidates)


def _parse_invalid_column(cells: pd.Series, dialect: Dialect) -> ParsedColumn:
    """Parse a column that is invalid as an input, as sorted dates or else as categories.

    Such a column may still define the row order or distinguish otherwise duplicate rows.
    """
    for date_order in (dialect.date_order, "day-first", "month-first"):
        with suppress(InputError):
            dates = times.parse_dates(cells, replace(dialect, date_order=date_order))
            if dates and is_sorted(dates.values):
                return ParsedColumn(str(cells.name), "date", dates.values)
    codes, _ = pd.factorize(cells)
    return ParsedColumn(str(cells.name), "category", codes.astype(float))
