"""The results of parsing, before any scaling: numeric columns, and notes for the user."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from evowire.data.schema_fields import ColumnKind


@dataclass(frozen=True)
class ParsedColumn:
    """One column as unscaled numbers or category codes. NaN is a missing value."""

    name: str
    kind: ColumnKind
    values: np.ndarray
    categories: list[str] = field(default_factory=list)
    note: str = ""


class WarningNote(str):
    """A note on a decision that users should check. Python callers get it as a warning."""


def format_names(names: Sequence[object], max_count: int = 8) -> str:
    """Return the first `max_count` of `names`, quoted, and the count of the remaining ones."""
    text = ", ".join(map(repr, names[:max_count]))
    if len(names) > max_count:
        text += f" and {len(names) - max_count:,} more"
    return text
