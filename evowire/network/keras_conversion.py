"""Conversion of a sparse graph to built-in Keras layers that stay sparse under further `fit`.

Each graph level becomes one block of layers. It gathers one value per synapse, multiplies by the
trainable weights, sums per neuron with a frozen 0/1 matrix, and applies the activations.
"""

from typing import Any

import numpy as np

from evowire.network.keras_layer_ops import KerasLayerOps, Operand
from evowire.network.levels import GraphStructure, iter_graph_levels
from evowire.network.neurons import apply_activation_layers

# Up to this size, a 0/1 matrix gathers columns faster than `keras.ops.take`, whose gradient takes
# TensorFlow dozens of operations to trace and to run.
_MAX_GATHER_MATRIX_SIZE = 16_384


def build_graph_model(graph: GraphStructure, portable_ops: KerasLayerOps | None = None) -> Any:
    """Return a Keras model that is equivalent to `graph`.

    With `portable_ops`, the 0/1 matrices are non-trainable layers instead of constants. This is
    slower, but the model then consists of public Keras layers only.
    """
    ops = portable_ops or KerasLayerOps()
    keras = ops.keras

    def multiply_by_constant(x: Operand, matrix: np.ndarray) -> Operand:
        if portable_ops:
            return ops.matmul(x, matrix)
        return ops.wrap_tensor(keras.ops.matmul(x.value, matrix.astype(np.float32)))

    def gather_columns(x: Operand, column_indices: list[int]) -> Operand:
        column_count = x.value.shape[1]
        if portable_ops or column_count * len(column_indices) <= _MAX_GATHER_MATRIX_SIZE:
            return multiply_by_constant(x, np.equal.outer(range(column_count), column_indices))
        return ops.wrap_tensor(keras.ops.take(x.value, column_indices, axis=1))

    inputs = ops.wrap_tensor(keras.Input((graph.inputs,), name="scaled_inputs"))
    first_column = gather_columns(inputs, [0])
    bias = ops.apply_layer("Rescaling", first_column, scale=0.0, offset=1.0, name="bias")
    node_tensors = [inputs, bias]
    for level in iter_graph_levels(graph):
        node_values = ops.apply_layer("Concatenate", node_tensors)
        weight_layer = keras.layers.EinsumDense(
            equation="ab,b->ab",
            output_shape=len(level.synapse_indices),
            kernel_initializer="zeros",
            name=f"synapses_{level.depth}",
        )
        source_values = gather_columns(node_values, level.source_columns.tolist())
        weighted_values = ops.wrap_tensor(weight_layer(source_values.value))
        weight_layer.set_weights([graph.weights[level.synapse_indices]])
        sum_matrix = np.equal.outer(level.target_sum_indices, range(level.sum_count))
        sums = multiply_by_constant(weighted_values, sum_matrix)
        activations = level.compute_activations(sums, gather_columns, apply_activation_layers)
        node_tensors = [node_values, *activations]
    return keras.Model(inputs.value, sums.value, name="network")


def extract_graph_weights(graph: GraphStructure, model: Any) -> np.ndarray:
    """Return the weights of a `model` from `build_graph_model`, in the synapse order of `graph`."""
    weights = np.empty(graph.synapses, np.float32)
    for level in iter_graph_levels(graph):
        weights[level.synapse_indices] = model.get_layer(f"synapses_{level.depth}").get_weights()[0]
    return weights
