"""Fits of a graph's weights under a Gaussian prior that is centred on their present values."""

import numpy as np
from scipy.optimize import Bounds, minimize

from evowire.data.rows import Rows
from evowire.network.graph import Graph
from evowire.network.monotonicity import compute_required_signs
from evowire.training.compiled.engine import CompiledEngine, GraphEvaluator

_FIT_BUDGET = 5e8  # One fit processes at most this many synapses × rows × steps.
_STEP_RANGE = (15, 300)
_CURVATURE_BLOCK_SIZE = 128
_MIN_RELATIVE_CURVATURE = 1e-4  # A saturated neuron's weights may move no further than this allows.
_MIN_LOSS = 1e-12
_HISTORY_SIZE = 30


class AnchoredFitter:
    """Fits the weights of `anchor`, whose wiring and monotonicity in `directions` it keeps.

    The prior is equally wide for each weight's effect on the outputs of `reference_rows`, so it
    does not depend on how the neurons happen to be scaled.
    """

    def __init__(self, anchor: Graph, reference_rows: Rows, directions: np.ndarray | None) -> None:
        self.anchor = anchor
        evaluator = GraphEvaluator(anchor, reference_rows)
        indices = np.arange(anchor.synapses)
        blocks = np.split(indices, indices[_CURVATURE_BLOCK_SIZE::_CURVATURE_BLOCK_SIZE])
        curvatures = np.concatenate(
            [evaluator.compute_curvature(0, block).diagonal() for block in blocks]
        )
        min_curvature = _MIN_RELATIVE_CURVATURE * curvatures.mean() + 1e-12
        self._step_sizes = np.maximum(curvatures, min_curvature) ** -0.5
        signs = None if directions is None else compute_required_signs(anchor, directions)
        signs = np.zeros(anchor.synapses) if signs is None else signs
        # A constrained weight keeps a trace of its sign, from which the proof reads a direction.
        limits = -(1 - 1e-4) * anchor.weights / self._step_sizes
        self._bounds = Bounds(
            np.where(signs > 0, limits, -np.inf), np.where(signs < 0, limits, np.inf)
        )

    def fit(self, initial_network: Graph, rows: Rows, prior_strength: float) -> Graph:
        """Return the graph of lowest loss on `rows` plus the prior, starting at `initial_network`.

        `prior_strength` is the number of rows that the prior is worth for each weight.
        """
        initial_loss = max(CompiledEngine().compute_loss(initial_network, rows), _MIN_LOSS)
        schedule = rows.loss.scale_schedule
        loss_scale = schedule[len(schedule) // 2] * rows.loss.compute_residual_scale(initial_loss)
        l2 = prior_strength / len(rows) / 2
        unit = initial_loss**0.5  # In this unit, SciPy's first step and its tolerances are apt.

        def build_graph(offsets: np.ndarray) -> Graph:
            return self.anchor.replace_weights(
                self.anchor.weights + unit * offsets * self._step_sizes
            )

        def compute_objective(offsets: np.ndarray) -> tuple[float, np.ndarray]:
            evaluator = GraphEvaluator(build_graph(offsets), rows, loss_scale)
            objective = evaluator.compute_loss() / initial_loss + l2 * offsets @ offsets
            gradient = evaluator.compute_gradient() * self._step_sizes / unit + 2 * l2 * offsets
            if not np.isfinite(objective + gradient.sum()):
                return 1e10, np.zeros(len(offsets))  # The line search then takes a shorter step.
            return objective, gradient

        step_count = np.clip(_FIT_BUDGET / (self.anchor.synapses * len(rows)), *_STEP_RANGE)
        result = minimize(
            compute_objective,
            (initial_network.weights - self.anchor.weights) / self._step_sizes / unit,
            jac=True,
            method="L-BFGS-B",
            bounds=Bounds(self._bounds.lb / unit, self._bounds.ub / unit),
            options={"maxfun": int(step_count), "maxcor": _HISTORY_SIZE, "ftol": 1e-7},
        )
        return build_graph(result.x)
