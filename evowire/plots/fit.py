"""Plots of one network's predictions and of training diagnostics."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.dates import ConciseDateFormatter

from evowire.data.anomaly_spec import SCORE_NAME
from evowire.data.dataset import Dataset
from evowire.data.layouts import ForecastLayout
from evowire.data.schema import Schema
from evowire.evaluation.anomalies import compute_score_histograms
from evowire.evaluation.forecast_series import ForecastSeries
from evowire.evaluation.formatting import describe_evaluation_rows
from evowire.evaluation.metrics import compute_confusion_matrix
from evowire.network.base import Network
from evowire.plots.style import (
    ERROR_COLORS,
    PLAIN_TEXT_OPTIONS,
    add_legend,
    create_subplots,
    get_or_create_axes,
    style_axes,
    truncate_text,
)

_MAX_TARGETS = 12  # With more targets, an evenly spaced subset is plotted.
# More points or time steps would cause overplotting.
_MAX_POINTS = 3000
_MAX_TIME_STEPS = 500
_IMAGE_COUNT = 8
_IMAGE_PADDING = ((0, 0), (1, 1), (1, 1), (0, 0))  # One pixel around each image.
_MAX_LABELED_CLASSES = 25  # With more classes, the labels would overlap.


def plot_predictions(
    network: Network, dataset: Dataset, schema: Schema, network_title: str, ax: Any = None
) -> Any:
    """Plot the predictions of `network` on the evaluation rows, and return the first axes.

    Classification gives a confusion matrix, and regression each target's predictions and residuals.
    A generator gives samples, an autoencoder reconstructions, and an anomaly network its scores.
    """
    _, row_indices = dataset.get_evaluation_split()
    title = f"{network_title}\non the {describe_evaluation_rows(dataset)}"
    if schema.anomaly:
        ax = get_or_create_axes(ax)
        _plot_anomaly_scores(ax, network, schema, dataset, title)
        return ax
    if schema.classes:
        probabilities = network.predict_targets(dataset.x[row_indices], schema)
        matrix = compute_confusion_matrix(probabilities, dataset.y[row_indices, 0], schema)
        class_names = [truncate_text(str(label), 20) for label in schema.classes]
        ax = get_or_create_axes(ax)
        _plot_confusion_matrix(ax, matrix, class_names)
        ax.set(title=title, xlabel="predicted", ylabel="actual")
        return ax
    row_indices = row_indices[:_MAX_POINTS]
    if not schema.has_targets:
        ax = get_or_create_axes(ax)
        plot_function = _plot_generated_samples if schema.is_generator else _plot_reconstructions
        plot_function(ax, network, schema, dataset.x[row_indices], title)
        return ax

    series = None
    if isinstance(schema.layout, ForecastLayout):
        series = ForecastSeries.from_dataset(dataset, _MAX_TIME_STEPS)
        row_indices = series.row_indices
        naive_forecasts = series.compute_naive_forecasts()
        title = f"{network_title}\non the {series.description}"
    predictions = network.predict_targets(dataset.x[row_indices], schema)
    target_count = len(schema.targets)
    positions = np.linspace(0, target_count - 1, min(target_count, _MAX_TARGETS))
    target_indices = np.unique(positions.round().astype(int))
    axes = create_subplots(ax, len(target_indices), 2, (6.2 if series else 4.8, 3.6))
    for target_index, (fit_ax, residual_ax) in zip(target_indices, axes, strict=True):
        target = schema.targets[target_index]
        y_true = dataset.y[row_indices, target_index]
        y_pred = predictions[:, target_index]
        name = truncate_text(target.name, 40)
        is_logarithmic = target.is_log_scaled and not schema.has_log_link
        fit_title = title if target_index == 0 else ""
        if series:
            x, x_label = series.build_time_axis(target_index)
            fit_ax.plot(x, y_true, "k-", lw=1, label="actual")
            fit_ax.plot(x, y_pred, "-", lw=1.2, label="forecast")
            naive_y = naive_forecasts[:, target_index]
            fit_ax.plot(x, naive_y, color="#c4cad1", lw=1, zorder=1, label="naive forecast")
            add_legend(fit_ax)
            style_axes(fit_ax, fit_title, x_label, name, "y" if is_logarithmic else "")
        else:
            x = y_pred
            x_label = f"predicted {name}"
            limits = [y_true.min(), y_true.max()]
            fit_ax.plot(y_true, y_pred, ".", alpha=0.6)
            fit_ax.plot(limits, limits, "k-", lw=0.8)
            log_axes = "xy" if is_logarithmic else ""
            style_axes(fit_ax, fit_title, f"actual {name}", x_label, log_axes)
        residual_ax.plot(x, y_true - y_pred, ".", alpha=0.6, color=ERROR_COLORS["holdout_error"])
        residual_ax.axhline(0, color="k", lw=0.8)
        residual_title = "Residuals" if target_index == 0 else ""
        log_axes = "x" if is_logarithmic and not series else ""
        style_axes(residual_ax, residual_title, x_label, "actual - predicted", log_axes)
        if x_label == "date":
            for axis in (fit_ax.xaxis, residual_ax.xaxis):
                axis.set_major_formatter(ConciseDateFormatter(axis.get_major_locator()))
    return axes[0, 0]


def _plot_anomaly_scores(
    ax: Any, network: Network, schema: Schema, dataset: Dataset, title: str
) -> None:
    assert schema.anomaly
    bin_edges, fractions_by_label = compute_score_histograms(network, schema, dataset)
    for label, fractions in fractions_by_label.items():
        ax.stairs(fractions, bin_edges, fill=True, alpha=0.6, label=label)
    ax.axvline(schema.anomaly.threshold, color="k", lw=1, ls="--", label="threshold")
    style_axes(
        ax, title, f"{SCORE_NAME} (the last bin includes all higher ones)", "fraction of rows"
    )
    add_legend(ax)


def _plot_generated_samples(
    ax: Any, network: Network, schema: Schema, raw_rows: np.ndarray, title: str
) -> None:
    """Plot generated and real samples of the first two columns, or histograms of a single one."""
    labels = [truncate_text(target.name) for target in schema.targets[:2]]
    column_indices = [feature.column_index for feature in schema.inputs[:2]]
    samples = {
        "generated": network.predict_targets(raw_rows[:1].repeat(1000, axis=0), schema),
        "real": raw_rows[:1000, column_indices],
    }
    for name, values in samples.items():
        if len(labels) == 1:
            ax.hist(values[:, 0], 40, density=True, alpha=0.5, label=name)
        else:
            ax.plot(*values[:, :2].T, ".", ms=3, alpha=0.5, label=name)
    style_axes(ax, title, labels[0], "density" if len(labels) == 1 else labels[1])
    ax.legend(markerscale=3)


def _plot_reconstructions(
    ax: Any, network: Network, schema: Schema, raw_rows: np.ndarray, title: str
) -> None:
    """Plot the reconstructions of `raw_rows` by `network` on `ax`.

    For an image layout, draw the originals above the reconstructions. For any other layout, plot
    reconstructed against actual scaled values.
    """
    if schema.layout.name == "image":
        channel_indices = [feature.column_index for feature in schema.inputs]
        images = raw_rows[:_IMAGE_COUNT][..., channel_indices].astype(float)
        reconstructions = network.predict_targets(raw_rows[:_IMAGE_COUNT], schema)
        image_rows = [
            np.hstack(list(np.pad(batch, _IMAGE_PADDING, constant_values=images.max())))
            for batch in (images, reconstructions)
        ]
        image_grid = np.clip((np.vstack(image_rows) - images.min()) / (np.ptp(images) or 1.0), 0, 1)
        ax.imshow(image_grid if image_grid.shape[2] == 3 else image_grid[..., 0], cmap="gray")
        ax.set_title(f"{title}: actual above, reconstructed below")
        ax.axis("off")
        return
    x = schema.encode_inputs(raw_rows[: max(_MAX_POINTS // schema.network_shape[1], 10)])
    ax.plot(x.ravel(), network.predict(x).ravel(), ".", ms=3, alpha=0.4)
    ax.plot([x.min(), x.max()], [x.min(), x.max()], "k-", lw=0.8)
    style_axes(ax, title, "actual (scaled)", "reconstructed (scaled)")


def _plot_confusion_matrix(ax: Any, matrix: np.ndarray, class_names: list[str]) -> None:
    ax.imshow(matrix, cmap="Blues", vmin=0)
    if len(class_names) > _MAX_LABELED_CLASSES:
        return
    positions = range(len(class_names))
    ax.set_xticks(positions, class_names, rotation=45, ha="right", **PLAIN_TEXT_OPTIONS)
    ax.set_yticks(positions, class_names, **PLAIN_TEXT_OPTIONS)
    for (row, column), count in np.ndenumerate(matrix):
        color = "w" if count > matrix.max() / 2 else "k"
        ax.text(column, row, count, ha="center", va="center", color=color)


def loss_curves(curves: Mapping[str, np.ndarray], ax: Any = None) -> Any:
    """Plot loss against training step on `ax`, or on new axes, and return the axes.

    `curves` maps each legend label to the `losses` array of a training result.
    """
    ax = get_or_create_axes(ax)
    for name, losses in curves.items():
        ax.plot(np.arange(1, len(losses) + 1), losses, label=name)
    style_axes(ax, "Loss curves", "step", "loss", log_axes="y")
    ax.legend()
    return ax


def gradients(magnitudes_by_label: Mapping[str, np.ndarray], ax: Any = None) -> Any:
    """Plot gradient magnitude against depth on `ax`, or on new axes, and return the axes.

    `magnitudes_by_label` maps each legend label to a result of `gradient_by_depth`.
    """
    ax = get_or_create_axes(ax)
    for name, magnitudes in magnitudes_by_label.items():
        ax.plot(np.arange(1, len(magnitudes) + 1), magnitudes, "o-", label=name)
    ax.set_xticks(range(1, 1 + max(map(len, magnitudes_by_label.values()))))
    style_axes(ax, "Gradient by depth", "depth", "root mean square of the gradient", log_axes="y")
    ax.legend()
    return ax
