"""The wiring diagram of a network, drawn with Matplotlib."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from evowire.network.base import Network
from evowire.network.graph import get_feedforward_network
from evowire.plots.layout import (
    ACTIVATION_SYMBOLS,
    DiagramLayout,
    DiagramNode,
    compute_diagram_layout,
)
from evowire.plots.style import (
    ERROR_COLORS,
    PLAIN_TEXT_OPTIONS,
    add_legend,
    get_or_create_axes,
    resize_figure,
    style_axes,
    truncate_text,
)

POSITIVE_WEIGHT_COLOR = "#1f6fd0"
NEGATIVE_WEIGHT_COLOR = "#c8401e"
PASS_THROUGH_COLOR = "#9aa3ad"
_NODE_COLOR = "#ffffff"
_NODE_WITH_BIAS_COLOR = "#ffe9a8"
_MAX_DRAWN_SYNAPSES = 1500  # More edges would be indistinguishable.
_MAX_LABELED_HEIGHT = 110  # In neuron heights. Taller diagrams have no node labels.
# This fraction at each end of an edge is horizontal, because the node boxes lie there.
_HORIZONTAL_FRACTION = 0.2
_LABEL_ALIGNMENTS = {"input": "right", "hidden": "center", "output": "left"}


def compute_edge_path(start_point: np.ndarray, end_point: np.ndarray) -> np.ndarray:
    """Return an S-shaped polyline from `start_point` to `end_point`, shape (points, 2)."""
    x_fractions = np.r_[0, np.linspace(_HORIZONTAL_FRACTION, 1 - _HORIZONTAL_FRACTION, 14), 1]
    y_fractions = (1 - np.cos(np.pi * np.r_[0, np.linspace(0, 1, 14), 1])) / 2
    return np.asarray(start_point + (end_point - start_point) * np.c_[x_fractions, y_fractions])


def draw(
    network: Network, ax: Any = None, inputs: Sequence[str] = (), outputs: Sequence[str] = ()
) -> Any:
    """Draw the wiring diagram of `network` on `ax`, or on new axes, and return the axes.

    `inputs` and `outputs` are the node labels, by default x1, x2, ... and y or y1, y2, ... If
    `network.list_layers()` is not empty, draw a bar chart of synapses per layer instead.
    """
    ax = get_or_create_axes(ax)
    feedforward_network = get_feedforward_network(network)
    if network.list_layers() or not feedforward_network:
        return _draw_layers(network, ax)
    input_count, output_count = network.shape
    inputs = inputs or [f"x{index + 1}" for index in range(input_count)]
    if not outputs:
        outputs = [f"y{index + 1}" for index in range(output_count)] if output_count > 1 else ["y"]
    layout = compute_diagram_layout(feedforward_network, inputs, outputs, _MAX_DRAWN_SYNAPSES)
    positions = np.array([(node.column_index, -node.y) for node in layout.nodes])
    depth = max(positions[:, 0].max(), 1)
    height = 0.5 - positions[:, 1].min()
    max_label_length = max(len(truncate_text(node.name, 44)) for node in layout.nodes)
    figure_width = min(max(1.15 * depth, 4) + 2 + max_label_length / 12, 26)
    figure_height = min(max(0.42 * height, 2) + 1.2, 26)
    resize_figure(ax, figure_width, figure_height)
    _draw_edges(ax, layout, positions)
    for node, position in zip(layout.nodes, positions, strict=True):
        if node.role != "dummy":
            _draw_node(ax, node, position, height)
    ax.set(xlim=(-0.05, depth + 0.05), ylim=(-height - 0.2, 0.2))
    title = f"{network.synapses} synapses"
    if layout.omitted_synapse_count:
        title += f" (the {layout.omitted_synapse_count:,} smallest weights are not drawn)"
    ax.set_title(title)
    handles = [
        Line2D([], [], color=POSITIVE_WEIGHT_COLOR, label="positive weight (width: magnitude)"),
        Line2D([], [], color=NEGATIVE_WEIGHT_COLOR, label="negative"),
        Line2D([], [], color=PASS_THROUGH_COLOR, label="skip connection"),
        Patch(fc=_NODE_WITH_BIAS_COLOR, ec="0.25", label="has a bias"),
    ]
    add_legend(
        ax, handles=handles, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=4, frameon=False
    )
    ax.axis("off")
    return ax


def _draw_edges(ax: Any, layout: DiagramLayout, positions: np.ndarray) -> None:
    pass_through_paths = [
        compute_edge_path(positions[source], positions[target])
        for source, target in layout.pass_through_edges
    ]
    ax.add_collection(LineCollection(pass_through_paths, color=PASS_THROUGH_COLOR, lw=0.9))
    synapse_paths = [
        compute_edge_path(positions[source], positions[target])
        for source, target, _ in layout.synapses
    ]
    weights = np.array([weight for _, _, weight in layout.synapses])
    reference_magnitude = np.quantile([1e-9, *np.abs(weights)], 0.9).clip(1e-9)
    widths = 0.5 + 2.5 * np.minimum(np.abs(weights) / reference_magnitude, 1)
    colors = np.where(weights >= 0, POSITIVE_WEIGHT_COLOR, NEGATIVE_WEIGHT_COLOR).tolist()
    ax.add_collection(LineCollection(synapse_paths, linewidths=widths, colors=colors, alpha=0.75))


def _draw_node(ax: Any, node: DiagramNode, position: np.ndarray, diagram_height: float) -> None:
    if diagram_height >= _MAX_LABELED_HEIGHT:
        label = ""
    elif node.role == "hidden":
        label = ACTIVATION_SYMBOLS.get(node.name, node.name[:4])
    else:
        label = truncate_text(node.name, 44)
    face_color = _NODE_WITH_BIAS_COLOR if node.has_bias else _NODE_COLOR
    ax.text(
        *position,
        label,
        ha=_LABEL_ALIGNMENTS[node.role],
        va="center",
        size=8 if diagram_height < _MAX_LABELED_HEIGHT / 2 else 5,
        bbox={"boxstyle": "round,pad=0.25", "fc": face_color, "ec": "0.25"},
        **PLAIN_TEXT_OPTIONS,
    )


def _draw_layers(network: Network, ax: Any) -> Any:
    """Draw the synapse count of each layer, since a wiring diagram cannot show shared weights."""
    layers = network.list_layers()
    labels = [f"{description} → {output_shape}" for description, output_shape, _ in layers]
    synapse_counts = [synapse_count for _, _, synapse_count in layers]
    bars = ax.barh(range(len(layers)), synapse_counts, color=ERROR_COLORS["test_error"])
    ax.bar_label(bars, [f"{count:,}" if count else "" for count in synapse_counts], padding=3)
    ax.set_yticks(range(len(layers)), labels)
    ax.invert_yaxis()
    ax.margins(x=0.1)
    style_axes(ax, f"{network.synapses:,} synapses, {network.macs:,} multiply-adds", "synapses", "")
    return ax
