"""Test whether evolved topologies still have lower error than random ones after retraining."""

from itertools import product

import numpy as np
import pandas as pd

import evowire
from experiments.output import create_figure, save_figure, save_page
from experiments.studies.common import compute_rmse, get_scaled_split

SHARED_SETTINGS = {
    # Under the default activations, both problems would be solved by the search for a law.
    "activations": ("tanh", "gelu", "relu"),
    "max_synapses": 60,
    "generations": 40,
    "population": 32,
    "teacher": False,
    "refit": False,
}
SEARCH_VARIANTS = {
    "1 objective": {"objectives": ("train_error",)},
    "2 objectives": {"objectives": ("train_error", "test_error")},
    "3 objectives": {"objectives": ("train_error", "test_error", "synapses")},
    "random wiring": {"strategy": "random"},
}
RMSE_COLUMN = "holdout RMSE"
RETRAINED_RMSE_COLUMN = "holdout RMSE, retrained from fresh weights"


def measure_retrained_error(run, model):
    """Return the holdout RMSE of `model` after reinitializing its weights and retraining.

    The best of five initializations is selected by validation error.
    """
    x_train, y_train = get_scaled_split(run, "train")
    networks = []
    for seed in range(5):
        network = evowire.reset(model.network, seed)
        for options in ({"steps": 3000, "decay": True}, {"steps": 300, "optimizer": "bfgs"}):
            network = evowire.train(network, x_train, y_train, l2=1e-8, **options).network
        networks.append(network)

    def compute_split_error(network, split_name):
        x, y = get_scaled_split(run, split_name)
        scaled_rmse = np.nan_to_num(compute_rmse(network.predict(x), y), nan=np.inf)
        return scaled_rmse * run.schema.targets[0].scale

    best_network = min(networks, key=lambda network: compute_split_error(network, "test"))
    return compute_split_error(best_network, "holdout")


def plot_errors(table):
    figure = create_figure(11, 4.5)
    problem_groups = table.groupby("problem", sort=False)
    for ax, (problem, problem_table) in zip(figure.subplots(1, 2), problem_groups, strict=True):
        positions, search_names = pd.factorize(problem_table["search"])
        for offset, column, label in (
            (-0.12, RMSE_COLUMN, "as found"),
            (0.12, RETRAINED_RMSE_COLUMN, "retrained from fresh weights"),
        ):
            ax.plot(positions + offset, problem_table[column], "o", alpha=0.7, label=label)
        ax.set(
            title=problem,
            ylabel="holdout RMSE",
            yscale="log" if problem_table[RMSE_COLUMN].min() < 0.1 else "linear",
        )
        ax.set_xticks(range(len(search_names)), search_names)
        ax.legend()
    save_figure("optimal-wiring", figure)


def main():
    rows = []
    for problem, seed in product(("sum-of-squares", "friedman"), range(5)):
        for search_name, settings in SEARCH_VARIANTS.items():
            run = evowire.evolve(problem, seed=seed, split_seed=seed, **SHARED_SETTINGS, **settings)
            model = run.pick()
            rows.append(
                {
                    "problem": problem,
                    "search": search_name,
                    "seconds": run.state.seconds,
                    "synapses": model.synapses,
                    RMSE_COLUMN: model.holdout_error,
                    RETRAINED_RMSE_COLUMN: measure_retrained_error(run, model),
                }
            )
    table = pd.DataFrame(rows)
    save_page(
        "optimal-wiring",
        "Evolved against random wiring",
        "The recommended network; medians of 5 seeds.",
        table.groupby(["problem", "search"], sort=False).median().reset_index(),
    )
    plot_errors(table)
