"""The forward and backward pass over one tile of rows."""

from typing import NamedTuple

import numpy as np

from evowire.data.rows import TILE_SIZE
from evowire.losses import IDENTITY_LINK, LINKS, LOG_LINK, LOGIT_LINK, TILT_OFFSET_FACTOR
from evowire.network.neurons import ACTIVATION_CODES, IS_PRODUCT_BY_CODE
from evowire.training.compiled.jit import compile_inline_function, compile_kernel
from evowire.training.compiled.lanes import (
    PARTIAL_SUM_COUNT,
    accumulate_products,
    evaluate_activation,
    evaluate_pointwise_loss,
    exp,
    load,
    load_index,
    load_splat,
    log,
    pop_accumulated_sum,
    reduce_sum,
    splat,
    store,
    where_greater,
)

# The fields are the link's index in LINKS, its formula's index in LOSSES, the tilt and the scale.
LossCode = tuple[int, int, float, float]
IDENTITY_LINK_CODE = LINKS.index(IDENTITY_LINK)
LOGIT_LINK_CODE = LINKS.index(LOGIT_LINK)
LOG_LINK_CODE = LINKS.index(LOG_LINK)
_SOFTPLUS_CODE = ACTIVATION_CODES["softplus"]


class KernelGraph(NamedTuple):
    """A graph's index arrays and scratch buffers for the passes. It is not thread-safe.

    A node's rows start at offset node index × TILE_SIZE in `node_values` and `deltas`. Each factor
    of a product neuron has a separate offset in `deltas`, after those of the nodes.

    Attributes:
        incoming_starts: For each node, the index of its first incoming synapse.
        source_offsets: For each synapse, the offset of its source node.
        delta_offsets: For each synapse, the offset of its target node, or of its factor.
        outgoing_starts: For each node, its first index in the two other `outgoing_*` arrays.
        outgoing_synapse_indices: The synapse indices, sorted by source node.
        outgoing_delta_offsets: `delta_offsets` in the order of `outgoing_synapse_indices`.
        deltas: The activations' derivatives after the forward pass, and the loss's derivatives
            with respect to the pre-activations after the backward pass.
        partial_gradients: The gradient accumulators, in the order of `outgoing_synapse_indices`.
    """

    input_count: int
    first_neuron_index: int
    first_output_index: int
    node_count: int
    activation_codes: np.ndarray
    used_inputs: np.ndarray
    incoming_starts: np.ndarray
    source_offsets: np.ndarray
    delta_offsets: np.ndarray
    outgoing_starts: np.ndarray
    outgoing_synapse_indices: np.ndarray
    outgoing_delta_offsets: np.ndarray
    node_values: np.ndarray
    deltas: np.ndarray
    partial_gradients: np.ndarray


