"""Selection of the synapses to prune and to add, by their estimated effect on the training loss."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from evowire.data.rows import Rows
from evowire.network.graph import Graph
from evowire.network.graph_editing import filter_synapses
from evowire.training.compiled.curvature import (
    factorize_damped_matrix,
    prune_by_saliency,
    select_by_loss_reduction,
)
from evowire.training.compiled.engine import DAMPING_FACTOR, CompiledEngine, GraphEvaluator
from evowire.training.trainer import MAX_SECOND_ORDER_SYNAPSES, Trainer

# This many candidate synapses get a second-order estimate. More are first filtered by gradient.
MAX_CANDIDATE_CONNECTIONS = 48
_BLOCK_SIZE = 128
_SALIENCY_NOISE = 0.3  # With it, a parent's offspring prune different synapses.


class _CurvatureBlock(NamedTuple):
    synapse_indices: np.ndarray
    inverse: np.ndarray  # The inverse of the damped curvature matrix of these synapses.


def _compute_damping(trainer: Trainer) -> float:
    return 2 * trainer.l2_penalty + DAMPING_FACTOR * trainer.expected_loss + 1e-12


def _split_into_blocks(graph: Graph) -> list[np.ndarray]:
    """Return the synapse indices of each block of the curvature matrix that is computed.

    A graph of up to `MAX_SECOND_ORDER_SYNAPSES` synapses is one block. A larger one has blocks of
    about `_BLOCK_SIZE`, so the cost is linear in its size. A neuron's incoming synapses, which can
    best compensate for each other, share a block unless they exceed `MAX_SECOND_ORDER_SYNAPSES`.
    """
    indices = np.arange(graph.synapses)
    if graph.synapses <= MAX_SECOND_ORDER_SYNAPSES:
        return [indices]
    neuron_starts = np.searchsorted(graph.target, graph.target)
    chunk_starts = indices - (indices - neuron_starts) % MAX_SECOND_ORDER_SYNAPSES
    return np.split(indices, np.flatnonzero(np.diff(chunk_starts // _BLOCK_SIZE)) + 1)


def _compute_curvature_blocks(graph: Graph, trainer: Trainer) -> list[_CurvatureBlock]:
    evaluator = GraphEvaluator(graph, trainer.select_rows(graph))
    blocks = []
    for indices in _split_into_blocks(graph):
        curvature = evaluator.compute_curvature(trainer.generate_seed(), indices)
        inverse = factorize_damped_matrix(curvature, _compute_damping(trainer), True)
        blocks.append(_CurvatureBlock(indices, inverse))
    return blocks


def compute_node_values(graph: Graph, trainer: Trainer) -> np.ndarray:
    """Return the output of every node on a sample of training rows, shape (nodes, rows)."""
    return GraphEvaluator(graph, trainer.select_rows(graph)).compute_node_values()


def compute_residuals(graph: Graph, trainer: Trainer) -> tuple[Rows, np.ndarray]:
    """Return a sample of training rows and their weighted residuals, shape (outputs, rows)."""
    rows = trainer.select_rows(graph).head_rows
    outputs = CompiledEngine().predict(graph, rows)
    predictions = rows.loss.link.to_predictions(outputs)[:, -graph.outputs :]
    residuals = np.nan_to_num((rows.y - predictions) * rows.weights[:, None])
    return rows, np.array(residuals.T, float, order="C")


def _prune_blocks(
    graph: Graph,
    blocks: Sequence[_CurvatureBlock],
    saliency_factors: np.ndarray,
    prune_counts: Sequence[int],
) -> Graph:
    """Return `graph` without the least salient synapses of each block (Optimal Brain Surgeon).

    `prune_counts` has the count for each of `blocks`. The remaining weights are adjusted to
    compensate. `saliency_factors`, shape (synapses,), multiplies the saliencies.
    """
    weights = graph.weights.astype(np.float64)
    keep_mask = np.ones(graph.synapses, bool)
    for (indices, inverse), prune_count in zip(blocks, prune_counts, strict=True):
        block_weights = weights[indices]
        costs = prune_by_saliency(inverse, block_weights, saliency_factors[indices], prune_count)
        weights[indices] = block_weights
        keep_mask[indices] = np.isinf(costs)
    return filter_synapses(graph.replace_weights(weights), keep_mask)


def _allocate_prune_counts(
    graph: Graph, blocks: Sequence[_CurvatureBlock], saliency_factors: np.ndarray, prune_count: int
) -> list[int]:
    """Return how many of the `prune_count` cheapest removals fall in each of `blocks`."""
    if len(blocks) == 1:
        return [prune_count]
    costs = np.empty(graph.synapses)
    for indices, inverse in blocks:
        weights = graph.weights[indices].astype(np.float64)
        trial_count = min(len(indices), prune_count)
        costs[indices] = prune_by_saliency(inverse, weights, saliency_factors[indices], trial_count)
    pruned_mask = np.zeros(graph.synapses, bool)
    pruned_mask[np.argsort(costs, kind="stable")[:prune_count]] = True
    return [int(pruned_mask[block.synapse_indices].sum()) for block in blocks]


def _compute_synapse_costs(graph: Graph, input_cost: float) -> np.ndarray:
    """Return 1 for each synapse, plus its share of `input_cost` if its source is an input."""
    fan_outs = np.bincount(graph.source)[graph.source]
    return np.asarray(1 + np.where(graph.source < graph.inputs, input_cost / fan_outs, 0))


def prune_to_size(
    graph: Graph, max_synapses: int, trainer: Trainer, saliency_noise: float = _SALIENCY_NOISE
) -> Graph:
    """Return `graph` pruned to at most max(`max_synapses`, 1) synapses, least salient first.

    The remaining weights are adjusted to compensate. Saliencies are multiplied by log-normal
    factors with the standard deviation `saliency_noise`.
    """
    prune_count = graph.synapses - max(max_synapses, 1)
    if prune_count <= 0:
        return graph
    blocks = _compute_curvature_blocks(graph, trainer)
    saliency_factors = trainer.rng.lognormal(0.0, saliency_noise, graph.synapses)
    if trainer.input_traits and trainer.input_traits.cost:
        saliency_factors /= _compute_synapse_costs(graph, trainer.input_traits.cost)
    prune_counts = _allocate_prune_counts(graph, blocks, saliency_factors, prune_count)
    return _prune_blocks(graph, blocks, saliency_factors, prune_counts)


def prune_graph_iteratively(
    graph: Graph, max_synapses: int, trainer: Trainer, keep_fraction: float = 0.8
) -> Graph:
    """Return `graph` pruned to `max_synapses` in steps, retrained after each step but the last.

    A step keeps `keep_fraction` of the synapses, or at most 0.6 above `MAX_SECOND_ORDER_SYNAPSES`.
    Retraining updates `trainer.expected_loss`. An engine without `has_fast_fits` uses one step.
    """
    while trainer.engine.has_fast_fits and graph.synapses * keep_fraction > max(max_synapses, 1):
        step_fraction = keep_fraction
        if graph.synapses > MAX_SECOND_ORDER_SYNAPSES:
            step_fraction = min(keep_fraction, 0.6)
        synapse_count = max(max_synapses, int(graph.synapses * step_fraction))
        graph = prune_to_size(graph, synapse_count, trainer)
        graph = trainer.update_expected_loss(trainer.fit(graph, 0.5))
    return prune_to_size(graph, max_synapses, trainer)


def prune_neuron(graph: Graph, trainer: Trainer) -> Graph:
    """Return `graph` without the hidden neuron of lowest saliency times log-normal noise.

    A neuron's saliency is the sum over its outgoing synapses. `graph` must have a hidden neuron.
    """
    blocks = _compute_curvature_blocks(graph, trainer)
    inverse_diagonal = np.concatenate([block.inverse.diagonal() for block in blocks])
    saliency = graph.weights.astype(np.float64) ** 2 / inverse_diagonal
    node_saliency = np.bincount(graph.source, saliency, graph.node_count)
    neuron_saliency = node_saliency[graph.first_neuron_index : graph.first_output_index]
    noise = trainer.rng.lognormal(0.0, 3 * _SALIENCY_NOISE, graph.hidden_count)
    outgoing_mask = graph.source == graph.first_neuron_index + np.argmin(neuron_saliency * noise)
    prune_counts = [int(outgoing_mask[block.synapse_indices].sum()) for block in blocks]
    return _prune_blocks(graph, blocks, np.where(outgoing_mask, 0.0, np.inf), prune_counts)


def select_connections(
    graph: Graph,
    existing_mask: np.ndarray,
    candidate_mask: np.ndarray,
    selection_count: int,
    trainer: Trainer,
    removed_mask: np.ndarray | bool = False,
) -> Graph:
    """Return `graph` with only the `selection_count` best candidates by estimated loss reduction.

    All masks have shape (synapses,). The candidates, in `candidate_mask`, must have weight 0. The
    estimate assumes that the weights in `existing_mask` are refitted. The synapses in
    `removed_mask` are removed. A synapse in no mask belongs to a new neuron, which is kept only if
    it has a path to a selected candidate.
    """
    evaluator = GraphEvaluator(graph, trainer.select_rows(graph), trainer.loss_scale)
    gradient = evaluator.compute_gradient() + 2 * trainer.l2_penalty * graph.weights
    existing_indices = np.flatnonzero(existing_mask)
    if len(existing_indices) > MAX_SECOND_ORDER_SYNAPSES:
        existing_indices = existing_indices[:0]
    candidate_indices = np.flatnonzero(candidate_mask)
    max_candidates = max(MAX_CANDIDATE_CONNECTIONS, 2 * selection_count)
    if len(candidate_indices) > max_candidates:
        gradient_order = np.argsort(-np.abs(gradient[candidate_indices]), kind="stable")
        candidate_indices = candidate_indices[gradient_order[:max_candidates]]
    synapse_indices = np.concatenate([existing_indices, candidate_indices])
    curvature = evaluator.compute_curvature(trainer.generate_seed(), synapse_indices)
    cholesky_factor = factorize_damped_matrix(curvature, _compute_damping(trainer), False)
    selected_candidates = select_by_loss_reduction(
        cholesky_factor,
        gradient[synapse_indices],
        len(existing_indices),
        min(selection_count, len(candidate_indices)),
    )
    keep_mask = ~(candidate_mask | removed_mask)
    keep_mask[candidate_indices[selected_candidates]] = True
    return filter_synapses(graph, keep_mask)
