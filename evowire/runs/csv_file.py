"""CSV output for prediction tables. Arrow formats the numbers ten times as fast as pandas."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import pyarrow as pa
from pyarrow import compute

from evowire.files import escape_csv_formula, replace_atomically

_BLOCK_ROWS = 65_536


def _quote_field(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if re.search(r'[",\r\n]', text) else text


def _format_cells(column: pd.Series) -> pa.Array:
    """Return `column` as Arrow floats if it has fractional values, else as CSV field strings.

    Strings are formula-escaped and quoted where needed; missing values are null. Arrow's CSV writer
    would quote every label, and reformat integers, dates and booleans.
    """
    if column.dtype.kind == "f" and (column % 1 > 0).any():
        return pa.array(column)
    codes, unique_values = pd.factorize(column)
    if unique_values.dtype.kind == "O":
        unique_values = unique_values.map(escape_csv_formula)
    fields = pa.array(map(_quote_field, unique_values.astype(str)), pa.string())
    return fields.take(pa.array(codes, mask=codes < 0))


def _generate_csv_chunks(table: pd.DataFrame) -> Iterator[str]:
    yield ",".join(_quote_field(str(escape_csv_formula(name))) for name in table) + "\n"
    columns = [_format_cells(column) for _, column in table.items()]
    null_field = '""' if len(columns) == 1 else ""  # CSV readers skip blank lines.
    for start in range(0, len(table), _BLOCK_ROWS):
        fields = [
            column[start : start + _BLOCK_ROWS].cast(pa.string()).fill_null(null_field)
            for column in columns
        ]
        yield "\n".join(compute.binary_join_element_wise(*fields, ",").to_pylist()) + "\n"


def write_csv(table: pd.DataFrame, path: Path | None) -> None:
    """Write `table` atomically to `path`, or to standard output if `path` is None."""
    if path is None:
        sys.stdout.writelines(_generate_csv_chunks(table))
        return
    with (
        replace_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as file,
    ):
        file.writelines(_generate_csv_chunks(table))
