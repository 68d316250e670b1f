"""A stack of dense layers."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar, Self

import numpy as np

from evowire.errors import InputError
from evowire.network.backend import use_float32_policy
from evowire.network.base import Genes, NamedArrays
from evowire.network.graph import MAX_SYNAPSES, FeedforwardNetwork, Graph
from evowire.network.keras_layer_ops import KerasLayerOps
from evowire.network.neurons import (
    ACTIVATION_CODES,
    NEURON_TYPES,
    apply_activation,
    apply_activation_layers,
    is_keras_builtin,
)
from evowire.stored_fields import read_fields

_BLOCK_ROW_COUNT = 8192  # This keeps the working set of `predict` small.


@dataclass(frozen=True)
class Layer:
    """The genes of a hidden layer. Its width is the column count of its weight matrix."""

    activation: str = "relu"
    initializer: str = "glorot_uniform"
    l1: float = 0.0
    l2: float = 0.0
    dropout: float = 0.0


@dataclass(frozen=True, eq=False)
class Stack(FeedforwardNetwork):
    """A multilayer perceptron: dense hidden layers followed by a linear output layer."""

    kind: ClassVar[str] = "layers"

    layers: tuple[Layer, ...]
    # Each matrix is float32 with shape (fan-in + 1, width). Its last row holds the biases.
    matrices: tuple[np.ndarray, ...]
    learning_rate: float = 0.01

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.matrices[0]) - 1, self.matrices[-1].shape[1]

    @property
    def widths(self) -> list[int]:
        return [matrix.shape[1] for matrix in self.matrices[:-1]]

    @property
    def synapses(self) -> int:
        return sum(matrix.size for matrix in self.matrices)

    @property
    def macs(self) -> int:
        return sum(matrix[:-1].size for matrix in self.matrices)

    @property
    def used_inputs(self) -> np.ndarray:
        return np.arange(self.shape[0])

    def predict(self, x: np.ndarray, dtype: Any = np.float64) -> np.ndarray:
        output_blocks = [
            self.compute_layer_outputs(x[start : start + _BLOCK_ROW_COUNT], dtype)[-1]
            for start in range(0, max(len(x), 1), _BLOCK_ROW_COUNT)
        ]
        return np.concatenate(output_blocks)

    def compute_layer_outputs(self, x: np.ndarray, dtype: Any = np.float64) -> list[np.ndarray]:
        """Return `x` followed by the output of each layer, each of shape (rows, width)."""
        layer_outputs = [np.asarray(x, dtype)]
        activations = [layer.activation for layer in self.layers] + ["linear"]
        with np.errstate(over="ignore", invalid="ignore"):
            for activation, matrix in zip(activations, self.matrices, strict=True):
                preactivations = layer_outputs[-1] @ matrix[:-1] + matrix[-1]
                layer_outputs.append(apply_activation(activation, preactivations))
        return layer_outputs

    def is_overflow_safe(self, low: np.ndarray, high: np.ndarray) -> bool:
        # Keras-only activations grow no faster than the linear activation that replaces them.
        return self.to_display_graph().is_overflow_safe(low, high)

    def compute_linear_slopes(self) -> dict[int, np.ndarray]:
        if any(layer.activation != "linear" for layer in self.layers):
            return {}
        return self.to_graph().compute_linear_slopes()

    def to_display_graph(self) -> Graph:
        layers = [
            layer if layer.activation in ACTIVATION_CODES else Layer("linear")
            for layer in self.layers
        ]
        return replace(self, layers=tuple(layers)).to_graph()

    @property
    def hidden_activations(self) -> list[str]:
        activations = []
        for layer, width in zip(self.layers, self.widths, strict=True):
            activations += [layer.activation] * width
        return activations

    def to_graph(self) -> Graph:
        return self._graph

    @cached_property
    def _graph(self) -> Graph:
        activations = [layer.activation for layer in self.layers] + ["linear"]
        keras_only_names = sorted(set(activations) - set(ACTIVATION_CODES))
        if keras_only_names:
            raise InputError(
                f"The activation {keras_only_names[0]!r} exists only in Keras. "
                f"This operation supports only these activations: {', '.join(ACTIVATION_CODES)}."
            )
        input_count, output_count = self.shape
        bias_node = input_count
        layer_offsets = np.cumsum([input_count + 1, *self.widths, output_count])
        layer_widths = np.diff(layer_offsets)
        layer_sources = [np.arange(input_count + 1)]
        for start, stop in pairwise(layer_offsets[:-1]):
            layer_sources.append(np.r_[bias_node, start:stop])
        codes = [ACTIVATION_CODES[activation] for activation in activations]
        tiled_sources = [
            np.tile(sources, width)
            for sources, width in zip(layer_sources, layer_widths, strict=True)
        ]
        fan_in = np.repeat([len(sources) for sources in layer_sources], layer_widths)
        return Graph(
            input_count,
            output_count,
            np.repeat(codes, layer_widths).astype(np.uint8),
            np.concatenate(tiled_sources, dtype=np.int32),
            np.repeat(np.arange(layer_offsets[0], layer_offsets[-1], dtype=np.int32), fan_in),
            self.flatten_matrices(self.matrices),
        )

    @staticmethod
    def flatten_matrices(matrices: tuple[np.ndarray, ...] | list[np.ndarray]) -> np.ndarray:
        """Return the entries of `matrices` in the graph's synapse order, shape (synapses,).

        The bias node precedes all neurons, so the bias row comes first in every layer but the
        first.
        """
        ordered_matrices = [matrices[0]]
        ordered_matrices += [np.vstack([matrix[-1:], matrix[:-1]]) for matrix in matrices[1:]]
        return np.concatenate([matrix.T.ravel() for matrix in ordered_matrices], dtype=np.float32)

    def replace_weights(self, weights: np.ndarray) -> Self:
        """Return a copy with `weights`, shape (synapses,), by inverting `flatten_matrices`."""
        segments = np.split(weights, np.cumsum([matrix.size for matrix in self.matrices[:-1]]))
        first_matrix, *bias_first_matrices = (
            segment.reshape(matrix.shape[::-1]).T
            for segment, matrix in zip(segments, self.matrices, strict=True)
        )
        bias_last_matrices = [np.vstack([matrix[1:], matrix[:1]]) for matrix in bias_first_matrices]
        return replace(self, matrices=(first_matrix.copy(), *bias_last_matrices))

    def get_regularization(self) -> tuple[np.ndarray, np.ndarray]:
        graph = self.to_graph()
        genes = [(layer.l1, layer.l2, layer.dropout) for layer in self.layers] + [(0.0, 0.0, 0.0)]
        layer_widths = [*self.widths, graph.outputs]
        neuron_genes = np.repeat(np.array(genes, np.float32), layer_widths, axis=0).T
        neuron_penalties, dropout_rates = neuron_genes[:2], neuron_genes[2]
        penalties = neuron_penalties[:, graph.target - graph.first_neuron_index] * ~graph.bias_mask
        if not dropout_rates.any():
            return penalties, np.zeros(0, np.float32)
        return penalties, dropout_rates.copy()

    def to_keras(self, portable_ops: KerasLayerOps | None = None) -> Any:
        ops = portable_ops or KerasLayerOps()
        with use_float32_policy(ops.keras):
            return self._build_keras_model(ops)

    def _build_keras_model(self, ops: KerasLayerOps) -> Any:
        keras = ops.keras
        keras_layers = [keras.Input((self.shape[0],))]
        for layer, width in zip(self.layers, self.widths, strict=True):
            regularizer = keras.regularizers.L1L2(l1=layer.l1, l2=layer.l2)
            keras_layers.append(
                keras.layers.Dense(
                    units=width,
                    activation=layer.activation if is_keras_builtin(layer.activation) else None,
                    kernel_initializer=layer.initializer,
                    kernel_regularizer=regularizer if layer.l1 or layer.l2 else None,
                )
            )
            if not is_keras_builtin(layer.activation):
                x = ops.wrap_tensor(keras.Input((width,)))
                keras_layers.append(
                    keras.Model(x.value, apply_activation_layers(layer.activation, x).value)
                )
            if layer.dropout:
                keras_layers.append(keras.layers.Dropout(rate=layer.dropout))
        keras_layers.append(keras.layers.Dense(units=self.shape[1]))
        model = keras.Sequential(keras_layers, name="network")
        weights = []
        for matrix in self.matrices:
            weights += [matrix[:-1], matrix[-1]]
        model.set_weights(weights)
        return model

    def copy_keras_weights(self, model: Any) -> Self:
        weights = model.get_weights()
        kernels, biases = weights[::2], weights[1::2]
        matrices = [np.vstack([kernel, bias]) for kernel, bias in zip(kernels, biases, strict=True)]
        return replace(self, matrices=tuple(matrices))

    def summary(self) -> str:
        shape = "-".join(str(width) for width in (self.shape[0], *self.widths, self.shape[1]))
        lines = [f"{self.synapses} synapses, dense {shape}, learning rate {self.learning_rate:.2g}"]
        for layer_number, (layer, width) in enumerate(
            zip(self.layers, self.widths, strict=True), 1
        ):
            regularization = {"L1": layer.l1, "L2": layer.l2, "dropout": layer.dropout}
            lines.append(
                f"layer {layer_number}: {width} {layer.activation}, {layer.initializer}"
                + "".join(
                    f", {name} {value:.2g}" for name, value in regularization.items() if value
                )
            )
        return "\n".join(lines)

    def to_state_dicts(self) -> tuple[Genes, NamedArrays]:
        layers = [_encode_layer(layer) for layer in self.layers]
        genes = {"layers": layers, "learning_rate": self.learning_rate}
        return genes, {f"matrix{i}": matrix for i, matrix in enumerate(self.matrices)}

    @classmethod
    def from_state_dicts(cls, genes: Genes, arrays: NamedArrays) -> Self:
        with read_fields(genes | arrays, "a stack of layers") as fields:
            layers = tuple(map(_decode_layer, fields.read_value("layers")))
            matrices = tuple(fields.read_value(f"matrix{i}") for i in range(len(layers) + 1))
            learning_rate = fields.read_value("learning_rate", float)
        # Keras would import arbitrary modules if it received a dictionary instead of a name.
        for layer in layers:
            for name in (layer.activation, layer.initializer):
                if not (isinstance(name, str) and name.isidentifier()):
                    raise ValueError(
                        f"activation and initializer names must be identifiers, got {name!r}"
                    )
                if name in NEURON_TYPES and NEURON_TYPES[name].is_product:
                    raise ValueError(f"a dense layer cannot have {name} neurons")
        for matrix in matrices:
            if not (matrix.ndim == 2 and matrix.dtype == np.float32 and matrix[1:].size):
                raise ValueError(
                    "a layer's weights must be a float32 matrix of at least 2 rows and 1 column, "
                    f"got dtype {matrix.dtype} and shape {matrix.shape}"
                )
        for matrix, next_matrix in pairwise(matrices):
            if matrix.shape[1] + 1 != len(next_matrix):
                raise ValueError(
                    f"consecutive layers have incompatible shapes {matrix.shape} "
                    f"and {next_matrix.shape}"
                )
        synapse_count = sum(matrix.size for matrix in matrices)
        if synapse_count > MAX_SYNAPSES:
            raise ValueError(
                f"a network must have at most {MAX_SYNAPSES:,} synapses, got {synapse_count:,}"
            )
        return cls(layers, matrices, learning_rate)


def _encode_layer(layer: Layer) -> Genes:
    return {
        "activation": layer.activation,
        "initializer": layer.initializer,
        "l1": layer.l1,
        "l2": layer.l2,
        "dropout": layer.dropout,
    }


def _decode_layer(stored_fields: Genes) -> Layer:
    with read_fields(stored_fields, "a layer") as fields:
        return Layer(
            activation=fields.read_value("activation", str),
            initializer=fields.read_value("initializer", str),
            l1=fields.read_value("l1", float),
            l2=fields.read_value("l2", float),
            dropout=fields.read_value("dropout", float),
        )
