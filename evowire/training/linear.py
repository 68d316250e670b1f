"""Training linear networks to convergence, at any size.

A candidate's default budget is too small for a linear model with hundreds of inputs to converge,
and its default L2 penalty is too weak if there are few rows per input.
"""

from dataclasses import replace

import numpy as np
from scipy.optimize import minimize

from evowire.data.rows import Rows
from evowire.losses import SQUARED_LOSS
from evowire.network.graph import FeedforwardNetwork, Graph
from evowire.network.stack import Stack
from evowire.training.compiled.engine import GraphEvaluator

MIN_LINEAR_SYNAPSES = 50  # The search finds a smaller linear model without this module.
# The penalties decrease from 1, which halves a standardised input's weight, to 4e-9.
_L2_PATH = 0.2 ** np.arange(13)
_MAX_LOSS_RATIO = 1.02  # Above this multiple of the best test loss, weaker penalties overfit.
_RIDGE_PENALTY = 3.0  # times the row count, for a network that reads all inputs
_MAX_RIDGE_STEPS = 40
_MIN_LOSS = 1e-7  # Below this loss, float32 rounding would make a network fail verification.
_FIT_BUDGET = 2e9  # One fit processes this many synapses × rows × steps, in under a second.
_MIN_PATH_STEPS = 20
_MIN_REFIT_STEPS = 5
_MAX_STEPS = 200
_RELATIVE_TOLERANCE = 1e-6


def fit_regularization_path[N: FeedforwardNetwork](
    network: N, train_rows: Rows, test_rows: Rows
) -> N:
    """Return the linear `network` fitted on `train_rows` with the L2 penalty of lowest test loss.

    The penalties of `_L2_PATH` are tried in decreasing order and scored on `test_rows`. A surrogate
    loss (`--error mae` or `max`) is replaced by the squared loss.
    """
    if train_rows.loss.is_surrogate:
        train_rows = replace(train_rows, loss=SQUARED_LOSS)
        test_rows = replace(test_rows, loss=SQUARED_LOSS)
    best_network = network
    best_loss = np.inf
    for l2 in _L2_PATH / train_rows.y.shape[1]:
        network = _fit_lbfgs(network, train_rows, l2, _MIN_PATH_STEPS)
        loss = GraphEvaluator(network.to_graph(), test_rows).compute_loss()
        if loss < best_loss:
            best_network = network
            best_loss = loss
        if loss > _MAX_LOSS_RATIO * best_loss or loss < _MIN_LOSS:
            break
    return best_network


def fit_ridge_network(rows: Rows, graph: Graph | None = None) -> Graph:
    """Return the linear `graph`, by default of all inputs, fitted on `rows` with a fixed penalty.

    The penalty is lower for fewer inputs, each of which needs a larger weight.
    """
    input_count, output_count = rows.x.shape[1], rows.y.shape[1]
    graph = graph or Stack((), (np.zeros((input_count + 1, output_count), "f"),)).to_graph()
    l2 = _RIDGE_PENALTY / len(rows) * (len(graph.used_inputs) / input_count) ** 0.5
    return _fit_lbfgs(graph, rows, l2, _MIN_PATH_STEPS, _MAX_RIDGE_STEPS)


def refit_linear_network[N: FeedforwardNetwork](
    network: N, train_rows: Rows, refit_rows: Rows
) -> N:
    """Return `network` fitted on `refit_rows`, with the L2 penalty of its fit on `train_rows`.

    That penalty follows from the optimality condition, gradient + 2 · l2 · weights = 0, and is
    rescaled by `len(train_rows) / len(refit_rows)`.
    """
    graph = network.to_graph()
    weights = np.where(graph.bias_mask, 0.0, graph.weights)
    gradient = GraphEvaluator(graph, train_rows).compute_gradient()
    l2 = -(gradient @ weights) / (2 * weights @ weights + 1e-30)
    l2 = max(float(l2), 0.0) * len(train_rows) / len(refit_rows)
    return _fit_lbfgs(network, refit_rows, l2, _MIN_REFIT_STEPS)


def _fit_lbfgs[N: FeedforwardNetwork](
    network: N, rows: Rows, l2: float, min_steps: int, max_steps: int = _MAX_STEPS
) -> N:
    """Return `network` fitted to minimize the mean loss on `rows` plus `l2` × Σ weights².

    Biases are not penalized. The limit on objective evaluations follows from `_FIT_BUDGET`, clipped
    to [`min_steps`, `max_steps`].
    """
    graph = network.to_graph()
    penalties = np.where(graph.bias_mask, 0.0, l2)
    # SciPy's tolerance is absolute for values below 1, so the objective starts near 1.
    initial_objective = GraphEvaluator(graph, rows).compute_loss() + penalties @ graph.weights**2
    objective_scale = max(initial_objective, _MIN_LOSS)

    def compute_objective(weights: np.ndarray) -> tuple[float, np.ndarray]:
        evaluator = GraphEvaluator(graph.replace_weights(weights.astype(np.float32)), rows)
        objective = evaluator.compute_loss() + penalties @ weights**2
        gradient = evaluator.compute_gradient() + 2 * penalties * weights
        return objective / objective_scale, gradient / objective_scale

    steps = int(np.clip(_FIT_BUDGET / (graph.synapses * len(rows)), min_steps, max_steps))
    options = {"maxfun": steps, "ftol": _RELATIVE_TOLERANCE, "gtol": 0.0}
    initial_weights = graph.weights.astype(float)
    result = minimize(
        compute_objective, initial_weights, jac=True, method="L-BFGS-B", options=options
    )
    return network.replace_weights(result.x.astype(np.float32))
