"""Partitioning of a graph into levels by depth, so that tensor libraries can vectorize each."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import reduce
from operator import mul
from typing import Any, NamedTuple, Protocol

import numpy as np

from evowire.network.neurons import NEURON_TYPES


class GraphStructure(Protocol):
    """The members of `Graph` that its levels and its Keras model are built from."""

    @property
    def inputs(self) -> int: ...
    @property
    def node_count(self) -> int: ...
    @property
    def first_output_index(self) -> int: ...
    @property
    def synapses(self) -> int: ...
    @property
    def source(self) -> np.ndarray: ...
    @property
    def target(self) -> np.ndarray: ...
    @property
    def weights(self) -> np.ndarray: ...
    def iter_neurons(self) -> Iterator[tuple[int, str, slice]]: ...
    def compute_depths(self) -> np.ndarray: ...


class GraphLevel(NamedTuple):
    """The neurons of one depth, with their incoming synapses.

    A level reads from a matrix of node values. Its columns are the inputs, a constant 1, and then
    the activation groups of each earlier level. A level computes one weighted sum per summing
    neuron, and one per factor of a product neuron.
    """

    depth: int
    sum_count: int
    synapse_indices: np.ndarray  # indices into the graph's synapse arrays
    source_columns: np.ndarray  # for each synapse, its column in the matrix of node values
    target_sum_indices: np.ndarray  # for each synapse, the index of its sum within this level
    # Neurons with the same activation and factor count form a group. Each entry holds the
    # activation name and the group's sum indices, shape (factors, neurons).
    activation_groups: list[tuple[str, np.ndarray]]

    def compute_activations(
        self,
        sums: Any,
        gather_columns: Callable[[Any, list[int]], Any],
        apply_activation: Callable[[str, Any], Any],
    ) -> Iterator[Any]:
        """Yield the output of each activation group for `sums`, shape (rows, sum_count).

        The output level has no groups, because its sums are the network's outputs.
        """
        for activation, sum_indices in self.activation_groups:
            terms = [
                gather_columns(sums, indices) if len(indices) < self.sum_count else sums
                for indices in sum_indices.tolist()
            ]
            if NEURON_TYPES[activation].is_product:
                preactivation = reduce(mul, (term + 1.0 for term in terms))
            else:
                preactivation = terms[0]
            yield apply_activation(activation, preactivation)


def iter_graph_levels(graph: GraphStructure) -> Iterator[GraphLevel]:
    """Yield the levels of `graph` in order of depth. The last level computes the outputs."""
    depths = graph.compute_depths()
    neurons = list(graph.iter_neurons())
    column_count = graph.inputs + 1
    column_by_node = np.minimum(np.arange(graph.node_count), graph.inputs)
    sum_index_by_synapse = np.zeros(graph.synapses, int)
    for depth in range(1, depths[-1] + 1):
        # This maps (activation, factor count) to the sum indices of each node in that group.
        groups: dict[tuple[str, int], dict[int, np.ndarray]] = defaultdict(dict)
        sum_count = 0
        for node, activation, synapse_slice in neurons:
            if depths[node] != depth:
                continue
            factor_count = 1
            if NEURON_TYPES[activation].is_product:
                factor_count = max(synapse_slice.stop - synapse_slice.start, 1)
            sum_indices = sum_count + np.arange(factor_count)
            sum_index_by_synapse[synapse_slice] = sum_indices
            sum_count += factor_count
            if node < graph.first_output_index:
                groups[activation, factor_count][node] = sum_indices
        synapse_indices = np.flatnonzero(depths[graph.target] == depth)
        yield GraphLevel(
            depth=depth,
            sum_count=sum_count,
            synapse_indices=synapse_indices,
            source_columns=column_by_node[graph.source[synapse_indices]],
            target_sum_indices=sum_index_by_synapse[synapse_indices],
            activation_groups=[
                (activation, np.transpose(list(group.values())))
                for (activation, _), group in groups.items()
            ],
        )
        for group in groups.values():
            column_by_node[list(group)] = column_count + np.arange(len(group))
            column_count += len(group)
