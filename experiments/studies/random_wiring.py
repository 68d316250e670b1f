"""Test whether a randomly wired network can learn x1² + x2² from 100 points."""

import pandas as pd

import evowire
from experiments.output import create_figure, save_figure, save_page
from experiments.studies.common import compute_rmse, sample_problem


def plot_network(network, x, y, x_holdout):
    """Plot the wiring of `network`, its predictions for `x_holdout`, and the training points."""
    figure = create_figure(14, 7.5)
    wiring_figure, surface_figure = figure.subfigures(1, 2, width_ratios=(2, 1))
    evowire.draw(network, wiring_figure.add_subplot())
    ax = surface_figure.add_subplot(projection="3d")
    ax.scatter(
        *x_holdout.T,
        network.predict(x_holdout)[:, 0],
        s=3,
        alpha=0.35,
        lw=0,
        depthshade=False,
        label="5,000 predictions",
    )
    ax.scatter(*x.T, y, s=14, color="crimson", depthshade=False, label="100 training points")
    ax.set(xlabel="x1", ylabel="x2", zlabel="y", xticks=[-1, 0, 1], yticks=[-1, 0, 1])
    ax.set_box_aspect(None, zoom=0.85)
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1))
    save_figure("random-wiring", figure)


def main():
    x, y = sample_problem("sum-of-squares", 100, 0)
    x_holdout, y_holdout = sample_problem("sum-of-squares", 5000, 1)
    trained_networks = []
    rows = []
    for seed in range(20):
        initial_network = evowire.random_network(2, 30, biases=2, seed=seed)
        trained_network = evowire.train(initial_network, x, y, steps=5000, decay=True).network
        trained_networks.append(trained_network)
        holdout_rmse = compute_rmse(trained_network.predict(x_holdout), y_holdout)
        rows.append(
            {
                "synapses": trained_network.synapses,
                "RMSE before": compute_rmse(initial_network.predict(x_holdout), y_holdout),
                "RMSE after, 100 training points": compute_rmse(trained_network.predict(x), y),
                "RMSE after, 5,000 new points": holdout_rmse,
            }
        )
    save_page(
        "random-wiring",
        "Twenty randomly wired networks",
        pd.DataFrame(rows).agg(["min", "median", "max"]).reset_index(names=""),
    )
    plot_network(trained_networks[0], x, y, x_holdout)
