"""Build a `Dataset` from a table and the user's settings."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from evowire.data import splits
from evowire.data.dataset import Dataset
from evowire.data.parsed_column import ParsedColumn, WarningNote, format_names
from evowire.data.scaling import NOTE_CONSTANT_IN_TRAINING, fit_column_encoding
from evowire.data.schema import Schema
from evowire.data.schema_fields import Column
from evowire.data.tables.cells import Dialect, format_cell_location
from evowire.data.tables.columns import (
    NOTE_FREE_TEXT,
    build_excluded_column,
    find_column,
    parse_categorical_column,
    reject_sentinel_values,
    resolve_columns,
)
from evowire.data.tables.frames import Table
from evowire.data.tables.series import encode_groups
from evowire.data.tables.table_profile import TableProfile, profile_table
from evowire.data.tables.targets import ParsedTargets, check_target_values, parse_targets
from evowire.data.tables.time_detection import find_time_candidates
from evowire.errors import InputError
from evowire.settings import Settings

MAX_INPUTS = 20_000  # A dense initial network has synapses from every input.
NOTE_ROW_ID = "row id"
NOTE_TIME_INDEX = "time index"
# A splitter replaces the default split for data that defines its own partitions.
Splitter = Callable[[TableProfile, ParsedTargets], splits.Split]
_EXCLUSION_TEMPLATES = {
    NOTE_ROW_ID: "Left out as a row id: {}. --keep COLUMN makes it an input.",
    NOTE_FREE_TEXT: "Left out as free text or codes: {}. --keep COLUMN makes it an input.",
    NOTE_CONSTANT_IN_TRAINING: "Left out, since it varies only outside the training rows: {}.",
}


@dataclass(frozen=True)
class PreparedTable:
    dataset: Dataset
    keep_mask: np.ndarray  # True for each row of the table that is in `dataset`
    profile: TableProfile


def prepare_table(
    table: Table,
    settings: Settings,
    source_name: str,
    add_log_inputs: bool = True,
    sample_weight: Any = None,
    splitter: Splitter | None = None,
    has_targets: bool = True,
) -> PreparedTable:
    """Parse and split `table`, and fit the encoding of its columns on the training rows.

    `add_log_inputs` adds a logarithmic input for each column that suits one. `sample_weight` has
    one weight per row. `splitter` replaces the default split. If `has_targets` is False, no column
    is a target.
    """
    names = list(table.frame.columns)
    target_names = (resolve_columns(settings.target, names) or names[-1:]) if has_targets else []
    log_names = resolve_columns(settings.log, names)
    categorical_names = resolve_columns(settings.categorical, names)
    group_columns = resolve_columns([settings.group], names) if settings.group else []
    dialect = Dialect(
        settings.missing, settings.decimal, settings.dates, table.is_semicolon_separated
    )
    dialect.infer_decimal_separator(table.frame[name] for name in names)

    task = settings.task
    if not task and set(target_names) & set(categorical_names):
        task = "classification"
    targets = parse_targets(table, target_names, task, settings, sample_weight, dialect)
    is_classification = bool(targets.classes)
    if not targets.keep_mask.all():
        table = _select_rows(table, targets.keep_mask)
    frame = table.frame
    notes = [*table.notes, *targets.notes]
    for name, values in zip(target_names, targets.y.T, strict=True):
        if not is_classification:
            notes += check_target_values(frame[name], values, name in log_names, settings.keep)
        if name in log_names:
            _check_log_domain(frame[name], values, is_numeric=not is_classification, is_target=True)

    non_target_names = [name for name in names if name not in target_names]
    y = targets.y[:, 0] if has_targets else None
    profile = profile_table(
        table, non_target_names, categorical_names, dialect, y, is_classification
    )
    if splitter:
        split = splitter(profile, targets)
    else:
        split = _build_default_split(frame, profile, targets, group_columns, settings)

    input_names = _select_input_names(names, [*target_names, *group_columns], settings)
    is_only_input = len(input_names) == 1
    x = np.empty((len(frame), len(input_names)), order="F")
    columns = []
    inputs = []
    train_indices = np.sort(split.train_indices)
    time_column = profile.sorted_timestamps.columns[0] if profile.sorted_timestamps else None
    for column_index, name in enumerate(input_names):
        parsed_column = _resolve_input_column(
            table, name, profile, settings, dialect, is_only_input, split
        )
        if name in log_names:
            is_numeric = parsed_column.kind == "number"
            _check_log_domain(frame[name], parsed_column.values, is_numeric, is_target=False)
        extrapolates = split.is_chronological and name == time_column
        column, features, x[:, column_index] = fit_column_encoding(
            parsed_column,
            column_index,
            train_indices,
            name in log_names,
            add_log_inputs,
            extrapolates,
        )
        # A view of `x` replaces the parsed values, which frees their memory.
        profile.parsed_columns[name] = replace(parsed_column, values=x[:, column_index])
        columns.append(column)
        inputs += features
        if parsed_column.note and features:
            notes.append(WarningNote(f"In {name!r}, {parsed_column.note}."))
    _check_input_count(len(inputs), columns)

    schema = Schema(
        tuple(columns),
        tuple(inputs),
        targets.build_targets(split, log_names),
        table_columns=tuple(names),
        missing_markers=settings.missing,
        decimal_separator=dialect.decimal_separator,
        date_order=dialect.date_order,
    )
    if not table.is_flattened_tensor:
        notes += _build_exclusion_notes(columns)
    dataset = split.build_dataset(schema, source_name, notes, x, targets.y, targets.sample_weights)
    return PreparedTable(dataset, targets.keep_mask, profile)


def _select_rows(table: Table, keep_mask: np.ndarray) -> Table:
    datetime_index = None if table.datetime_index is None else table.datetime_index[keep_mask]
    return replace(table, frame=table.frame[keep_mask], datetime_index=datetime_index)


def _build_default_split(
    frame: pd.DataFrame,
    profile: TableProfile,
    targets: ParsedTargets,
    group_columns: Sequence[str],
    settings: Settings,
) -> splits.Split:
    """Return the train, test and holdout split of the rows of `frame`.

    `splits.build_split` receives the duplicate-row ids, the group ids from `group_columns`, the
    timestamps by which the rows are sorted, if any, and the class codes.
    """
    group_ids = encode_groups(frame, group_columns, settings.missing) if group_columns else None
    duplicate_ids = splits.assign_duplicate_ids(
        profile.duplicate_key_columns, targets.y, bool(targets.classes)
    )
    timestamps = profile.sorted_timestamps
    time_column = ParsedColumn(timestamps.name, "number", timestamps.values) if timestamps else None
    return splits.build_split(duplicate_ids, group_ids, time_column, targets.class_codes, settings)


def find_named_inputs(settings: Settings, names: Sequence[str]) -> set[str]:
    """Return the columns that --inputs or --keep names, which are never treated as ids."""
    input_names = set(resolve_columns(settings.inputs, names))
    for reference in settings.keep:
        if name := find_column(reference, names):
            input_names.add(name)
    return input_names


def exclude_time_columns(prepared: PreparedTable, settings: Settings) -> Dataset:
    """Return `prepared.dataset` without the inputs from timestamps, timers and row counters.

    Columns named in --inputs or --keep remain. A warning note lists the excluded columns.
    """
    dataset = prepared.dataset
    profile = prepared.profile
    row_indices = np.arange(len(dataset.y))
    candidates = find_time_candidates(profile, row_indices, np.zeros_like(row_indices), ())
    time_columns = {name for timestamps in candidates for name in timestamps.columns}
    time_columns |= profile.timestamp_columns | profile.find_row_counters()
    time_columns -= find_named_inputs(settings, dataset.schema.table_columns)
    names = [
        column.name
        for column in dataset.schema.columns
        if column.name in time_columns and column.kind != "left out"
    ]
    if not names:
        return dataset
    note = WarningNote(
        f"Left out as a time: {format_names(names)}. --keep COLUMN makes it an input."
    )
    schema = exclude_columns(dataset.schema, names, NOTE_TIME_INDEX)
    return replace(dataset, schema=schema, notes=(*dataset.notes, note))


def exclude_columns(schema: Schema, names: Collection[str], reason: str) -> Schema:
    """Return `schema` without the inputs of the columns in `names`. `reason` becomes their note."""
    columns = tuple(
        replace(column, kind="left out", note=reason) if column.name in names else column
        for column in schema.columns
    )
    inputs = tuple(
        feature for feature in schema.inputs if columns[feature.column_index].kind != "left out"
    )
    _check_input_count(len(inputs), list(columns))
    return replace(schema, columns=columns, inputs=inputs)


def _select_input_names(
    names: list[str], reserved_names: Sequence[str], settings: Settings
) -> list[str]:
    """Return the `names` that --inputs and --ignore select, except for `reserved_names`."""
    requested_names = resolve_columns(settings.inputs, names)
    ignored_names = resolve_columns(settings.ignore, names)
    conflicts = [name for name in requested_names if name in reserved_names]
    if conflicts:
        raise InputError(
            f"Column {conflicts[0]!r} is a target or the group, so it cannot be in --inputs."
        )
    selected_names = set(requested_names or names) - {*reserved_names, *ignored_names}
    return [name for name in names if name in selected_names]


def _resolve_input_column(
    table: Table,
    name: str,
    profile: TableProfile,
    settings: Settings,
    dialect: Dialect,
    is_only_input: bool,
    split: splits.Split,
) -> ParsedColumn:
    """Return the parsed column `name`, marked as excluded if it is a row id or free text.

    Raise InputError for a parse error, possible target leakage across `split`, or a sentinel value.
    A column named in --inputs or --keep is exempt from exclusion and the leakage check. If
    `is_only_input`, it is exempt from the row id and leakage checks.
    """
    if name in profile.parse_errors:
        raise profile.parse_errors[name]
    cells = table.frame[name]
    column = profile.parsed_columns[name]
    assessment = profile.id_assessments[name]
    is_free_text = column.note == NOTE_FREE_TEXT
    is_flagged = is_free_text or assessment.is_row_id or assessment.leakage_message
    if is_flagged and (settings.inputs or find_column(name, settings.keep)):
        if is_free_text:
            column = parse_categorical_column(cells, dialect)
    elif assessment.is_row_id and not is_only_input:
        return build_excluded_column(cells, NOTE_ROW_ID)
    elif (
        assessment.leakage_message
        and not is_only_input
        and _can_leak_target(column.values, assessment.is_row_counter, split)
    ):
        raise InputError(assessment.leakage_message)
    if not table.is_flattened_tensor:
        reject_sentinel_values(column, settings.keep)
    return column


def _can_leak_target(values: np.ndarray, is_row_counter: bool, split: splits.Split) -> bool:
    """Return whether an id column with `values` can leak the target across `split`.

    A row counter can unless `split` is chronological. Another id can if over 10% of the test rows
    have a value that occurs in the training rows.
    """
    if is_row_counter:
        return not split.is_chronological
    return bool(np.isin(values[split.test_indices], values[split.train_indices]).mean() > 0.1)


def _check_log_domain(
    cells: pd.Series, values: np.ndarray, is_numeric: bool, is_target: bool
) -> None:
    """Raise an InputError unless --log applies: targets must be positive, inputs non-negative."""
    if not is_numeric:
        raise InputError(f"--log needs a numeric column, and {cells.name!r} is not parsed as one.")
    invalid_mask = values <= 0 if is_target else values < 0
    if invalid_mask.any():
        location = format_cell_location(cells, int(invalid_mask.argmax()))
        requirement = "positive" if is_target else "non-negative"
        raise InputError(f"--log needs {requirement} values, but there is {location}.")


def _check_input_count(input_count: int, columns: list[Column]) -> None:
    if input_count > MAX_INPUTS:
        raise InputError(
            f"The columns give {input_count:,} inputs, and the limit is {MAX_INPUTS:,}. Use "
            "--inputs."
        )
    if not input_count:
        reasons = "; ".join(f"{column.name}: {column.note}" for column in columns[:10])
        raise InputError(
            f"No column is left to learn from ({reasons or 'there is only the target'})."
        )


def _build_exclusion_notes(columns: list[Column]) -> list[str]:
    """Return one warning for each reason for which some of `columns` were excluded."""
    notes: list[str] = []
    for reason, template in _EXCLUSION_TEMPLATES.items():
        names = [column.name for column in columns if column.note == reason]
        if names:
            notes.append(WarningNote(template.format(format_names(names))))
    return notes
