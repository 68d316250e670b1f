"""A dense layout that many sparse graphs share. Each graph masks the matrices to its synapses.

Each stage has a matrix from the inputs, a constant 1 and all earlier stages to its neurons. The
outputs form the last stage. A network's matrices are concatenated into one flat weight vector.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from evowire.losses import Loss
from evowire.network.backend import load_keras
from evowire.network.graph import Graph
from evowire.network.neurons import (
    ACTIVATION_NAMES,
    IS_PRODUCT_BY_CODE,
    NEURON_TYPES,
    apply_keras_activation,
)
from evowire.training.keras.training_loop import build_keras_loss
from evowire.training.stacked.stages import assign_neurons_to_stages

# Each new shape takes seconds to compile, so only a few widths are allowed.
STAGE_WIDTHS = (2, 4, 16, 64, 256)
_MIN_FACTOR = 1e-10  # This replaces a factor of 0, which has no logarithm.
_LOAD_COST = 8  # Loading a value for a stage costs as much as this many multiply-adds.


def round_up_count(count: int) -> int:
    """Round `count` up to the next of 1, 2, 4, 6, 8, 12, 16, 24, 32, ..."""
    power_of_two = 1 << max(count - 1, 0).bit_length()
    midpoint = power_of_two * 3 // 4
    return midpoint if 4 < count <= midpoint else power_of_two


def compute_neuron_indices(graph: Graph, stage_width: int) -> np.ndarray:
    return np.asarray(
        assign_neurons_to_stages(
            graph.source, graph.target, graph.first_neuron_index, graph.hidden_count, stage_width
        )
    )


def count_required_stages(graph: Graph, stage_width: int) -> int:
    max_neuron_index = int(compute_neuron_indices(graph, stage_width).max(initial=0))
    return round_up_count(max_neuron_index // stage_width + 1)


def select_stage_width(graphs: Sequence[Graph]) -> int:
    def estimate_cost(stage_width: int) -> float:
        stage_counts = np.array([count_required_stages(graph, stage_width) for graph in graphs])
        load_count = (stage_counts * (graphs[0].inputs + stage_counts * stage_width / 2)).sum()
        return float(load_count * (stage_width + _LOAD_COST))

    return min(STAGE_WIDTHS, key=estimate_cost)


@dataclass(frozen=True)
class StageLayout:
    """The stage sizes, activations and loss that all networks in one XLA program share."""

    input_count: int
    output_count: int
    stage_count: int
    stage_width: int
    activations: tuple[str, ...]
    loss: Loss
    has_dropout: bool

    @property
    def has_products(self) -> bool:
        return any(IS_PRODUCT_BY_CODE[ACTIVATION_NAMES.index(name)] for name in self.activations)

    @cached_property
    def matrix_shapes(self) -> np.ndarray:
        """The neuron count and source count of each matrix, shape (stage_count + 1, 2)."""
        source_counts = self.input_count + 1 + self.stage_width * np.arange(self.stage_count + 1)
        return np.c_[[self.stage_width] * self.stage_count + [self.output_count], source_counts]

    @cached_property
    def matrix_offsets(self) -> np.ndarray:
        """The offset of each matrix in the flat weight vector, followed by the vector's length."""
        return np.r_[0, self.matrix_shapes.prod(axis=1).cumsum()]

    def estimate_memory_bytes(self, batch_size: int) -> int:
        """Estimate the bytes of one network's weights, Adam state and activations for one batch."""
        values_per_source = 1 + self.stage_width if self.has_products else 1
        values_per_row = values_per_source * self.matrix_shapes[:, 1].sum()
        return 4 * int(10 * self.matrix_offsets[-1] + 3 * batch_size * values_per_row)

    def locate_graph(self, graph: Graph) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the synapses and of the hidden neurons of `graph` in this layout.

        A synapse's index refers to the flat weight vector. A neuron's index is its stage ×
        `stage_width` + its index within the stage.
        """
        neuron_indices = compute_neuron_indices(graph, self.stage_width)
        output_indices = self.stage_count * self.stage_width + np.arange(self.output_count)
        bias_columns = np.full(graph.biases, self.input_count)
        node_columns = np.concatenate(
            [np.arange(self.input_count), bias_columns, self.input_count + 1 + neuron_indices]
        )
        neuron_rows = np.concatenate([neuron_indices, output_indices])
        synapse_rows = neuron_rows[graph.target - graph.first_neuron_index]
        stages = np.minimum(synapse_rows // self.stage_width, self.stage_count)
        row_offsets = (synapse_rows - stages * self.stage_width) * self.matrix_shapes[stages, 1]
        weight_indices = self.matrix_offsets[stages] + row_offsets + node_columns[graph.source]
        return weight_indices, neuron_indices

    def compute_losses(
        self,
        weights: Any,
        mask: Any,
        batch: Any,
        activation_codes: Any,
        dropout_mask: Any,
        loss_scales: Any,
    ) -> Any:
        """Return each network's mean loss on its batch, shape (networks,).

        `weights` and its 0/1 synapse `mask` have shape (networks, flat weights). The other shapes
        are (networks, inputs + outputs + 1, rows) for `batch`, (networks, neurons, 1) for
        `activation_codes`, (networks, neurons, rows) for `dropout_mask`, which is None without
        dropout, and (networks, 1, 1) for `loss_scales`.
        """
        ops = load_keras().ops
        x, y, row_weights = ops.split(
            batch, [self.input_count, self.input_count + self.output_count], axis=1
        )
        node_values = ops.concatenate([x, ops.ones_like(row_weights)], axis=1)
        flat_matrices = ops.split(weights, self.matrix_offsets[1:-1].tolist(), axis=1)
        *hidden_matrices, output_matrix = (
            ops.reshape(flat_matrix, (-1, *shape))
            for flat_matrix, shape in zip(flat_matrices, self.matrix_shapes.tolist(), strict=True)
        )
        for stage, matrix in enumerate(hidden_matrices):
            neuron_slice = slice(stage * self.stage_width, (stage + 1) * self.stage_width)
            preactivations = ops.matmul(matrix, node_values)
            if self.has_products:
                is_product = ops.take(
                    IS_PRODUCT_BY_CODE.astype(np.float32), activation_codes[:, neuron_slice]
                )
                products = self._compute_products(matrix * is_product, node_values)
                preactivations = ops.where(is_product > 0, products, preactivations)
            values = self._apply_activations(preactivations, activation_codes[:, neuron_slice])
            if self.has_dropout:
                values = values * dropout_mask[:, neuron_slice]
            node_values = ops.concatenate([node_values, values], 1)
        outputs = ops.swapaxes(ops.matmul(output_matrix, node_values), 1, 2)
        loss_function = build_keras_loss(self.loss, loss_scales)
        return loss_function(ops.swapaxes(y, 1, 2), outputs, row_weights[:, 0])

    def _compute_products(self, factor_weights: Any, node_values: Any) -> Any:
        """Return each neuron's product of (1 + weight × source value) over all sources.

        `factor_weights` has shape (networks, neurons, sources), and is 0 where there is no factor.
        """
        ops = load_keras().ops
        factors = 1 + factor_weights[..., None] * node_values[:, None]
        # A sum of logarithms is faster to compile and to differentiate than `ops.prod`.
        factors += _MIN_FACTOR * ops.cast(ops.equal(factors, 0), "float32")
        negative_counts = ops.sum(ops.cast(factors < 0, "float32"), axis=2)
        magnitudes = ops.exp(ops.sum(ops.log(ops.abs(factors)), axis=2))
        return (1 - 2 * ops.mod(negative_counts, 2)) * magnitudes

    def _apply_activations(self, preactivations: Any, activation_codes: Any) -> Any:
        ops = load_keras().ops
        if len(self.activations) == 1:
            return apply_keras_activation(self.activations[0], preactivations)
        values = preactivations
        for name in self.activations:
            neuron_mask = ops.equal(activation_codes, ACTIVATION_NAMES.index(name))
            arguments = preactivations
            if not NEURON_TYPES[name].is_linearly_bounded:
                # An overflow in the unselected branch of `where` would make the gradient NaN.
                arguments = ops.where(neuron_mask, preactivations, 0.0)
            values = ops.where(neuron_mask, apply_keras_activation(name, arguments), values)
        return values
