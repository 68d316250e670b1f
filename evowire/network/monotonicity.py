"""The proof that a graph is monotonic in some inputs, and the repair of one that is not.

A node that depends on a constrained input must increase, or decrease, with all of them. That holds
for any input values if its activation is increasing and the signs of its weights agree.
`directions` has +1 for each input with which the outputs must increase, -1 for decrease, else 0.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from evowire.network.graph import Graph
from evowire.network.graph_editing import filter_synapses
from evowire.network.neurons import ACTIVATION_CODES, ACTIVATION_NAMES, NEURON_TYPES

_IS_MONOTONIC_BY_CODE = [neuron.is_monotonic for neuron in NEURON_TYPES.values()]
# The monotonic activation that resembles another one. The default is relu.
_SUBSTITUTES = {"sin": "tanh", "softsign": "tanh", "arcsin": "tanh", "product": "exponential"}
# A conflicting neuron loses its constrained sources with this probability, and is otherwise
# adapted to them. Selection keeps the better outcome.
_ISOLATION_PROBABILITY = 0.4


def _list_edges(graph: Graph) -> list[tuple[int, int, float]]:
    arrays = (graph.source, graph.target, graph.weights)
    return list(zip(*(array.tolist() for array in arrays), strict=True))


def _to_node_list(graph: Graph, directions: np.ndarray) -> list[int]:
    return [*directions.tolist(), *[0] * (graph.node_count - graph.inputs)]


def compute_required_signs(graph: Graph, directions: np.ndarray) -> np.ndarray | None:
    """Return the sign that each weight must keep, or 0 if it is free, shape (synapses,).

    Return None if the signs and activations of `graph` do not prove that it is monotonic.
    """
    node_directions = _to_node_list(graph, directions)
    node_directions[graph.first_output_index :] = [1] * graph.outputs
    codes = graph.activations.tolist()
    signs = np.zeros(graph.synapses)
    for index, (source, target, weight) in enumerate(_list_edges(graph)):
        if not node_directions[source]:
            continue
        direction = node_directions[source] * (-1 if weight < 0 else 1)
        node_directions[target] = node_directions[target] or direction
        is_increasing = _IS_MONOTONIC_BY_CODE[codes[target - graph.first_neuron_index]]
        if not is_increasing or (weight and node_directions[target] != direction):
            return None
        signs[index] = node_directions[source] * node_directions[target]
    return signs


def is_monotonic(graph: Graph, directions: np.ndarray) -> bool:
    return compute_required_signs(graph, directions) is not None


def _assign_directions(
    graph: Graph, directions: np.ndarray, activations: Collection[str], rng: np.random.Generator
) -> tuple[list[int], np.ndarray]:
    """Return each node's direction, by its main effect on the outputs, and the activation codes.

    A neuron with the direction 0 may not depend on a constrained input.
    """
    edges = _list_edges(graph)
    node_directions = _to_node_list(graph, directions)
    is_dependent = list(map(bool, node_directions))
    outgoing_edges: list[list[tuple[int, float]]] = [[] for _ in range(graph.node_count)]
    for source, target, weight in edges:
        is_dependent[target] |= is_dependent[source]
        outgoing_edges[source].append((target, weight))
    effects = [0.0] * graph.first_output_index + [1.0] * graph.outputs
    node_directions[graph.first_output_index :] = [1] * graph.outputs
    codes = graph.activations.copy()
    for node in reversed(range(graph.first_neuron_index, graph.first_output_index)):
        if not is_dependent[node]:
            continue
        contributions = [weight * effects[target] for target, weight in outgoing_edges[node]]
        effect = sum(contributions)
        name = ACTIVATION_NAMES[codes[node - graph.first_neuron_index]]
        is_increasing = NEURON_TYPES[name].is_monotonic
        has_conflict = not is_increasing or any(part * effect <= 0 for part in contributions)
        if not effect or (has_conflict and rng.random() < _ISOLATION_PROBABILITY):
            continue
        if not is_increasing:
            name = _SUBSTITUTES.get(name, "relu")
            if name not in activations:
                continue
            codes[node - graph.first_neuron_index] = ACTIVATION_CODES[name]
        effects[node] = effect
        node_directions[node] = 1 if effect > 0 else -1
    return node_directions, codes


def enforce_monotonicity(
    graph: Graph, directions: np.ndarray, activations: Collection[str], rng: np.random.Generator
) -> Graph:
    """Return a monotonic `graph`, with synapses removed and neurons changed to `activations`."""
    node_directions, codes = _assign_directions(graph, directions, activations, rng)
    is_dependent = list(map(bool, _to_node_list(graph, directions)))
    keep_mask = np.ones(graph.synapses, bool)
    for index, (source, target, weight) in enumerate(_list_edges(graph)):
        if is_dependent[source]:
            keep_mask[index] = weight * node_directions[source] * node_directions[target] > 0
            is_dependent[target] |= bool(keep_mask[index])
    return filter_synapses(replace(graph, activations=codes), keep_mask)
