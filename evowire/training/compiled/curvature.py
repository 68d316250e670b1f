"""The Gauss-Newton matrix of a loss, and synapse pruning and selection that are based on it."""

import numpy as np

from evowire.data.rows import TILE_SIZE
from evowire.training.compiled.jit import compile_inline_function, compile_kernel
from evowire.training.compiled.lanes import (
    exp,
    load,
    reduce_sum,
    splat,
    sqrt,
    store,
    where_greater,
)
from evowire.training.compiled.lapack import compute_gram_matrix, factorize_cholesky
from evowire.training.compiled.passes import (
    IDENTITY_LINK_CODE,
    LOG_LINK_CODE,
    LOGIT_LINK_CODE,
    KernelGraph,
    LossCode,
    run_backward_pass,
    run_forward_pass,
)

_TILES_PER_CHUNK = 16  # Each chunk's product is float32, and the products are summed in float64.
_RANDOM_SIGNS = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), 4096 + TILE_SIZE)
_RELATIVE_JITTER = 3e-7  # The relative rounding error of the diagonal of a float32 product.


@compile_inline_function
def _sample_output_deltas(
    graph: KernelGraph, tiles: np.ndarray, tile_index: int, loss_code: LossCode, sample_index: int
) -> float:
    """Set the output deltas to a random vector v, and return the sum of the tile's row weights.

    The expectation of vvᵀ is the Hessian of the link's canonical loss with respect to the outputs,
    so one backward pass suffices for any number of outputs. For one output it is exact.
    `sample_index` selects the pseudorandom signs of v.
    """
    values = graph.node_values
    deltas = graph.deltas
    link_code = loss_code[0]
    start = graph.first_output_index * TILE_SIZE
    stop = graph.node_count * TILE_SIZE
    row_weights = load(tiles, ((tile_index + 1) * tiles.shape[1] - 1) * TILE_SIZE)
    if link_code == LOGIT_LINK_CODE:
        sqrt_odds = exp(load(values, start) * splat(0.5))
        store(deltas, start, sqrt(row_weights) / (sqrt_odds + splat(1.0) / sqrt_odds))
        return reduce_sum(row_weights)
    is_elementwise = link_code in (IDENTITY_LINK_CODE, LOG_LINK_CODE)
    max_logit = load(values, start)
    exp_sum = splat(0.0)
    signed_sum = splat(0.0)
    for offset in range(start, stop, TILE_SIZE):
        max_logit = where_greater(load(values, offset), max_logit, load(values, offset), max_logit)
    for offset in range(start, stop, TILE_SIZE):
        signs = load(_RANDOM_SIGNS, (sample_index * 613 + offset * 5) % 4096)
        if is_elementwise:
            delta = signs * sqrt(row_weights * splat(2.0 * TILE_SIZE / (stop - start)))
            if link_code == LOG_LINK_CODE:
                delta *= exp(load(values, offset) * splat(0.5))
            store(deltas, offset, delta)
        else:
            sqrt_exp = exp((load(values, offset) - max_logit) * splat(0.5))
            exp_sum += sqrt_exp * sqrt_exp
            signed_sum += signs * sqrt_exp
            store(deltas, offset, signs * sqrt_exp)
    if not is_elementwise:
        for offset in range(start, stop, TILE_SIZE):
            delta = load(deltas, offset)
            store(
                deltas,
                offset,
                sqrt(row_weights / exp_sum) * (delta - delta * delta * signed_sum / exp_sum),
            )
    return reduce_sum(row_weights)


@compile_kernel
def compute_gauss_newton_matrix(
    graph: KernelGraph,
    weights: np.ndarray,
    tiles: np.ndarray,
    loss_code: LossCode,
    synapse_indices: np.ndarray,
    first_tile: int,
    tile_count: int,
) -> np.ndarray:
    """Return the upper triangle of the Gauss-Newton matrix for `synapse_indices`.

    The estimate uses `tile_count` tiles from `first_tile` on, and wraps around after the last.
    """
    size = len(synapse_indices)
    jacobian = np.empty((size, _TILES_PER_CHUNK * TILE_SIZE), np.float32)
    gram_matrix = np.empty((size, size), np.float32)
    matrix = np.zeros((size, size))
    weight_sum = 0.0
    for step in range(tile_count):
        tile_index = (first_tile + step) % len(tiles)
        index_in_chunk = step % _TILES_PER_CHUNK
        run_forward_pass(graph, weights, tiles, tile_index, weights[:0], weights[:0])
        weight_sum += _sample_output_deltas(graph, tiles, tile_index, loss_code, first_tile + step)
        run_backward_pass(graph, weights)
        for i in range(size):
            value = load(graph.node_values, graph.source_offsets[synapse_indices[i]])
            delta = load(graph.deltas, graph.delta_offsets[synapse_indices[i]])
            store(jacobian, (i * _TILES_PER_CHUNK + index_in_chunk) * TILE_SIZE, value * delta)
        if index_in_chunk == _TILES_PER_CHUNK - 1 or step == tile_count - 1:
            compute_gram_matrix(jacobian, (index_in_chunk + 1) * TILE_SIZE, gram_matrix)
            for row in range(size):
                matrix_row = matrix[row, row:]
                gram_row = gram_matrix[row, row:]
                for i in range(size - row):
                    matrix_row[i] += gram_row[i]
    for i in range(len(graph.partial_gradients)):
        graph.partial_gradients[i] = 0.0
    normalizer = 1.0 / weight_sum
    for row in range(size):
        for column in range(size):
            matrix[row, column] *= normalizer
    return matrix


