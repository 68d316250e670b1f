"""Shared plot styles, subplot creation and PNG output."""

import base64
import html
import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, Locator, LogLocator, MaxNLocator, NullFormatter

from evowire.files import replace_atomically

ERROR_COLORS = {"train_error": "#8c96a3", "test_error": "#1f6fd0", "holdout_error": "#e07b00"}
_FIGURE_OPTIONS: dict[str, Any] = {"figsize": (8, 5), "layout": "constrained", "label": "evowire"}
# In user-supplied text, $ must not start mathtext.
PLAIN_TEXT_OPTIONS: dict[str, Any] = {"parse_math": False}


def get_or_create_axes(ax: Any) -> Any:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.figure(**_FIGURE_OPTIONS).add_subplot()


def resize_figure(ax: Any, width: float, height: float) -> None:
    """Resize the figure of `ax` to `width` by `height` inches, only if evowire created it."""
    if ax.figure.get_label() == _FIGURE_OPTIONS["label"]:
        ax.figure.set_size_inches(width, height)


def create_subplots(
    ax: Any,
    row_count: int,
    column_count: int,
    subplot_size: tuple[float, float] = (4.6, 3.6),
    **gridspec_options: Any,
) -> Any:
    """Replace `ax` with an array of axes, shape (`row_count`, `column_count`), and return it.

    `subplot_size` is in inches, and applies only to figures that evowire created.
    """
    ax = get_or_create_axes(ax)
    if row_count * column_count == 1:
        return np.array([[ax]])
    width, height = subplot_size
    resize_figure(ax, width * column_count, height * row_count)
    figure = ax.figure
    gridspec = ax.get_subplotspec().subgridspec(row_count, column_count, **gridspec_options)
    ax.remove()
    axes = [figure.add_subplot(gridspec[index]) for index in range(row_count * column_count)]
    return np.array(axes).reshape(row_count, column_count)


def add_legend(ax: Any, **options: Any) -> None:
    for text in ax.legend(fontsize=8, **options).get_texts():
        text.set(**PLAIN_TEXT_OPTIONS)


def truncate_text(text: str, max_length: int = 32) -> str:
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def style_axes(ax: Any, title: str, x_label: str, y_label: str, log_axes: str = "") -> None:
    """Set the labels and the grid. `log_axes` lists the logarithmic axes, such as "xy"."""
    ax.set_title(title, fontsize=11, **PLAIN_TEXT_OPTIONS)
    ax.set_xlabel(x_label, **PLAIN_TEXT_OPTIONS)
    ax.set_ylabel(y_label, **PLAIN_TEXT_OPTIONS)
    ax.grid(alpha=0.25)
    ax.spines[["top", "right"]].set_visible(False)
    for name in log_axes:
        ax.set(**{f"{name}scale": "log"})
        axis = getattr(ax, f"{name}axis")
        axis.set_major_locator(_select_log_locator(*axis.get_view_interval()))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.set_minor_formatter(NullFormatter())


def _select_log_locator(view_min: float, view_max: float) -> Locator:
    if view_max > 1000 * view_min:
        return LogLocator(subs=(1,))
    if view_max > 15 * view_min:
        return LogLocator(subs=(1, 2, 5))
    if view_max > 3 * view_min:
        return LogLocator(subs=(1, 1.5, 2, 3, 5, 7))
    return MaxNLocator(7)


def _save_png(figure: Figure, destination: Any) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The glyph renders as a box.
        figure.savefig(destination, dpi=120, format="png")


@contextmanager
def open_figure_file(path: Path) -> Iterator[Any]:
    """Yield axes and save their figure to `path` on exit. This needs no display or pyplot."""
    figure = Figure(**_FIGURE_OPTIONS)
    yield figure.add_subplot()
    with replace_atomically(path) as temporary_path:
        _save_png(figure, temporary_path)


def render_notebook_html(lines: Sequence[str], draw: Callable[[Any], Any]) -> str:
    """Return HTML with the escaped `lines` and an inline PNG of the plot that `draw(ax)` makes."""
    figure = Figure(**_FIGURE_OPTIONS)
    draw(figure.add_subplot())
    buffer = io.BytesIO()
    _save_png(figure, buffer)
    data_uri = f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    text = "<br>".join(map(html.escape, lines))
    return f'<p>{text}</p><img alt="Plot" style="max-width: min(100%, 720px)" src="{data_uri}">'
