"""Parse cells as numbers. Text is parsed here, once; a typed cell keeps its value."""

import decimal
import numbers
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from evowire.data.schema import DateOrder, DecimalSeparator
from evowire.errors import InputError

MISSING_MARKERS = frozenset(
    ["", "na", "n/a", "n.a.", "nan", "nat", "<na>", "null", "?", "#n/a", "\\n"]
)
# These can be real categories, so they mark missing values only in numeric and date columns.
NUMERIC_MISSING_MARKERS = MISSING_MARKERS | {"none", "missing", ".", "-", "--", "\u2013", "\u2014"}
# Spreadsheet readers treat formula errors as missing values, so text files do too.
NUMERIC_MISSING_MARKERS |= {"#div/0!", "#value!", "#ref!", "#num!", "#name?"}

# Spaces, Swiss thousands separators and currency symbols do not affect a number's value.
_FORMATTING_PATTERN = "[\\s\u00a0\u202f'\u2019$€£¥]"
_EXPONENT = r"(?:e[+-]?\d+)?"
_GROUPED_POINT = r"[1-9]\d{0,2}(?:,\d{2,3})*,\d{3}(?:\.\d*)?"
_GROUPED_COMMA = r"[1-9]\d{0,2}(?:\.\d{3})+(?:,\d*)?"
_NUMBER_PATTERNS: dict[DecimalSeparator, str] = {
    "point": rf"[+-]?(?:(?:\d+\.?\d*|\.\d+)(?:{_EXPONENT}|%)|{_GROUPED_POINT}%?|inf|infinity)",
    "comma": rf"[+-]?(?:(?:\d+,?\d*|,\d+)(?:{_EXPONENT}|%)|{_GROUPED_COMMA}%?|inf|infinity)",
}
_SAMPLE_CELL_COUNT = 2000  # A column's format is inferred from this many leading cells.
_NUMERIC_TYPES = (numbers.Real, decimal.Decimal, np.bool_)


def normalize_text(cell: Any) -> str:
    """Return `cell` as NFC text with collapsed whitespace. An integral float loses its '.0'."""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e15:
        return str(int(cell))
    return " ".join(unicodedata.normalize("NFC", str(cell)).strip("\u200b\0").split())


