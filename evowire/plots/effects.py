"""Plots of permutation importance and partial dependence."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from evowire.data.schema import Schema
from evowire.evaluation.feature_effects import FeatureEffect, format_output_name
from evowire.plots.style import (
    ERROR_COLORS,
    PLAIN_TEXT_OPTIONS,
    add_legend,
    create_subplots,
    style_axes,
    truncate_text,
)

# These limits keep the plot legible.
_MAX_BARS = 16
_MAX_CURVE_SUBPLOTS = 8
_MAX_LINES_PER_SUBPLOT = 8


def plot_feature_effects(
    effects: Sequence[FeatureEffect], schema: Schema, title: str, ax: Any = None
) -> Any:
    """Plot the importance and partial dependence of `effects`, and return the bar chart's axes.

    `effects` must be sorted by descending importance. The first `_MAX_BARS` get a bar, and the
    first `_MAX_CURVE_SUBPLOTS` that have a curve get a subplot.
    """
    curve_effects = [effect for effect in effects if effect.grid_values][:_MAX_CURVE_SUBPLOTS]
    column_count = min(len(curve_effects) + 1, 3)
    row_count = len(curve_effects) // column_count + 1
    bar_ax, *curve_axes = create_subplots(ax, row_count, column_count, (4.4, 3.3)).ravel()
    bar_effects = effects[:_MAX_BARS]
    positions = range(len(bar_effects))
    importances = [effect.importance for effect in bar_effects]
    labels = [truncate_text(effect.name, 30) for effect in bar_effects]
    bar_ax.barh(positions, importances, color=ERROR_COLORS["test_error"])
    bar_ax.set_yticks(positions, labels, size=8, **PLAIN_TEXT_OPTIONS)
    bar_ax.invert_yaxis()
    style_axes(bar_ax, title, "permutation importance" if bar_effects else "no inputs to rank", "")
    for curve_ax, effect in zip(curve_axes, curve_effects, strict=False):
        _plot_partial_dependence(curve_ax, effect, schema)
    for unused_ax in curve_axes[len(curve_effects) :]:
        unused_ax.remove()
    return bar_ax


def _plot_partial_dependence(ax: Any, effect: FeatureEffect, schema: Schema) -> None:
    """Plot `effect` for the most affected output, or for up to 8 classes of a multiclass task."""
    output_names = schema.export_output_names
    curves = effect.partial_dependence
    if len(schema.classes) > 2:
        output_indices = np.argsort(-np.ptp(curves, axis=0))[:_MAX_LINES_PER_SUBPLOT].tolist()
    else:
        output_indices = [effect.most_affected_output_index]
    is_categorical = isinstance(effect.grid_values[0], str)
    is_date = any(column.kind == "date" and column.name == effect.name for column in schema.columns)
    x: Any = range(len(curves)) if is_categorical else effect.grid_values
    if is_date:
        x = (np.array(x) * 86_400).astype("datetime64[s]")
    line_format = "o" if is_categorical else ".-"
    for index in output_indices:
        label = f" {truncate_text(output_names[index], 20)}"
        ax.plot(x, curves[:, index], line_format, color=f"C{index}", label=label)
    if is_categorical:
        ax.margins(x=0.2)
        tick_labels = [truncate_text(value, 14) for value in effect.grid_values]
        ax.set_xticks(x, tick_labels, **PLAIN_TEXT_OPTIONS)
    ax.tick_params("x", labelrotation=30 if is_categorical or is_date else 0)
    if len(output_indices) > 1:
        quantity = "probability"
        add_legend(ax)
    else:
        quantity = truncate_text(format_output_name(schema, output_indices[0]), 42)
    style_axes(ax, "", truncate_text(effect.name, 48), f"mean {quantity}")
