"""Encode cells as categorical labels, merge case variants, and match a run's categories."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from evowire.data.schema_fields import UNSEEN_CATEGORY_CODE
from evowire.data.tables.cells import (
    MISSING_MARKERS,
    normalize_text,
    parse_plain_numbers,
    to_match_key,
)

BOOLEAN_CODES = {"false": 0, "true": 1, "0": 0, "1": 1}
_CASE_INSENSITIVE_LABELS = {"y", "n", "yes", "no", "m", "f", "t", "on", "off", "ok"}


@dataclass(frozen=True)
class EncodedLabels:
    codes: np.ndarray  # one per cell; -1 for a missing value
    categories: list[Any]  # indexed by code: the most frequent spelling, in its original type
    note: str = ""  # how spellings that differ only by case were treated


def encode_labels(
    cells: pd.Series,
    missing_markers: Sequence[str],
    default_markers: Collection[str] = MISSING_MARKERS,
) -> EncodedLabels:
    """Return an integer code for each of `cells`, with categories in natural sort order.

    Cells that match the user's `missing_markers` or the `default_markers` are missing. For a
    categorical dtype, `default_markers` do not apply and no spellings are merged.
    """
    has_categorical_dtype = isinstance(cells.dtype, pd.CategoricalDtype)
    raw_codes, unique_cells = pd.factorize(cells)
    raw_labels = unique_cells.tolist()
    missing_keys = set(map(to_match_key, missing_markers))
    if not has_categorical_dtype:
        missing_keys.update(default_markers)

    counts = np.bincount(raw_codes[raw_codes >= 0], minlength=len(raw_labels))
    keys_by_raw_code = {}  # The most frequent label is inserted first.
    spellings_by_key = defaultdict(set)
    for raw_code in np.argsort(-counts, kind="stable").tolist():
        key = to_match_key(raw_labels[raw_code])
        if key not in missing_keys:
            keys_by_raw_code[raw_code] = key
            spellings_by_key[key].add(normalize_text(raw_labels[raw_code]))
    variant_groups = [
        sorted(spellings) for spellings in spellings_by_key.values() if len(spellings) > 1
    ]
    should_merge = not variant_groups or _can_merge_variants(variant_groups, spellings_by_key)
    if has_categorical_dtype or not should_merge:
        format_label = str if has_categorical_dtype else normalize_text
        keys_by_raw_code = {code: format_label(raw_labels[code]) for code in keys_by_raw_code}

    # In reversed order, the most frequent spelling of each key is assigned last.
    labels_by_key = {key: raw_labels[code] for code, key in reversed(keys_by_raw_code.items())}
    sorted_keys = sorted(labels_by_key, key=_get_natural_sort_key)
    codes_by_key = {key: code for code, key in enumerate(sorted_keys)}
    code_lookup = np.full(len(raw_labels) + 1, -1)  # The extra entry serves raw code -1.
    for raw_code, key in keys_by_raw_code.items():
        code_lookup[raw_code] = codes_by_key[key]
    note = ""
    if variant_groups and not has_categorical_dtype:
        treatment = "one label" if should_merge else "separate labels"
        note = f"{' and '.join(map(repr, variant_groups[0]))} are {treatment}"
    return EncodedLabels(code_lookup[raw_codes], [labels_by_key[key] for key in sorted_keys], note)


def _can_merge_variants(variant_groups: list[list[str]], keys: Collection[str]) -> bool:
    """Return whether the spellings in each of `variant_groups` can be merged into one label.

    Words are case-insensitive, but symbols such as Aa, mW or Co may not be. `keys` are the match
    keys of all the column's labels.
    """
    if len(keys) > 1 and set(keys) <= _CASE_INSENSITIVE_LABELS:
        return True
    return all(all(map(_is_case_insensitive, spellings)) for spellings in variant_groups)


def _is_case_insensitive(text: str) -> bool:
    """Return whether `text` is an ordinary word, as opposed to a case-sensitive symbol."""
    if len(text) > 1 and to_match_key(text) in _CASE_INSENSITIVE_LABELS:
        return True
    if text not in (text.lower(), text.upper(), text.title(), text.capitalize()):
        return False
    letters = set(re.findall(r"[^\W\d]", text.casefold()))
    return len(letters) > 2 or (len(letters) > 1 and len(text) > 3) or not letters


def _get_natural_sort_key(label: str) -> tuple[float, str, str]:
    """Return a key that sorts numeric labels by value, before all other labels."""
    return min(parse_plain_numbers([label]), default=np.inf), label.casefold(), label


def parse_booleans(cells: pd.Series, missing_markers: Sequence[str]) -> np.ndarray | None:
    """Return 0, 1 or NaN per cell, or None if `cells` has a label other than true, false, 0, 1."""
    if len(pd.unique(cells.iloc[:1000])) > 20:
        return None
    labels = encode_labels(cells, missing_markers)
    keys = [to_match_key(label) for label in labels.categories]
    if not set(keys) <= BOOLEAN_CODES.keys():
        return None
    return np.array([*(BOOLEAN_CODES[key] for key in keys), np.nan], float)[labels.codes]


def match_categories(
    cells: pd.Series, categories: Sequence[str], missing_markers: Sequence[str]
) -> np.ndarray:
    """Return each cell's index in `categories`, NaN if missing, or `UNSEEN_CATEGORY_CODE`.

    An exact spelling matches first. Otherwise a cell matches the only category with its match key.
    """
    codes_by_spelling = {label: code for code, label in enumerate(categories)}
    codes_by_key: dict[object, int] = {}
    for code, label in enumerate(categories):
        key = BOOLEAN_CODES.get(to_match_key(label), to_match_key(label))
        codes_by_key[key] = UNSEEN_CATEGORY_CODE if key in codes_by_key else code
    missing_keys = MISSING_MARKERS | set(map(to_match_key, missing_markers))

    def find_code(cell: Any) -> float:
        cell_key = to_match_key(cell)
        if cell_key in missing_keys:
            fallback_code = np.nan
        else:
            lookup_key = BOOLEAN_CODES.get(cell_key, cell_key)
            fallback_code = codes_by_key.get(lookup_key, UNSEEN_CATEGORY_CODE)
        return codes_by_spelling.get(normalize_text(cell), fallback_code)

    raw_codes, unique_cells = pd.factorize(cells)
    return np.array([*map(find_code, unique_cells.tolist()), np.nan], float)[raw_codes]
