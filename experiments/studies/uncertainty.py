"""Measure the prediction spread of 100 random topologies inside and outside the training range."""

import numpy as np
import pandas as pd

import evowire
from experiments.output import create_figure, save_figure, save_page


def compute_true_function(x):
    return np.sin(3 * x) + 0.3 * x


def main():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 60)
    y = compute_true_function(x) + rng.normal(0, 0.1, 60)
    x_grid = np.linspace(-2.5, 2.5, 501)
    y_true = compute_true_function(x_grid)
    predictions = []
    for seed in range(100):
        row_indices = rng.choice(60, 54, replace=False)
        network = evowire.random_network(1, 30, activations=("tanh", "relu", "gelu"), seed=seed)
        result = evowire.train(
            network, x[row_indices], y[row_indices], steps=2000, decay=True, l2=1e-5
        )
        predictions.append(result.network.predict(x_grid[:, None])[:, 0])
    minimum, p10, median, p90, maximum = np.percentile(predictions, [0, 10, 50, 90, 100], axis=0)

    is_within_percentiles = (p10 <= y_true) & (y_true <= p90)
    is_within_extremes = (minimum <= y_true) & (y_true <= maximum)
    rows = []
    for label, region_mask in (
        ("inside the training range", abs(x_grid) <= 1),
        ("outside it", abs(x_grid) > 1),
    ):
        rows.append(
            {
                "": label,
                "P10-P90 width": (p90 - p10)[region_mask].mean(),
                "min-max width": (maximum - minimum)[region_mask].mean(),
                "P10-P90 coverage": f"{is_within_percentiles[region_mask].mean():.0%}",
                "min-max coverage": f"{is_within_extremes[region_mask].mean():.0%}",
            }
        )
    save_page("uncertainty", "Bands of 100 differently wired networks", pd.DataFrame(rows))

    figure = create_figure(9, 5)
    ax = figure.add_subplot(
        xlabel="x", ylabel="y", title="100 wirings, each trained on 90% of the points"
    )
    ax.fill_between(x_grid, minimum, maximum, color="#dbe7f6", label="min-max")
    ax.fill_between(x_grid, p10, p90, color="#93b8e6", label="P10-P90")
    ax.plot(x_grid, median, color="#1f4f9a", label="median")
    ax.plot(x_grid, y_true, "k--", label="truth")
    ax.plot(x, y, ".", color="crimson", label="training points")
    ax.set_ylim(-3.5, 4)
    ax.legend(loc="upper center", ncols=3)
    save_figure("uncertainty", figure)
