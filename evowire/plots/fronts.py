"""Plots of the Pareto front and of its progress over generations."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import colormaps

from evowire.data.schema import Schema
from evowire.plots.style import (
    ERROR_COLORS,
    PLAIN_TEXT_OPTIONS,
    add_legend,
    create_subplots,
    get_or_create_axes,
    style_axes,
    truncate_text,
)
from evowire.plots.summary import FrontRow, MedianFront, RunSummary
from evowire.search.progress import compute_progress_curves


def _extract_points(rows: Sequence[FrontRow], error_name: str) -> np.ndarray:
    """Return the synapse counts and the column `error_name` of `rows`, shape (2, rows)."""
    return np.array([(row["synapses"], row[error_name]) for row in rows]).T


def plot_pareto(run: RunSummary, ax: Any = None) -> Any:
    """Plot each network's errors against its synapse count, and return the axes.

    Step lines join the networks that are non-dominated in synapses and test error. Horizontal lines
    mark the baselines' holdout errors.
    """
    ax = get_or_create_axes(ax)
    selected_row = run.selected_row
    for error_name, color in ERROR_COLORS.items():
        if selected_row[error_name] is None:
            continue
        ax.plot(*_extract_points(run.front_rows, error_name), ".", color=color, alpha=0.3)
        front_points = _extract_points(run.size_error_front_rows, error_name)
        ax.plot(*front_points, ".-", color=color, drawstyle="steps-post", label=error_name)
    line_styles = cycle((":", "--", "-."))
    for name, metrics in run.baseline_metrics.items():
        if "holdout_error" not in metrics:
            continue
        ax.axhline(
            metrics["holdout_error"],
            color=ERROR_COLORS["holdout_error"],
            ls=next(line_styles),
            lw=1,
            label=f"{name} (holdout)",
        )
    label = "recommended" if selected_row["recommended"] else f"network {selected_row['id']}"
    ax.plot(
        selected_row["synapses"],
        selected_row["test_error"],
        "k*",
        ms=14,
        mfc="gold",
        label=f"{label}: {selected_row['synapses']} synapses",
    )
    title = f"Pareto front on {truncate_text(run.source_name)}"
    style_axes(ax, title, "synapses", run.schema.error_name, log_axes="xy")
    add_legend(ax)
    return ax


def plot_comparison(fronts: Sequence[MedianFront], schema: Schema, ax: Any = None) -> Any:
    """Plot each of `fronts` with its runs' recommended networks, and return the axes."""
    ax = get_or_create_axes(ax)
    for front in fronts:
        label = f" {front.name[-48:]}"
        if front.run_count > 1:
            label += f": median and quartiles of {front.run_count} runs"
        sizes = front.size_limits
        (line,) = ax.plot(sizes, front.medians, ".-", ms=4, drawstyle="steps-post", label=label)
        color = line.get_color()
        if front.run_count > 1:
            quartiles = (front.lower_quartiles, front.upper_quartiles)
            ax.fill_between(sizes, *quartiles, step="post", color=color, alpha=0.25, lw=0)
        star_size = 14 if front.run_count == 1 else 10
        ax.plot(*front.recommended_points.T, "k*", ms=star_size, mfc=color)
    ax.plot([], [], "k*", ms=11, mfc="w", label=" recommended")
    run_count = sum(front.run_count for front in fronts)
    title = f"{run_count} runs on {truncate_text(schema.output_description)}"
    y_label = f"{fronts[0].error_name} ({schema.error_name})"
    style_axes(ax, title, "synapses", y_label, log_axes="xy")
    add_legend(ax)
    return ax


def plot_objectives(run: RunSummary, ax: Any = None) -> Any:
    """Plot one objective, preferably test_error, against each other one; return the first axes.

    With three or more objectives, the point color shows a third one.
    """
    objective_names = sorted(
        run.settings.objectives, key=lambda name: (name != "test_error", "error" in name)
    )
    if len(objective_names) < 2:
        objective_names = list(dict.fromkeys([*objective_names, "synapses", "test_error"]))[:2]
    y_name, *x_names = objective_names
    values = {
        name: np.array([row[name] for row in run.front_rows], float) for name in objective_names
    }

    def needs_log_scale(name: str) -> bool:
        return bool(0 < 8 * values[name].min() < values[name].max())

    axes = create_subplots(ax, 1, len(x_names), (5.6, 4.6))[0]
    color_names = [*x_names[1:], x_names[0]]
    for subplot, x_name, color_name in zip(axes, x_names, color_names, strict=True):
        x, y = values[x_name], values[y_name]
        if color_name == x_name:
            order = np.lexsort((y, x))
            subplot.plot(x[order], y[order], "o-", drawstyle="steps-post")
        else:
            norm = "log" if needs_log_scale(color_name) else "linear"
            scatter = subplot.scatter(x, y, 28, values[color_name], norm=norm)
            colorbar = subplot.figure.colorbar(scatter, ax=subplot, format="%g")
            colorbar.set_label(color_name, **PLAIN_TEXT_OPTIONS)
        row = run.selected_row
        label = f"network {row['id']}"
        subplot.plot(row[x_name], row[y_name], "k*", ms=14, mfc="gold", label=label)
        axis_names = {"x": x_name, "y": y_name}
        log_axes = "".join(axis for axis, name in axis_names.items() if needs_log_scale(name))
        style_axes(subplot, f"Pareto front: {y_name} against {x_name}", x_name, y_name, log_axes)
        add_legend(subplot)
    return axes[0]


def plot_generations(run: RunSummary, ax: Any = None) -> Any:
    """Plot the front at generations 1, 2, 4, ... and at the last generation."""
    ax = get_or_create_axes(ax)
    last_generation = run.state.generation
    front_history = np.array(run.state.front_history)  # Columns: generation, synapses, test error.
    powers_of_two = [2**exponent for exponent in range(last_generation.bit_length())]
    generations = sorted({*powers_of_two, last_generation})
    colors = colormaps["viridis"](np.linspace(0.9, 0, len(generations)))
    for generation, color in zip(generations, colors, strict=True):
        points = sorted(front_history[front_history[:, 0] <= generation, 1:].tolist())
        sizes, errors = np.transpose(points)
        on_front = errors <= np.minimum.accumulate(errors)
        ax.plot(
            sizes[on_front],
            errors[on_front],
            ".-",
            ms=3,
            drawstyle="steps-post",
            color=color,
            label=generation,
        )
    y_label = f"test_error ({run.schema.error_name})"
    style_axes(ax, "Pareto front by generation", "synapses", y_label, log_axes="xy")
    ax.legend(title="generation", ncols=2)
    return ax


def plot_hypervolume(run: RunSummary, ax: Any = None) -> Any:
    """Plot the lowest test error per synapse limit, and the hypervolume, against the generation.

    Return the axes of the test error subplot.
    """
    error_ax, hypervolume_ax = create_subplots(ax, 1, 2, (5.2, 4.4))[0]
    for max_synapses, curve in compute_progress_curves(run.state, run.settings).items():
        error_ax.plot(*np.transpose(curve), drawstyle="steps-post", label=f"up to {max_synapses:,}")
    style_axes(error_ax, "Lowest test_error", "generation", run.schema.error_name, log_axes="y")
    add_legend(error_ax, title="synapses")
    generations, _, _, hypervolumes, _ = np.transpose(run.state.history)
    hypervolume_ax.plot(generations, hypervolumes, ".-", ms=2, color=ERROR_COLORS["test_error"])
    style_axes(hypervolume_ax, "Hypervolume (higher is better)", "generation", "hypervolume")
    return error_ax
