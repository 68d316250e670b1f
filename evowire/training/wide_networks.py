"""Wide networks with threshold neurons, of which the teacher has several and a student is one.

A threshold neuron reads one input, and bends where a forest splits that input. It gives a network
the sharp steps that trees have (compare Gorishniy, Rubachev and Babenko 2022). A category of many
levels enters through an embedding: a few neurons with one weight for each level.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from evowire.data.rows import Rows
from evowire.network.graph import Graph
from evowire.network.graph_editing import assemble_graph
from evowire.network.neurons import ACTIVATION_CODES, LINEAR_CODE
from evowire.training.compiled.engine import CompiledEngine
from evowire.training.engine import TrainingConfig
from evowire.training.input_profile import InputProfile

_MIN_THRESHOLD_WIDTH = 0.005  # In standard deviations of the input.
# The slope of a saturating threshold neuron's pre-activation is this factor divided by its width.
SATURATING_SLOPE_FACTORS = {"tanh": 1.0, "step": 1 / 8, "softsign": 1.0}
_UNBOUNDED_SLOPE_FACTOR = 0.6
_MAX_UNBOUNDED_SLOPE = 20.0  # The outputs of a steeper neuron would swamp the other inputs.
_MIN_EMBEDDED_LEVELS = 10
_EMBEDDING_SIZE = 3
_EMBEDDING_WEIGHT_SCALE = 0.3
_OUTPUT_WEIGHT_SCALE = 0.3
_MAX_ADDITIVE_OUTPUTS = 2  # With more outputs, direct synapses from threshold neurons are too many.


@dataclass(frozen=True)
class WideArchitecture:
    """Threshold neurons, then two dense layers, both of which connect to the outputs.

    Attributes:
        threshold_count: The approximate number of threshold neurons.
        threshold_activation: The activation of the threshold neurons and the embeddings.
        threshold_density: The fraction of them that each neuron of the first dense layer reads.
        l2: The L2 penalty times the number of real rows. Biases and threshold neurons have none.
        dropout: The dropout rate of the dense layers. Threshold neurons have half of it.
    """

    widths: tuple[int, int]
    activation: str
    threshold_count: int
    threshold_activation: str = "tanh"
    threshold_density: float = 1.0
    l2: float = 0.0
    dropout: float = 0.0


@dataclass(frozen=True, eq=False)
class WideNetwork(Graph):
    """A graph with an L2 penalty for each synapse and a dropout rate for each neuron."""

    l2_penalties: np.ndarray = field(kw_only=True)
    dropout_rates: np.ndarray = field(kw_only=True)  # Empty if there is no dropout.

    def get_regularization(self) -> tuple[np.ndarray, np.ndarray]:
        return np.stack([np.zeros_like(self.l2_penalties), self.l2_penalties]), self.dropout_rates

    def replace_weights(self, weights: np.ndarray) -> Self:
        return replace(self, weights=weights)

    def fit(self, rows: Rows, steps: int, batch_size: int, rng: np.random.Generator) -> Graph:
        """Return a plain graph with the weights after `steps` steps of Adam on `rows`."""
        config = TrainingConfig(
            steps, use_cosine_decay=True, batch_size=batch_size, seed=int(rng.integers(2**31))
        )
        weights = CompiledEngine().fit(self, rows, config).network.to_state_dicts()[1]["weights"]
        return Graph(*self.shape, self.activations, self.source, self.target, weights)


class _Threshold(NamedTuple):
    input_index: int
    location: float
    width: float


class _LayerBuilder:
    """Collects the neurons and synapses of a graph, one layer at a time."""

    def __init__(self, input_count: int, rng: np.random.Generator) -> None:
        self.bias_node = input_count
        self.rng = rng
        self.codes: list[int] = []
        self.synapses: list[np.ndarray] = []  # Each has the rows source, target and weight.

    def add_neurons(self, count: int, code: int) -> np.ndarray:
        """Append `count` neurons with the activation `code`, and return their node indices."""
        first_node = self.bias_node + 1 + len(self.codes)
        self.codes += [code] * count
        return first_node + np.arange(count)

    def add_synapses(self, source: object, target: object, weights: object) -> None:
        """Add the synapses that the three arguments describe after broadcasting."""
        arrays = np.broadcast_arrays(np.asarray(source), np.asarray(target), np.asarray(weights))
        self.synapses.append(np.reshape(arrays, (3, -1)))

    def connect_densely(self, sources: np.ndarray, targets: np.ndarray, scale: float = 1.0) -> None:
        """Connect `sources` and the bias to `targets`. Weights have variance `scale`² / fan-in."""
        weights = self.rng.normal(0, scale / len(sources) ** 0.5, (len(targets), len(sources) + 1))
        self.add_synapses(np.append(sources, self.bias_node), targets[:, None], weights)


def build_wide_network(
    architecture: WideArchitecture, rows: Rows, profile: InputProfile, rng: np.random.Generator
) -> WideNetwork:
    """Return an untrained network of `architecture` for the real training `rows`."""
    input_count, output_count = rows.x.shape[1], rows.y.shape[1]
    builder = _LayerBuilder(input_count, rng)
    thresholds = _sample_thresholds(architecture.threshold_count, rows, profile, rng)
    threshold_code = ACTIVATION_CODES[architecture.threshold_activation]
    threshold_nodes = builder.add_neurons(len(thresholds), threshold_code)
    for node, threshold in zip(threshold_nodes, thresholds, strict=True):
        slope = _compute_slope(architecture.threshold_activation, threshold.width)
        sources = [threshold.input_index, builder.bias_node]
        builder.add_synapses(sources, node, [slope, -slope * threshold.location])
    feature_nodes = _add_embeddings(builder, profile, threshold_code)

    code = ACTIVATION_CODES[architecture.activation]
    first_layer, second_layer = (builder.add_neurons(width, code) for width in architecture.widths)
    output_nodes = builder.add_neurons(output_count, LINEAR_CODE)
    builder.connect_densely(np.append(feature_nodes, threshold_nodes), first_layer)
    builder.connect_densely(first_layer, second_layer)
    builder.connect_densely(
        np.append(first_layer, second_layer), output_nodes, _OUTPUT_WEIGHT_SCALE
    )
    if output_count <= _MAX_ADDITIVE_OUTPUTS:
        builder.add_synapses(threshold_nodes, output_nodes[:, None], 0.0)

    synapses = np.hstack(builder.synapses)
    is_optional = np.isin(synapses[0], threshold_nodes) & np.isin(synapses[1], first_layer)
    is_dropped = is_optional & (rng.random(len(is_optional)) >= architecture.threshold_density)
    codes = np.array(builder.codes, np.uint8)
    empty = np.zeros(0)
    template = Graph(input_count, output_count, codes, empty, empty, empty)
    graph, _ = assemble_graph(template, codes, *synapses[:, ~is_dropped])

    is_penalized = ~graph.bias_mask & ~np.isin(graph.target, threshold_nodes)
    dropout_rates = np.zeros(len(codes) if architecture.dropout else 0, np.float32)
    dropout_rates[: len(codes) - output_count] = architecture.dropout
    dropout_rates[: len(thresholds)] /= 2
    return WideNetwork(
        *graph.shape,
        codes,
        graph.source,
        graph.target,
        graph.weights,
        l2_penalties=np.where(is_penalized, architecture.l2 / len(rows), 0).astype(np.float32),
        dropout_rates=dropout_rates,
    )


def _compute_slope(activation: str, width: float) -> float:
    if activation in SATURATING_SLOPE_FACTORS:
        return SATURATING_SLOPE_FACTORS[activation] / width
    return min(_UNBOUNDED_SLOPE_FACTOR / width, _MAX_UNBOUNDED_SLOPE)


def _add_embeddings(builder: _LayerBuilder, profile: InputProfile, code: int) -> np.ndarray:
    """Add neurons with the activation `code` that embed each category of many levels.

    Return their node indices, and those of the primary inputs that they do not replace.
    """
    inputs = profile.primary_inputs
    column_ids = profile.column_ids[inputs]
    input_counts = np.bincount(column_ids)
    feature_nodes = [inputs[input_counts[column_ids] < _MIN_EMBEDDED_LEVELS]]
    for column_id in np.flatnonzero(input_counts >= _MIN_EMBEDDED_LEVELS):
        nodes = builder.add_neurons(_EMBEDDING_SIZE, code)
        level_inputs = inputs[column_ids == column_id]
        weights = builder.rng.normal(0, _EMBEDDING_WEIGHT_SCALE, (len(nodes), len(level_inputs)))
        builder.add_synapses(level_inputs, nodes[:, None], weights)
        feature_nodes.append(nodes)
    return np.concatenate(feature_nodes)


def _sample_thresholds(
    count: int, rows: Rows, profile: InputProfile, rng: np.random.Generator
) -> list[_Threshold]:
    """Return about `count` thresholds, at quantiles of the forest's splits weighted by their gains.

    An input's share of them is proportional to the square root of its importance. A threshold's
    width is the distance between its neighbors' midpoints.
    """
    shares = np.where(profile.indicator_mask, 0.0, np.sqrt(profile.importances))
    counts = (count * shares / (shares.sum() or 1) + rng.random(len(shares))).astype(int)
    thresholds = []
    for input_index in np.flatnonzero(counts).tolist():
        values = rows.x[:, input_index]
        split_mask = profile.split_inputs == input_index
        order = np.argsort(profile.split_thresholds[split_mask], kind="stable")
        split_locations = profile.split_thresholds[split_mask][order]
        split_weights = np.sqrt(profile.split_gains[split_mask][order])
        split_levels = (np.cumsum(split_weights) - split_weights / 2) / split_weights.sum()
        input_count = min(counts[input_index], len(np.unique(values)) - 1)
        levels = (np.arange(input_count) + rng.uniform(0.2, 0.8, input_count)) / input_count
        lower, locations, upper = (
            np.interp(levels + offset / input_count, split_levels, split_locations)
            for offset in (-0.5, 0.0, 0.5)
        )
        widths = np.maximum(upper - lower, _MIN_THRESHOLD_WIDTH * values.std())
        thresholds += [
            _Threshold(input_index, location, width)
            for location, width in zip(locations, widths, strict=True)
        ]
    return thresholds
