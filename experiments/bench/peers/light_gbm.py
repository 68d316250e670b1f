"""LightGBM, tuned on the validation rows for each size cap, and without a cap.

A tree's size is its count of thresholds and leaves. As with synapses, topology is not counted.
"""

from itertools import product
from typing import NamedTuple

import lightgbm
import numpy as np

from experiments.bench.tasks import ALL_SIZE_CAPS


class Hyperparameters(NamedTuple):
    """One grid point. The fields have LightGBM's parameter names."""

    num_leaves: int
    learning_rate: float
    min_data_in_leaf: int
    feature_fraction_bynode: float


PACKAGES = ("lightgbm",)
SMALL_MODEL_GRID = [
    Hyperparameters(leaf_count, learning_rate, 5, 1.0)
    for leaf_count, learning_rate in product((2, 3, 4, 6, 8, 13, 25, 50), (0.15, 0.4, 0.7, 1.0))
]
LARGE_MODEL_GRID = [
    Hyperparameters(leaf_count, 0.05, min_leaf_size, 0.6)
    for leaf_count, min_leaf_size in product((6, 31), (5, 20))
]


def warm_up():
    pass


def _train_booster(task, row_indices, hyperparameters, round_count, **train_options):
    parameters = hyperparameters._asdict() | {
        "objective": {0: "l2", 2: "binary"}.get(task.class_count, "multiclass"),
        "num_class": task.output_count,
        "num_threads": 1,
        "verbose": -1,
    }
    dataset = lightgbm.Dataset(task.x[row_indices], task.y[row_indices])
    return lightgbm.train(parameters, dataset, round_count, **train_options)


def _compute_validation_curve(task, hyperparameters, round_count):
    """Return the validation loss after each of at most `round_count` boosting rounds."""
    train_indices, validation_indices = task.split_indices
    history = {}
    _train_booster(
        task,
        train_indices,
        hyperparameters,
        round_count,
        valid_sets=[lightgbm.Dataset(task.x[validation_indices], task.y[validation_indices])],
        callbacks=[lightgbm.record_evaluation(history), lightgbm.early_stopping(60, verbose=False)],
    )
    return np.array(*history["valid_0"].values())


def run_search(task, deadline):
    """Return holdout predictions by size cap. The whole grid runs, regardless of `deadline`."""
    trials_by_cap = {size_cap: [] for size_cap in (*ALL_SIZE_CAPS, "any")}
    for hyperparameters in (*SMALL_MODEL_GRID, *LARGE_MODEL_GRID):
        size_per_round = (2 * hyperparameters.num_leaves - 1) * task.output_count
        if hyperparameters in LARGE_MODEL_GRID:
            max_round_count = 2000
        else:
            max_round_count = max(ALL_SIZE_CAPS) // size_per_round
        if max_round_count == 0:
            continue
        curve = _compute_validation_curve(task, hyperparameters, max_round_count)
        for size_cap, trials in trials_by_cap.items():
            losses = curve if size_cap == "any" else curve[: size_cap // size_per_round]
            if len(losses):
                trials.append((losses.min(), int(losses.argmin()) + 1, hyperparameters))
    predictions_by_cap = {}
    for size_cap, trials in trials_by_cap.items():
        if not trials:
            continue
        _, round_count, hyperparameters = min(trials)
        booster = _train_booster(task, slice(None), hyperparameters, round_count)
        predictions = booster.predict(task.x_holdout)
        if task.class_count == 2:
            predictions = np.c_[1 - predictions, predictions]
        predictions_by_cap[size_cap] = predictions
        if size_cap == "any":
            trees = booster.dump_model()["tree_info"]
            predictions_by_cap["any size"] = sum(2 * tree["num_leaves"] - 1 for tree in trees)
    return predictions_by_cap