def to_match_key(cell: Any) -> str:
    """Return a comparison key for `cell` that ignores case, padding and a trailing '.0'."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", normalize_text(cell)).casefold()


def is_number(text: str) -> bool:
    """Return whether `text` is a number with either a decimal point or a decimal comma."""
    stripped_text = re.sub(_FORMATTING_PATTERN, "", text.lower()).replace("\u2212", "-")
    # In accounting notation, (5) and 5- mean -5.
    stripped_text = re.sub(r"^\((.+)\)$|^([\d.,]+)-$", r"-\1\2", stripped_text)
    return any(re.fullmatch(pattern, stripped_text) for pattern in _NUMBER_PATTERNS.values())


def parse_plain_numbers(texts: Iterable[str]) -> np.ndarray:
    """Return the values of the `texts` that are decimal literals, and skip the others."""
    pattern = r"[+-]?\d+\.?\d*(?i:e[+-]?\d+)?"
    return np.array([float(text) for text in texts if re.fullmatch(pattern, text)])


# A directory's table has an index of this name. It holds the file's index above this many bits of
# the line number, and the frame's `attrs` hold the file names under the same name.
LOCATION_INDEX_NAME = "file and line"
LOCATION_LINE_BITS = 32


def format_cell_location(cells: pd.Series, position: int) -> str:
    """Return text such as "'high' in column 'dose', line 12" for `cells.iloc[position]`.

    The location is a line number for a file, and a 1-based row number otherwise.
    """
    cell = cells.iloc[position]
    cell_text = repr(normalize_text(cell)[:60]) if isinstance(cell, str) else normalize_text(cell)
    row_label = cells.index[position]
    location = f"line {row_label}" if cells.index.name == "line" else f"row {row_label + 1}"
    if cells.index.name == LOCATION_INDEX_NAME and LOCATION_INDEX_NAME in cells.attrs:
        file_index, line_number = divmod(row_label, 2**LOCATION_LINE_BITS)
        location = f"line {line_number} of {cells.attrs[LOCATION_INDEX_NAME][file_index]}"
    return f"{cell_text} in column {cells.name!r}, {location}"


def compute_type_mask(cells: pd.Series, cell_types: Any) -> np.ndarray:
    """Return which `cells` are instances of `cell_types`; all False unless the dtype is object."""
    if cells.dtype != object:
        return np.zeros(len(cells), bool)
    matches = (isinstance(cell, cell_types) for cell in cells.to_numpy())
    return np.fromiter(matches, bool, len(cells))


def to_lowercase(cells: pd.Series) -> pd.Series:
    return cells.astype("str").fillna("").str.strip().str.lower()


@dataclass(frozen=True)
class ParsedCells:
    values: np.ndarray  # float64; NaN for missing and invalid cells
    invalid_mask: np.ndarray  # True where a cell is neither parsable nor a missing-value marker

    @classmethod
    def from_values(cls, values: pd.Series) -> ParsedCells:
        return cls(values.to_numpy(float, na_value=np.nan, copy=True), np.zeros(len(values), bool))


@dataclass
class Dialect:
    """A table's number and date formats. Unset fields are inferred from unambiguous cells."""

    missing_markers: Sequence[str] = ()
    decimal_separator: DecimalSeparator | None = None
    date_order: DateOrder | None = None
    # In a semicolon-separated file, 1.234 may be an integer with a thousands separator.
    is_semicolon_separated: bool = False

    def infer_decimal_separator(self, columns: Iterable[pd.Series]) -> None:
        """Set an unset `decimal_separator` to the one detected in `columns`, if they all agree.

        Detection runs only if the table is semicolon-separated or a sampled text cell has a comma.
        """
        samples = (cells.iloc[:_SAMPLE_CELL_COUNT] for cells in columns if cells.dtype.kind == "O")
        text_columns = [
            to_lowercase(sample[~compute_type_mask(sample, _NUMERIC_TYPES)]) for sample in samples
        ]
        is_ambiguous = self.is_semicolon_separated or any(
            texts.str.contains(",", regex=False).any() for texts in text_columns
        )
        if self.decimal_separator is None and is_ambiguous:
            separators = {
                _detect_decimal_separator(_strip_formatting(texts)) for texts in text_columns
            } - {None}
            self.decimal_separator = separators.pop() if len(separators) == 1 else None

    def parse_numbers(self, cells: pd.Series) -> ParsedCells:
        """Parse `cells` as numbers. Values equal to a numeric missing-value marker become NaN."""
        if isinstance(cells.dtype, pd.CategoricalDtype):
            cells = cells.astype(object)
        if types.is_numeric_dtype(cells):
            parsed = ParsedCells.from_values(cells)
        else:
            typed_mask = compute_type_mask(cells, _NUMERIC_TYPES)
            if typed_mask.any():
                parsed = self._parse_text_column(cells.mask(typed_mask))
                parsed.values[typed_mask] = cells[typed_mask].astype(float)
            else:
                parsed = self._parse_text_column(cells)
        parsed.values[np.isin(parsed.values, parse_plain_numbers(self.missing_markers))] = np.nan
        return parsed

    def _parse_text_column(self, cells: pd.Series) -> ParsedCells:
        """Parse text `cells`. In a low-cardinality column, parse each distinct text only once."""
        if (
            len(cells) > _SAMPLE_CELL_COUNT
            and len(pd.unique(cells.iloc[:_SAMPLE_CELL_COUNT])) < _SAMPLE_CELL_COUNT / 20
        ):
            codes, _ = pd.factorize(cells, use_na_sentinel=False)
            unique_cells = self._parse_text_cells(cells[~pd.Series(codes).duplicated().to_numpy()])
            return ParsedCells(unique_cells.values[codes], unique_cells.invalid_mask[codes])
        return self._parse_text_cells(cells)

    def _parse_text_cells(self, cells: pd.Series) -> ParsedCells:
        """Parse every one of `cells`. Raise an InputError if the decimal separator is ambiguous."""
        if self.decimal_separator == "point" or not (
            self.decimal_separator or self.is_semicolon_separated
        ):
            try:  # A direct cast handles the common case at a tenth of the cost.
                return ParsedCells.from_values(_to_floats(cells.astype("str").replace("", None)))
            except ValueError:
                pass
        texts = to_lowercase(cells)
        stripped_texts = _strip_formatting(texts)
        match_masks = {
            separator: stripped_texts.str.fullmatch(pattern).to_numpy(bool)
            for separator, pattern in _NUMBER_PATTERNS.items()
        }
        has_separator = stripped_texts.str.contains("[.,]").to_numpy(bool)
        ambiguous_mask = match_masks["point"] & match_masks["comma"] & has_separator
        separator = self.decimal_separator or _detect_decimal_separator(stripped_texts)
        if separator and not match_masks[separator].all():
            # A column may use another separator than the rest of its table.
            separator = _detect_decimal_separator(stripped_texts) or separator
        if (
            separator is None
            and (self.is_semicolon_separated or stripped_texts.str.contains(",").any())
            and ambiguous_mask.any()
        ):
            raise InputError(
                f"{format_cell_location(cells, int(ambiguous_mask.argmax()))} has an ambiguous "
                "decimal separator. Pass --decimal point or --decimal comma."
            )
        numeric_mask = match_masks[separator or "point"]
        thousands_mark, decimal_mark = (".", ",") if separator == "comma" else (",", ".")
        literals = stripped_texts.where(numeric_mask).str.replace(thousands_mark, "")
        literals = literals.str.replace(decimal_mark, ".").str.replace("%", "e-2")
        values = ParsedCells.from_values(_to_floats(literals)).values
        return ParsedCells(values, ~numeric_mask & ~self.compute_missing_mask(texts))

    def compute_missing_mask(self, texts: pd.Series) -> np.ndarray:
        """Return which lowercase `texts` mark a missing value in a numeric or time column."""
        user_markers = {to_match_key(marker) for marker in self.missing_markers}
        return texts.isin(NUMERIC_MISSING_MARKERS | user_markers).to_numpy(bool)


