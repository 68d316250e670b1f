"""Mutation and crossover operators for sparse graphs.

Each operator returns a graph in which every neuron has a path to an output. A mutation that is not
applicable returns its graph unchanged, or applies another mutation instead. `allowed_codes` holds
the activation codes that a new or changed neuron may have.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from evowire.genomes.saliency import (
    MAX_CANDIDATE_CONNECTIONS,
    compute_node_values,
    prune_neuron,
    prune_to_size,
    select_connections,
)
from evowire.genomes.sinusoids import SIN_CODE, add_residual_sinusoid
from evowire.genomes.threshold_rules import STEP_CODE, add_threshold_rules
from evowire.network.graph import Graph
from evowire.network.graph_editing import extend_graph, filter_synapses
from evowire.network.neurons import (
    ACTIVATION_NAMES,
    IS_PRODUCT_BY_CODE,
    apply_activation,
    compute_neuron_output,
)
from evowire.training.trainer import Trainer

# The array argument holds the codes of the allowed activations.
GraphMutation = Callable[[Graph, np.ndarray, Trainer], Graph]
# Evaluating this many candidate neurons costs about as much as training the offspring.
_CANDIDATE_NEURON_COUNT = 48


class _LinearFit(NamedTuple):
    slope: float
    intercept: float
    explained_variance: float


def _sample_mutation_size(graph: Graph, trainer: Trainer) -> int:
    """Return a geometrically distributed count of at least 1, with mean 1.2 + synapses / 30."""
    return int(trainer.rng.geometric(1 / (1.2 + graph.synapses / 30)))


def _sample_hidden_neuron(graph: Graph, trainer: Trainer) -> int:
    return int(trainer.rng.integers(graph.first_neuron_index, graph.first_output_index))


def add_synapses(graph: Graph, allowed_codes: np.ndarray, trainer: Trainer) -> Graph:
    """Sample candidate synapses, and add those with the largest estimated loss reduction."""
    rng = trainer.rng
    sample_count = (
        MAX_CANDIDATE_CONNECTIONS + graph.inputs * min(graph.outputs, 4) + graph.synapses // 4
    )
    target = rng.integers(graph.first_neuron_index, graph.node_count, sample_count)
    source = rng.integers(0, np.minimum(target, graph.first_output_index))

    def encode_synapses(source: np.ndarray, target: np.ndarray) -> set[int]:
        """Return one integer key per synapse, mapping all bias nodes to the first one."""
        canonical_source = np.where(
            source < graph.first_neuron_index, np.minimum(source, graph.inputs), source
        )
        return set((target.astype(np.int64) * graph.node_count + canonical_source).tolist())

    new_keys = encode_synapses(source, target) - encode_synapses(graph.source, graph.target)
    if not new_keys:
        return graph
    target, source = np.divmod(sorted(new_keys), graph.node_count)
    extended_graph, original_indices = extend_graph(graph, source, target, np.zeros(len(source)))
    existing_mask = original_indices < graph.synapses
    selection_count = _sample_mutation_size(graph, trainer)
    return select_connections(
        extended_graph, existing_mask, ~existing_mask, selection_count, trainer
    )


def prune_synapses(graph: Graph, allowed_codes: np.ndarray, trainer: Trainer) -> Graph:
    return prune_to_size(graph, graph.synapses - _sample_mutation_size(graph, trainer), trainer)


def move_synapses(graph: Graph, allowed_codes: np.ndarray, trainer: Trainer) -> Graph:
    return add_synapses(prune_synapses(graph, allowed_codes, trainer), allowed_codes, trainer)


def _sample_neuron_connections(
    graph: Graph, neuron_count: int, fan_in: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Sample a target node for each of `neuron_count` new neurons, and sources that precede it.

    The results have shapes (neuron_count,) and (neuron_count, min(fan_in, graph.inputs)).
    """
    targets = rng.integers(graph.first_neuron_index, graph.node_count, neuron_count)
    output_mask = rng.random(neuron_count) < 0.6
    targets[output_mask] = rng.integers(
        graph.first_output_index, graph.node_count, output_mask.sum()
    )
    # The sources are the nodes with the lowest random keys. Inputs that are already in use get
    # lower keys, because they are more likely to be relevant.
    keys = rng.exponential(size=(neuron_count, graph.first_output_index))
    keys[:, graph.used_inputs] *= min(1.0, 8 / graph.inputs)
    keys[:, graph.first_neuron_index :] *= max(1.0, 2 * graph.hidden_count / min(graph.inputs, 16))
    keys[np.arange(graph.first_output_index) >= targets[:, None]] = np.inf
    keys[:, graph.inputs : graph.first_neuron_index] = np.inf
    fan_in = min(fan_in, graph.inputs)
    return targets, np.argpartition(keys, fan_in - 1, axis=1)[:, :fan_in]


