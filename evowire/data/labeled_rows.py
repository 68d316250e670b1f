"""Reading new rows with their targets in the encoding of an existing schema, for retraining."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from evowire.data.layouts import ForecastLayout, WindowLayout
from evowire.data.schema import Schema
from evowire.data.schema_fields import UNSEEN_CATEGORY_CODE, Column
from evowire.data.splits import hash_rows
from evowire.data.tables.cells import Dialect, format_cell_location, normalize_text
from evowire.data.tables.columns import find_column, resolve_columns
from evowire.data.tables.directories import apply_path_labels, list_recordings
from evowire.data.tables.examples import find_example_rows, read_raw_examples
from evowire.data.tables.frames import Table, append_targets
from evowire.data.tables.prediction_rows import read_prediction_table, read_raw_rows
from evowire.data.tables.series import encode_groups, find_stored_columns
from evowire.data.tables.weights import read_weights
from evowire.errors import InputError
from evowire.settings import Settings


@dataclass(frozen=True)
class LabeledRows:
    """Examples that have a target and a positive weight. Each array has one entry for each."""

    x: np.ndarray  # raw rows, as in `Dataset`, like `y`
    y: np.ndarray
    weights: np.ndarray
    group_ids: np.ndarray  # by the run's --group, or all 0
    duplicate_ids: np.ndarray
    table_rows: np.ndarray  # the row of the table that has the example's target


def _read_targets(table: Table, dialect: Dialect, schema: Schema) -> np.ndarray:
    """Return each table row's target values or class code, NaN where missing."""
    columns = []
    for target in schema.targets[:: schema.layout.steps_per_target]:
        name = find_column(target.name, list(table.frame.columns))
        if not name:
            raise InputError(
                f"Retraining needs the target, and there is no column {target.name!r}."
            )
        categories = tuple(map(normalize_text, target.classes))
        column = Column(name, "category" if categories else "number", categories)
        values = read_raw_rows(table, dialect, [column], [0])[:, 0]
        invalid_mask, problem = values == UNSEEN_CATEGORY_CODE, "is no class of the network"
        if not categories:
            invalid_mask = target.is_log_scaled & (
                values < 0 if schema.has_log_link else values <= 0
            )
            problem = "is too low for a target on a log scale"
        if invalid_mask.any():
            location = format_cell_location(table.frame[name], int(invalid_mask.argmax()))
            raise InputError(f"{location} {problem}.")
        columns.append(values)
    return np.transpose(columns)


def _shift_forecast_targets(
    y: np.ndarray, has_window: np.ndarray, series_ids: np.ndarray, horizon: int
) -> np.ndarray:
    """Return each row's targets for `horizon` steps, NaN unless each step's row `has_window`."""
    by_series = pd.DataFrame(np.where(has_window[:, None], y, np.nan)).groupby(series_ids)
    return np.dstack([by_series.shift(-step) for step in range(horizon)]).reshape(len(y), -1)


def _read_table(data: Any, y: Any, schema: Schema) -> tuple[Table, Dialect]:
    recording_names = list_recordings(data)
    table, dialect = read_prediction_table(data, schema, recording_names)
    target_names = [target.name for target in schema.targets[:: schema.layout.steps_per_target]]
    if y is not None:
        inputs = table.frame.drop(columns=target_names, errors="ignore")
        table, names = append_targets(replace(table, frame=inputs), y)
        if len(names) != len(target_names):
            raise InputError(f"y has {len(names)} columns, and the network {len(target_names)}.")
        frame = table.frame.rename(columns=dict(zip(names, target_names, strict=True)))
        table = replace(table, frame=frame)
    elif recording_names and target_names[0] not in table.frame:
        is_named_source = target_names[0] in ("directory", "prefix")
        table, _ = apply_path_labels(
            table, Settings(target=(*target_names,) if is_named_source else ())
        )
    return table, dialect


def load_labeled_rows(
    data: Any, y: Any, schema: Schema, settings: Settings, column_indices: list[int]
) -> LabeledRows:
    """Return the examples in `data`, with the targets `y` unless `data` has them.

    Only `column_indices` are read. `settings` name the weight and group columns, if any.
    """
    layout = schema.layout
    table, dialect = _read_table(data, y, schema)
    names = list(table.frame.columns)
    raw_rows, locations = read_raw_examples(table, dialect, schema, column_indices)
    targets = _read_targets(table, dialect, schema)
    group_columns = list(layout.group_columns) if isinstance(layout, WindowLayout) else []
    if settings.group and not group_columns:
        group_columns = resolve_columns([settings.group], schema.table_columns)
    group_columns = find_stored_columns(group_columns, names)
    group_ids = encode_groups(table.frame, group_columns, schema.missing_markers)
    table_rows = find_example_rows(table, locations, schema)
    if isinstance(layout, ForecastLayout):
        has_window = np.r_[np.zeros(layout.size, bool), schema.find_predictable_rows(raw_rows)]
        targets = _shift_forecast_targets(targets, has_window, group_ids, layout.horizon)
    weights = np.ones(len(targets))
    if settings.weight:
        (weight_name,) = resolve_columns([settings.weight], schema.table_columns)
        _, weights = read_weights(table, Settings(weight=weight_name), dialect)
    keep_mask = ~np.isnan(targets[table_rows]).any(axis=1) & (weights[table_rows] > 0)
    raw_rows, table_rows = raw_rows[keep_mask], table_rows[keep_mask]
    last_values = raw_rows[:, -1] if schema.axes else raw_rows
    return LabeledRows(
        raw_rows,
        targets[table_rows],
        weights[table_rows],
        group_ids[table_rows],
        pd.factorize(hash_rows(list(last_values.T), len(raw_rows)))[0],
        table_rows,
    )
