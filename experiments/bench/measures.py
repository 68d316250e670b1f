"""Check that a run optimizes the requested metric: maximum or mean absolute error, or recall."""

import warnings

import numpy as np
import pandas as pd

import evowire
from experiments.output import save_page

SEED_COUNT = 3
HOLDOUT_ROW_COUNT = 100_000
# Under the default activations, a run would find the smooth function's exact law.
ACTIVATIONS = ("tanh", "gelu", "relu", "exponential", "sin", "square", "product")
SEARCH_SETTINGS = {"max_synapses": 25, "generations": 40, "activations": ACTIVATIONS}


def generate_smooth_data(row_count, rng):
    x = rng.uniform(0, 1, (row_count, 3))
    return x, np.sqrt(1 + 8 * x[:, 0] * x[:, 1]) / (0.4 + x[:, 2] + x[:, 0] ** 2)


def generate_data_with_outliers(row_count, rng):
    """Return x, Friedman's function of x, and that function with noise and 5% outliers."""
    x = rng.random((row_count, 5))
    y = 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + x[:, 3:] @ [10, 5]
    noise = rng.normal(0, 0.2, row_count)
    is_outlier = rng.random(row_count) < 0.05
    return x, y, y + noise + np.where(is_outlier, rng.uniform(20, 60, row_count), 0)


def generate_imbalanced_data(row_count, rng):
    y = rng.random(row_count) < 0.02
    return rng.normal(size=(row_count, 6)) + np.outer(y, [1.5, 1, 0.5, 0, 0, 0]), y


def run_trial(seed):
    rng = np.random.default_rng(seed)
    row = {"seed": str(seed)}

    x, y = generate_smooth_data(3000, rng)
    x_holdout, y_true = generate_smooth_data(HOLDOUT_ROW_COUNT, rng)
    for metric in ("rmse", "max"):
        run = evowire.evolve(x, y, error=metric, seed=seed, **SEARCH_SETTINGS)
        residuals = run.predict(x_holdout, max_synapses=25) - y_true
        row[f"maximum absolute error, {metric}"] = abs(residuals).max()

    x, _, y = generate_data_with_outliers(2000, rng)
    x_holdout, y_true, _ = generate_data_with_outliers(HOLDOUT_ROW_COUNT, rng)
    for metric in ("rmse", "mae"):
        run = evowire.evolve(x, y, error=metric, seed=seed, **SEARCH_SETTINGS)
        row[f"mean absolute error, {metric}"] = abs(run.predict(x_holdout) - y_true).mean()

    x, y = generate_imbalanced_data(10_000, rng)
    x_holdout, y_true = generate_imbalanced_data(HOLDOUT_ROW_COUNT, rng)
    run = evowire.evolve(x, y, recall=0.9, seed=seed, **SEARCH_SETTINGS)
    return row | {"recall": run.predict(x_holdout)[y_true].mean()}


def main(arguments):
    warnings.simplefilter("ignore")
    save_page(
        "measures",
        "Metrics other than RMSE",
        f"Networks of at most 25 synapses after 40 generations, on {HOLDOUT_ROW_COUNT:,} new rows. "
        "The search for laws is off. "
        "The maximum absolute error is on a smooth function. The mean absolute error is against "
        "the noise-free function, where 5% of the training targets were outliers. The recall is "
        "that of `--recall 0.9` with 2% positives, 40 of them among the test rows, which makes its "
        "standard error 0.05.",
        pd.DataFrame(map(run_trial, range(SEED_COUNT))),
    )
