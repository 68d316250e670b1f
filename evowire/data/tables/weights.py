"""Sample weights from the column that `--weight` names."""

import numpy as np

from evowire.data.tables.cells import Dialect, format_cell_location
from evowire.data.tables.columns import resolve_columns, validate_parsed_cells
from evowire.data.tables.frames import Table
from evowire.errors import InputError
from evowire.settings import Settings


def read_weights(table: Table, settings: Settings, dialect: Dialect) -> tuple[str, np.ndarray]:
    """Return the name and the values of the column `settings.weight` of `table`.

    Raise InputError that names the cell if a value is missing, negative or not a number.
    """
    name, *other_names = resolve_columns([settings.weight or ""], list(table.frame.columns))
    if other_names:
        raise InputError(f"--weight takes one column, not {settings.weight!r}.")
    cells = table.frame[name]
    weights = validate_parsed_cells(cells, dialect.parse_numbers(cells), "number")
    invalid_mask = ~(weights >= 0)
    if invalid_mask.any():
        raise InputError(
            f"--weight needs a number of at least 0 in every row, but there is "
            f"{format_cell_location(cells, int(invalid_mask.argmax()))}."
        )
    if not weights.any():
        raise InputError(f"The weights in {name!r} are all 0.")
    return name, weights


def extract_weights(table: Table, settings: Settings) -> tuple[np.ndarray, Settings]:
    """Return the weights in `table`, and `settings` in which their column has no other role."""
    names = list(table.frame.columns)
    dialect = Dialect(
        settings.missing, settings.decimal, settings.dates, table.is_semicolon_separated
    )
    dialect.infer_decimal_separator(table.frame[name] for name in names)
    name, weights = read_weights(table, settings, dialect)
    for option in ("target", "inputs"):
        if name in resolve_columns(getattr(settings, option), names):
            raise InputError(f"Column {name!r} is the weight, so it cannot be in --{option}.")
    updates = {"weight": name, "ignore": (*settings.ignore, name)}
    if not settings.target and names[-1] == name and settings.task != "anomaly":
        updates["target"] = tuple(names[-2:-1])
    return weights, settings.model_copy(update=updates)
