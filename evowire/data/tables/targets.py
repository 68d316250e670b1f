"""Parse the target columns, and infer whether the task is regression or classification."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from evowire.data.parsed_column import ParsedColumn, WarningNote
from evowire.data.scaling import compute_trimmed_range, fit_target_scaling
from evowire.data.schema_fields import ClassLabel, Target
from evowire.data.splits import MIN_ROWS, Split
from evowire.data.tables import times
from evowire.data.tables.cells import (
    MISSING_MARKERS,
    Dialect,
    format_cell_location,
    normalize_text,
    parse_plain_numbers,
    to_match_key,
)
from evowire.data.tables.columns import (
    is_mostly_numeric,
    reject_sentinel_values,
    tokenize_name,
    validate_parsed_cells,
)
from evowire.data.tables.frames import Table
from evowire.data.tables.labels import encode_labels, parse_booleans
from evowire.errors import InputError
from evowire.settings import Settings

MAX_CLASSES = 200  # Each class needs an output, and a column with more is probably an id.
# A value this many trimmed ranges from the median dominates the loss of all other rows.
_OUTLIER_RANGE_FACTOR = 1000
# An integer target with this many distinct values gets a warning that they may be classes.
_MAX_AMBIGUOUS_INTEGERS = 20
# An integer target with this many is categorical, if its name or leading zeros indicate so.
_MAX_INTEGER_CLASSES = 50
_CLASS_WORDS = {"class", "classes", "label", "labels", "category", "species", "type", "digit"}
# A typed table has its own null value, so "NA" is a label there.
_TYPED_MISSING_MARKERS = {"", "?", "nan", "<na>"}


@dataclass(frozen=True)
class ParsedTargets:
    """The targets of the rows that have no missing target and a positive weight."""

    names: list[str]
    keep_mask: np.ndarray  # True for each such row of the table
    y: np.ndarray
    classes: tuple[ClassLabel, ...]
    sample_weights: np.ndarray
    notes: list[str]

    @property
    def class_codes(self) -> np.ndarray | None:
        return self.y[:, 0].astype(int) if self.classes else None

    def build_targets(self, split: Split, log_names: Sequence[str]) -> tuple[Target, ...]:
        """Return the schema's targets, fitted on `split`. Those in `log_names` are log-scaled."""
        if self.classes:
            return (Target(self.names[0], self.classes),)
        return tuple(
            fit_target_scaling(
                name, values[split.train_indices], values[split.test_indices], name in log_names
            )
            for name, values in zip(self.names, self.y.T, strict=True)
        )


def parse_targets(
    table: Table,
    target_names: list[str],
    task: str | None,
    settings: Settings,
    sample_weight: Any,
    dialect: Dialect,
) -> ParsedTargets:
    """Parse the columns in `target_names`, and drop rows with a missing target or zero weight.

    `task` is inferred if it is None. The remaining weights are normalized to a mean of 1.
    """
    frame = table.frame
    y = np.empty((len(frame), len(target_names)))
    classes: tuple[ClassLabel, ...] = ()
    notes: list[str] = []
    is_only_target = len(target_names) == 1
    for target_index, name in enumerate(target_names):
        values = _parse_regression_target(frame[name], dialect, task, is_only_target, notes)
        if values is None:
            values, classes = parse_class_target(
                frame[name], dialect, table.is_text_source, settings.keep, notes
            )
            _check_classes(name, classes, len(frame), is_only_target)
        y[:, target_index] = values
    weights = validate_weights(sample_weight, len(y))
    missing_mask = np.isnan(y).any(axis=1)
    keep_mask = ~missing_mask & (weights > 0)
    if keep_mask.sum() < MIN_ROWS:
        raise InputError(
            f"Only {keep_mask.sum()} rows {'have a target' if target_names else 'are given'}, and "
            f"a run needs at least {MIN_ROWS}."
        )
    weights = (weights[keep_mask] / weights[keep_mask].mean()).astype(np.float32)
    if missing_mask.any():
        notes.insert(0, WarningNote(f"{missing_mask.sum():,} rows lack a target and are left out."))
    return ParsedTargets(target_names, keep_mask, y[keep_mask], classes, weights, notes)


