"""Locate a known header, so that `predict` needs no --separator or --skip-rows."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from evowire.data.tables.cells import is_number, to_match_key
from evowire.data.tables.separators import WHITESPACE, split_lines

MAX_PREAMBLE_LINES = 5000
_FILTER_NAME_COUNT = 5  # A line is split only if it contains one of this many longest names.


def find_header_row(rows: Iterable[Sequence[Any]], names: Sequence[str]) -> int | None:
    """Return the index of the first row that best matches `names`, or None if no row qualifies.

    A row must contain at least 2 and over half of the non-numeric `names`, and no number that is
    not in `names`. More matches rank first, then fewer other cells.
    """
    keys = _compute_match_keys(names)
    best_index = None
    best_score = (max(1, len(keys) // 2) + 1, -float("inf"))
    for index, row in enumerate(rows):
        cells = {to_match_key(cell) for cell in row} - {""}
        score = (len(cells & keys), -len(cells - keys))
        # A data row's categories may equal column names, so rows with other numbers are rejected.
        if score > best_score and not any(map(is_number, cells - set(map(to_match_key, names)))):
            best_index = index
            best_score = score
    return best_index


def find_header_line(lines: Sequence[str], names: Sequence[str]) -> tuple[int, str] | None:
    """Return the count of `lines` to skip and the separator, or None if no header matches `names`.

    The count is the header's index, or 0 if all lines up to the header have equal cell counts.
    """
    sorted_keys = sorted(_compute_match_keys(names), key=lambda name: (-len(name), name))
    filter_names = sorted_keys[:_FILTER_NAME_COUNT]
    candidates = []
    for index, line in enumerate(lines):
        if _contains_any_name(line.casefold(), filter_names):
            symbols = sorted(set(re.findall(r'[^\w" \0]|_', line)))
            candidates += [(index, separator) for separator in (*symbols, WHITESPACE)]
    rows = (split_lines([lines[index]], separator)[0] for index, separator in candidates)
    best_index = find_header_row(rows, names)
    if best_index is None:
        return None
    index, separator = candidates[best_index]
    widths = {len(split_lines([line], separator)[0]) for line in lines[: index + 1]}
    if len(widths) == 1:
        return 0, separator  # The lines above may be data rows; `extract_table` decides.
    return index, separator


def _compute_match_keys(names: Sequence[str]) -> set[str]:
    """Return the match keys of `names`, except numeric ones, which a data row may also hold."""
    return {to_match_key(name) for name in names if not is_number(name)}


def _contains_any_name(line: str, names: Sequence[str]) -> bool:
    return any(
        name in line and re.search(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", line)
        for name in names
    )
