"""Resolve columns by file position, which counts the empty columns that a `Table` omits."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import pandas as pd

from evowire.data.schema import Schema
from evowire.data.tables.columns import find_column
from evowire.data.tables.frames import LAYOUT_HINT, RECORDING_COLUMN, Table
from evowire.errors import InputError, build_unknown_name_error
from evowire.settings import Settings

_COLUMN_OPTIONS = (
    "target",
    "inputs",
    "ignore",
    "log",
    "categorical",
    "ahead",
    "increasing",
    "decreasing",
)
NamesByPosition = dict[int, str]  # Positions are 1-based.


def resolve_positions(table: Table, settings: Settings) -> Settings:
    """Return `settings` with each file position in a column option replaced by its name."""
    if not table.column_positions:
        return settings
    updated_options: dict[str, Any] = {
        option: _resolve_option(table, option, getattr(settings, option))
        for option in _COLUMN_OPTIONS
    }
    for option in ("group", "weight"):
        if value := getattr(settings, option):
            updated_options[option] = ",".join(_resolve_option(table, option, [value]))
    return settings.model_copy(update=updated_options)


def _resolve_option(table: Table, option: str, values: Sequence[str]) -> tuple[str, ...]:
    """Return the column names for the `values` of `option`, which are names or positions.

    Negative positions count from the table's last column, so trailing separators are ignored.
    """
    names = list(table.frame.columns)
    # Target columns appended from `y` have no position, so `names` may be longer.
    names_by_position = dict(zip(table.column_positions, names, strict=False))
    last_position = table.column_positions[-1]
    resolved_names = []
    for value in values:
        for reference in [value] if find_column(value, names) else value.split(","):
            if name := find_column(reference, names):
                resolved_names.append(name)
                continue
            position = int(reference) if re.fullmatch(r" *-?\d+ *", reference) else 0
            if position < 0:
                position += last_position + 1
            if not 0 < position <= max(last_position, table.file_width):
                raise InputError(
                    f"{build_unknown_name_error('column', reference, names)} {LAYOUT_HINT}"
                )
            if position in names_by_position:
                resolved_names.append(names_by_position[position])
            elif option != "ignore":
                raise InputError(
                    f"--{option} {reference.strip()} is column {position} of the file, which is "
                    "empty or holds only notes. Positions count empty columns too."
                )
    return tuple(resolved_names)


def name_columns_by_position(table: Table, schema: Schema) -> pd.DataFrame:
    """Return the frame of a headerless `table`, with the column names of `schema`.

    It may have the training table's columns, with or without the targets, or only the inputs.
    """
    frame = table.frame
    target_names = {target.name for target in schema.targets}
    full_layout = _infer_training_layout(schema)
    layout_without_targets = _remove_columns(full_layout, target_names)
    layouts = [full_layout, layout_without_targets]
    input_layout = dict(enumerate((column.name for column in schema.columns), 1))
    positional_frame = frame.set_axis(
        table.column_positions or range(1, frame.shape[1] + 1), axis="columns"
    )
    if table.column_positions:
        matches = [layout for layout in layouts if _matches_layout(positional_frame, table, layout)]
        if len(matches) > 1 and not _have_same_input_positions(
            matches[0], matches[1], target_names
        ):
            raise InputError(
                "The file has no header and its last column is empty, so its rows either lack "
                "that value or lack the target and end in a separator. Add a header."
            )
        if matches:
            return _apply_layout(positional_frame, matches[0])
    for layout in (*layouts, input_layout):
        if len(layout) == frame.shape[1]:
            return frame.set_axis(list(layout.values()), axis="columns")
    if table.column_positions:
        if _matches_layout(positional_frame, table, input_layout):
            return _apply_layout(positional_frame, input_layout)
        if _has_margin_notes(positional_frame, full_layout):
            return _apply_layout(positional_frame, full_layout)
    message = (
        f"The data has {frame.shape[1]} columns and no names, but the run had "
        f"{len(layout_without_targets)} besides its target. Pass all of them, or add column "
        "names."
    )
    raise InputError(f"{message} {LAYOUT_HINT}" if table.column_positions else message)


def _infer_training_layout(schema: Schema) -> NamesByPosition:
    """Return the training file's column names by 1-based position.

    If all are generated names in ascending order, column_N has position N.
    """
    # A directory's own columns follow those of its files.
    names = list(takewhile(RECORDING_COLUMN.__ne__, schema.table_columns))
    matches = [re.fullmatch(r"column_([1-9]\d*)", name) for name in names]
    positions = [int(match[1]) for match in matches if match]
    if len(positions) == len(matches) and positions == sorted(positions):
        return dict(zip(positions, names, strict=True))
    return dict(enumerate(names, 1))


def _remove_columns(layout: NamesByPosition, names: set[str]) -> NamesByPosition:
    """Return `layout` without the columns in `names`, with later positions shifted left."""
    remaining_layout = {}
    removed_count = 0
    for position, name in layout.items():
        if name in names:
            removed_count += 1
        else:
            remaining_layout[position - removed_count] = name
    return remaining_layout


def _have_same_input_positions(
    full_layout: NamesByPosition, input_layout: NamesByPosition, target_names: set[str]
) -> bool:
    return input_layout == {
        position: name for position, name in full_layout.items() if name not in target_names
    }


def _is_sparse(cells: pd.Series) -> bool:
    return bool((cells.fillna("") != "").mean() < 0.5)


def _matches_layout(positional_frame: pd.DataFrame, table: Table, layout: NamesByPosition) -> bool:
    """Return whether the columns of `table`, in `positional_frame`, are consistent with `layout`.

    The last position of `layout` must lie between the table's last column and the file width. Each
    column that is not in `layout` must be more than half empty.
    """
    if not table.column_positions[-1] <= max(layout, default=0) <= table.file_width:
        return False
    return all(
        _is_sparse(positional_frame[position])
        for position in table.column_positions
        if position not in layout
    )


def _has_margin_notes(positional_frame: pd.DataFrame, layout: NamesByPosition) -> bool:
    """Return whether `positional_frame` has all columns of `layout`, then only sparse ones."""
    if not layout.keys() <= set(positional_frame):
        return False
    return all(
        _is_sparse(positional_frame[position])
        for position in positional_frame
        if position > max(layout)
    )


def _apply_layout(positional_frame: pd.DataFrame, layout: NamesByPosition) -> pd.DataFrame:
    return positional_frame.reindex(columns=list(layout)).rename(columns=layout)
