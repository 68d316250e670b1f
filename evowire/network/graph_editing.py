"""Adding and removing synapses and neurons, preserving a graph's node and synapse order."""

from collections.abc import Sequence

import numpy as np

from evowire.network.graph import Graph
from evowire.network.neurons import ACTIVATION_NAMES, compute_neuron_output

NumberSequence = np.ndarray | Sequence[float]


def assemble_graph(
    template_graph: Graph,
    activations: np.ndarray,
    source: np.ndarray,
    target: np.ndarray,
    weights: NumberSequence,
) -> tuple[Graph, np.ndarray]:
    """Build a graph from unsorted synapses, with the inputs and outputs of `template_graph`.

    Return the graph and, for each of its synapses, its index in `source`, `target` and `weights`.
    """
    sort_order = np.lexsort((source, target))
    graph = Graph(
        template_graph.inputs,
        template_graph.outputs,
        activations,
        source[sort_order].astype(np.int32),
        target[sort_order].astype(np.int32),
        np.asarray(weights, np.float32)[sort_order],
        template_graph.biases,
    )
    return graph, sort_order


def extend_graph(
    graph: Graph,
    source: NumberSequence,
    target: NumberSequence,
    weights: NumberSequence,
    activations: NumberSequence = (),
    insert_before: NumberSequence = (),
) -> tuple[Graph, np.ndarray]:
    """Return `graph` with added synapses and neurons, and each synapse's original index.

    `activations` holds one activation code per new neuron. `source` and `target` refer to new
    neuron j as node `graph.node_count + j`. It is inserted directly before node `insert_before[j]`.
    The original indices count the synapses of `graph` first, and then the added ones.
    """
    sources = np.concatenate([graph.source, source]).astype(np.int32)
    targets = np.concatenate([graph.target, target]).astype(np.int32)
    codes = graph.activations
    if len(activations):
        sort_keys = np.concatenate([np.arange(graph.node_count), np.asarray(insert_before) - 0.5])
        node_order = np.argsort(sort_keys, kind="stable")
        new_node_indices = np.argsort(node_order).astype(np.int32)
        sources, targets = new_node_indices[sources], new_node_indices[targets]
        codes = np.concatenate([codes, activations]).astype(np.uint8)
        codes = codes[node_order[graph.first_neuron_index :] - graph.first_neuron_index]
    return assemble_graph(graph, codes, sources, targets, np.concatenate([graph.weights, weights]))


def filter_synapses(graph: Graph, keep_mask: np.ndarray | None = None) -> Graph:
    """Return `graph` reduced to the synapses in `keep_mask` (default: all) that reach an output.

    Hidden neurons without a path to an output are removed. A hidden neuron that depends on no input
    is constant, and is folded into its targets' biases. A product neuron's bias is folded into its
    outgoing weights. If no synapse remains, the first output gets one bias of weight 0.
    """
    selection = slice(None) if keep_mask is None else keep_mask
    source = graph.source[selection]
    target = graph.target[selection]
    weights = graph.weights[selection]

    product_bias_mask = (graph.bias_mask & graph.factor_mask)[selection]
    if product_bias_mask.any():
        node_scales = np.ones(graph.node_count, np.float32)
        np.multiply.at(node_scales, target[product_bias_mask], 1 + weights[product_bias_mask])
        weights = (weights * node_scales[source])[~product_bias_mask]
        source, target = source[~product_bias_mask], target[~product_bias_mask]

    edges = list(zip(source.tolist(), target.tolist(), strict=True))
    reaches_output = [False] * graph.first_output_index + [True] * graph.outputs
    for source_node, target_node in reversed(edges):
        if reaches_output[target_node]:
            reaches_output[source_node] = True
    depends_on_input = [True] * graph.inputs + [False] * (graph.node_count - graph.inputs)
    for source_node, target_node in edges:
        if depends_on_input[source_node]:
            depends_on_input[target_node] = True
    for node in range(graph.first_neuron_index, graph.first_output_index):
        if reaches_output[node] and not depends_on_input[node]:
            return filter_synapses(_fold_constant_neuron(graph, source, target, weights, node))

    node_mask = np.array(reaches_output)
    node_mask[: graph.first_neuron_index] = True
    new_node_indices = np.cumsum(node_mask, dtype=np.int32) - 1
    synapse_mask = node_mask[target]
    source, target, weights = source[synapse_mask], target[synapse_mask], weights[synapse_mask]
    if not len(weights):
        source = np.array([graph.inputs])
        target = np.array([graph.first_output_index])
        weights = np.zeros(1, np.float32)
    codes = graph.activations[node_mask[graph.first_neuron_index :]]
    source, target = new_node_indices[source], new_node_indices[target]
    return Graph(*graph.shape, codes, source, target, weights, graph.biases)


def _fold_constant_neuron(
    graph: Graph, source: np.ndarray, target: np.ndarray, weights: np.ndarray, node: int
) -> Graph:
    """Return a graph in which the constant `node`'s outgoing synapses are merged into biases.

    `source`, `target` and `weights` replace the synapses of `graph`. `node` must have no incoming
    synapse other than a bias.
    """
    activation = ACTIVATION_NAMES[graph.activations[node - graph.first_neuron_index]]
    incoming_weights = weights[target == node]
    bias_values = np.ones((len(incoming_weights), 1), np.float32)
    constant = compute_neuron_output(activation, incoming_weights, bias_values)[0]
    outgoing_mask = source == node
    merge_mask = outgoing_mask | ((source >= graph.inputs) & (source < graph.first_neuron_index))
    merge_mask &= np.isin(target, target[outgoing_mask])
    with np.errstate(over="ignore", invalid="ignore"):
        contributions = np.where(outgoing_mask, weights * constant, weights)
    biases = np.bincount(target[merge_mask], contributions[merge_mask])[target[outgoing_mask]]
    folded_graph, _ = assemble_graph(
        graph,
        graph.activations,
        np.concatenate([source[~merge_mask], np.full(len(biases), graph.inputs)]),
        np.concatenate([target[~merge_mask], target[outgoing_mask]]),
        np.concatenate([weights[~merge_mask], biases]),
    )
    return folded_graph
