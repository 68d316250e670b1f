"""Compare evolution with Keras models whose hyperparameters are all sampled at random."""

import numpy as np
import pandas as pd

import evowire
from experiments.output import RESULTS_DIRECTORY, create_figure, save_figure, save_page
from experiments.studies.common import KERAS_ACTIVATIONS, compute_rmse, get_scaled_split

# Hundreds of fits require the compiled engine, so the searches use only activations that it has.
SEARCH_SPACE = {
    "genome": "layers",
    "activations": KERAS_ACTIVATIONS,
    "layers": {"depth": (1, 10), "width": (1, 10)},
}
SEARCH_BUDGET = {
    "population": 30,
    "generations": 20,
    "teacher": False,
    "refit": False,
    "max_synapses": 1200,
}


def evaluate_random_keras_models(run):
    """Train 20 random models on the data of `run`, save their summaries and return their errors."""
    x_train, y_train = get_scaled_split(run, "train")
    x_holdout, y_holdout = get_scaled_split(run, "holdout")
    rows = []
    summary_lines = []
    for seed in range(20):
        network = evowire.random_layers(
            10, 10, 10, seed=seed, activations="all", initializers="all"
        )
        summary_lines.append(f"Model {seed + 1}: {network.summary()}")
        network.to_keras().summary(print_fn=summary_lines.append, line_length=72)
        result = evowire.train(network, x_train, y_train, steps=1000, decay=True, engine="keras")
        predictions = result.network.predict(x_holdout)
        rmse = compute_rmse(predictions, y_holdout) * run.schema.targets[0].scale
        rows.append(
            {
                "model": seed + 1,
                "widths": "-".join(map(str, network.widths)),
                "synapses": network.synapses,
                "holdout RMSE": rmse if np.isfinite(rmse) else "diverged",
            }
        )
    summaries_path = RESULTS_DIRECTORY / "left-to-chance-summaries.txt"
    summaries_path.write_text("\n".join(summary_lines), "utf-8")
    return pd.DataFrame(rows)


def run_recorded_search(strategy, seed):
    """Return a run, and the synapse count and validation RMSE of every evaluated network."""
    evaluations = []

    def record_evaluation(network, train_rows, test_rows):
        """Record `network` and return a constant, so that this objective affects no ranking."""
        rmse = compute_rmse(network.predict(test_rows.x), test_rows.y[:, 0])
        evaluations.append((network.synapses, rmse))
        return 0.0

    run = evowire.evolve(
        "friedman",
        strategy=strategy,
        seed=seed,
        objectives=["test_error", "synapses", record_evaluation],
        **SEARCH_SPACE,
        **SEARCH_BUDGET,
    )
    sizes, scaled_errors = np.array(evaluations).T
    return run, sizes, scaled_errors * run.schema.targets[0].scale


def main():
    rows = []
    figure = create_figure(8, 5)
    ax = figure.add_subplot(
        xlabel="synapses",
        ylabel="RMSE",
        xscale="log",
        ylim=(0.8, 5.5),
        title="friedman: 600 models each",
    )
    for strategy, label, color in (
        ("random", "chance", "#8c96a3"),
        ("nsga2", "evolution", "#1f6fd0"),
    ):
        for seed in range(3):
            run, sizes, errors = run_recorded_search(strategy, seed)
            holdout_errors = [
                run.pick(max_synapses=size_cap).holdout_error for size_cap in (30, 60, 1200)
            ]
            rows.append((label, run.state.seconds, np.median(errors), *holdout_errors))
        ax.plot(sizes, errors, ".", color=color, alpha=0.3, label=f"{label}: each model, test rows")
        ax.step(
            [model.synapses for model in run.size_error_front],
            [model.holdout_error for model in run.size_error_front],
            where="post",
            color=color,
            lw=2,
            label=f"{label}: front, holdout rows",
        )
    ax.axhline(1, color="k", ls=":", label="the noise")
    ax.set_xticks([15, 30, 60, 120, 240, 480], [15, 30, 60, 120, 240, 480])
    ax.set_xticks([], minor=True)
    ax.legend(loc="upper right")
    save_figure("left-to-chance", figure)
    columns = [
        "search",
        "seconds",
        "median model, test RMSE",
        "holdout RMSE within 30 synapses",
        "holdout RMSE within 60",
        "holdout RMSE at any size",
    ]
    table = pd.DataFrame(rows, columns=columns)
    save_page(
        "left-to-chance",
        "Random search against evolution",
        "600 models on `friedman`; medians of 3 seeds.",
        table.groupby("search", sort=False).median().reset_index(),
        "Twenty Keras models with any activation and initializer:",
        evaluate_random_keras_models(run),
    )
