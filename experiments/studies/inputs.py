"""Measure the effect of input preprocessing, and compare a fixed architecture with the front."""

from itertools import product

import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn.metrics import log_loss
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

import evowire
from experiments.output import create_figure, save_figure, save_page
from experiments.studies.common import (
    build_dense_network,
    compute_rmse,
    get_scaled_split,
    sample_problem,
)

# Real columns have different units, which these scale factors imitate.
COLUMN_SCALES = 10.0 ** np.array([0, 1, 2, 3, -1, -2, 0, 1, 2, 3])
RMSE_COLUMN = "RMSE on 5,000 new points"


def compare_preprocessing():
    x, y = sample_problem("friedman", 1000, 0)
    x_holdout, y_holdout = sample_problem("friedman", 5000, 1)
    scaled_y = (y - y.mean()) / y.std()
    raw_features = np.vstack([x, x_holdout]) * COLUMN_SCALES
    scaled_features = StandardScaler().fit(raw_features[:1000]).transform(raw_features)
    polynomial_features = PolynomialFeatures(include_bias=False).fit_transform(scaled_features)
    rows = []
    for features_label, features in (
        ("raw", raw_features),
        ("scaled", scaled_features),
        ("squares and products", polynomial_features),
    ):
        for network_label, hidden_widths in (("linear", []), ("8 tanh units", [8])):
            errors = []
            for seed in range(5):
                network = build_dense_network([features.shape[1], *hidden_widths, 1], "tanh", seed)
                result = evowire.train(
                    network, features[:1000], scaled_y, steps=4000, decay=True, l1=3e-4
                )
                predictions = result.network.predict(features[1000:]) * y.std() + y.mean()
                errors.append(compute_rmse(predictions, y_holdout))
            rows.append((features_label, network_label, network.synapses, np.median(errors)))
    return pd.DataFrame(rows, columns=["inputs", "network", "synapses", RMSE_COLUMN])


def score_classifier(run, network, split_name):
    x, y = get_scaled_split(run, split_name)
    probabilities = softmax(network.predict(x), axis=1)
    accuracy = (probabilities.argmax(axis=1) == y).mean()
    return {"log loss": log_loss(y, probabilities), "accuracy": f"{accuracy:.1%}"}


def train_fixed_architecture(run):
    """Return the 21-8-3 ReLU network with the lowest validation log loss in 15 fits."""
    x, y = get_scaled_split(run, "train")
    networks = []
    for seed, l2_penalty in product(range(5), (1e-4, 1e-3, 1e-2)):
        network = build_dense_network([21, 8, 3], "relu", seed)
        result = evowire.train(
            network, x, y, task="classification", steps=3000, decay=True, l2=l2_penalty
        )
        networks.append(result.network)
    return min(networks, key=lambda network: score_classifier(run, network, "test")["log loss"])


def main():
    run = evowire.evolve("waveform", generations=80, refit=False)
    fixed_network = train_fixed_architecture(run)
    networks = {
        "21-8-3 relu, best of 15 fits": fixed_network,
        "evolved, recommended": run.pick().network,
    }
    for size_cap in (25, 50, fixed_network.synapses):
        networks[f"evolved, within {size_cap}"] = run.pick(max_synapses=size_cap).network
    classifier_rows = [
        {"network": label, "synapses": network.synapses} | score_classifier(run, network, "holdout")
        for label, network in networks.items()
    ]
    preprocessing_table = compare_preprocessing()
    save_page(
        "inputs",
        "The effect of input preprocessing",
        "`friedman` with its columns in mixed units; medians of 5 seeds.",
        preprocessing_table,
        "`waveform`, on 5,000 holdout rows.",
        pd.DataFrame(classifier_rows),
    )
    figure = create_figure(12, 4.5)
    bar_ax, front_ax = figure.subplots(1, 2, width_ratios=(2, 3))
    bar_heights = preprocessing_table.pivot_table(RMSE_COLUMN, "inputs", "network", sort=False)
    bar_heights.plot.bar(ax=bar_ax, rot=0, ylabel="RMSE (the noise is 1)", title="friedman")
    fixed_loss = score_classifier(run, fixed_network, "holdout")["log loss"]
    run.draw("pareto", front_ax).plot(
        fixed_network.synapses, fixed_loss, "D", color="crimson", label="21-8-3 relu (holdout)"
    )
    front_ax.legend()
    save_figure("inputs", figure)
