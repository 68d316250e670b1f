"""Locate the header, the data rows and the columns of a table in a grid of cells."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from evowire.data.parsed_column import WarningNote
from evowire.data.tables.cells import (
    NUMERIC_MISSING_MARKERS,
    is_number,
    normalize_text,
    to_match_key,
)
from evowire.data.tables.frames import LAYOUT_HINT, Table, assign_column_names, normalize_dtypes
from evowire.data.tables.id_detection import has_id_name
from evowire.data.tables.separators import Line
from evowire.data.tables.times import is_time
from evowire.data.tables.timestamps import has_time_name
from evowire.errors import InputError

SAMPLE_LINE_COUNT = 200  # Layout detection reads this many lines, to get past a preamble.
_MAX_SUBHEADER_LINES = 3  # Subheader lines follow the column names and hold units or statistics.
_MAX_NOTE_LINES = 40  # Instruments may write their settings beside this many leading rows.


@dataclass(frozen=True)
class GridOptions:
    """The arguments of `read_table` that apply to both text files and spreadsheets."""

    header: bool | None
    expected_names: Sequence[str]
    keep_empty_rows: bool
    skip_rows: int | None

    @property
    def has_known_header(self) -> bool:
        """Whether the header is located by the training table's column names."""
        return self.keep_empty_rows and self.skip_rows is None and self.header is not False


def _is_value_cell(cell: str) -> bool:
    """Return whether `cell` is a number, a date or a duration."""
    return is_number(cell) or is_time(cell)


def is_text_cell(cell: str) -> bool:
    """Return whether `cell` is neither a missing-value marker nor a number, date or duration."""
    return cell.casefold() not in NUMERIC_MISSING_MARKERS and not _is_value_cell(cell)


def _normalize_row(cells: Sequence[object] | pd.Series) -> Line:
    return [normalize_text(cell) for cell in cells]


def _format_row_excerpt(row: Line) -> str:
    return ", ".join(row)[:40]


def extract_table(
    cells: pd.DataFrame, options: GridOptions, skip_count: int, row_width: int | None = None
) -> Table:
    """Return the table in `cells` with named columns, without preamble, comments or margin notes.

    `cells` starts after `skip_count` lines of the file. `row_width` is the cell count of most
    lines, if known. The index and the columns of `cells` are relabelled in place.
    """
    cells.index = pd.RangeIndex(skip_count + 1, skip_count + len(cells) + 1, name="line")
    cells.columns = pd.RangeIndex(1, cells.shape[1] + 1)
    file_width = row_width or cells.shape[1]
    nonempty_mask = cells.apply(lambda column: column.astype("str").fillna("").str.strip() != "")
    first_cells = cells.iloc[:, :1].astype("str")
    is_comment = first_cells.apply(lambda column: column.str.match(r"(#( |$)|sep=)")).any(axis=1)
    cells = cells.loc[:, nonempty_mask.any()]
    has_content = nonempty_mask.any(axis=1) & ~is_comment
    line_numbers = has_content.index[has_content]
    if line_numbers.empty and skip_count:
        raise InputError(f"The file has no rows after --skip-rows {skip_count}.")
    if line_numbers.empty:
        raise InputError("The file is empty.")

    sample_lines = line_numbers[:SAMPLE_LINE_COUNT]
    sample_rows = [_normalize_row(row) for row in cells.loc[sample_lines].fillna("").to_numpy()]
    detector = _HeaderDetector(sample_rows, list(sample_lines))
    if options.skip_rows is not None and options.header is not None:
        start_index = 0
        has_header = options.header
    else:
        start_index, has_header = detector.find_table_start(options.header, options.expected_names)
    if has_header:
        subheader_count = detector.count_subheader_lines(start_index)
        first_body_line = line_numbers[start_index + subheader_count] + 1
        names = detector.build_column_names(start_index, subheader_count)
    else:
        subheader_count = 0
        first_body_line = line_numbers[start_index]
        names = [""] * cells.shape[1]

    body = cells.loc[first_body_line : line_numbers[-1]]
    keep_mask = (~is_comment if options.keep_empty_rows else has_content)[body.index]
    if not keep_mask.all():  # Boolean indexing copies the frame.
        body = body[keep_mask]
    nonempty_mask = nonempty_mask.loc[body.index]
    if has_header and _has_row_names(names, body, nonempty_mask):
        names = ["", *names[:-1]]
    if row_width:
        named_positions = (position for position, name in zip(body, names, strict=True) if name)
        _check_row_widths(nonempty_mask, max(row_width, max(named_positions, default=0)))
    if options.skip_rows is None:
        _check_no_preamble_left(body)

    # An unnamed column that is almost empty holds margin notes.
    min_nonempty_fraction = 0.1 if has_header else 0
    names_by_position = {
        position: name
        for position, name in zip(body, names, strict=True)
        if name or nonempty_mask[position].mean() > min_nonempty_fraction
    }
    if not has_header:
        note_positions = [] if options.keep_empty_rows else _find_note_columns(body, nonempty_mask)
        names_by_position = {
            position: f"column_{position}"
            for position in names_by_position
            if position not in note_positions
        }
    positions = tuple(names_by_position)
    body = body.loc[:, list(positions)]
    if (body.dtypes == "object").any():  # Spreadsheet cells are typed objects.
        body = normalize_dtypes(body.where(nonempty_mask))
    body = assign_column_names(body, list(names_by_position.values()))

    notes = []
    if has_header and options.header is None and detector.resembles_data_row(start_index):
        notes.append(
            WarningNote(
                f"{detector.format_line(start_index)} is taken as the header. If not, pass "
                "--no-header."
            )
        )
    for row_index in range(start_index + 1, start_index + 1 + subheader_count):
        notes.append(
            WarningNote(f"{detector.format_line(row_index)} is taken as part of the header.")
        )
    return Table(
        body,
        has_header,
        is_text_source=True,
        notes=tuple(notes),
        column_positions=positions,
        file_width=max([file_width, *positions]),
    )


