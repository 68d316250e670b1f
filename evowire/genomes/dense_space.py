"""The search space of `--genome layers`: stacks of dense layers with per-layer hyperparameters."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import ClassVar

import numpy as np

from evowire.errors import InputError
from evowire.genomes.keras_registry import initialize_weight_matrix
from evowire.network.base import Network
from evowire.network.stack import Layer, Stack
from evowire.training.trainer import StackTrainer, Trainer

_SAMPLE_ROW_COUNT = 256  # the number of training rows on which unit outputs are compared
_OUTPUT_INITIALIZER = "glorot_uniform"


@dataclass(frozen=True)
class DenseSearchSpace:
    """The `SearchSpace` of dense stacks with at most `max_synapses` synapses.

    `shape` is (inputs, outputs). The fields from `depth` to `dropout` are inclusive (min, max)
    ranges, and `depth` counts hidden layers.
    """

    trainer_class: ClassVar[type[Trainer]] = StackTrainer

    shape: tuple[int, int]
    max_synapses: int
    activations: tuple[str, ...]
    initializers: tuple[str, ...]
    depth: tuple[int, int]
    width: tuple[int, int]
    learning_rate: tuple[float, float]
    l1: tuple[float, float]
    l2: tuple[float, float]
    dropout: tuple[float, float]
    includes_linear_model: bool = False  # whether the initial population has the linear model

    def __post_init__(self) -> None:
        if self.min_synapses > self.max_synapses:
            raise InputError(
                f"The smallest dense network for this data has {self.min_synapses} synapses. "
                f"Raise --max-synapses from {self.max_synapses} to at least that, "
                "or use --genome synapses."
            )

    def _count_synapses(self, widths: list[int]) -> int:
        input_count, output_count = self.shape
        layer_shapes = pairwise([input_count, *widths, output_count])
        return sum((fan_in + 1) * width for fan_in, width in layer_shapes)

    def _count_min_synapses(self, depth: int) -> int:
        """Return the synapse count of `depth` hidden layers of the minimum width."""
        min_width, _ = self.width
        return self._count_synapses([min_width] * depth)

    @property
    def _allowed_depths(self) -> range:
        min_depth, max_depth = self.depth
        return range(min_depth, max_depth + 1)

    @property
    def min_synapses(self) -> int:
        return min(map(self._count_min_synapses, self._allowed_depths))

    def _reduce_widths(self, widths: list[int]) -> None:
        """Decrement the largest of `widths` in place, until the stack is within `max_synapses`."""
        while self._count_synapses(widths) > self.max_synapses:
            widths[int(np.argmax(widths))] -= 1

    def sample_network(self, rng: np.random.Generator) -> Stack:
        """Return an untrained stack with random genes, within `max_synapses`."""
        feasible_depths = [
            depth
            for depth in self._allowed_depths
            if self._count_min_synapses(depth) <= self.max_synapses
        ]
        widths = [self._sample_width(rng) for _ in range(rng.choice(feasible_depths))]
        self._reduce_widths(widths)
        layers = tuple(self._sample_layer(rng) for _ in widths)
        matrices = initialize_weight_matrices(self.shape, layers, widths, rng)
        return Stack(layers, matrices, _sample_log_uniform(self.learning_rate, rng))

    def _sample_width(self, rng: np.random.Generator) -> int:
        min_width, max_width = self.width
        return min(int(_sample_log_uniform((min_width, max_width + 1), rng)), max_width)

    def _sample_layer(self, rng: np.random.Generator) -> Layer:
        activation = str(rng.choice(self.activations))
        initializer = str(rng.choice(self.initializers))
        min_dropout, max_dropout = self.dropout
        dropout = rng.uniform(min_dropout, max_dropout) if rng.random() < 0.25 else min_dropout
        l1 = _sample_penalty(self.l1, rng)
        l2 = _sample_penalty(self.l2, rng)
        return Layer(activation, initializer, l1, l2, dropout)

    def create_random_network(self, trainer: Trainer) -> Stack:
        return self.sample_network(trainer.rng)

    def create_initial_network(self, trainer: Trainer) -> Stack:
        return trainer.fit_from_scratch(self.sample_network(trainer.rng))

    def build_linear_networks(self) -> list[Stack]:
        if (
            not self.includes_linear_model
            or 0 not in self._allowed_depths
            or self._count_synapses([]) > self.max_synapses
        ):
            return []
        # The linear model's offspring start near the optimum, so they need small steps.
        min_learning_rate, _ = self.learning_rate
        return [replace(build_linear_stack(self.shape), learning_rate=min_learning_rate)]

    def shrink_network(self, network: Network, trainer: Trainer) -> Stack:
        stack = self.enforce_limits(network, trainer)
        return trainer.fit(self.narrow_layer(stack, trainer) if stack.layers else stack)

    def reinitialize_weights(self, network: Stack, trainer: Trainer) -> Stack:
        matrices = initialize_weight_matrices(
            self.shape, network.layers, network.widths, trainer.rng
        )
        return replace(network, matrices=matrices)

    def create_offspring(self, parent: Stack, mate: Stack, trainer: Trainer) -> Stack:
        rng = trainer.rng
        if parent.layers and mate.layers and rng.random() < 0.15:
            return self.enforce_limits(self.crossover_stacks(parent, mate, trainer), trainer)
        min_depth, max_depth = self.depth
        # A mutation that is listed twice is twice as likely.
        mutations = [self.mutate_learning_rate]
        if parent.layers:
            mutations += [self.widen_layer, self.narrow_layer] * 2 + [self.resample_gene] * 2
        if len(parent.layers) < max_depth:
            mutations.append(self.insert_layer)
        if len(parent.layers) > min_depth:
            mutations.append(self.remove_layer)
        mutation = mutations[rng.integers(len(mutations))]
        return self.enforce_limits(mutation(parent, trainer), trainer)

    def enforce_limits(self, network: Network, trainer: Trainer) -> Stack:
        """Return `network` with units pruned to satisfy the maximum width and `max_synapses`.

        Return a random untrained stack if its depth is infeasible or a layer is below the minimum
        width. Raise InputError if `network` is not a `Stack`.
        """
        if not isinstance(network, Stack):
            raise InputError(
                "A sparse graph cannot be used with --genome layers. Use --genome synapses."
            )
        stack = Stack.from_state_dicts(*network.to_state_dicts())
        min_width, max_width = self.width
        widths = np.minimum(stack.widths, max_width).astype(int).tolist()
        if (
            len(widths) not in self._allowed_depths
            or any(width < min_width for width in widths)
            or self._count_min_synapses(len(widths)) > self.max_synapses
        ):
            return self.sample_network(trainer.rng)
        self._reduce_widths(widths)
        for layer_index, width in enumerate(widths):
            if width < stack.widths[layer_index]:
                stack = _prune_units(stack, layer_index, width, trainer)
        return stack

    def mutate_learning_rate(self, stack: Stack, trainer: Trainer) -> Stack:
        learning_rate = stack.learning_rate * trainer.rng.lognormal(0, 0.7)
        return replace(stack, learning_rate=float(np.clip(learning_rate, *self.learning_rate)))

    def resample_gene(self, stack: Stack, trainer: Trainer) -> Stack:
        """Return a copy of `stack` with one random gene of one random hidden layer resampled.

        The weights are unchanged, so a new initializer affects only weights initialized later.
        """
        rng = trainer.rng
        layers = list(stack.layers)
        layer_index = rng.integers(len(layers))
        gene = str(rng.choice(["activation", "activation", "initializer", "l1", "l2", "dropout"]))
        new_value = getattr(self._sample_layer(rng), gene)
        layers[layer_index] = replace(layers[layer_index], **{gene: new_value})
        return replace(stack, layers=tuple(layers))

    def widen_layer(self, stack: Stack, trainer: Trainer) -> Stack:
        rng = trainer.rng
        layer_index = int(rng.integers(len(stack.layers)))
        added_count = int(rng.integers(1, 2 + stack.widths[layer_index] // 3))
        fan_in = len(stack.matrices[layer_index]) - 1
        initializer = stack.layers[layer_index].initializer
        unit_weights = initialize_weight_matrix(initializer, fan_in, added_count, rng)
        return _append_units(stack, layer_index, unit_weights)

    def narrow_layer(self, stack: Stack, trainer: Trainer) -> Stack:
        layer_index = int(trainer.rng.integers(len(stack.layers)))
        width = stack.widths[layer_index]
        removed_count = int(trainer.rng.integers(1, 2 + width // 4))
        min_width, _ = self.width
        return _prune_units(stack, layer_index, max(width - removed_count, min_width), trainer)

    def insert_layer(self, stack: Stack, trainer: Trainer) -> Stack:
        rng = trainer.rng
        layer_index = int(rng.integers(len(stack.layers) + 1))
        layer = self._sample_layer(rng)
        fan_in = len(stack.matrices[layer_index]) - 1
        matrix = initialize_weight_matrix(layer.initializer, fan_in, self._sample_width(rng), rng)
        prefix_layers = (*stack.layers[:layer_index], layer)
        prefix_matrices = (*stack.matrices[:layer_index], matrix)
        return _splice_layers(prefix_layers, prefix_matrices, stack, layer_index, trainer)

    def remove_layer(self, stack: Stack, trainer: Trainer) -> Stack:
        layer_index = int(trainer.rng.integers(len(stack.layers)))
        prefix_layers = stack.layers[:layer_index]
        prefix_matrices = stack.matrices[:layer_index]
        return _splice_layers(prefix_layers, prefix_matrices, stack, layer_index + 1, trainer)

    def crossover_stacks(self, stack: Stack, mate: Stack, trainer: Trainer) -> Stack:
        """Join a random prefix of the layers of `stack` to a random suffix of those of `mate`."""
        rng = trainer.rng
        min_depth, max_depth = self.depth
        prefix_length = int(rng.integers(1, len(stack.layers) + 1))
        min_suffix_length = max(min_depth - prefix_length, 0)
        max_suffix_length = min(len(mate.layers), max_depth - prefix_length)
        suffix_length = int(rng.integers(min_suffix_length, max_suffix_length + 1))
        prefix_layers = stack.layers[:prefix_length]
        prefix_matrices = stack.matrices[:prefix_length]
        suffix_start = len(mate.layers) - suffix_length
        return _splice_layers(prefix_layers, prefix_matrices, mate, suffix_start, trainer)


def build_linear_stack(shape: tuple[int, int]) -> Stack:
    """Return a stack of `shape` without hidden layers, with all weights 0."""
    input_count, output_count = shape
    return Stack((), (np.zeros((input_count + 1, output_count), np.float32),))


def initialize_weight_matrices(
    shape: tuple[int, int], layers: tuple[Layer, ...], widths: list[int], rng: np.random.Generator
) -> tuple[np.ndarray, ...]:
    """Return random matrices for the hidden `layers` of `widths`, and for the output layer."""
    input_count, output_count = shape
    initializers = [layer.initializer for layer in layers] + [_OUTPUT_INITIALIZER]
    layer_shapes = pairwise([input_count, *widths, output_count])
    return tuple(
        initialize_weight_matrix(initializer, fan_in, width, rng)
        for initializer, (fan_in, width) in zip(initializers, layer_shapes, strict=True)
    )


def _sample_log_uniform(bounds: tuple[float, float], rng: np.random.Generator) -> float:
    return float(np.clip(np.exp(rng.uniform(*np.log(bounds))), *bounds))


def _sample_penalty(bounds: tuple[float, float], rng: np.random.Generator) -> float:
    """Return a log-uniform sample within `bounds`, which is (low, high).

    If low is 0, return 0 with probability 0.5, and otherwise sample within (high / 1000, high).
    """
    low, high = bounds
    if high == 0 or (low == 0 and rng.random() < 0.5):
        return 0.0
    return _sample_log_uniform((low or high / 1000, high), rng)


def _replace_matrices(
    stack: Stack, layer_index: int, incoming_weights: np.ndarray, outgoing_weights: np.ndarray
) -> Stack:
    matrices = list(stack.matrices)
    matrices[layer_index] = incoming_weights
    matrices[layer_index + 1] = outgoing_weights
    return replace(stack, matrices=tuple(matrices))


def _append_units(stack: Stack, layer_index: int, unit_weights: np.ndarray) -> Stack:
    """Return `stack` with one more unit in layer `layer_index` per column of `unit_weights`.

    `unit_weights` has shape (fan-in + 1, new units). The new units' outgoing weights are 0, so the
    outputs are unchanged.
    """
    unit_count = unit_weights.shape[1]
    incoming_weights = np.hstack([stack.matrices[layer_index], unit_weights])
    outgoing_weights = np.insert(stack.matrices[layer_index + 1], [-1] * unit_count, 0.0, axis=0)
    return _replace_matrices(stack, layer_index, incoming_weights, outgoing_weights)


def _prune_units(stack: Stack, layer_index: int, width: int, trainer: Trainer) -> Stack:
    """Return `stack` with only the `width` most salient units in hidden layer `layer_index`.

    A unit's saliency is its output's standard deviation times the norm of its outgoing weights.
    The next layer's weights are refitted to approximate its previous pre-activations.
    """
    x = trainer.real_rows.x[:_SAMPLE_ROW_COUNT]
    unit_outputs = stack.compute_layer_outputs(x)[layer_index + 1]
    outgoing_weights = stack.matrices[layer_index + 1]
    with np.errstate(over="ignore", invalid="ignore"):
        saliency = unit_outputs.std(axis=0) * np.linalg.norm(outgoing_weights[:-1], axis=1)
    unit_indices = np.sort(np.argsort(-saliency)[:width])
    incoming_weights = stack.matrices[layer_index][:, unit_indices]
    refitted_weights = _refit_matrix(unit_outputs[:, unit_indices], unit_outputs, outgoing_weights)
    return _replace_matrices(stack, layer_index, incoming_weights, refitted_weights)


def _splice_layers(
    prefix_layers: tuple[Layer, ...],
    prefix_matrices: tuple[np.ndarray, ...],
    suffix_stack: Stack,
    suffix_start: int,
    trainer: Trainer,
) -> Stack:
    """Return `prefix_layers` followed by the layers of `suffix_stack` from index `suffix_start`.

    The first matrix of the suffix is refitted to the outputs of the prefix.
    """
    x = trainer.real_rows.x[:_SAMPLE_ROW_COUNT]
    prefix_width = prefix_matrices[-1].shape[1] if prefix_matrices else x.shape[1]
    dummy_output_matrix = np.zeros((prefix_width + 1, 1), np.float32)
    prefix_stack = Stack(prefix_layers, (*prefix_matrices, dummy_output_matrix))
    refitted_matrix = _refit_matrix(
        prefix_stack.compute_layer_outputs(x)[-2],
        suffix_stack.compute_layer_outputs(x)[suffix_start],
        suffix_stack.matrices[suffix_start],
    )
    return Stack(
        (*prefix_layers, *suffix_stack.layers[suffix_start:]),
        (*prefix_matrices, refitted_matrix, *suffix_stack.matrices[suffix_start + 1 :]),
        suffix_stack.learning_rate,
    )


def _refit_matrix(new_inputs: np.ndarray, old_inputs: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Fit a matrix for `new_inputs` that reproduces the output of `matrix` for `old_inputs`.

    The fit is a ridge regression. Both inputs have shape (rows, units), and the last row of each
    matrix holds the biases.
    """
    new_inputs = np.nan_to_num(new_inputs).clip(-1e3, 1e3)
    old_inputs = np.nan_to_num(old_inputs).clip(-1e3, 1e3)
    preactivations = old_inputs @ matrix[:-1] + matrix[-1]
    input_means = new_inputs.mean(axis=0)
    x_centered = new_inputs - input_means
    ridge_penalty = 1e-3 * len(new_inputs) * np.eye(new_inputs.shape[1])
    gram_matrix = x_centered.T @ x_centered + ridge_penalty
    weights = np.linalg.solve(gram_matrix, x_centered.T @ preactivations)
    biases = preactivations.mean(axis=0) - input_means @ weights
    return np.vstack([weights, biases], dtype=np.float32)
