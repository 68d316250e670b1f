"""Infer each column's type: numbers, dates, durations, categories or free text."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
from pandas.api import types

from evowire.data.parsed_column import ParsedColumn
from evowire.data.scaling import MAX_CATEGORIES
from evowire.data.tables import times
from evowire.data.tables.cells import (
    Dialect,
    ParsedCells,
    format_cell_location,
    normalize_text,
    parse_plain_numbers,
    to_match_key,
)
from evowire.data.tables.frames import LAYOUT_HINT
from evowire.data.tables.labels import encode_labels, parse_booleans
from evowire.errors import InputError, build_unknown_name_error

NOTE_FREE_TEXT = "free text or codes"
_MAX_MAGNITUDE = 1e30  # Exports compute in float32.
_MAX_RELATED_SENTINELS = 9  # An example is 9990 to 9998 beside 9999.
_PREAMBLE_ROWS = 5  # A non-numeric cell in this many leading rows may belong to a preamble.
_NUMBER_WITH_UNIT_PATTERN = r" *-?[\d.,]+ ?[^\d ]{1,4} *"


def tokenize_name(name: str) -> set[str]:
    """Return the lowercase words of a column `name` such as net_id, NetID or "net id"."""
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|#", name)}


def build_excluded_column(cells: pd.Series, reason: str) -> ParsedColumn:
    return ParsedColumn(str(cells.name), "left out", np.full(len(cells), np.nan), note=reason)


def find_column(name: str, names: Sequence[str]) -> str | None:
    """Return the exact match of `name` in `names`, or the only one ignoring case and padding."""
    if name in names:
        return name
    matches = [candidate for candidate in names if to_match_key(candidate) == to_match_key(name)]
    return matches[0] if len(matches) == 1 else None


def resolve_columns(references: Sequence[str], names: Sequence[str]) -> list[str]:
    """Return the distinct column `names` that `references` select.

    A reference is a name, a position (1 is the first, -1 the last), or a comma-separated list.
    """
    resolved_names = []
    for text in references:
        for reference in [text] if find_column(text, names) else text.split(","):
            if column_name := find_column(reference, names):
                resolved_names.append(column_name)
            elif re.fullmatch(r" *-?\d+ *", reference) and 0 < abs(int(reference)) <= len(names):
                position = int(reference)
                resolved_names.append(names[position - 1 if position > 0 else position])
            else:
                raise build_unknown_name_error("column", reference, names)
    return list(dict.fromkeys(resolved_names))


def parse_categorical_column(cells: pd.Series, dialect: Dialect) -> ParsedColumn:
    labels = encode_labels(cells, dialect.missing_markers)
    values = np.where(labels.codes < 0, np.nan, labels.codes)
    categories = list(map(normalize_text, labels.categories))
    return ParsedColumn(str(cells.name), "category", values, categories, labels.note)


def validate_parsed_cells(
    cells: pd.Series, parsed: ParsedCells, kind: str, option_hint: str = ""
) -> np.ndarray:
    """Return `parsed.values`, or raise an InputError for an invalid or out-of-range cell.

    The message names `kind` as the expected type, and `option_hint` as an alternative fix.
    """
    if parsed.invalid_mask.any():
        invalid_index = int(parsed.invalid_mask.argmax())
        cell_text = normalize_text(cells.iloc[invalid_index])[:60]
        message = (
            f"{format_cell_location(cells, invalid_index)} is not a {kind}. Correct it"
            f"{option_hint}, or pass --missing {cell_text!r} if it marks a missing value."
        )
        if cells.index.name == "line" and invalid_index < _PREAMBLE_ROWS:
            message += f" {LAYOUT_HINT}"
        raise InputError(message)
    overflow_mask = np.abs(parsed.values) > _MAX_MAGNITUDE
    if overflow_mask.any():
        raise InputError(
            f"{format_cell_location(cells, int(overflow_mask.argmax()))} is infinite or beyond "
            "1e30. Correct it, or empty the cell to mark a missing value."
        )
    return parsed.values


def is_mostly_numeric(cells: pd.Series, parsed: ParsedCells) -> bool:
    """Return whether `cells`, parsed as `parsed`, is a numeric column. A boolean dtype is not.

    With invalid cells, 90% of the non-missing cells must be numbers, or the distinct invalid texts
    must be at most 20 and fewer than the distinct numbers.
    """
    if not parsed.invalid_mask.any():
        return not types.is_bool_dtype(cells)
    numbers = parsed.values[~np.isnan(parsed.values)]
    numeric_fraction = len(numbers) / (len(numbers) + parsed.invalid_mask.sum())
    distinct_text_count = cells[parsed.invalid_mask].nunique()
    return bool(
        numeric_fraction >= 0.9
        or (distinct_text_count <= 20 and len(np.unique(numbers)) > distinct_text_count)
    )


def parse_input_column(cells: pd.Series, dialect: Dialect) -> ParsedColumn:
    """Infer the type of `cells` and parse them. A free-text column is marked as excluded."""
    name = str(cells.name)
    option_hint = f", pass --categorical {name!r} or --ignore {name!r}"
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return parse_categorical_column(cells, dialect)
    if dates := times.parse_dates(cells, dialect):
        return ParsedColumn(name, "date", validate_parsed_cells(cells, dates, "date", option_hint))
    if durations := times.parse_durations(cells, dialect):
        seconds = validate_parsed_cells(cells, durations, "time", option_hint)
        return ParsedColumn(name, "time", seconds)
    parsed = dialect.parse_numbers(cells)
    if parsed.invalid_mask.any() or types.is_bool_dtype(cells):
        booleans = parse_booleans(cells, dialect.missing_markers)
        if booleans is not None:
            return ParsedColumn(name, "category", booleans, ["False", "True"])
    if is_mostly_numeric(cells, parsed):
        values = validate_parsed_cells(cells, parsed, "number", option_hint)
        return ParsedColumn(name, "number", values)
    non_missing_count = int(parsed.invalid_mask.sum() + (~np.isnan(parsed.values)).sum())
    if cells.nunique() <= np.clip(non_missing_count / 2, 10, MAX_CATEGORIES):
        return parse_categorical_column(cells, dialect)
    if (
        parsed.invalid_mask.sum() > 0.9 * non_missing_count
        and cells.astype("str").str.fullmatch(_NUMBER_WITH_UNIT_PATTERN).mean() > 0.9
    ):
        location = format_cell_location(cells, int(parsed.invalid_mask.argmax()))
        raise InputError(f"{location} has a unit. Remove the units{option_hint}.")
    return build_excluded_column(cells, NOTE_FREE_TEXT)


def _exclude_related_sentinels(sentinel: float, values: np.ndarray) -> np.ndarray:
    """Return sorted, distinct `values` without sentinels related to `sentinel` (-999: 999, -998).

    `-sentinel` is always removed. Values within 2.1% of `sentinel` are removed only if there are at
    most 9 and they form a cluster separate from the other values.
    """
    values = values[values != -sentinel]
    distances = np.abs(values - sentinel)
    is_near = distances <= 0.021 * abs(sentinel)  # This tolerance makes 97 near 99.
    if not is_near.any() or is_near.all() or is_near.sum() > _MAX_RELATED_SENTINELS:
        return values
    cluster_width = distances[is_near].max()
    if distances[~is_near].min() - cluster_width > 3 * cluster_width:
        return values[~is_near]
    return values


def reject_sentinel_values(column: ParsedColumn, allowed_values: Sequence[str]) -> None:
    """Raise an InputError if an extreme such as -999 repeats far from `column`'s other values.

    Numbers listed in `allowed_values` are accepted.
    """
    values, counts = np.unique(column.values[~np.isnan(column.values)], return_counts=True)
    if column.kind != "number" or len(values) < 3:
        return
    allowed_numbers = parse_plain_numbers(allowed_values)
    for extreme_index, other_values in ((0, values[1:]), (-1, values[:-1])):
        extreme = values[extreme_index]
        row_count = counts[extreme_index]
        extreme_text = normalize_text(extreme)
        is_all_nines = bool(re.fullmatch(r"-9|-?9{2,}(\.9+)?", extreme_text))
        if is_all_nines:
            other_values = _exclude_related_sentinels(extreme, other_values)
        if extreme in allowed_numbers or row_count < 2 or len(other_values) < 2:
            continue
        distance = np.abs(other_values - extreme).min()
        value_range = other_values[-1] - other_values[0]
        is_isolated_negative = (
            extreme <= -9
            and extreme % 1 == 0
            and other_values[0] >= 0
            and distance > 0.02 * value_range
        )
        has_enough_samples = len(other_values) >= 8 and row_count >= 3
        if (
            (is_all_nines and distance > value_range)
            or (is_isolated_negative and (is_all_nines or has_enough_samples))
            or (has_enough_samples and distance > 3 * value_range)
        ):
            raise InputError(
                f"Column {column.name!r} holds {extreme_text} in {row_count} rows, far from its "
                f"other values ({other_values[0]:g} to {other_values[-1]:g}). Pass --missing "
                f"{extreme_text} if it marks a missing value, or --keep {extreme_text} if it is a "
                "real value."
            )
