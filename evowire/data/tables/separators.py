"""Detect the separator of a delimited text file, and split its lines into cells."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from evowire.data.tables.cells import is_number
from evowire.data.tables.times import is_time
from evowire.errors import InputError

WHITESPACE = r"\s+"
_DELIMITERS = ("\t", ";", "|", ",")  # The comma is last: it may be a decimal separator.
_SEPARATOR_ALIASES = {"tab": "\t", "\\t": "\t", "space": WHITESPACE, " ": WHITESPACE}
_MAJORITY_FRACTION = 0.6  # This fraction of sampled lines must agree; the others may be a preamble.
Line = list[str]


@dataclass(frozen=True)
class TextFormat:
    separator: str
    max_width: int  # the cell count of the longest sampled line
    row_width: int | None  # the cell count of most lines, if there is a majority
    terminator: str | None = None  # a character that ends each row and is not part of a cell


def parse_separator(value: str) -> str:
    """Return the character, or `WHITESPACE`, that a value of --separator stands for."""
    if value.lower() in _SEPARATOR_ALIASES:
        return _SEPARATOR_ALIASES[value.lower()]
    if len(value) != 1 or value in '"\r\n\0':
        raise InputError(
            f"--separator cannot be {value!r}. Pass 'tab', 'space', or one character other than a "
            "double quote or a line break."
        )
    return value


def split_lines(lines: Sequence[str], separator: str) -> list[Line]:
    if separator == WHITESPACE:
        lines, separator = [line.replace("\t", " ").strip() for line in lines], " "
    return list(csv.reader(lines, delimiter=separator, skipinitialspace=True))


def strip_terminator(text: str, terminator: str) -> str:
    """Remove `terminator`, or a run of it, from the end of each line of `text`."""
    return re.sub(rf"{re.escape(terminator)}[{re.escape(terminator)} ]*+(?![^\r\n])", "", text)


def detect_text_format(
    lines: list[str], separator: str | None = None, preferred: str | None = None
) -> TextFormat:
    """Return the separator, cell counts and row terminator of `lines`.

    If `separator` is None, it is detected, with `preferred` as the first candidate.
    """
    separator = separator or _detect_separator(lines, preferred)
    terminator = _detect_terminator(lines, separator)
    if terminator:
        lines = [strip_terminator(line, terminator) for line in lines]
    return replace(_measure_widths(lines, separator), terminator=terminator)


def find_separator_by_width(lines: list[str], row_widths: Collection[int]) -> str | None:
    """Return the only symbol that splits most lines into one of `row_widths` cells, if any."""
    last_line = next((line for line in reversed(lines) if line.strip()), "")
    matches = [
        symbol
        for symbol in set(re.findall(r'[^\w".+\-\0]', last_line))
        if _measure_widths(lines, symbol).row_width in row_widths
    ]
    return matches[0] if len(matches) == 1 else None


def _select_records(rows: list[Line]) -> list[Line]:
    return [row for row in rows if any(row) and not row[0].startswith("#")]


def _measure_widths(lines: list[str], separator: str) -> TextFormat:
    rows = split_lines(lines, separator)
    records = _select_records(rows)
    row_width = None
    if records:
        modal_width, row_count = Counter(map(len, records)).most_common(1)[0]
        if row_count > _MAJORITY_FRACTION * len(records):
            row_width = modal_width
    return TextFormat(separator, max([1, *map(len, rows)]), row_width)


def _detect_separator(lines: list[str], preferred: str | None) -> str:
    """Return the first separator that splits most `lines` into equal cell counts above 1.

    `preferred` is tried first. One that only ends lines is replaced by a later match that splits
    their content. If none matches, return the delimiter that yields the most cells.
    """
    candidates = [*_DELIMITERS, WHITESPACE]
    if preferred:
        candidates.insert(0, preferred)
    matches = (candidate for candidate in candidates if _splits_evenly(lines, candidate))
    if separator := next(matches, None):
        if _is_only_at_line_ends(lines, separator):
            alternatives = (match for match in matches if _splits_field(lines, separator, match))
            return next(alternatives, separator)
        return separator
    delimiters = [delimiter for delimiter in (preferred, *",;\t|") if delimiter]
    return max(delimiters, key=lambda delimiter: sum(map(len, split_lines(lines, delimiter))))


def _splits_evenly(lines: list[str], separator: str) -> bool:
    records = _select_records(split_lines(lines, separator))
    # "18.0  8  307.0<tab>name" has one tab in every line too, but leaves numbers unsplit.
    unsplit_count = sum(_has_multiple_numbers(row[0]) for row in records)
    row_width = _measure_widths(lines, separator).row_width or 0
    return row_width > 1 and 2 * unsplit_count < len(records)


def _has_multiple_numbers(cell: str) -> bool:
    """Return whether `cell` holds several numbers separated by whitespace.

    Digits in groups of three, as in 1 234 567, are one value; so are a date and its time.
    """
    tokens = cell.split()
    is_grouped = re.fullmatch(r"-?\d{1,3}(\s\d{3})+([.,]\d+)?", cell.strip())
    return len(tokens) > 1 and not is_grouped and all(map(is_number, tokens))


def _is_only_at_line_ends(lines: list[str], delimiter: str) -> bool:
    """Return whether `delimiter` leaves most lines with a single non-empty cell."""
    records = _select_records(split_lines(lines, delimiter))
    nonempty_counts = [_count_nonempty_cells(row) for row in records]
    return nonempty_counts.count(1) > _MAJORITY_FRACTION * len(records)


def _count_nonempty_cells(row: Line) -> int:
    return sum(1 for cell in row if cell.strip())


def _splits_field(lines: list[str], delimiter: str, separator: str) -> bool:
    """Return whether `separator` separates the cells of `lines`, and `delimiter` only ends them.

    With the `delimiter` ";" and the `separator` ",", the line "1,5;" is the decimal 1.5 below the
    header "x;y" (False), and two cells below the header "x,y;" (True).
    """
    fields = [line.strip(f"{delimiter} ") for line in lines]
    fields = [field for field in fields if field and not field.startswith("#")]
    rows = [split_lines([field], separator)[0] for field in fields]
    row_width = Counter(map(len, rows)).most_common(1)[0][0]
    first_index = next(index for index, row in enumerate(rows) if len(row) == row_width)
    if row_width < 2 or delimiter in fields[first_index]:
        return False
    is_header = not any(map(is_number, rows[first_index])) and any(map(is_number, rows[-1]))
    if is_header and separator != WHITESPACE:
        return True  # `separator` splits the header too.
    if first_index > 0 and delimiter in fields[first_index - 1]:
        return False  # `delimiter` splits the header.
    if separator == WHITESPACE:
        return not is_time(fields[-1])
    return not all(map(is_number, fields[first_index:]))


def _detect_terminator(lines: list[str], separator: str) -> str | None:
    """Return the delimiter other than `separator` that ends most lines, if there is one."""
    endings = [line.rstrip()[-1] for line in lines if line.strip() and not line.startswith("#")]
    if not endings:
        return None
    ending, line_count = Counter(endings).most_common(1)[0]
    if (
        ending in _DELIMITERS
        and ending != separator
        and line_count > _MAJORITY_FRACTION * len(endings)
    ):
        return ending
    return None
