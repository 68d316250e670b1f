"""Full-batch training by L-BFGS, preconditioned with the Gauss-Newton matrix.

The first step is a Levenberg-Marquardt step. Each later step costs one gradient evaluation, and
estimates the curvature that the Gauss-Newton approximation omits.
"""

import numpy as np

from evowire.training.compiled.jit import compile_inline_function, compile_kernel
from evowire.training.compiled.passes import KernelGraph, LossCode, compute_loss_and_gradient

_ARMIJO_CONSTANT = 1e-4  # A step must achieve this fraction of its predicted decrease.
_HISTORY_SIZE = 48  # This many correction pairs are stored.
# The remaining decrease is extrapolated as this factor times the decrease over this many steps.
_EXTRAPOLATION_FACTOR = 2.0
_EXTRAPOLATION_WINDOW = 5
_CONVERGENCE_WINDOW = 8  # The convergence test measures the decrease over this many steps.


@compile_inline_function
def _compute_dot_product(left: np.ndarray, right: np.ndarray) -> float:
    total = 0.0
    for i in range(len(left)):
        total += left[i] * right[i]
    return total


@compile_inline_function
def _add_scaled_vector(accumulator: np.ndarray, factor: float, vector: np.ndarray) -> None:
    for i in range(len(accumulator)):
        accumulator[i] += factor * vector[i]


@compile_inline_function
def _solve_cholesky(upper_factor: np.ndarray, vector: np.ndarray) -> None:
    """Overwrite `vector` with (UᵀU)⁻¹ `vector`, where U is `upper_factor`."""
    for row in range(len(vector)):
        vector[row] /= upper_factor[row, row]
        _add_scaled_vector(vector[row + 1 :], -vector[row], upper_factor[row, row + 1 :])
    for row in range(len(vector) - 1, -1, -1):
        vector[row] = (
            vector[row] - _compute_dot_product(upper_factor[row, row + 1 :], vector[row + 1 :])
        ) / upper_factor[row, row]


@compile_kernel
def run_lbfgs(
    graph: KernelGraph,
    weights: np.ndarray,
    tiles: np.ndarray,
    loss_code: LossCode,
    cholesky_factor: np.ndarray,
    l2: float,
    max_steps: int,
    tolerance: float,
    early_termination_threshold: float,
) -> np.ndarray:
    """Train `weights` in place for at most `max_steps` steps, and return the loss history.

    The history holds the initial loss and the loss after each step, without the `l2` penalty.
    `cholesky_factor` is the preconditioner's upper factor. Training ends when `_CONVERGENCE_WINDOW`
    steps lower the penalized loss by less than the fraction `tolerance`, or when the extrapolated
    final loss exceeds `early_termination_threshold`.
    """
    size = len(weights)
    trial_weights = np.zeros(size, np.float32)
    trial_gradient = np.zeros(size)
    gradient = np.zeros(size)
    direction = np.zeros(size)
    # The next four arrays are ring buffers, with one entry for each correction pair.
    weight_changes = np.zeros((_HISTORY_SIZE + 1, size))
    gradient_changes = np.zeros((_HISTORY_SIZE + 1, size))
    curvatures = np.zeros(_HISTORY_SIZE + 1)
    alphas = np.zeros(_HISTORY_SIZE + 1)
    losses = np.zeros(max_steps + 1)
    objectives = np.zeros(max_steps + 1)
    objective = np.inf
    accepted_loss = np.inf
    step_length = 1.0
    directional_derivative = 0.0
    pair_count = 0
    for step in range(max_steps + 1):
        for i in range(size):
            trial_weights[i] = weights[i] + step_length * direction[i]
        trial_loss = trial_objective = compute_loss_and_gradient(
            graph, trial_weights, tiles, loss_code, trial_gradient
        )
        for i in range(size):
            trial_objective += l2 * trial_weights[i] * trial_weights[i]
            trial_gradient[i] += 2.0 * l2 * trial_weights[i]
        if trial_objective < objective + _ARMIJO_CONSTANT * step_length * directional_derivative:
            index = pair_count % len(curvatures)
            for i in range(size):
                weight_changes[index, i] = trial_weights[i] - weights[i]
                gradient_changes[index, i] = trial_gradient[i] - gradient[i]
                weights[i] = trial_weights[i]
                gradient[i] = trial_gradient[i]
                direction[i] = -trial_gradient[i]
            curvatures[index] = _compute_dot_product(weight_changes[index], gradient_changes[index])
            if curvatures[index] > 0.0:
                pair_count += 1
            # This is the two-loop recursion of Nocedal and Wright, algorithm 7.4.
            oldest_pair = max(pair_count - _HISTORY_SIZE, 0)
            for pair in range(pair_count - 1, oldest_pair - 1, -1):
                index = pair % len(curvatures)
                alphas[index] = (
                    _compute_dot_product(weight_changes[index], direction) / curvatures[index]
                )
                _add_scaled_vector(direction, -alphas[index], gradient_changes[index])
            _solve_cholesky(cholesky_factor, direction)
            for pair in range(oldest_pair, pair_count):
                index = pair % len(curvatures)
                beta = _compute_dot_product(gradient_changes[index], direction) / curvatures[index]
                _add_scaled_vector(direction, alphas[index] - beta, weight_changes[index])
            directional_derivative = _compute_dot_product(direction, gradient)
            objective = trial_objective
            accepted_loss = trial_loss
            step_length = min(1.0, 4.0 * step_length)
        else:
            # Backtrack by quadratic interpolation, with the factor clipped to [0.1, 0.5].
            shrink_factor = (
                -0.5
                * directional_derivative
                * step_length
                / (trial_objective - objective - directional_derivative * step_length)
            )
            step_length *= min(shrink_factor, 0.5) if shrink_factor > 0.1 else 0.1
        losses[step] = accepted_loss
        objectives[step] = objective
        should_stop = False
        if step >= _CONVERGENCE_WINDOW:
            should_stop = objective > objectives[step - _CONVERGENCE_WINDOW] * (1 - tolerance)
        if step >= _EXTRAPOLATION_WINDOW:
            decrease = objectives[step - _EXTRAPOLATION_WINDOW] - objective
            should_stop |= (
                decrease > 0
                and accepted_loss - _EXTRAPOLATION_FACTOR * decrease > early_termination_threshold
            )
        if should_stop or not directional_derivative < 0.0:
            return losses[: step + 1]
    return losses