@compile_kernel
def build_kernel_arrays(
    input_count: int,
    bias_count: int,
    output_count: int,
    activation_codes: np.ndarray,
    source: np.ndarray,
    target: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """Return the fields of a `KernelGraph` from `used_inputs` on, in order."""
    node_count = input_count + bias_count + len(activation_codes)
    synapse_count = len(source)
    incoming_starts = np.zeros(node_count + 1, np.int32)
    outgoing_starts = np.zeros(node_count + 2, np.int32)
    source_offsets = np.zeros(synapse_count, np.int32)
    used_inputs = np.zeros(input_count, np.int32)
    delta_offsets = np.zeros(synapse_count, np.int32)
    delta_count = node_count
    for synapse in range(synapse_count):
        delta_offsets[synapse] = target[synapse] * TILE_SIZE
        if IS_PRODUCT_BY_CODE[activation_codes[target[synapse] - input_count - bias_count]]:
            delta_offsets[synapse] = delta_count * TILE_SIZE
            delta_count += 1
        incoming_starts[target[synapse] + 1] += 1
        outgoing_starts[source[synapse] + 2] += 1
        source_offsets[synapse] = source[synapse] * TILE_SIZE
    used_input_count = 0
    for node in range(node_count):
        if node < input_count and outgoing_starts[node + 2] > 0:
            used_inputs[used_input_count] = node
            used_input_count += 1
        incoming_starts[node + 1] += incoming_starts[node]
        outgoing_starts[node + 2] += outgoing_starts[node + 1]
    outgoing_synapse_indices = np.zeros(synapse_count, np.int32)
    outgoing_delta_offsets = np.zeros(synapse_count, np.int32)
    for synapse in range(synapse_count):
        outgoing_index = outgoing_starts[source[synapse] + 1]
        outgoing_starts[source[synapse] + 1] += 1
        outgoing_synapse_indices[outgoing_index] = synapse
        outgoing_delta_offsets[outgoing_index] = delta_offsets[synapse]
    node_values = np.zeros(node_count * TILE_SIZE, np.float32)
    deltas = np.zeros(delta_count * TILE_SIZE, np.float32)
    for node in range(input_count, input_count + bias_count):
        store(node_values, node * TILE_SIZE, splat(1.0))
    partial_gradients = np.zeros(synapse_count * PARTIAL_SUM_COUNT, np.float32)
    return (
        used_inputs[:used_input_count],
        incoming_starts,
        source_offsets,
        delta_offsets,
        outgoing_starts,
        outgoing_synapse_indices,
        outgoing_delta_offsets,
        node_values,
        deltas,
        partial_gradients,
    )


@compile_inline_function
def run_forward_pass(
    graph: KernelGraph,
    weights: np.ndarray,
    tiles: np.ndarray,
    tile_index: int,
    dropout_rates: np.ndarray,
    dropout_noise: np.ndarray,
) -> None:
    """Fill `graph.node_values` for one tile, and `graph.deltas` with the activations' derivatives.

    Dropout applies if `dropout_noise` is not empty.
    """
    values = graph.node_values
    source_offsets = graph.source_offsets
    tile_offset = tile_index * tiles.shape[1] * TILE_SIZE
    for i in range(len(graph.used_inputs)):
        offset = load_index(graph.used_inputs, i) * TILE_SIZE
        store(values, offset, load(tiles, tile_offset + offset))
    synapse = 0
    for node in range(graph.first_neuron_index, graph.node_count):
        stop = load_index(graph.incoming_starts, node + 1)
        neuron = np.uint64(node - graph.first_neuron_index)
        even_sum = odd_sum = splat(0.0)  # Two accumulators halve the dependency chain.
        if IS_PRODUCT_BY_CODE[graph.activation_codes[neuron]]:
            even_sum = splat(1.0)
            while synapse < stop:
                # Store the prefix product of the earlier factors for the backward pass.
                store(graph.deltas, load_index(graph.delta_offsets, synapse), even_sum)
                even_sum += (
                    even_sum
                    * load_splat(weights, synapse)
                    * load(values, load_index(source_offsets, synapse))
                )
                synapse += 1
        while synapse + 1 < stop:
            even_sum += load_splat(weights, synapse) * load(
                values, load_index(source_offsets, synapse)
            )
            odd_sum += load_splat(weights, synapse + 1) * load(
                values, load_index(source_offsets, synapse + 1)
            )
            synapse += 2
        if synapse < stop:
            even_sum += load_splat(weights, synapse) * load(
                values, load_index(source_offsets, synapse)
            )
            synapse += 1
        value, derivative = evaluate_activation(graph.activation_codes[neuron], even_sum + odd_sum)
        if len(dropout_noise) > 0:
            dropout_rate = dropout_rates[neuron]
            noise = load(dropout_noise, neuron * TILE_SIZE)
            dropout_mask = where_greater(
                splat(dropout_rate), noise, splat(0.0), splat(1.0 / (1.0 - dropout_rate))
            )
            value *= dropout_mask
            derivative *= dropout_mask
        store(values, node * TILE_SIZE, value)
        store(graph.deltas, node * TILE_SIZE, derivative)


@compile_inline_function
def compute_output_deltas(
    graph: KernelGraph, tiles: np.ndarray, tile_index: int, loss_code: LossCode
) -> tuple[float, float]:
    """Return the weighted loss sum and the row weight sum of tile `tile_index`.

    Also write the weighted loss's derivatives with respect to the outputs to `graph.deltas`. Call
    `run_forward_pass` on the same tile first.
    """
    values = graph.node_values
    deltas = graph.deltas
    link_code, formula_code, tilt, loss_scale = loss_code
    start = graph.first_output_index * TILE_SIZE
    stop = graph.node_count * TILE_SIZE
    # Adding this to an output's offset in `values` gives its target's offset in `tiles`.
    target_shift = (tile_index * tiles.shape[1] + graph.input_count) * TILE_SIZE - start
    row_weights = load(tiles, target_shift + stop)
    losses = splat(0.0)
    if link_code == IDENTITY_LINK_CODE:
        scale_per_output = splat(loss_scale * TILE_SIZE / (stop - start))
        inverse_scale = splat(1.0 / loss_scale)
        for offset in range(start, stop, TILE_SIZE):
            residual = (load(values, offset) - load(tiles, target_shift + offset)) * inverse_scale
            value, derivative = evaluate_pointwise_loss(formula_code, residual)
            value += splat(tilt) * (residual + splat(TILT_OFFSET_FACTOR * tilt))
            losses += scale_per_output * value * splat(loss_scale)
            store(deltas, offset, scale_per_output * row_weights * (derivative + splat(tilt)))
    elif link_code == LOG_LINK_CODE:
        factor = splat(2.0 * TILE_SIZE / (stop - start))
        for offset in range(start, stop, TILE_SIZE):
            log_rate = load(values, offset)
            y_true = load(tiles, target_shift + offset)
            residual = exp(log_rate) - y_true
            losses += factor * (y_true * (log(y_true + splat(1e-30)) - log_rate) + residual)
            store(deltas, offset, factor * row_weights * residual)
    elif link_code == LOGIT_LINK_CODE:
        logit = load(values, start)
        y_true = load(tiles, target_shift + start)
        softplus, probability = evaluate_activation(_SOFTPLUS_CODE, logit)
        losses = softplus - logit * y_true
        store(deltas, start, row_weights * (probability - y_true))
    else:
        max_logit = load(values, start)
        for offset in range(start + TILE_SIZE, stop, TILE_SIZE):
            logit = load(values, offset)
            max_logit = where_greater(logit, max_logit, logit, max_logit)
        exp_sum = splat(0.0)
        for offset in range(start, stop, TILE_SIZE):
            logit = load(values, offset) - max_logit
            store(deltas, offset, exp(logit))
            exp_sum += load(deltas, offset)
            losses -= logit * load(tiles, target_shift + offset)
        losses += log(exp_sum)
        for offset in range(start, stop, TILE_SIZE):
            residual = load(deltas, offset) / exp_sum - load(tiles, target_shift + offset)
            store(deltas, offset, row_weights * residual)
    return reduce_sum(losses * row_weights), reduce_sum(row_weights)


@compile_inline_function
def run_backward_pass(graph: KernelGraph, weights: np.ndarray) -> None:
    """Backpropagate the output deltas, and add the tile's gradient to `graph.partial_gradients`."""
    values = graph.node_values
    deltas = graph.deltas
    partial_gradients = graph.partial_gradients
    outgoing_index = len(weights)
    for node in range(graph.first_output_index - 1, graph.first_neuron_index - 1, -1):
        value = load(values, node * TILE_SIZE)
        node_delta = splat(0.0)
        outgoing_start = load_index(graph.outgoing_starts, node)
        while outgoing_index > outgoing_start:
            outgoing_index -= 1
            target_delta = load(deltas, load_index(graph.outgoing_delta_offsets, outgoing_index))
            synapse = load_index(graph.outgoing_synapse_indices, outgoing_index)
            node_delta += load_splat(weights, synapse) * target_delta
            accumulate_products(partial_gradients, outgoing_index, value, target_delta)
        node_delta *= load(deltas, node * TILE_SIZE)
        store(deltas, node * TILE_SIZE, node_delta)
        if IS_PRODUCT_BY_CODE[graph.activation_codes[np.uint64(node - graph.first_neuron_index)]]:
            factor_index = load_index(graph.incoming_starts, node + 1)
            incoming_start = load_index(graph.incoming_starts, node)
            while factor_index > incoming_start:
                # Multiply the stored prefix product by the suffix product and the node's delta.
                factor_index -= 1
                offset = load_index(graph.delta_offsets, factor_index)
                store(deltas, offset, node_delta * load(deltas, offset))
                source_value = load(values, load_index(graph.source_offsets, factor_index))
                node_delta += node_delta * load_splat(weights, factor_index) * source_value
    while outgoing_index > 0:  # The remaining synapses start at inputs and biases.
        synapse = load_index(graph.outgoing_synapse_indices, outgoing_index - 1)
        offset = load_index(graph.source_offsets, synapse)
        value = load(values, offset)
        outgoing_start = load_index(graph.outgoing_starts, offset // TILE_SIZE)
        while outgoing_index > outgoing_start:
            outgoing_index -= 1
            target_delta = load(deltas, load_index(graph.outgoing_delta_offsets, outgoing_index))
            accumulate_products(partial_gradients, outgoing_index, value, target_delta)


@compile_inline_function
def collect_gradient(graph: KernelGraph, gradient: np.ndarray) -> None:
    """Write the sums in `graph.partial_gradients` to `gradient`, and reset them to zero."""
    for i in range(len(gradient)):
        derivative = pop_accumulated_sum(graph.partial_gradients, i)
        gradient[np.uint64(load_index(graph.outgoing_synapse_indices, i))] = derivative


@compile_kernel
def compute_loss_and_gradient(
    graph: KernelGraph,
    weights: np.ndarray,
    tiles: np.ndarray,
    loss_code: LossCode,
    gradient: np.ndarray,
) -> float:
    """Return the mean loss over `tiles`. Write its gradient to `gradient` unless that is empty."""
    loss_sum = weight_sum = 0.0
    for tile_index in range(len(tiles)):
        run_forward_pass(graph, weights, tiles, tile_index, weights[:0], weights[:0])
        tile_loss, tile_weight = compute_output_deltas(graph, tiles, tile_index, loss_code)
        loss_sum += tile_loss
        weight_sum += tile_weight
        if len(gradient) > 0:
            run_backward_pass(graph, weights)
    collect_gradient(graph, gradient)
    for i in range(len(gradient)):
        gradient[i] /= weight_sum
    return loss_sum / weight_sum


@compile_kernel
def compute_node_values(
    graph: KernelGraph, weights: np.ndarray, tiles: np.ndarray, first_node: int
) -> np.ndarray:
    """Return the values of the nodes from `first_node` on, shape (nodes, rows).

    Inputs that no synapse reads are included.
    """
    result = np.zeros((graph.node_count - first_node, len(tiles) * TILE_SIZE), np.float32)
    for tile_index in range(len(tiles)):
        run_forward_pass(graph, weights, tiles, tile_index, weights[:0], weights[:0])
        for node in range(first_node, graph.node_count):
            if node < graph.input_count:
                value = load(tiles, (tile_index * tiles.shape[1] + node) * TILE_SIZE)
            else:
                value = load(graph.node_values, node * TILE_SIZE)
            store(result, ((node - first_node) * len(tiles) + tile_index) * TILE_SIZE, value)
    return result
