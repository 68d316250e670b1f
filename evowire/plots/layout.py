"""Layered graph layout for the wiring diagram, shared by the plot and the report.

Neurons are placed in columns by depth. An edge that spans several columns passes through a dummy
node in each intermediate column (Sugiyama et al. 1981). Every edge segment therefore joins
adjacent columns, and none crosses a neuron.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from evowire.network.graph import FeedforwardNetwork

_DUMMY_NODE_HEIGHT = 0.3  # A neuron has height 1.
_BARYCENTER_SWEEPS = 4  # More sweeps remove few further crossings.
ACTIVATION_SYMBOLS = {
    "product": "×",
    "square": "x²",
    "exponential": "exp",
    "linear": "sum",
    "sigmoid": "sig",
    "reciprocal": "1/x",
    "arcsin": "asin",
}


class _Vertex(NamedTuple):
    """A layout vertex: `node` itself if `column` is its depth, else a dummy node for it."""

    node: int
    column: int


class DiagramNode(NamedTuple):
    column_index: int
    y: float  # Starts at 0, in units of a neuron's height.
    role: str  # "input", "hidden", "output" or "dummy".
    name: str
    has_bias: bool


class DiagramLayout(NamedTuple):
    nodes: list[DiagramNode]
    pass_through_edges: list[tuple[int, int]]  # Source and target indices in `nodes`.
    synapses: list[tuple[int, int, float]]  # Source, target and weight, by ascending magnitude.
    omitted_synapse_count: int


def compute_diagram_layout(
    network: FeedforwardNetwork,
    input_names: Sequence[str],
    output_names: Sequence[str],
    max_synapses: int,
) -> DiagramLayout:
    """Return a layout of the `max_synapses` non-bias synapses with the largest absolute weights.

    Inputs with the same name in `input_names` share one node, whose edge to a neuron has the weight
    of largest magnitude among them.
    """
    graph = network.to_display_graph()
    depths = graph.compute_depths().tolist()
    first_index_by_name: dict[str, int] = {}
    for index, name in enumerate(input_names):
        first_index_by_name.setdefault(name, index)
    non_bias_indices = np.flatnonzero(~graph.bias_mask)
    magnitude_order = np.argsort(np.abs(graph.weights[non_bias_indices]), kind="stable")
    drawn_indices = non_bias_indices[magnitude_order[-max_synapses:]]
    weights = {}
    for source, target, weight in zip(
        graph.source[drawn_indices].tolist(),
        graph.target[drawn_indices].tolist(),
        graph.weights[drawn_indices].tolist(),
        strict=True,
    ):
        if source < graph.inputs:
            source = first_index_by_name[input_names[source]]
        weights[source, target] = weight

    edges: dict[tuple[_Vertex, _Vertex], float | None] = {}  # None marks a pass-through edge.
    for source, target in sorted(weights, key=lambda pair: abs(weights[pair])):
        for column in range(depths[source] + 1, depths[target]):
            edges[_Vertex(source, column - 1), _Vertex(source, column)] = None
        last_segment = (_Vertex(source, depths[target] - 1), _Vertex(target, depths[target]))
        edges[last_segment] = weights[source, target]
    output_nodes = range(graph.first_output_index, graph.node_count)
    vertex_set = {_Vertex(node, depths[node]) for node in output_nodes}
    for edge in edges:
        vertex_set.update(edge)
    vertices = sorted(vertex_set)
    heights = {
        vertex: 1.0 if depths[vertex.node] == vertex.column else _DUMMY_NODE_HEIGHT
        for vertex in vertices
    }
    y_coordinates = _assign_y_coordinates(vertices, list(edges), heights)

    names = [*input_names, *[""] * graph.biases, *network.hidden_activations, *output_names]
    nodes_with_bias = set(graph.target[graph.bias_mask].tolist())
    nodes = []
    for vertex in vertices:
        node, column = vertex
        y = y_coordinates[vertex]
        if column != depths[node]:
            nodes.append(DiagramNode(column, y, "dummy", "", False))
            continue
        if node < graph.inputs:
            role = "input"
        elif node < graph.first_output_index:
            role = "hidden"
        else:
            role = "output"
        nodes.append(DiagramNode(column, y, role, names[node], node in nodes_with_bias))

    vertex_indices = {vertex: index for index, vertex in enumerate(vertices)}
    pass_through_edges = []
    synapses = []
    for (start, end), edge_weight in edges.items():
        if edge_weight is None:
            pass_through_edges.append((vertex_indices[start], vertex_indices[end]))
        else:
            synapses.append((vertex_indices[start], vertex_indices[end], edge_weight))
    omitted_count = len(non_bias_indices) - len(drawn_indices)
    return DiagramLayout(nodes, pass_through_edges, synapses, omitted_count)


def _assign_y_coordinates(
    vertices: list[_Vertex], edges: list[tuple[_Vertex, _Vertex]], heights: dict[_Vertex, float]
) -> dict[_Vertex, float]:
    """Return non-overlapping y coordinates for `vertices`, by the barycenter heuristic."""
    columns: dict[int, list[_Vertex]] = defaultdict(list)
    neighbors: dict[_Vertex, list[_Vertex]] = defaultdict(list)
    for vertex in vertices:
        columns[vertex.column].append(vertex)
    for start, end in edges:
        # A higher weight keeps pass-through edges straight.
        edge_weight = 4 if start.node == end.node else 1
        neighbors[start] += [end] * edge_weight
        neighbors[end] += [start] * edge_weight
    total_height = max(sum(map(heights.__getitem__, column)) for column in columns.values())
    y = {}
    for column in columns.values():
        for rank, vertex in enumerate(column):
            y[vertex] = total_height * (rank + 0.5) / len(column)
    depths = sorted(columns)
    for depth in (depths + depths[::-1]) * _BARYCENTER_SWEEPS:
        barycenters = {}
        for vertex in columns[depth]:
            neighbor_ys = [y[neighbor] for neighbor in neighbors[vertex]]
            barycenters[vertex] = sum(neighbor_ys) / len(neighbor_ys) if neighbor_ys else y[vertex]
        column = sorted(barycenters, key=barycenters.__getitem__)
        column_heights = np.array([heights[vertex] for vertex in column])
        packed_y = column_heights.cumsum() - column_heights / 2
        # Non-decreasing offsets prevent overlap. Average the downward and the upward solution.
        offsets = np.array([barycenters[vertex] for vertex in column]) - packed_y
        offsets = (np.maximum.accumulate(offsets) + np.minimum.accumulate(offsets[::-1])[::-1]) / 2
        max_offset = max(total_height - column_heights.sum(), 0)
        y.update(zip(column, (packed_y + offsets.clip(0, max_offset)).tolist(), strict=True))
    return y