@compile_kernel
def factorize_damped_matrix(matrix: np.ndarray, damping: float, invert: bool) -> np.ndarray:
    """Return the upper Cholesky factor of A = `matrix` + `damping`·I, or A⁻¹ if `invert`.

    A failed factorization is retried with more jitter on the diagonal. After 4 failures, return the
    identity matrix.
    """
    size = len(matrix)
    jitter = _RELATIVE_JITTER
    result = np.zeros((size, size))
    for _ in range(4):
        for row in range(size):
            for column in range(size):
                result[row, column] = matrix[row, column]
            result[row, row] += damping + jitter * matrix[row, row]
        if factorize_cholesky(result, invert):
            return result
        jitter *= 30.0
    # The matrix is not finite, so fall back to the identity.
    result = np.zeros((size, size))
    for row in range(size):
        result[row, row] = 1.0
    return result


@compile_kernel
def prune_by_saliency(
    inverse_hessian: np.ndarray, weights: np.ndarray, saliency_scales: np.ndarray, prune_count: int
) -> np.ndarray:
    """Prune `prune_count` synapses by Optimal Brain Surgeon (Hassibi and Stork 1993).

    Each step removes the synapse with the lowest product of `saliency_scales` and loss increase,
    and adjusts the other `weights` (float64) in place to compensate. Return each synapse's pruning
    cost: inf if it remains, and otherwise the largest such product up to its step.

    A step needs only the diagonal and one row of the updated `inverse_hessian`, so that row is
    computed from the earlier steps' rows. The cost is quadratic in `prune_count`.
    """
    size = len(weights)
    keep_mask = np.zeros(size, np.bool_)
    diagonal = np.empty(size)
    pivot_rows = np.empty((prune_count, size))
    multipliers = np.empty((prune_count, size))
    costs = np.zeros(size)
    cost = 0.0
    for i in range(size):
        keep_mask[i] = True
        diagonal[i] = inverse_hessian[i, i]
        costs[i] = np.inf
    for step in range(prune_count):
        pruned_index = -1
        min_saliency = np.inf
        for i in range(size):
            if keep_mask[i]:
                saliency = saliency_scales[i] * weights[i] * weights[i] / diagonal[i]
                if pruned_index < 0 or saliency < min_saliency:
                    pruned_index = i
                    min_saliency = saliency
        keep_mask[pruned_index] = False
        if cost < min_saliency < np.inf:
            cost = min_saliency
        costs[pruned_index] = cost
        pivot = diagonal[pruned_index]
        pruned_weight = weights[pruned_index]
        pivot_row = pivot_rows[step]
        for i in range(size):
            pivot_row[i] = inverse_hessian[pruned_index, i]
        for earlier_step in range(step):
            multiplier = multipliers[earlier_step, pruned_index]
            earlier_row = pivot_rows[earlier_step]
            for i in range(size):
                pivot_row[i] -= multiplier * earlier_row[i]
        for i in range(size):
            if keep_mask[i]:
                multiplier = pivot_row[i] / pivot
                multipliers[step, i] = multiplier
                weights[i] -= multiplier * pruned_weight
                diagonal[i] -= multiplier * pivot_row[i]
    return costs


@compile_kernel
def select_by_loss_reduction(
    cholesky_factor: np.ndarray, gradient: np.ndarray, existing_count: int, select_count: int
) -> np.ndarray:
    """Return a mask over the candidate synapses of the `select_count` that reduce the loss most.

    The first `existing_count` entries of `gradient`, which is overwritten, belong to the network's
    synapses, and the rest to candidates. `cholesky_factor` is the upper factor of their joint
    curvature matrix. Selection is greedy, and each estimated reduction assumes that all existing
    and previously selected synapses are refitted.
    """
    candidate_count = len(gradient) - existing_count
    for row in range(existing_count):
        multiplier = gradient[row] / cholesky_factor[row, row]
        for i in range(row + 1, len(gradient)):
            gradient[i] -= multiplier * cholesky_factor[row, i]
    # This is the candidates' curvature that the existing synapses do not explain.
    schur_complement = np.zeros((candidate_count, candidate_count))
    for i in range(existing_count, len(gradient)):
        for row in range(i, len(gradient)):
            for column in range(i, len(gradient)):
                schur_complement[row - existing_count, column - existing_count] += (
                    cholesky_factor[i, row] * cholesky_factor[i, column]
                )
    selected_mask = np.zeros(candidate_count, np.bool_)
    pivot_row = np.zeros(candidate_count)
    for _ in range(select_count):
        best_index = -1
        max_gain = 0.0
        for i in range(candidate_count):
            if not selected_mask[i]:
                gain = (
                    gradient[existing_count + i]
                    * gradient[existing_count + i]
                    / schur_complement[i, i]
                )
                if best_index < 0 or gain > max_gain:
                    best_index = i
                    max_gain = gain
        selected_mask[best_index] = True
        selected_gradient = gradient[existing_count + best_index]
        for i in range(candidate_count):
            pivot_row[i] = schur_complement[best_index, i]
        for row in range(candidate_count):
            multiplier = pivot_row[row] / pivot_row[best_index]
            gradient[existing_count + row] -= multiplier * selected_gradient
            for i in range(candidate_count):
                schur_complement[row, i] -= multiplier * pivot_row[i]
    return selected_mask