def _strip_formatting(texts: pd.Series) -> pd.Series:
    """Remove currency symbols and digit-group spaces, and rewrite (5) and 5- as -5."""
    signed_texts = texts.str.replace("\u2212", "-").str.replace(r"^\((.*)\)$", r"-\1", regex=True)
    # A space is a thousands separator only before a group of exactly three digits.
    is_misgrouped = signed_texts.str.contains("\\d[ \u00a0\u202f](?:\\d\\d?(?:\\D|$)|\\d{4})")
    stripped_texts = signed_texts.str.replace(_FORMATTING_PATTERN, "", regex=True)
    stripped_texts = stripped_texts.mask(is_misgrouped, signed_texts)
    return stripped_texts.str.replace(r"^([\d.,]+)-$", r"-\1", regex=True)


def _detect_decimal_separator(stripped_texts: pd.Series) -> DecimalSeparator | None:
    """Return the separator of most unambiguous cells; None for a tie or a non-numeric column."""
    point_mask = stripped_texts.str.fullmatch(_NUMBER_PATTERNS["point"])
    comma_mask = stripped_texts.str.fullmatch(_NUMBER_PATTERNS["comma"])
    point_count = (point_mask & ~comma_mask).sum()
    comma_count = (comma_mask & ~point_mask).sum()
    if point_count == comma_count:
        return None
    non_missing_count = (~stripped_texts.isin(NUMERIC_MISSING_MARKERS)).sum()
    if 2 * (point_mask | comma_mask).sum() < non_missing_count:
        return None
    return "point" if point_count > comma_count else "comma"


def _to_floats(texts: pd.Series) -> pd.Series:
    return texts.astype("float64[pyarrow]")
