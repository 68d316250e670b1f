"""Optuna's NSGA-II over scikit-learn MLPs, minimizing validation error and size.

A trial samples a size and trains the widest network within it, so no fit exceeds the size caps.
The best models are refitted on all rows after the deadline.
"""

import copy
import time

import optuna
from sklearn.neural_network import MLPClassifier, MLPRegressor

from experiments.bench.tasks import (
    SIZE_CAPS,
    BestCandidates,
    count_dense_synapses,
    find_largest_widths,
)

PACKAGES = ("optuna", "scikit-learn")


def warm_up():
    optuna.logging.set_verbosity(optuna.logging.ERROR)


def _compute_predictions(task, model, x):
    return model.predict_proba(x) if task.class_count else task.decode_outputs(model.predict(x))


def run_search(task, deadline):
    best_candidates = BestCandidates()
    train_indices, validation_indices = task.split_indices
    input_count = task.input_variants[0].x.shape[1]
    model_class = MLPClassifier if task.class_count else MLPRegressor

    def run_trial(trial):
        size_cap = trial.suggest_categorical("cap", SIZE_CAPS)
        max_size = int(size_cap * trial.suggest_categorical("fill", (1.0, 0.75)))
        second_width_ratio = trial.suggest_categorical("second", (0, 0.5))
        widths = find_largest_widths(input_count, task.output_count, max_size, second_width_ratio)
        size = count_dense_synapses(input_count, widths, task.output_count)
        if size > SIZE_CAPS[-1]:
            raise optuna.TrialPruned
        solver = trial.suggest_categorical("solver", ("lbfgs", "adam"))
        epoch_count = trial.suggest_int("passes", 200, 1500, log=True)
        if solver == "adam":
            epoch_count = max(20, epoch_count * 600 // max(len(train_indices), 600))
        model = model_class(
            hidden_layer_sizes=widths,
            activation=trial.suggest_categorical("activation", ("tanh", "relu", "logistic")),
            solver=solver,
            alpha=trial.suggest_float("alpha", 1e-6, 3, log=True),
            learning_rate_init=trial.suggest_float("rate", 3e-3, 5e-2, log=True),
            max_iter=epoch_count,
            tol=1e-7,
            n_iter_no_change=30,
            random_state=trial.number,
        )
        inputs = task.input_variants[trial.suggest_categorical("view", (0, 1))]
        model.fit(inputs.x[train_indices], task.scaled_y[train_indices])
        predictions = _compute_predictions(task, model, inputs.x[validation_indices])
        validation_error = task.compute_validation_error(predictions)
        best_candidates.add_candidate(size, validation_error, (model, inputs))
        return validation_error, size

    sampler = optuna.samplers.NSGAIISampler(population_size=16, seed=task.seed)
    study = optuna.create_study(directions=["minimize"] * 2, sampler=sampler)
    study.optimize(run_trial, timeout=deadline - time.monotonic(), catch=(ValueError,))

    def refit_and_predict(candidate):
        trained_model, inputs = candidate
        model = copy.deepcopy(trained_model)
        model.set_params(warm_start=True, max_iter=max(10, model.max_iter // 4))
        model.set_params(learning_rate_init=model.learning_rate_init / 5)
        model.fit(inputs.x, task.scaled_y)
        return _compute_predictions(task, model, inputs.x_holdout)

    return best_candidates.collect_predictions(refit_and_predict)