def _select_neurons(
    graph: Graph,
    codes: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    targets: np.ndarray,
    trainer: Trainer,
) -> Graph:
    """Add the candidate neurons with the largest estimated loss reduction to `graph`.

    `codes` and `targets` have shape (candidates,), `sources` and `weights` (candidates, fan-in).
    """
    candidate_count = len(codes)
    candidate_nodes = graph.node_count + np.arange(candidate_count)
    extended_graph, original_indices = extend_graph(
        graph,
        np.concatenate([candidate_nodes, sources.ravel()]),
        np.concatenate([targets, candidate_nodes.repeat(sources.shape[1])]),
        np.concatenate([np.zeros(candidate_count), weights.ravel()]),
        codes,
        np.minimum(targets, graph.first_output_index),
    )
    existing_mask = original_indices < graph.synapses
    candidate_mask = ~existing_mask & (original_indices < graph.synapses + candidate_count)
    selection_count = 1 + (_sample_mutation_size(graph, trainer) - 1) // 6
    return select_connections(
        extended_graph, existing_mask, candidate_mask, selection_count, trainer
    )


def add_neuron(graph: Graph, allowed_codes: np.ndarray, trainer: Trainer) -> Graph:
    """Return `graph` plus the random candidate neurons of largest estimated loss reduction.

    Each candidate's bias makes its pre-activation 0 at a random training row. If `allowed_codes`
    holds only product neurons, apply `add_product` instead.
    """
    rng = trainer.rng
    summing_codes = allowed_codes[~IS_PRODUCT_BY_CODE[allowed_codes]]
    if not len(summing_codes):
        return add_product(graph, allowed_codes, trainer)
    node_values = compute_node_values(graph, trainer)
    fan_in = int(rng.integers(1, 5))
    targets, sources = _sample_neuron_connections(graph, _CANDIDATE_NEURON_COUNT, fan_in, rng)
    with np.errstate(over="ignore", invalid="ignore"):
        weights = rng.normal(size=sources.shape) / (node_values[sources].std(axis=2) + 0.1)
        weights *= rng.lognormal(0.4, 0.6, (_CANDIDATE_NEURON_COUNT, 1)) / np.sqrt(sources.shape[1])
        row_indices = rng.integers(node_values.shape[1], size=(_CANDIDATE_NEURON_COUNT, 1))
        biases = -(weights * node_values[sources, row_indices]).sum(1)
    sources = np.c_[sources, np.full(_CANDIDATE_NEURON_COUNT, graph.inputs)]
    codes = rng.choice(summing_codes, _CANDIDATE_NEURON_COUNT)
    return _select_neurons(graph, codes, sources, np.c_[weights, biases], targets, trainer)


def add_product(graph: Graph, allowed_codes: np.ndarray, trainer: Trainer) -> Graph:
    """Return `graph` plus the random product neurons of largest estimated loss reduction.

    Each has up to 3 factors. If `allowed_codes` holds no product code, apply `add_neuron` instead.
    """
    rng = trainer.rng
    product_codes = allowed_codes[IS_PRODUCT_BY_CODE[allowed_codes]]
    if not len(product_codes):
        return add_neuron(graph, allowed_codes, trainer)
    node_values = compute_node_values(graph, trainer)
    fan_in = 3 if rng.random() < 0.25 else 2
    targets, sources = _sample_neuron_connections(graph, _CANDIDATE_NEURON_COUNT, fan_in, rng)
    with np.errstate(over="ignore", invalid="ignore"):
        weights = rng.choice([-1, 1], sources.shape) / (node_values[sources].std(axis=2) + 0.1)
    weights *= rng.lognormal(0.0, 0.7, sources.shape)
    codes = rng.choice(product_codes, _CANDIDATE_NEURON_COUNT)
    return _select_neurons(graph, codes, sources, weights, targets, trainer)


