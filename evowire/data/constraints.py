"""Monotonic constraints, from the settings to the inputs of a schema."""

from dataclasses import replace

from evowire.data.schema import Schema
from evowire.data.tables.columns import resolve_columns
from evowire.errors import InputError
from evowire.settings import Settings


def _check_support(schema: Schema, settings: Settings) -> None:
    for is_unsupported, description in (
        (schema.layout.name != "table", "a table, without --window or --segment"),
        (not schema.has_targets, "a target"),
        (len(schema.classes) > 2, "a regression or two classes"),
        (settings.genome != "synapses", "--genome synapses"),
    ):
        if is_unsupported:
            raise InputError(f"--increasing and --decreasing need {description}.")


def apply_constraints(schema: Schema, settings: Settings) -> Schema:
    """Return `schema` with the `direction` of each input of a constrained column set.

    For two classes, the constraint is on the probability of `schema.positive_class`. Raise
    InputError if the run does not support constraints, or if a column is no numeric input.
    """
    if settings.increasing or settings.decreasing:
        _check_support(schema, settings)
    columns_by_name = {column.name: column for column in schema.columns}
    directions: dict[str, int] = {}
    for option, direction in (("increasing", 1), ("decreasing", -1)):
        for name in resolve_columns(getattr(settings, option), schema.table_columns):
            column = columns_by_name.get(name)
            if name in directions:
                raise InputError(f"Column {name!r} cannot be both --increasing and --decreasing.")
            if not column or column.kind == "left out":
                raise InputError(f"--{option} needs an input, and {name!r} is none.")
            if column.categories:
                raise InputError(f"--{option} needs numbers, and {name!r} holds categories.")
            directions[name] = -direction if schema.positive_class == 0 else direction
    inputs = tuple(
        replace(feature, direction=directions.get(schema.columns[feature.column_index].name, 0))
        if feature.match_value is None
        else feature
        for feature in schema.inputs
    )
    return replace(schema, inputs=inputs)