def _has_row_names(names: Line, body: pd.DataFrame, nonempty_mask: pd.DataFrame) -> bool:
    """Return whether the header is one cell short because rows begin with a name, as in R."""
    if len(names) < 3 or names[-1] or not all(names[:-1]):
        return False
    if not nonempty_mask[body.columns[-1]].all():
        return False
    if has_id_name(names[0]) or has_time_name(names[0]) or len(body) < 3:
        return False
    first_cells = _normalize_row(body.iloc[:SAMPLE_LINE_COUNT, 0])
    is_row_counter = first_cells == [str(number) for number in range(1, len(first_cells) + 1)]
    return is_row_counter or (all(map(is_text_cell, first_cells)) and body.iloc[:, 0].is_unique)


def _check_row_widths(nonempty_mask: pd.DataFrame, max_width: int) -> None:
    """Raise an InputError for a row with a non-empty cell beyond position `max_width`."""
    excess_mask = nonempty_mask.loc[:, max_width + 1 :]
    is_too_long = excess_mask.any(axis=1)
    if not is_too_long.any():
        return
    # The leading rows may have margin notes, separated from the table by an empty cell.
    is_note = is_too_long.cummin() & ~excess_mask[max_width + 1]
    invalid_lines = excess_mask.index[is_too_long & ~is_note]
    if len(invalid_lines):
        line_number = invalid_lines[0]
        cell_count = excess_mask.columns[excess_mask.loc[line_number]][-1]
        raise InputError(
            f"The table has {max_width} columns, but line {line_number} has {cell_count} cells. "
            f"Correct that line. {LAYOUT_HINT}"
        )


def _check_no_preamble_left(body: pd.DataFrame) -> None:
    """Raise an InputError if the first column of `body` holds text, a header, and then values."""
    first_column = body.iloc[:, 0]
    if len(body) < 20 or not all(map(is_text_cell, _normalize_row(first_column.iloc[:10]))):
        return
    if not all(map(_is_value_cell, _normalize_row(first_column.iloc[-10:]))):
        return
    first_value_index = next(
        index for index, cell in enumerate(first_column) if _is_value_cell(normalize_text(cell))
    )
    header = _normalize_row(body.iloc[first_value_index - 1])
    data_row = _normalize_row(body.iloc[first_value_index])
    names = [name for name, cell in zip(header, data_row, strict=True) if _is_value_cell(cell)]
    if len(names) > 1 and all(map(is_text_cell, names)):
        line_number = body.index[first_value_index - 1]
        raise InputError(
            f"Line {line_number} ({_format_row_excerpt(header)}) looks like a header below a "
            f"preamble. Pass --skip-rows {line_number - 1} if it is, or --skip-rows 0 if it is a "
            "row of the table."
        )


