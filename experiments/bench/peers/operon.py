"""Operon's symbolic regression, configured as in its authors' SRBench entry and their example.

Their entry tunes the symbol set for an hour. Here the two sets split the time budget, and models
are selected from both fronts by validation error. A formula's size is its fitted parameter count.
"""

import time
from typing import NamedTuple

import numpy as np
from pyoperon.sklearn import SymbolicRegressor

from experiments.bench.tasks import ALL_SIZE_CAPS

PACKAGES = ("pyoperon",)
SYMBOL_SETS = ("add,sub,mul,aq,sin", "add,sub,mul,div,sin,cos,exp,log,sqrt,pow")


class Candidate(NamedTuple):
    validation_error: float
    parameter_count: int
    holdout_predictions: np.ndarray


def warm_up():
    pass


def _compute_predictions(task, model, tree, x):
    """Return the predictions of `tree` for `x` in target units, with NaN replaced by the mean.

    As in evowire, they are clipped to the range of `task.y`, extended by 1.5 ranges on each side.
    """
    predictions = task.decode_outputs(model.evaluate_model(tree, x))
    margin = 1.5 * np.ptp(task.y)
    predictions = np.nan_to_num(predictions, nan=task.y.mean())
    return predictions.clip(task.y.min() - margin, task.y.max() + margin)


def run_search(task, deadline):
    train_indices, validation_indices = task.split_indices
    candidates = []
    seconds_per_set = round((deadline - time.monotonic()) / len(SYMBOL_SETS))
    inputs_per_set = (task.input_variants[0], (task.x, task.x_holdout))
    for symbols, (x, x_holdout) in zip(SYMBOL_SETS, inputs_per_set, strict=True):
        model = SymbolicRegressor(
            allowed_symbols=f"{symbols},constant,variable",
            objectives=["r2", "length"],
            optimizer_iterations=1,
            max_evaluations=10**9,
            generations=10**6,
            max_time=seconds_per_set,
            random_state=task.seed,
        ).fit(x[train_indices], task.scaled_y[train_indices])
        for front_entry in model.pareto_front_:
            tree = front_entry["tree"]
            validation_predictions = _compute_predictions(task, model, tree, x[validation_indices])
            candidates.append(
                Candidate(
                    validation_error=task.compute_validation_error(validation_predictions),
                    parameter_count=sum(node.IsLeaf for node in tree.Nodes),
                    holdout_predictions=_compute_predictions(task, model, tree, x_holdout),
                )
            )
    candidates.sort(key=lambda candidate: candidate.validation_error)
    predictions_by_cap = {}
    for size_cap in ALL_SIZE_CAPS:
        for candidate in candidates:
            if candidate.parameter_count <= size_cap:
                predictions_by_cap[size_cap] = candidate.holdout_predictions
                break
    return predictions_by_cap