def add_rule(graph: Graph, allowed_codes: np.ndarray, trainer: Trainer) -> Graph:
    if STEP_CODE not in allowed_codes:
        return add_neuron(graph, allowed_codes, trainer)
    rule_count = 1 + _sample_mutation_size(graph, trainer) // 2
    return add_threshold_rules(graph, rule_count, allowed_codes, trainer)


def add_sinusoid(graph: Graph, allowed_codes: np.ndarray, trainer: Trainer) -> Graph:
    if SIN_CODE not in allowed_codes:
        return add_neuron(graph, allowed_codes, trainer)
    return add_residual_sinusoid(graph, allowed_codes, trainer)


def gate_synapse(graph: Graph, allowed_codes: np.ndarray, trainer: Trainer) -> Graph:
    """Return `graph` with a random synapse replaced by a product neuron of two factors.

    One factor is the synapse's source. The other is the preceding node of largest estimated loss
    reduction. If no synapse is eligible or products are not allowed, apply `add_synapses` instead.
    """
    rng = trainer.rng
    product_codes = allowed_codes[IS_PRODUCT_BY_CODE[allowed_codes]]
    eligible_indices = np.flatnonzero(~graph.bias_mask & ~graph.factor_mask)
    if not len(product_codes) or not len(eligible_indices):
        return add_synapses(graph, allowed_codes, trainer)
    synapse_index = rng.choice(eligible_indices)
    source, target = graph.source[synapse_index], graph.target[synapse_index]
    gain = rng.choice([-2.0, 2.0]) / (compute_node_values(graph, trainer)[source].std() + 0.1)
    outgoing_weight = graph.weights[synapse_index] / gain
    insert_before = min(target, graph.first_output_index)
    preceding_nodes = np.r_[: graph.inputs, graph.first_neuron_index : insert_before]
    gate_nodes = np.setdiff1d(preceding_nodes, source)
    if not len(gate_nodes):
        return graph
    weights = graph.weights - outgoing_weight * (graph.bias_mask & (graph.target == target))
    weights[synapse_index] = 0.0
    extended_graph, original_indices = extend_graph(
        graph.replace_weights(weights),
        np.r_[graph.node_count, source, gate_nodes],
        np.r_[target, np.full(len(gate_nodes) + 1, graph.node_count)],
        np.r_[outgoing_weight, gain, np.zeros(len(gate_nodes))],
        [rng.choice(product_codes)],
        [insert_before],
    )
    candidate_mask = original_indices >= graph.synapses + 2
    removed_mask = original_indices == synapse_index
    existing_mask = ~candidate_mask & ~removed_mask
    return select_connections(
        extended_graph, existing_mask, candidate_mask, 1, trainer, removed_mask
    )


def remove_neuron(graph: Graph, allowed_codes: np.ndarray, trainer: Trainer) -> Graph:
    return prune_neuron(graph, trainer) if graph.hidden_count else graph


def _rescale_outgoing_weights(graph: Graph, node: int, slope: float, intercept: float) -> Graph:
    """Return `graph` with the outgoing weights of `node` and its targets' biases adjusted.

    They compensate for a changed output of `node`, where old ≈ `slope` * new + `intercept`.
    """
    outgoing_mask = graph.source == node
    bias_shifts = np.bincount(
        graph.target[outgoing_mask], graph.weights[outgoing_mask] * intercept, graph.node_count
    )
    weights = np.where(outgoing_mask, graph.weights * slope, graph.weights)
    return graph.replace_weights(weights + graph.bias_mask * bias_shifts[graph.target])


