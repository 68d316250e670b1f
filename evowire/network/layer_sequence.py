"""A sequence of layer specifications, with its size, its weight shapes and its Keras model."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from evowire.network.backend import load_keras, trace_function, use_float32_policy
from evowire.network.base import NamedArrays
from evowire.network.layer_specs import AuxiliaryInputs, Axis, LayerSpec, TensorShape, WeightSpec

_MAX_BATCH_ACTIVATIONS = 2**22  # the limit for one prediction batch, summed over all layers


@dataclass(frozen=True)
class InputOutputSpec:
    """The input and output dimensions of a network.

    One scaled row has shape (*position_shape, input_count). The padding mask and the adjacency
    matrix, if present, extend the last axis.
    """

    position_shape: tuple[int, ...]
    input_count: int
    output_count: int
    has_padding_mask: bool = False  # whether a mask channel, 0 for padding, follows the inputs
    has_adjacency: bool = False  # whether a row of the adjacency matrix follows the mask


@dataclass(frozen=True)
class LayerSequence:
    io_spec: InputOutputSpec
    layers: tuple[LayerSpec, ...]
    is_variable_length: bool = False  # whether it masks padding, and so accepts any length

    def __iter__(self) -> Iterator[tuple[LayerSpec, TensorShape]]:
        """Yield each layer with its input shape."""
        shape = TensorShape(self.io_spec.position_shape, (Axis("input", self.io_spec.input_count),))
        for layer in self.layers:
            yield layer, shape
            shape = layer.compute_output_shape(shape)

    @cached_property
    def weight_specs(self) -> dict[str, WeightSpec]:
        """The specifications of all weights, keyed by "<layer name>.<weight name>"."""
        specs = {}
        for layer, input_shape in self:
            for spec in layer.build_weight_specs(input_shape):
                specs[f"{layer.name}.{spec.name}"] = spec
        return specs

    @property
    def synapses(self) -> int:
        return _count_trainable_parameters(self.weight_specs.values())

    @property
    def macs(self) -> int:
        return sum(layer.count_macs(input_shape) for layer, input_shape in self)

    @property
    def output_width(self) -> int:
        *_, (last_layer, input_shape) = self
        return last_layer.compute_output_shape(input_shape).feature_count

    @property
    def activation_count(self) -> int:
        return sum(layer.count_activations(input_shape) for layer, input_shape in self)

    @property
    def cost_per_row(self) -> int:
        """The estimated cost of one row: `macs`, plus 16 per activation for memory access."""
        return self.macs + 16 * self.activation_count

    def list_layers(self) -> list[tuple[str, str, int]]:
        """Return each layer's description, formatted output shape and synapse count."""
        layer_rows = []
        for layer, input_shape in self:
            output_shape = layer.compute_output_shape(input_shape)
            dimensions = (*output_shape.position_shape, output_shape.feature_count)
            synapse_count = _count_trainable_parameters(layer.build_weight_specs(input_shape))
            layer_rows.append((str(layer), "×".join(map(str, dimensions)), synapse_count))
        return layer_rows

    def get_input_shape(self, channel_count: int) -> tuple[int | None, ...]:
        """Return the Keras input shape for `channel_count` values per position.

        An adjacency matrix makes the last axis variable, because it adds one value per node.
        """
        position_shape = (None,) if self.is_variable_length else self.io_spec.position_shape
        return (*position_shape, None if self.io_spec.has_adjacency else channel_count)

    def to_keras(self, weights: NamedArrays | None = None) -> Any:
        with use_float32_policy(load_keras()):
            return self._build_keras_model(weights)

    def _build_keras_model(self, weights: NamedArrays | None) -> Any:
        keras = load_keras()
        io_spec = self.io_spec
        input_count = io_spec.input_count
        channel_count = input_count + 1 if io_spec.has_padding_mask else input_count
        inputs = keras.Input(self.get_input_shape(channel_count))
        x = inputs
        if io_spec.has_padding_mask:
            x = keras.ops.take(inputs, list(range(input_count)), axis=-1)
        auxiliary_inputs = AuxiliaryInputs()
        if self.is_variable_length:
            adjacency = inputs[:, :, input_count + 1 :] if io_spec.has_adjacency else None
            padding_mask = keras.ops.take(inputs, [input_count], axis=-1)
            auxiliary_inputs = AuxiliaryInputs(padding_mask, adjacency)
        for layer in self.layers:
            x = layer.apply_layer(x, auxiliary_inputs)
        model = keras.Model(inputs, x)
        if weights:
            for name, variable in self.get_keras_variables(model).items():
                variable.assign(weights[name].reshape(variable.shape))
        return model

    def get_keras_variables(self, model: Any) -> dict[str, Any]:
        """Return the variables of a `model` from `to_keras`, keyed like `weight_specs`."""
        variables = {}
        for layer, input_shape in self:
            specs = layer.build_weight_specs(input_shape)
            if not specs:
                continue
            for spec, variable in zip(specs, model.get_layer(layer.name).weights, strict=True):
                variables[f"{layer.name}.{spec.name}"] = variable
        return variables

    def predict(self, weights: NamedArrays, x: np.ndarray) -> np.ndarray:
        """Return the float64 outputs for `x` with the named `weights`, shape (rows, outputs)."""
        row_count = len(x)
        if not row_count:
            return np.zeros((0, self.output_width))
        # Each new input shape triggers retracing, so only two batch sizes are used, and the last
        # batch is padded by wrapping around to the first rows.
        max_batch_size = 64 if row_count < 2048 else 1024
        batch_size = int(
            np.clip(_MAX_BATCH_ACTIVATIONS // self.activation_count, 1, max_batch_size)
        )
        predict_batch = get_stateless_model(self).build_forward_function(weights)
        batch_outputs = []
        for start in range(0, row_count, batch_size):
            batch = x[np.arange(start, start + batch_size) % row_count]
            batch_outputs.append(predict_batch(batch.astype(np.float32, copy=False)))
        return np.concatenate(batch_outputs, dtype=np.float64)[:row_count]


def _count_trainable_parameters(specs: Iterable[WeightSpec]) -> int:
    return sum(math.prod(spec.shape) for spec in specs if spec.trainable)


class StatelessModel:
    """A layer sequence's Keras model, built and traced once, that takes weights as arguments."""

    def __init__(self, sequence: LayerSequence) -> None:
        self.model = model = sequence.to_keras()
        variables = sequence.get_keras_variables(model)
        name_by_id = {id(variable): name for name, variable in variables.items()}
        self.trainable_shapes = {
            name_by_id[id(variable)]: variable.shape for variable in model.trainable_variables
        }
        # A variable whose name is None is the seed state of a dropout layer.
        self.non_trainable_variables = [
            (name_by_id.get(id(variable)), variable) for variable in model.non_trainable_variables
        ]
        self._compute_outputs = trace_function(
            lambda *arguments: model.stateless_call(*arguments, training=False)[0]
        )

    def build_non_trainable_state(self, weights: NamedArrays, seed: int = 0) -> list[np.ndarray]:
        """Return one array per non-trainable variable, in the model's order.

        A dropout layer's seed state is [`seed`, variable index]. The others come from `weights`.
        """
        state = []
        for index, (name, variable) in enumerate(self.non_trainable_variables):
            if name:
                state.append(weights[name].reshape(variable.shape))
            else:
                state.append(np.array([seed, index], variable.dtype))
        return state

    def build_forward_function(self, weights: NamedArrays) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function that maps an input batch to outputs, in inference mode."""
        trainable_weights = [
            weights[name].reshape(shape) for name, shape in self.trainable_shapes.items()
        ]
        state = self.build_non_trainable_state(weights)
        return lambda x: np.asarray(self._compute_outputs(trainable_weights, state, x))


get_stateless_model = lru_cache(maxsize=4)(StatelessModel)