def validate_weights(sample_weight: Any, row_count: int) -> np.ndarray:
    """Return `sample_weight` as floats of shape (row_count,), or ones if it is None.

    Raise InputError for another shape, a negative or non-finite weight, or all-zero weights.
    """
    if sample_weight is None:
        return np.ones(row_count)
    weights = np.asarray(sample_weight, float)
    is_valid = weights.shape == (row_count,) and (np.isfinite(weights) & (weights >= 0)).all()
    if not is_valid or (row_count and not weights.any()):
        raise InputError(
            "sample_weight needs one finite weight for each row, none negative and not all zero."
        )
    return weights


def _parse_regression_target(
    cells: pd.Series, dialect: Dialect, task: str | None, is_only_target: bool, notes: list[str]
) -> np.ndarray | None:
    """Return the values of `cells`, with NaN where missing, or None if they are class labels.

    Append to `notes` a message for each assumption made.
    """
    name = str(cells.name)
    if task == "classification" or (not task and isinstance(cells.dtype, pd.CategoricalDtype)):
        return None
    if times.parse_dates(cells, dialect):
        raise InputError(f"The target {name!r} holds dates. Name another column with --target.")
    if durations := times.parse_durations(cells, dialect):
        notes.append(f"{name} is predicted in seconds.")
        return validate_parsed_cells(cells, durations, "time")
    parsed = dialect.parse_numbers(cells)
    if task and parsed.invalid_mask.any():
        booleans = parse_booleans(cells, dialect.missing_markers)
        if booleans is not None:
            return booleans
    if not task and not is_mostly_numeric(cells, parsed):
        return None
    option_hint = "" if task else ", pass --task classification"
    values = validate_parsed_cells(cells, parsed, "number", option_hint)
    if task or not is_only_target:
        return values
    unique_values = np.unique(values[~np.isnan(values)])
    unique_count = len(unique_values)
    if unique_count == 2:
        return None
    if not 2 < unique_count <= min(_MAX_INTEGER_CLASSES, len(values) / 2) or any(unique_values % 1):
        return values
    has_leading_zeros = cells.dtype.kind == "O" and cells.astype("str").str.match(r" *0\d").any()
    if has_leading_zeros or tokenize_name(name) & _CLASS_WORDS:
        notes.append(
            WarningNote(
                f"The {unique_count} distinct integers of {name!r} are treated as classes. If "
                "they are quantities, pass --task regression."
            )
        )
        return None
    if unique_count <= _MAX_AMBIGUOUS_INTEGERS:
        notes.append(
            WarningNote(
                f"The {unique_count} distinct integers of {name!r} are treated as quantities, so "
                "this is a regression. If they are classes, pass --task classification."
            )
        )
    return values


def parse_class_target(
    cells: pd.Series,
    dialect: Dialect,
    is_text_source: bool,
    allowed_values: Sequence[str],
    notes: list[str],
) -> tuple[np.ndarray, tuple[ClassLabel, ...]]:
    """Return each row's class code, NaN where missing, and the class labels in their own type.

    `allowed_values` are labels even if they are default missing-value markers.
    """
    default_markers = set(MISSING_MARKERS if is_text_source else _TYPED_MISSING_MARKERS)
    default_markers -= set(map(to_match_key, allowed_values))
    encoded = encode_labels(cells, dialect.missing_markers, default_markers)
    labels = [
        normalize_text(label) if is_text_source or not _has_label_type(label) else label
        for label in encoded.categories
    ]
    if all(map(_is_finite_number, encoded.categories)) or (
        is_text_source and all(map(_is_canonical_number, labels))
    ):
        numbers = [
            label if _is_finite_number(label) else float(label) for label in encoded.categories
        ]
        labels = numbers if any(number % 1 for number in numbers) else list(map(int, numbers))
    elif types.is_bool_dtype(cells):
        labels = list(map(bool, encoded.categories))
    elif len(set(map(type, labels))) > 1:
        labels = list(map(normalize_text, labels))
    has_two_letter_labels = all(re.fullmatch("[A-Z]{2}", str(label)) for label in labels)
    if (
        has_two_letter_labels
        and "NA" not in dialect.missing_markers
        and (cells[encoded.codes < 0] == "NA").any()
    ):
        location = format_cell_location(cells, int((cells == "NA").argmax()))
        raise InputError(
            f"{location} may be a class like {labels[0]!r}, or a missing value. Pass --keep NA or "
            "--missing NA."
        )
    if encoded.note:
        notes.append(WarningNote(f"In the target {cells.name!r}, {encoded.note}."))
    return np.where(encoded.codes < 0, np.nan, encoded.codes), tuple(labels)