def _fit_line(x: np.ndarray, y: np.ndarray) -> _LinearFit:
    """Fit `y` ≈ slope * `x` + intercept by least squares, with a small ridge penalty."""
    with np.errstate(over="ignore", invalid="ignore"):
        x_centered = x - x.mean()
        covariance = x_centered @ y / len(y)
        slope = covariance / (x_centered @ x_centered / len(y) + 1e-4)
        intercept = y.mean() - slope * x.mean()
        return _LinearFit(float(slope), float(intercept), float(slope * covariance))


def change_activation(graph: Graph, allowed_codes: np.ndarray, trainer: Trainer) -> Graph:
    """Return `graph` with the activation of a random hidden neuron resampled from `allowed_codes`.

    To approximate the previous outputs, its incoming weights may be negated, and its outgoing
    weights and its targets' biases are adjusted by a linear fit.
    """
    if not graph.hidden_count:
        return graph
    node = _sample_hidden_neuron(graph, trainer)
    code = trainer.rng.choice(allowed_codes)
    node_values = compute_node_values(graph, trainer)
    incoming_mask = graph.target == node
    incoming_weights = graph.weights[incoming_mask]
    source_values = node_values[graph.source[incoming_mask]]
    fit_by_sign = {}
    with np.errstate(over="ignore", invalid="ignore"):
        for sign in (1, -1):
            new_output = compute_neuron_output(
                ACTIVATION_NAMES[code], sign * incoming_weights, source_values
            )
            fit_by_sign[sign] = _fit_line(new_output, node_values[node])
    best_sign = max(fit_by_sign, key=lambda sign: fit_by_sign[sign].explained_variance)
    best_fit = fit_by_sign[best_sign]
    activations = graph.activations.copy()
    activations[node - graph.first_neuron_index] = code
    weights = np.where(incoming_mask, best_sign * graph.weights, graph.weights)
    child = replace(graph, activations=activations, weights=weights)
    child = _rescale_outgoing_weights(child, node, best_fit.slope, best_fit.intercept)
    return filter_synapses(child)


def insert_neuron(graph: Graph, allowed_codes: np.ndarray, trainer: Trainer) -> Graph:
    """Return `graph` with a new neuron between a random neuron and a random subset of its sources.

    The new neuron's weights are chosen to approximate the weighted sum that it replaces.
    """
    rng = trainer.rng
    non_bias_indices = np.flatnonzero(~graph.bias_mask)
    summing_codes = allowed_codes[~IS_PRODUCT_BY_CODE[allowed_codes]]
    if not len(non_bias_indices) or not len(summing_codes):
        return graph
    synapse_index = rng.choice(non_bias_indices)
    node = int(graph.target[synapse_index])
    rerouted_mask = (
        (graph.target == node)
        & ~graph.bias_mask
        & ~graph.factor_mask
        & (rng.random(graph.synapses) < rng.choice([0, 0.5, 1]))
    )
    rerouted_mask[synapse_index] = True
    code = rng.choice(summing_codes)
    sources = graph.source[rerouted_mask]
    weighted_sums = graph.weights[rerouted_mask] @ compute_node_values(graph, trainer)[sources]
    gain = rng.choice([-0.5, 0.5]) / (weighted_sums.std() + 0.01)
    bias = 0.5 - gain * weighted_sums.mean()
    new_output = apply_activation(ACTIVATION_NAMES[code], gain * weighted_sums + bias)
    slope, intercept, _ = _fit_line(new_output, weighted_sums)
    weights = graph.weights + intercept * (graph.bias_mask & (graph.target == node))
    if graph.factor_mask[synapse_index]:
        # The factor is 1 + intercept + slope * new_output. Its scale, 1 + intercept, is moved to
        # the outgoing weights of the product neuron.
        slope = slope / (1 + intercept)
        weights = weights * (1 + intercept * (graph.source == node))
    extended_graph, original_indices = extend_graph(
        graph.replace_weights(weights),
        [*sources, graph.inputs, graph.node_count],
        [graph.node_count] * (len(sources) + 1) + [node],
        [*(gain * graph.weights[rerouted_mask]), bias, slope],
        [code],
        [min(node, graph.first_output_index)],
    )
    removed_mask = np.append(rerouted_mask, [False] * (len(sources) + 2))[original_indices]
    return filter_synapses(extended_graph, ~removed_mask)


