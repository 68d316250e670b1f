"""Build forecast examples, whose inputs are a window of the rows preceding the target row."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from evowire.data import splits
from evowire.data.dataset import Dataset
from evowire.data.layouts import ForecastLayout
from evowire.data.parsed_column import ParsedColumn, format_names
from evowire.data.scaling import build_missing_indicator
from evowire.data.schema import Schema
from evowire.data.schema_fields import Column, ColumnRole
from evowire.data.tables.calendar import CALENDAR_FEATURES, select_calendar_features
from evowire.data.tables.cells import Dialect
from evowire.data.tables.columns import find_column, resolve_columns
from evowire.data.tables.forecast_rows import build_prediction_grid, fit_training_grid, group_rows
from evowire.data.tables.frames import Table
from evowire.data.tables.prediction_rows import read_raw_rows
from evowire.data.tables.preparation import (
    NOTE_TIME_INDEX,
    exclude_columns,
    find_named_inputs,
    prepare_table,
)
from evowire.data.tables.series import find_stored_columns
from evowire.data.tables.series_grid import SeriesGrid
from evowire.data.tables.table_profile import profile_table
from evowire.data.tables.targets import ParsedTargets, validate_weights
from evowire.data.tensors.array_dataset import check_array_size
from evowire.data.window_array import WindowArray
from evowire.errors import InputError, emit_warning
from evowire.settings import Settings

# The display names of the columns that a forecast adds. No code reads a role from them.
_NAME_SUFFIXES: dict[ColumnRole, str] = {
    "past": " (past)",
    "ahead": " (ahead)",
    "calendar": " (ahead)",
}
_MIN_MISSING_TARGETS = 3  # with so many, the errors reflect forecasts after a missing target


def prepare_windows(
    table: Table,
    settings: Settings,
    source_name: str,
    sample_weight: Any,
    use_window_features: bool,
) -> Dataset:
    """Return a forecast dataset, with a window of `settings.window` rows for each example.

    With `use_window_features`, calendar features are added and missing values are forward-filled.
    """
    window_size = int(settings.window or 0)
    horizon = settings.horizon or 1
    names = list(table.frame.columns)
    if settings.ordered is False:
        raise InputError("--window splits its rows in time, so it takes no --no-ordered.")
    if len(table.frame) < window_size + 2 * splits.MIN_ROWS:
        raise InputError(f"{len(table.frame):,} rows are too few for --window {window_size}.")
    targets = resolve_columns(settings.target, names) or names[-1:]
    group_columns = resolve_columns([settings.group], names) if settings.group else []
    ahead_columns = resolve_columns(settings.ahead, names)
    ahead_targets = [name for name in ahead_columns if name in targets]
    if ahead_targets:
        raise InputError(f"{ahead_targets[0]!r} is a target, so it cannot be known ahead.")
    dialect = Dialect(
        settings.missing, settings.decimal, settings.dates, table.is_semicolon_separated
    )
    dialect.infer_decimal_separator(table.frame[name] for name in names)
    other_names = [name for name in names if name not in (*targets, *group_columns)]
    profile = profile_table(table, other_names, (), dialect)
    kept_columns = {
        *filter(None, (find_column(text, names) for text in settings.keep)),
        *ahead_columns,
    }
    rows = group_rows(table, profile, group_columns, settings.missing, kept_columns)
    training_grid = fit_training_grid(rows, window_size, horizon, bool(settings.ordered))
    grid = training_grid.grid
    derived_columns = [_define_derived_column(name, "ahead") for name in ahead_columns]
    if use_window_features and not settings.inputs:
        calendar = select_calendar_features(grid.local_days)
        derived_columns += [
            _define_derived_column(name, "calendar")
            for name in calendar
            if name not in ahead_columns
        ]
    derived_columns += [_define_derived_column(name, "past") for name in targets]
    collisions = [column.name for column in derived_columns if column.name in names]
    if collisions:
        raise InputError(
            f"The column {collisions[0]!r} has the name of a forecast's input. Rename it."
        )

    step_targets = _name_step_targets(targets, horizon, names)
    frame = _add_derived_columns(table.frame.iloc[grid.table_rows], derived_columns, grid, horizon)
    later_columns = {
        step_name: grid.shift_rows(frame[name], step)
        for step_name, (name, step) in step_targets.items()
        if step
    }
    frame = frame.assign(**later_columns)
    example_indices = np.flatnonzero(grid.find_examples(window_size, horizon))
    if len(example_indices) < splits.MIN_ROWS:
        raise InputError(
            f"--window {window_size} and --horizon {horizon} leave only "
            f"{len(example_indices)} rows."
        )

    def split_examples(_: object, parsed_targets: ParsedTargets) -> splits.Split:
        return _split_in_time(grid, example_indices[parsed_targets.keep_mask], horizon, settings)

    example_table = replace(table, frame=frame.iloc[example_indices], datetime_index=None)
    example_settings = _translate_settings(
        settings, names, step_targets, derived_columns, group_columns
    )
    example_weights = validate_weights(sample_weight, len(table.frame))[
        grid.table_rows[example_indices]
    ]
    prepared_table = prepare_table(
        example_table, example_settings, source_name, False, example_weights, split_examples
    )
    example_dataset = prepared_table.dataset
    example_indices = example_indices[prepared_table.keep_mask]

    time_columns = training_grid.time_columns | profile.find_row_counters()
    time_columns -= find_named_inputs(settings, names) - profile.timestamp_columns
    layout = ForecastLayout(
        size=window_size,
        group_columns=tuple(group_columns),
        time_index=grid.time_axis.index if grid.time_axis else None,
        horizon=horizon,
        respects_time=training_grid.respects_time,
    )
    schema = _assign_roles(
        exclude_columns(example_dataset.schema, time_columns, NOTE_TIME_INDEX), derived_columns
    )
    schema = replace(schema, table_columns=tuple(names), layout=layout)
    check_array_size(len(frame), window_size, len(schema.columns))
    samples = _read_samples(replace(table, frame=frame), dialect, schema)
    past_indices = _find_used_columns(schema, ["past"])
    if use_window_features:
        missing_counts = np.isnan(samples[:, past_indices]).sum(axis=0)
        fills_missing_values = bool((missing_counts >= _MIN_MISSING_TARGETS).any())
        schema = replace(schema, layout=replace(layout, fills_missing_values=fills_missing_values))
        samples = _fill_missing_values(samples, grid, schema)
    else:  # Rows without a target are not examples, so they appear only in windows.
        for index in past_indices:
            last_values = samples[example_indices[example_dataset.train_indices] - 1, index]
            indicator = build_missing_indicator(schema.columns[index].name, index, last_values)
            schema = replace(schema, inputs=(*schema.inputs, *indicator))
    notes = [f"Each row is predicted from the {window_size} before it, with their targets."]
    if group_columns:
        series_count = len(np.unique(grid.series_ids))
        notes.append(
            f"The {series_count:,} series of {', '.join(group_columns)} train one forecaster."
        )
    return replace(
        example_dataset,
        schema=schema,
        notes=(*notes, *training_grid.notes, *example_dataset.notes),
        x=WindowArray(samples, example_indices - window_size, window_size),
        time_steps=grid.time_steps[example_indices],
        local_days=None if grid.local_days is None else grid.local_days[example_indices],
        series_ids=grid.series_ids[example_indices] if group_columns else None,
    )


def read_raw_windows(
    table: Table, dialect: Dialect, schema: Schema, layout: ForecastLayout
) -> tuple[np.ndarray, dict[str, Any]]:
    """Return the windows of all rows but the first `layout.size`, and each row's time and group.

    The windows have the shape (rows - size, size, columns). The window of a row that cannot be
    forecast is all NaN.
    """
    window_size = layout.size
    names = list(table.frame.columns)
    if len(table.frame) <= window_size:
        raise InputError(
            f"A row is predicted from the {window_size} before it, and the data has only "
            f"{len(table.frame)}. To forecast, add a last row whose target is empty."
        )
    group_columns = find_stored_columns(layout.group_columns, names)
    targets = {find_column(target.name, names) for target in schema.targets}
    other_names = [name for name in names if name not in targets and name not in group_columns]
    columns = [column for column in schema.columns if column.kind != "left out"]
    inputs = find_stored_columns([column.table_name for column in columns], names)
    profile = profile_table(table, other_names, (), dialect)
    grid = build_prediction_grid(
        group_rows(table, profile, group_columns, schema.missing_markers, inputs), layout
    )
    derived_columns = [column for column in columns if column.is_known_ahead]
    frame = _add_derived_columns(
        table.frame.iloc[grid.table_rows], derived_columns, grid, layout.horizon
    )
    samples = _read_samples(replace(table, frame=frame), dialect, schema)
    if layout.fills_missing_values:
        samples = _fill_missing_values(samples, grid, schema)
    has_window = grid.has_window(window_size)
    _warn_about_gaps(grid, has_window, window_size)
    has_window &= _check_future_rows(samples, grid, schema, layout, has_window)
    windows = _cut_windows(samples, grid, has_window, window_size, len(table.frame))
    locations = {name: table.frame[name].to_numpy() for name in group_columns}
    if grid.time_axis and schema.has_window_features:
        locations |= _get_time_column(table, grid)
    return windows, locations


def _name_step_targets(
    targets: Sequence[str], horizon: int, names: Sequence[str]
) -> dict[str, tuple[str, int]]:
    """Map each forecast target's name ("y", "y+1", ...) to its source column and 0-based step.

    Each of `targets` has `horizon` steps. Raise InputError if a generated name is in `names`.
    """
    step_targets = {}
    for name in targets:
        step_targets[name] = (name, 0)
        for step in range(1, horizon):
            step_name = f"{name}+{step}"
            if step_name in names:
                raise InputError(
                    f"The column {step_name!r} has the name of a forecast step. Rename it."
                )
            step_targets[step_name] = (name, step)
    return step_targets


def _define_derived_column(source_name: str, role: ColumnRole) -> Column:
    return Column(source_name + _NAME_SUFFIXES[role], "number", role=role, source_name=source_name)


def _assign_roles(schema: Schema, derived_columns: Sequence[Column]) -> Schema:
    derived_by_name = {derived_column.name: derived_column for derived_column in derived_columns}
    columns = list(schema.columns)
    for index, column in enumerate(columns):
        if derived_column := derived_by_name.get(column.name):
            columns[index] = replace(
                column, role=derived_column.role, source_name=derived_column.source_name
            )
    return replace(schema, columns=tuple(columns))


def _translate_settings(
    settings: Settings,
    names: Sequence[str],
    step_targets: dict[str, tuple[str, int]],
    derived_columns: Sequence[Column],
    group_columns: Sequence[str],
) -> Settings:
    """Return `settings` for the table that also has `derived_columns` and `step_targets`."""
    past_names = {
        column.table_name: column.name for column in derived_columns if column.role == "past"
    }
    ahead_names = [column.name for column in derived_columns if column.is_known_ahead]

    def resolve_inputs(selection: Sequence[str]) -> list[str]:
        return [past_names.get(name, name) for name in resolve_columns(selection, names)]

    def resolve_with_copies(selection: Sequence[str]) -> list[str]:
        selected_names = resolve_columns(selection, names)
        steps = [
            step_name for step_name, (name, _) in step_targets.items() if name in selected_names
        ]
        copy_names = [
            column.name
            for column in derived_columns
            if column.role != "calendar" and column.source_name in selected_names
        ]
        return [*selected_names, *steps, *copy_names]

    names_by_option = {
        "target": list(step_targets),
        "inputs": [*resolve_inputs(settings.inputs), *ahead_names] if settings.inputs else [],
        "ignore": [*resolve_inputs(settings.ignore), *group_columns],
        "log": resolve_with_copies(settings.log),
        "categorical": resolve_with_copies(settings.categorical),
        "keep": [*settings.keep, *(derived_column.name for derived_column in derived_columns)],
    }
    return settings.model_copy(
        update={name: tuple(values) for name, values in names_by_option.items()} | {"group": None}
    )


def _add_derived_columns(
    frame: pd.DataFrame, derived_columns: Sequence[Column], grid: SeriesGrid, horizon: int
) -> pd.DataFrame:
    """Return `frame`, which has one row per row of `grid`, with `derived_columns` appended.

    A "past" column is a copy, an "ahead" column holds the value `horizon` rows later, and a
    "calendar" column that of the next row. Raise InputError if a source column or dates are absent.
    """
    new_columns = {}
    for derived_column in derived_columns:
        if derived_column.role == "calendar":
            if grid.local_days is None:
                raise InputError("The data has no dates in order, which the forecast needs.")
            next_values = CALENDAR_FEATURES[derived_column.table_name].compute_values(
                grid.local_days[1:]
            )
            new_columns[derived_column.name] = np.append(next_values, 0.0)
        elif name := find_column(derived_column.table_name, list(frame.columns)):
            is_ahead = derived_column.role == "ahead"
            new_columns[derived_column.name] = (
                grid.shift_rows(frame[name], horizon) if is_ahead else frame[name]
            )
        else:
            raise InputError(
                f"The data has no column {derived_column.table_name!r}, which the forecast needs."
            )
    return frame.assign(**new_columns)


def _split_in_time(
    grid: SeriesGrid, example_indices: np.ndarray, horizon: int, settings: Settings
) -> splits.Split:
    """Return a chronological split of the examples at the grid rows `example_indices`.

    Series share the split times or, without a time axis, the split fractions. An example whose
    `horizon` reaches into the next split is dropped. Raise InputError if too few examples remain.
    """
    times = grid.time_steps.astype(float)
    if grid.series_ids[0] != grid.series_ids[-1]:
        if grid.time_axis:
            times = grid.time_axis.times[grid.axis_rows]
        else:  # the series are not aligned, so each is split in the same proportions
            times /= pd.Series(times + 1).groupby(grid.series_ids).transform("max").to_numpy()
    first_times, last_times = times[example_indices], times[example_indices + horizon - 1]
    time_column = ParsedColumn(grid.time_axis.name if grid.time_axis else "", "number", first_times)
    ordered_settings = settings.model_copy(update={"ordered": True})
    split = splits.build_split(
        np.arange(len(example_indices)), None, time_column, None, ordered_settings
    )
    train = split.train_indices[
        last_times[split.train_indices] < first_times[split.test_indices].min()
    ]
    test = split.test_indices[
        last_times[split.test_indices] < first_times[split.holdout_indices].min(initial=np.inf)
    ]
    if len(train) < splits.MIN_ROWS or not len(test):
        raise InputError(
            f"--window {settings.window} and --horizon {horizon} leave only {len(train)} rows to "
            f"train on and {len(test)} to test on."
        )
    return replace(
        split,
        train_indices=train,
        test_indices=test,
        notes=("Test rows come later, holdout rows last.",),
    )


def _find_used_columns(schema: Schema, roles: Sequence[ColumnRole]) -> list[int]:
    """Return the indices of the columns of `schema` that have inputs and a role in `roles`."""
    indices = schema.get_used_columns(np.arange(len(schema.inputs)))
    return [index for index in indices if schema.columns[index].role in roles]


def _read_samples(table: Table, dialect: Dialect, schema: Schema) -> np.ndarray:
    """Return the raw values of the grid rows, with the shape (rows, columns)."""
    columns = [
        replace(column, name=column.table_name) if column.role == "past" else column
        for column in schema.columns
    ]
    return read_raw_rows(
        table, dialect, columns, schema.get_used_columns(np.arange(len(schema.inputs)))
    )


def _fill_missing_values(samples: np.ndarray, grid: SeriesGrid, schema: Schema) -> np.ndarray:
    """Return `samples`, shape (grid rows, columns), with NaN forward-filled within each series.

    Trailing NaN values of a series are filled only in columns whose role is "current".
    """
    by_series = pd.DataFrame(samples).groupby(grid.series_ids)
    has_future = [column.role != "current" for column in schema.columns]
    return np.asarray(by_series.ffill().mask(by_series.bfill().isna() & has_future))


def _warn_about_gaps(grid: SeriesGrid, has_window: np.ndarray, window_size: int) -> None:
    offsets = np.arange(len(has_window)) - np.searchsorted(grid.series_ids, grid.series_ids)
    follows_gap = (offsets >= window_size) & ~has_window & ~grid.is_filled
    if grid.time_axis and follows_gap.any():
        cell_location = grid.time_axis.describe_cell(int(grid.axis_rows[follows_gap.argmax()]))
        emit_warning(
            f"{follows_gap.sum():,} rows get no forecast, because timestamps are missing among the "
            f"{window_size} before them. The first is {cell_location}."
        )


def _check_future_rows(
    samples: np.ndarray,
    grid: SeriesGrid,
    schema: Schema,
    layout: ForecastLayout,
    has_window: np.ndarray,
) -> np.ndarray:
    """Return a mask of the grid rows for which the past targets and ahead values are available.

    A row is False if the preceding row is after its series' last known target. The first row after
    that target is False, with a warning, if it is in `has_window` but lacks an ahead value.
    """
    past_indices = _find_used_columns(schema, ["past"])
    ahead_indices = _find_used_columns(schema, ["ahead"])
    is_unknown = pd.DataFrame(samples[:, past_indices]).groupby(grid.series_ids).bfill().isna()
    is_future = is_unknown.any(axis=1).to_numpy()
    follows_known_row = np.r_[False, ~is_future[:-1]]
    # The window's last `horizon` steps hold the ahead values of the forecast rows.
    lacks_value = pd.DataFrame(np.isnan(samples[:, ahead_indices])).shift(1, fill_value=False)
    step_count = min(layout.horizon, layout.size)
    lacks_input = lacks_value.rolling(step_count, min_periods=1).max().to_numpy(bool)
    is_incomplete = lacks_input & (is_future & follows_known_row & has_window)[:, None]
    if is_incomplete.any():
        indices = np.array(ahead_indices)[is_incomplete.any(axis=0)]
        names = [schema.columns[index].table_name for index in indices]
        emit_warning(
            f"The forecast is empty, because it needs {format_names(names)} for the "
            f"{layout.horizon} rows after the last known target. Add those rows, with these "
            "columns filled."
        )
    return np.asarray(follows_known_row & ~is_incomplete.any(axis=1))


def _cut_windows(
    samples: np.ndarray, grid: SeriesGrid, has_window: np.ndarray, window_size: int, row_count: int
) -> np.ndarray:
    """Return the preceding window of each table row in `range(window_size, row_count)`.

    The shape is (row_count - window_size, window_size, columns). A window is all NaN where
    `has_window`, a mask of grid rows, is False. The result may be a read-only view of `samples`.
    """
    all_windows = sliding_window_view(samples, window_size, axis=0).transpose(0, 2, 1)
    if np.array_equal(grid.table_rows, np.arange(row_count)) and has_window[window_size:].all():
        return all_windows[:-1]
    grid_rows = np.full(row_count, -1)
    grid_rows[grid.table_rows[has_window]] = np.flatnonzero(has_window)
    grid_rows = grid_rows[window_size:]
    windows = all_windows[np.maximum(grid_rows - window_size, 0)]
    windows[grid_rows < 0] = np.nan
    return np.asarray(windows)


def _get_time_column(table: Table, grid: SeriesGrid) -> dict[str, np.ndarray]:
    """Return a mapping from a column name to each table row's time, or {} if there is none.

    It holds the time index's first column if `table` has it and it is not a calendar field, or else
    the local times under the name "date".
    """
    assert grid.time_axis
    axis = grid.time_axis
    if axis.cells.name in table.frame and axis.index.encoding != "calendar fields":
        return {str(axis.cells.name): axis.cells.to_numpy()}
    if axis.local_seconds is None:
        return {}
    seconds = axis.local_seconds[np.argsort(axis.row_order)]
    return {"date": pd.to_datetime(seconds, unit="s").round("s").to_numpy()}