def _has_label_type(label: Any) -> bool:
    return isinstance(label, bool | int | float | str)


def _is_finite_number(label: Any) -> bool:
    return isinstance(label, int | float) and not isinstance(label, bool) and np.isfinite(label)


def _is_canonical_number(text: Any) -> bool:
    """Return whether `text` survives a round trip through float, which 01 and 1.10 do not."""
    return any(
        to_match_key(float(number)) == to_match_key(text)
        for number in parse_plain_numbers([str(text)])
    )


def _check_classes(
    name: str, classes: Sequence[ClassLabel], row_count: int, is_only_target: bool
) -> None:
    if not is_only_target:
        raise InputError(f"The target {name!r} holds classes, which can only be predicted alone.")
    if len(classes) == 1:
        raise InputError(
            f"The target {name!r} has only one class, {classes[0]!r}, so there is nothing to learn."
        )
    if len(classes) > MAX_CLASSES or len(classes) > max(row_count / 2, 10):
        raise InputError(
            f"The target {name!r} has {len(classes):,} classes in {row_count:,} rows; the limits "
            f"are {MAX_CLASSES} classes and two rows for each. Name another column with --target."
        )


def check_target_values(
    cells: pd.Series, values: np.ndarray, use_log: bool, allowed_values: Sequence[str]
) -> list[str]:
    """Raise an InputError if numeric target `values` hold a sentinel, a total row or an outlier.

    Numbers in `allowed_values` are accepted. Unless `use_log` is set, return a note that
    recommends --log for a target that spans orders of magnitude.
    """
    name = str(cells.name)
    reject_sentinel_values(ParsedColumn(name, "number", values), allowed_values)
    preceding_values = values[:-1]
    last_value = values[-1]
    if (
        preceding_values.min() >= 0
        and last_value > 2 * preceding_values.max()
        and np.isclose(last_value, preceding_values.sum(), rtol=1e-3, atol=0)
    ):
        location = format_cell_location(cells, len(preceding_values))
        raise InputError(f"{location} is the total of the rows above. Remove it.")
    if use_log:
        return []
    trimmed_min, trimmed_max = compute_trimmed_range(values)
    max_deviation = _OUTLIER_RANGE_FACTOR * (trimmed_max - trimmed_min)
    outlier_mask = np.abs(values - np.median(values)) > max_deviation
    outlier_mask &= ~np.isin(values, parse_plain_numbers(allowed_values))
    if outlier_mask.any():
        outlier_index = int(outlier_mask.argmax())
        outlier_text = normalize_text(values[outlier_index])
        raise InputError(
            f"{format_cell_location(cells, outlier_index)} is an outlier that would outweigh all "
            f"other rows ({trimmed_min:g} to {trimmed_max:g}). Pass --missing {outlier_text} to "
            f"drop such rows, --keep {outlier_text} to keep them, or --log {name!r}."
        )
    if (
        values.min() > 0
        and trimmed_max > 300 * trimmed_min
        and trimmed_max > 10 * np.median(values)
    ):
        return [f"{name} spans orders of magnitude. For a low relative error, pass --log {name!r}."]
    return []