def split_neuron(graph: Graph, allowed_codes: np.ndarray, trainer: Trainer) -> Graph:
    """Duplicate a random hidden neuron, giving each copy half of the outgoing weights.

    The incoming weights of the two copies get opposite perturbations, to break the symmetry.
    """
    if not graph.hidden_count:
        return graph
    node = _sample_hidden_neuron(graph, trainer)
    incoming_mask = graph.target == node
    outgoing_mask = graph.source == node
    perturbation = (
        trainer.rng.normal(0.0, 0.2, graph.synapses)
        * incoming_mask
        * np.abs(graph.weights[incoming_mask]).mean()
    )
    weights = np.where(outgoing_mask, graph.weights / 2, graph.weights)
    copy_mask = incoming_mask | outgoing_mask
    child, _ = extend_graph(
        graph.replace_weights(weights + perturbation),
        np.where(outgoing_mask, graph.node_count, graph.source)[copy_mask],
        np.where(incoming_mask, graph.node_count, graph.target)[copy_mask],
        (weights - perturbation)[copy_mask],
        [graph.activations[node - graph.first_neuron_index]],
        [node],
    )
    return child


def replace_neuron(graph: Graph, allowed_codes: np.ndarray, trainer: Trainer) -> Graph:
    return add_neuron(remove_neuron(graph, allowed_codes, trainer), allowed_codes, trainer)


def crossover_graphs(graph: Graph, mate: Graph, trainer: Trainer) -> Graph:
    """Return `graph` plus up to 3 hidden neurons of `mate`, with their upstream subgraphs.

    Of all connections from a hidden neuron of `mate` to an output, the 1 to 3 of largest estimated
    loss reduction are added with weight 0. Return `graph` if `mate` has no hidden neuron.
    """
    if not mate.hidden_count:
        return graph
    hidden_target_mask = mate.target < mate.first_output_index

    def remap_nodes(mate_nodes: np.ndarray) -> np.ndarray:
        """Convert node indices of `mate` to the numbering that `extend_graph` expects."""
        new_neurons = mate_nodes - mate.first_neuron_index + graph.node_count
        is_input_or_bias = mate_nodes < mate.first_neuron_index
        return np.where(is_input_or_bias, np.minimum(mate_nodes, graph.inputs), new_neurons)

    candidate_sources = np.tile(graph.node_count + np.arange(mate.hidden_count), graph.outputs)
    output_nodes = np.arange(graph.first_output_index, graph.node_count)
    candidate_targets = output_nodes.repeat(mate.hidden_count)
    extended_graph, original_indices = extend_graph(
        graph,
        np.concatenate([candidate_sources, remap_nodes(mate.source[hidden_target_mask])]),
        np.concatenate([candidate_targets, remap_nodes(mate.target[hidden_target_mask])]),
        np.concatenate([np.zeros(len(candidate_sources)), mate.weights[hidden_target_mask]]),
        mate.activations[: mate.hidden_count],
        np.full(mate.hidden_count, graph.first_output_index),
    )
    existing_mask = original_indices < graph.synapses
    candidate_mask = ~existing_mask & (original_indices < graph.synapses + len(candidate_sources))
    selection_count = int(trainer.rng.integers(1, 4))
    return select_connections(
        extended_graph, existing_mask, candidate_mask, selection_count, trainer
    )


# The relative probability of each mutation. The mutations of single synapses improve the front
# about twice as much per CPU second as the others. To add a mutation, add an entry.
MUTATION_WEIGHTS: dict[GraphMutation, float] = {
    add_synapses: 4.0,
    prune_synapses: 4.0,
    move_synapses: 3.0,
    add_neuron: 2.0,
    add_product: 1.0,
    add_rule: 0.7,
    add_sinusoid: 0.5,
    gate_synapse: 0.7,
    remove_neuron: 1.5,
    replace_neuron: 0.5,
    change_activation: 1.0,
    insert_neuron: 0.5,
    split_neuron: 0.6,
}
