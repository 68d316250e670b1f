"""Convert in-memory containers to a `Table` with normalized column names and dtypes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow

from evowire.data.tables.cells import normalize_text
from evowire.errors import InputError

# These three limits keep a table within a laptop's memory.
MAX_ROWS = 10_000_000
MAX_COLUMNS = 10_000
MAX_CELLS = 200_000_000
RECORDING_COLUMN = "recording_file"  # In a directory's table, the file that a row comes from.
LAYOUT_HINT = (
    "If the file's layout is misread, pass --skip-rows N for the lines above the table or, for a "
    "text file, --separator CHARACTER."
)


@dataclass(frozen=True)
class Table:
    """A frame with unique, normalized column names. For a file, its index holds line numbers."""

    frame: pd.DataFrame
    has_column_names: bool = True  # False if the names were generated
    # In a text file or a spreadsheet, "NA" may be a missing value and "1" a number.
    is_text_source: bool = False
    is_semicolon_separated: bool = False
    # Flattened tensors are exempt from sentinel and id detection.
    is_flattened_tensor: bool = False
    datetime_index: pd.Series | None = None  # the source DataFrame's datetime index
    notes: tuple[str, ...] = ()
    column_positions: tuple[int, ...] = ()  # 1-based positions in a text file or a sheet
    file_width: int = 0  # the cell count of that file's rows, including empty cells


def check_table_size(row_count: int, column_count: int) -> None:
    if row_count > MAX_ROWS or column_count > MAX_COLUMNS or row_count * column_count > MAX_CELLS:
        raise InputError(
            f"The table has {row_count:,} rows and {column_count:,} columns. The limits are "
            f"{MAX_ROWS:,} rows, {MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells. Use a sample."
        )


def assign_column_names(frame: pd.DataFrame, names: Sequence[Any]) -> pd.DataFrame:
    """Return `frame` with its columns renamed to the normalized `names`.

    An empty name becomes `column_N`, for 1-based position N. Raise InputError for duplicate names.
    """
    column_names = [
        normalize_text(name) or f"column_{position}" for position, name in enumerate(names, 1)
    ]
    for name, count in Counter(column_names).items():
        if count > 1:
            message = f"{count} columns are named {name!r}. Rename or remove all but one."
            raise InputError(f"{message} {LAYOUT_HINT}" if frame.index.name == "line" else message)
    return frame.set_axis(column_names, axis="columns")


def to_pandas(data: Any) -> Any:
    """Convert a polars or Arrow table or column to pandas. Return other `data` unchanged."""
    if isinstance(data, pd.DataFrame | pd.Series):
        return data
    if not (hasattr(data, "__arrow_c_stream__") or hasattr(data, "__arrow_c_array__")):
        return data
    if hasattr(data, "schema"):
        return pyarrow.table(data).to_pandas(date_as_object=False)
    column = pyarrow.chunked_array([data] if isinstance(data, pyarrow.Array) else data)
    return column.to_pandas(date_as_object=False).rename(getattr(data, "name", None) or None)


def build_table(data: Any, include_index: bool = True) -> Table:
    """Return `data` as a table. `include_index` converts named index levels to columns."""
    data = to_pandas(data)
    if not isinstance(data, pd.DataFrame | pd.Series):
        return Table(build_array_frame(data, "x"), has_column_names=False)
    frame = pd.DataFrame(data)
    check_table_size(*frame.shape)
    index_levels = [
        _normalize_dtype(pd.Series(frame.index.get_level_values(level_index)))
        for level_index in range(frame.index.nlevels)
    ]
    datetime_index = next(
        (level.rename("the index") for level in index_levels if level.dtype.kind == "M"), None
    )
    index_names = [name for name in frame.index.names if name is not None and name not in frame]
    if include_index and index_names:
        frame = frame.reset_index(index_names)
    frame = assign_column_names(frame.reset_index(drop=True), list(frame.columns))
    return Table(normalize_dtypes(frame), datetime_index=datetime_index)


def normalize_dtypes(frame: pd.DataFrame) -> pd.DataFrame:
    converted_columns = {
        name: _normalize_dtype(frame[name])
        for name, dtype in frame.dtypes.items()
        if not _is_native_dtype(dtype)
    }
    if not converted_columns:
        return frame
    return pd.DataFrame({**frame, **converted_columns}, copy=False)


def _is_native_dtype(dtype: Any) -> bool:
    """Return whether `dtype` is a NumPy boolean, integer, float, datetime or timedelta type."""
    return isinstance(dtype, np.dtype) and dtype.kind in "biufmM"


def _normalize_dtype(cells: pd.Series) -> pd.Series:
    """Convert `cells` to the dtype that the column parsers expect for their value type."""
    if isinstance(cells.dtype, pd.ArrowDtype):
        cells = to_pandas(pyarrow.array(cells)).set_axis(cells.index).rename(cells.name)
    if cells.dtype.kind == "c":
        raise InputError(
            f"Column {cells.name!r} holds complex numbers. Pass their real and imaginary parts as "
            "separate columns."
        )
    if isinstance(cells.dtype, pd.PeriodDtype):
        return cells.dt.to_timestamp()
    if cells.dtype != object:
        return cells
    inferred_type = pd.api.types.infer_dtype(cells)
    if inferred_type == "bytes":
        return cells.str.decode("utf-8", "replace")
    if inferred_type.startswith("mixed"):
        # Lists and other containers are unhashable, so they are compared as strings.
        return cells.map(lambda cell: cell if pd.api.types.is_scalar(cell) else str(cell))
    return cells.astype("boolean") if inferred_type == "boolean" else cells.infer_objects()


def build_array_frame(data: Any, prefix: str) -> pd.DataFrame:
    """Return 1-D or 2-D `data` as a frame with columns named `prefix` plus a 1-based position.

    A structured array keeps its field names. With `prefix` "y", a single column is named "y".
    """
    array = np.asarray(data.toarray() if hasattr(data, "toarray") else data)
    if array.dtype.names:
        return build_table(pd.DataFrame(array)).frame
    if array.ndim not in (1, 2) or array.dtype.kind == "c":
        raise InputError(f"Expected rows of real values, not {array.dtype} of shape {array.shape}.")
    array = array[:, None] if array.ndim == 1 else array
    check_table_size(*array.shape)
    names = [f"{prefix}{position}" for position in range(1, array.shape[1] + 1)]
    if names == ["y1"]:
        names = ["y"]
    return normalize_dtypes(pd.DataFrame(array, columns=names, copy=False))


def append_targets(table: Table, y: Any) -> tuple[Table, list[str]]:
    """Return `table` with `y` appended by row position, and the names of the new columns."""
    y = pd.Series(y) if isinstance(y, pd.Categorical) else to_pandas(y)
    if isinstance(y, pd.Series):
        y = y.to_frame("y" if y.name is None else y.name)
    if isinstance(y, pd.DataFrame):
        targets = build_table(y, include_index=False).frame
    else:
        targets = build_array_frame(y, "y")
    if len(targets) != len(table.frame):
        raise InputError(f"X has {len(table.frame):,} rows, but y has {len(targets):,}.")
    target_names = list(targets.columns)
    for index, name in enumerate(target_names):
        if name in table.frame:
            if np.array_equal(table.frame[name], targets[name]):
                raise InputError(f"The target {name!r} is in X too. Remove it from X.")
            target_names[index] = f"{name}_target"
    targets = targets.set_axis(target_names, axis="columns").set_axis(table.frame.index)
    frame = pd.concat([table.frame, targets], axis=1)
    return replace(table, frame=frame, is_text_source=False), target_names
