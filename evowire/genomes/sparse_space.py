"""The search space of `--genome synapses`: sparse graphs that mutate by synapse and by neuron."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from evowire.genomes.dense_space import build_linear_stack, initialize_weight_matrices
from evowire.genomes.mutations import MUTATION_WEIGHTS, crossover_graphs
from evowire.genomes.saliency import prune_graph_iteratively, prune_to_size
from evowire.genomes.threshold_rules import add_threshold_rules
from evowire.network.graph import Graph
from evowire.network.graph_editing import filter_synapses
from evowire.network.neurons import ACTIVATION_CODES, LINEAR_CODE
from evowire.network.stack import Layer, Stack
from evowire.training.trainer import Trainer


class _LayerTemplate(NamedTuple):
    width_fraction: float
    activations: tuple[str, ...]  # Each neuron's activation is sampled uniformly from these.


_CROSSOVER_PROBABILITY = 0.2
# With this probability, an offspring that grew is pruned back to the size of its parent.
_REPLACEMENT_PROBABILITY = 0.3
# Fractions of the initial population. The remaining individuals start as dense networks.
_RANDOM_GRAPH_FRACTION = 0.12
_BOOSTED_GRAPH_FRACTION = 0.1
_MAX_BOOSTING_ROUNDS = 8  # This many rounds of rules grow an initial graph to its target size.
_MIXED_ACTIVATIONS = ("sin", "sin", "square", "product", "product", "tanh")
# The hidden layers of the dense networks in the initial population.
_DENSE_TEMPLATES = [
    [_LayerTemplate(1.0, ("tanh",))],
    [_LayerTemplate(1.0, ("gelu",))],
    [_LayerTemplate(1.0, _MIXED_ACTIVATIONS)],
    [_LayerTemplate(0.75, ("tanh",)), _LayerTemplate(0.25, ("tanh",))],
    [_LayerTemplate(0.75, ("gelu",)), _LayerTemplate(0.25, ("gelu",))],
    [_LayerTemplate(0.75, _MIXED_ACTIVATIONS), _LayerTemplate(0.25, _MIXED_ACTIVATIONS)],
    # This is the typical structure of physical formulas: products of functions of products.
    [
        _LayerTemplate(0.6, ("product",)),
        _LayerTemplate(0.6, ("sin", "sin", "tanh", "exponential")),
        _LayerTemplate(0.2, ("product",)),
    ],
]
_TEMPLATE_PROBABILITIES = np.array([0.13, 0.13, 0.16, 0.13, 0.13, 0.17, 0.15])
# A product neuron's initial weights are scaled by this factor, so that it starts nearly linear.
_PRODUCT_WEIGHT_SCALE = 0.3
# Layer widths assume at most this many inputs, because pruning leaves each neuron only a few.
_MAX_COUNTED_INPUTS = 24
_MUTATIONS = list(MUTATION_WEIGHTS)
_MUTATION_CDF = np.cumsum(list(MUTATION_WEIGHTS.values())) / sum(MUTATION_WEIGHTS.values())


def initialize_graph_weights(graph: Graph, rng: np.random.Generator) -> Graph:
    """Return `graph` with normally distributed weights of variance 1 / fan-in."""
    fan_in = np.bincount(graph.target)[graph.target]
    return graph.replace_weights(rng.normal(size=graph.synapses) / np.sqrt(fan_in))


def generate_random_graph(
    shape: tuple[int, int],
    hidden_count: int,
    connection_probability: float,
    allowed_codes: np.ndarray,
    rng: np.random.Generator,
    bias_count: int = 1,
) -> Graph:
    """Return a graph that connects each node to each later neuron with `connection_probability`.

    `shape` is (inputs, outputs). The `hidden_count` hidden neurons get random activations from
    `allowed_codes`. A neuron that lacks a non-bias source, or a hidden neuron that lacks a target,
    gets a random one. Each neuron connects to at most one of the `bias_count` bias nodes.
    """
    input_count, output_count = shape
    first_neuron_index = input_count + bias_count
    first_output_index = first_neuron_index + hidden_count
    neuron_nodes = np.arange(first_neuron_index, first_output_index + output_count)
    neuron_count = len(neuron_nodes)
    # The adjacency matrix has one row per target neuron and one column per source node.
    adjacency = rng.random((neuron_count, first_output_index)) < connection_probability
    adjacency &= np.arange(first_output_index) < neuron_nodes[:, None]
    bias_columns = slice(input_count, first_neuron_index)
    adjacency[:, bias_columns] &= adjacency[:, bias_columns].cumsum(axis=1) == 1
    for neuron_index, source_mask in enumerate(adjacency):
        if not (source_mask[:input_count].any() or source_mask[first_neuron_index:].any()):
            source_node = rng.integers(input_count + min(neuron_index, hidden_count))
            if source_node >= input_count:
                source_node += bias_count
            adjacency[neuron_index, source_node] = True
    has_outgoing = adjacency[:, first_neuron_index:].any(axis=0)
    for neuron_index in np.flatnonzero(~has_outgoing).tolist():
        target_index = rng.integers(neuron_index + 1, neuron_count)
        adjacency[target_index, first_neuron_index + neuron_index] = True
    target_indices, source = (indices.astype(np.int32) for indices in np.nonzero(adjacency))
    target = target_indices + first_neuron_index
    hidden_codes = rng.choice(allowed_codes, hidden_count)
    activations = np.append(hidden_codes, [LINEAR_CODE] * output_count).astype(np.uint8)
    graph = Graph(*shape, activations, source, target, np.zeros(len(source)), bias_count)
    return initialize_graph_weights(graph, rng)


@dataclass(frozen=True)
class SparseSearchSpace:
    """The `SearchSpace` of sparse graphs with at most `max_synapses` synapses."""

    trainer_class: ClassVar[type[Trainer]] = Trainer

    shape: tuple[int, int]
    max_synapses: int
    activations: tuple[str, ...]
    connection_probability: float
    # The size limit for random and pruned initial networks. None means `max_synapses`.
    max_initial_synapses: int | None = None
    # The input indices of each linear model in the initial population.
    linear_input_indices: tuple[tuple[int, ...], ...] = ()
    # The size limit for the offspring of a parent within it. None means `max_synapses`.
    max_grown_synapses: int | None = None

    @property
    def _allowed_codes(self) -> np.ndarray:
        return np.array([ACTIVATION_CODES[name] for name in self.activations], np.uint8)

    def _sample_synapse_count(self, rng: np.random.Generator) -> int:
        """Return the initial size limit times u², for u uniform in [0, 1), and at least 1."""
        return max(1, round((self.max_initial_synapses or self.max_synapses) * rng.random() ** 2))

    def create_random_network(self, trainer: Trainer) -> Graph:
        rng = trainer.rng
        synapse_count = self._sample_synapse_count(rng)
        probability = self.connection_probability
        # Solve synapse_count = probability * hidden_count * (io_count + hidden_count / 2).
        io_count = sum(self.shape) + 1
        hidden_count = int(np.sqrt(io_count**2 + 2 * synapse_count / probability) - io_count)
        hidden_count = min(hidden_count, synapse_count // 2)
        graph = generate_random_graph(
            self.shape, hidden_count, probability, self._allowed_codes, rng
        )
        return filter_synapses(graph, rng.permutation(graph.synapses) < self.max_synapses)

    def create_initial_network(self, trainer: Trainer) -> Graph:
        """Return a trained graph of random size for the initial population.

        It starts as a random graph, as dense layers, or as a linear model with threshold rules. If
        the engine has `has_fast_fits`, the last two are trained at a larger size and then pruned.
        """
        rng = trainer.rng
        synapse_count = self._sample_synapse_count(rng)
        uniform_sample = rng.random()
        if uniform_sample < _RANDOM_GRAPH_FRACTION:
            return trainer.fit_from_scratch(self.create_random_network(trainer))
        if not trainer.engine.has_fast_fits:  # The budget allows only one fit per candidate.
            graph = self._create_dense_graph(synapse_count, rng)
            return trainer.fit_from_scratch(prune_to_size(graph, self.max_synapses, trainer))
        uses_boosting = uniform_sample < _RANDOM_GRAPH_FRACTION + _BOOSTED_GRAPH_FRACTION
        if uses_boosting and "step" in self.activations:
            graph = self._fit_boosted_graph(synapse_count, trainer)
        else:
            graph = self._create_dense_graph(synapse_count * rng.uniform(1.2, 2.0), rng)
            graph = trainer.fit_from_scratch(graph, l1=1e-4)
        return trainer.fit(prune_graph_iteratively(graph, synapse_count, trainer))

    def build_linear_networks(self) -> list[Graph]:
        full_graph = build_linear_stack(self.shape).to_graph()
        graphs = [
            filter_synapses(full_graph, full_graph.bias_mask | np.isin(full_graph.source, indices))
            for indices in self.linear_input_indices
        ]
        return [graph for graph in graphs if graph.synapses <= self.max_synapses]

    def _create_dense_graph(self, synapse_count: float, rng: np.random.Generator) -> Graph:
        """Return an untrained graph of dense layers from a random entry of `_DENSE_TEMPLATES`.

        The widths are proportional to `synapse_count`, which the result may exceed.
        """
        input_count, output_count = self.shape
        base_width = synapse_count / (min(input_count, _MAX_COUNTED_INPUTS) + output_count + 1)
        template = _DENSE_TEMPLATES[rng.choice(len(_DENSE_TEMPLATES), p=_TEMPLATE_PROBABILITIES)]
        if len(template) > 2:  # A deep template needs several neurons in each layer.
            base_width = max(base_width, 4)
        widths = []
        layer_codes = []
        for layer_index, layer in enumerate(template):
            min_width = 1 if layer_index == 0 else 2
            width = max(int(layer.width_fraction * base_width), min_width)
            template_codes = [
                ACTIVATION_CODES[name] for name in layer.activations if name in self.activations
            ]
            widths.append(width)
            layer_codes.append(rng.choice(template_codes or self._allowed_codes, width))
        layers = (Layer("linear"),) * len(widths)
        matrices = initialize_weight_matrices(self.shape, layers, widths, rng)
        activations = np.concatenate([*layer_codes, [LINEAR_CODE] * output_count]).astype(np.uint8)
        graph = replace(Stack(layers, matrices).to_graph(), activations=activations)
        weight_scales = np.where(graph.factor_mask, _PRODUCT_WEIGHT_SCALE, 1)
        weights = initialize_graph_weights(graph, rng).weights * weight_scales
        return filter_synapses(graph.replace_weights(weights))

    def _fit_boosted_graph(self, synapse_count: int, trainer: Trainer) -> Graph:
        """Return a pruned linear model, extended by boosting with threshold rules and retrained.

        Boosting stops at 1.3 * `synapse_count` synapses or after `_MAX_BOOSTING_ROUNDS` rounds.
        """
        graph = Stack((), initialize_weight_matrices(self.shape, (), [], trainer.rng)).to_graph()
        graph = trainer.fit_from_scratch(graph, stochastic_budget_multiplier=0.3)
        graph = prune_to_size(graph, synapse_count // 4, trainer)
        rule_count = 3 * (1 + synapse_count // 36)
        for _ in range(_MAX_BOOSTING_ROUNDS):
            if graph.synapses >= 1.3 * synapse_count:
                break
            graph = add_threshold_rules(graph, rule_count, self._allowed_codes, trainer)
            graph = trainer.update_expected_loss(trainer.fit(graph, 0.5))
        return graph

    def create_offspring(self, parent: Graph, mate: Graph, trainer: Trainer) -> Graph:
        rng = trainer.rng
        max_synapses = self.max_synapses
        if self.max_grown_synapses and parent.synapses <= self.max_grown_synapses:
            max_synapses = self.max_grown_synapses
        if rng.random() < _CROSSOVER_PROBABILITY and mate.synapses <= max_synapses:
            child = crossover_graphs(parent, mate, trainer)
        else:
            mutation = _MUTATIONS[np.searchsorted(_MUTATION_CDF, rng.random())]
            child = mutation(parent, self._allowed_codes, trainer)
        if trainer.engine.has_fast_fits:
            if rng.random() < _REPLACEMENT_PROBABILITY:
                max_synapses = parent.synapses
            if child.synapses > max_synapses:
                # Train the new synapses before pruning, so that they can replace older ones.
                child = trainer.fit_on_sample(child)
        return prune_to_size(child, max_synapses, trainer)

    def enforce_limits(self, network: Any, trainer: Trainer) -> Graph:
        graph = network.to_graph()
        graph.validate_structure()
        return prune_graph_iteratively(filter_synapses(graph), self.max_synapses, trainer)

    def shrink_network(self, network: Any, trainer: Trainer) -> Graph:
        graph = self.enforce_limits(trainer.update_expected_loss(network), trainer)
        synapse_count = max(1, round(graph.synapses * trainer.rng.random() ** 1.5))
        return trainer.fit(prune_graph_iteratively(graph, synapse_count, trainer))

    def reinitialize_weights(self, network: Graph, trainer: Trainer) -> Graph:
        return initialize_graph_weights(network, trainer.rng)