def _find_note_columns(body: pd.DataFrame, nonempty_mask: pd.DataFrame) -> list[int]:
    """Return the 1-based positions of margin columns that hold text in the first rows only."""
    note_line_count = min(_MAX_NOTE_LINES, len(body) // 4)
    data_positions = nonempty_mask.columns[nonempty_mask.iloc[note_line_count:].any()]
    if data_positions.empty:
        return []
    left_margin = body.loc[:, : data_positions[0] - 1]
    right_margin = body.loc[:, data_positions[-1] + 1 :]
    note_positions = []
    for margin in (left_margin, right_margin):
        margin_cells = margin.iloc[:note_line_count].to_numpy().flat
        if any(is_text_cell(normalize_text(cell)) for cell in margin_cells):
            note_positions += list(margin.columns)
    return note_positions


class _HeaderDetector:
    """Classifies the first non-empty lines of a file as preamble, header, subheader or data.

    The second half of `rows` is assumed to be data. It determines which columns are numeric
    (more values than text) and which are dense (more than half of the cells non-empty).
    """

    def __init__(self, rows: list[Line], line_numbers: list[int]) -> None:
        self.rows = rows
        self.line_numbers = line_numbers
        sample_start = max(len(rows) // 2, min(len(rows) - 1, _MAX_SUBHEADER_LINES + 2))
        self.columns = list(zip(*rows[sample_start:], strict=True))
        self.numeric_mask = [
            sum(map(_is_value_cell, column)) > sum(map(is_text_cell, column))
            for column in self.columns
        ]
        self.dense_mask = [2 * sum(map(bool, column)) > len(column) for column in self.columns]
        self.table_width = sum(any(column) for column in zip(*rows[len(rows) // 2 :], strict=True))
        self.first_data_index = next(
            (index for index, row in enumerate(rows) if self._is_data_row(row)), 0
        )

    def format_line(self, row_index: int) -> str:
        """Return the line number and the first cells of a row, for a message."""
        return f"Line {self.line_numbers[row_index]} ({_format_row_excerpt(self.rows[row_index])})"

    def _is_data_row(self, row: Line) -> bool:
        """Return whether numeric columns of `row` have no text, and most dense ones have values.

        A row that begins with a metadata key (see `_is_setting_name`) is not a data row.
        """
        value_count = column_count = 0
        for cell, is_numeric, is_dense in zip(row, self.numeric_mask, self.dense_mask, strict=True):
            if is_numeric and is_dense:
                column_count += 1
                if _is_value_cell(cell):
                    value_count += 1
            if is_numeric and is_text_cell(cell):
                return False
        return 2 * value_count > column_count and not self._is_setting_name(row[0])

    def _is_setting_name(self, cell: str) -> bool:
        """Return whether `cell`, the first of its row, is a metadata key rather than data.

        It must be text, in a first column that is either not dense, or categorical with no other
        occurrence of `cell`.
        """
        if not is_text_cell(cell):
            return False
        if not self.dense_mask[0]:
            return True
        is_categorical = 2 * len(set(self.columns[0])) < len(self.columns[0])
        return is_categorical and [row[0] for row in self.rows].count(cell) == 1

    def _is_header_row(self, row: Line) -> bool:
        """Return whether `row` has distinct text in every dense column."""
        if self.dense_mask[0] and row[0] in self.columns[0] and not self.numeric_mask[0]:
            return False  # This is a data row with a category and a mistyped number.
        cells = self._select_dense_cells(row)
        return all(map(is_text_cell, cells)) and len(set(cells)) == len(cells)

    def resembles_data_row(self, row_index: int) -> bool:
        """Return whether the row at `row_index` could be data with one mistyped number."""
        cells = self._select_numeric_cells(self.rows[row_index])
        return sum(map(is_text_cell, cells)) == 1 and sum(map(_is_value_cell, cells)) > 1

    def _select_numeric_cells(self, row: Line) -> Line:
        return [cell for cell, is_numeric in zip(row, self.numeric_mask, strict=True) if is_numeric]

    def _select_dense_cells(self, row: Line) -> Line:
        return [cell for cell, is_dense in zip(row, self.dense_mask, strict=True) if is_dense]

    def find_table_start(
        self, header: bool | None, expected_names: Sequence[str]
    ) -> tuple[int, bool]:
        """Return the index of the table's first row, below any title, and whether it is a header.

        `header` is the user's setting, or None to detect it. A row that contains any of
        `expected_names` is preferred as the header.
        """
        rows = self.rows
        width = self.table_width
        allows_header = header is not False
        expected_keys = {to_match_key(name) for name in expected_names if not _is_value_cell(name)}

        def count_matches(row_index: int) -> int:
            return len(expected_keys & set(map(to_match_key, rows[row_index])))

        if allows_header and rows[0][0] in ("TOA5", "TOACI1") and len(rows) > 1:
            return 1, True  # Campbell data loggers write one line of metadata first.
        header_indices = [
            index
            for index, row in enumerate(rows[: self.first_data_index])
            if count_matches(index) and self._is_header_row(row) and not self._is_preamble(index)
        ]
        if allows_header and header_indices:
            return max(header_indices, key=count_matches), True
        for start_index, row in enumerate(rows):
            cell_count = sum(map(bool, row))
            is_mostly_nonempty = cell_count >= min(2, width) and 2 * cell_count > width
            if allows_header and is_mostly_nonempty and count_matches(start_index):
                return start_index, True
            numeric_cells = self._select_numeric_cells(row)
            has_text = any(map(is_text_cell, numeric_cells))
            is_data = any(map(_is_value_cell, numeric_cells)) and not has_text
            is_wide = cell_count >= max(width - 1, min(width, 2)) or (is_data and cell_count > 1)
            if is_wide and (not allows_header or not self._is_preamble(start_index)):
                break
        else:
            start_index = 0
        if header is not None:
            return start_index, header
        return start_index, self._infer_has_header(start_index)

    def _infer_has_header(self, start_index: int) -> bool:
        """Return whether the table's first row, at `start_index`, holds column names."""
        row = self.rows[start_index]
        if not any(self.numeric_mask):
            # In a table of text only, a header's cells do not recur in their columns.
            columns = zip(*self.rows[start_index + 1 :], strict=True)
            return not any(cell in column for cell, column in zip(row, columns, strict=False))
        is_pandas_default = len(row) > 2 and row == [str(index) for index in range(len(row))]
        return is_pandas_default or any(map(is_text_cell, self._select_numeric_cells(row)))

    def _is_preamble(self, row_index: int) -> bool:
        """Return whether a row is metadata, such as "Serial, 1234", above a later header."""
        row = self.rows[row_index]
        has_values = any(map(_is_value_cell, row))
        if not any(map(is_text_cell, row)) or (not row[0] and not has_values):
            return False  # This is data, or a header with an unnamed index column.
        header_indices = [
            index
            for index in range(row_index + 1, self.first_data_index)
            if self._is_header_row(self.rows[index])
        ]
        if not header_indices:
            return False
        if has_values or not all(self._select_dense_cells(row)):
            return True
        # The later header may be this row's units, unless it is wider or in a separate block.
        last_header_index = header_indices[-1]
        if sum(map(bool, self.rows[last_header_index])) > sum(map(bool, row)):
            return True
        return any(self._ends_preamble(index) for index in range(row_index, last_header_index))

    def _ends_preamble(self, row_index: int) -> bool:
        """Return whether the row at `row_index` cannot be part of a multi-line header.

        Such a row has only a first cell, has a value other than "1", or precedes a skipped line in
        a file whose last two sampled rows are adjacent.
        """
        row = self.rows[row_index]
        line_numbers = self.line_numbers
        is_title = len(row) > 1 and not any(row[1:])
        is_setting = any(_is_value_cell(cell) and cell != "1" for cell in row)
        if is_title or is_setting:
            return True
        is_single_spaced = line_numbers[-1] - line_numbers[-2] == 1
        return is_single_spaced and line_numbers[row_index + 1] - line_numbers[row_index] > 1

    def count_subheader_lines(self, header_index: int) -> int:
        """Return how many rows below `header_index` hold units or other metadata and no data."""
        line_count = 0
        for row in self.rows[header_index + 1 : -1][:_MAX_SUBHEADER_LINES]:
            numeric_cells = self._select_numeric_cells(row)
            # "1" is the unit of a dimensionless quantity.
            has_values = any(_is_value_cell(cell) and cell != "1" for cell in numeric_cells)
            if has_values or not any(map(is_text_cell, numeric_cells)):
                break
            if self._has_recurring_category(row, self.rows[header_index + 4 + line_count :]):
                break
            line_count += 1
        return line_count

    def _has_recurring_category(self, row: Line, later_rows: list[Line]) -> bool:
        """Return whether text in a non-numeric column of `row` recurs there in `later_rows`."""
        for column_index, cell in enumerate(row):
            if not cell or self.numeric_mask[column_index] or not is_text_cell(cell):
                continue
            if any(cell == later_row[column_index] for later_row in later_rows):
                return True
        return False

    def build_column_names(self, header_index: int, subheader_count: int) -> Line:
        """Return the header's names, with the first subheader cell appended to each duplicate."""
        header = self.rows[header_index]
        names = []
        for column_index, name in enumerate(header):
            if name and subheader_count > 0 and header.count(name) > 1:
                names.append(f"{name} {self.rows[header_index + 1][column_index]}")
            else:
                names.append(name)
        return names
