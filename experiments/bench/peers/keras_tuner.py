"""KerasTuner's random search. Trials cycle through `SIZE_CAPS`, using the widest model that fits.

30 seconds allow about 20 fits, which is too few for its Bayesian and Hyperband tuners.
"""

import tempfile
import time
from itertools import cycle

import keras
import keras_tuner
import numpy as np

from experiments.bench.tasks import SIZE_CAPS, BestCandidates, find_largest_widths

PACKAGES = ("keras-tuner", "keras", "tensorflow")
STEP_COUNT = 3000
BATCH_SIZE = 64


def fit_in_one_call(model, x, y, step_count, batch_size, learning_rate, loss="mse"):
    """Train `model` with all `step_count` steps in one TensorFlow call, the fastest `fit` mode."""
    if batch_size < len(x):
        row_indices = np.random.default_rng(0).integers(len(x), size=step_count * batch_size)
    else:
        row_indices = np.tile(np.arange(len(x)), step_count)
    optimizer = keras.optimizers.Adam(learning_rate)
    model.compile(optimizer, loss, steps_per_execution=step_count, jit_compile=False)
    model.fit(
        x[row_indices].astype("float32"),
        y[row_indices].astype("float32"),
        batch_size=min(batch_size, len(x)),
        shuffle=False,
        verbose=0,
    )


def warm_up():
    model = keras.Sequential([keras.layers.Dense(1)])
    fit_in_one_call(model, np.ones((2, 1)), np.ones(2), 1, 2, 0.01)


def run_tuner(run_trial, deadline, seed):
    """Minimize `run_trial(hyperparameters)` until `deadline`, and return the number of trials."""

    class DeadlineTuner(keras_tuner.RandomSearch):
        def run_trial(self, trial, **_):
            score = run_trial(trial.hyperparameters)
            if time.monotonic() > deadline:
                self.oracle.max_trials = len(self.oracle.trials)
            return score

    with tempfile.TemporaryDirectory() as directory:
        tuner = DeadlineTuner(
            max_trials=10**6, seed=seed, directory=directory, max_consecutive_failed_trials=1
        )
        tuner.search(verbose=0)
        return len(tuner.oracle.trials)


def run_search(task, deadline):
    best_candidates = BestCandidates()
    train_indices, validation_indices = task.split_indices
    size_caps = cycle(SIZE_CAPS)

    def run_trial(hyperparameters):
        inputs = task.input_variants[hyperparameters.Choice("view", [0, 1])]
        activation = hyperparameters.Choice("activation", ["tanh", "gelu", "relu"])
        second_width_ratio = hyperparameters.Choice("second", [0.0, 0.5])
        x = inputs.x
        widths = find_largest_widths(x.shape[1], 1, next(size_caps), second_width_ratio)
        regularizer = keras.regularizers.L2(hyperparameters.Float("l2", 1e-7, 1e-3, sampling="log"))
        hidden_layers = [
            keras.layers.Dense(width, activation, kernel_regularizer=regularizer)
            for width in widths
        ]
        model = keras.Sequential([keras.Input(x.shape[1:]), *hidden_layers, keras.layers.Dense(1)])
        schedule = keras.optimizers.schedules.CosineDecay(
            hyperparameters.Float("rate", 0.01, 0.1, sampling="log"), STEP_COUNT
        )
        fit_in_one_call(
            model, x[train_indices], task.scaled_y[train_indices], STEP_COUNT, BATCH_SIZE, schedule
        )
        predictions = task.decode_outputs(model(x[validation_indices]).numpy())
        validation_error = task.compute_validation_error(predictions)
        best_candidates.add_candidate(model.count_params(), validation_error, (model, inputs))
        return validation_error

    run_tuner(run_trial, deadline, task.seed)

    def refit_and_predict(candidate):
        model, inputs = candidate
        schedule = keras.optimizers.schedules.CosineDecay(0.003, STEP_COUNT)
        fit_in_one_call(model, inputs.x, task.scaled_y, STEP_COUNT, BATCH_SIZE, schedule)
        return task.decode_outputs(model(inputs.x_holdout).numpy())

    return best_candidates.collect_predictions(refit_and_predict)
