"""Show how vanishing gradients stall a deep sigmoid network that is trained with SGD."""

import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn.datasets import load_iris

import evowire
from evowire.plots.fit import gradients, loss_curves
from experiments.output import create_figure, save_figure, save_page
from experiments.studies.common import KERAS_ACTIVATIONS, build_dense_network


def plot_activations():
    x = np.linspace(-4, 4, 801)
    identity_weights = np.float32([[1], [0]])
    curves = {}
    for activation in KERAS_ACTIVATIONS:
        network = evowire.Stack((evowire.Layer(activation),), (identity_weights, identity_weights))
        curves[activation] = network.predict(x[:, None])[:, 0]
    curves["softmax, beside 0 and 1"] = softmax(np.c_[x, 0 * x, 0 * x + 1], axis=1)[:, 0]
    figure = create_figure(14, 5)
    for ax, (title, y) in zip(figure.subplots(2, 7).flat, curves.items(), strict=True):
        ax.plot(x, y, label="value")
        ax.plot(x, np.gradient(y, x), "--", label="derivative")
        ax.set_title(title, fontsize=10)
        ax.grid(alpha=0.3)
    figure.axes[0].legend()
    save_figure("activations", figure)


def main():
    x, labels = load_iris(return_X_y=True)
    x = (x - x.mean(axis=0)) / x.std(axis=0)
    y = labels / 2
    training_options = {"steps": 5000, "batch_size": 160, "l2": 1e-4}
    median_losses = {}
    median_gradients = {}
    rows = []
    for activation, optimizer, learning_rate in (
        ("sigmoid", "sgd", 0.1),
        ("relu", "sgd", 0.1),
        ("sigmoid", "adam", 0.01),
    ):
        loss_histories = []
        initial_gradients = []
        for seed in range(10):
            network = build_dense_network([4, 4, 4, 4, 1], activation, seed)
            weights = np.random.default_rng(seed).normal(0, 0.3, network.synapses).astype("f")
            network = network.replace_weights(weights)
            initial_gradients.append(evowire.gradient_by_depth(network, x, y))
            result = evowire.train(
                network, x, y, optimizer=optimizer, learning_rate=learning_rate, **training_options
            )
            loss_histories.append(result.losses)
        label = f"{activation}, {optimizer}"
        median_losses[label] = np.median(loss_histories, axis=0)
        layer_gradients = np.median(initial_gradients, axis=0)
        median_gradients[activation] = layer_gradients
        stalled_count = sum(losses[-1] > 0.9 * y.var() for losses in loss_histories)
        rows.append(
            {
                "network": label,
                "loss at step 500": float(median_losses[label][499]),
                "at step 5,000": float(median_losses[label][-1]),
                "runs no better than the mean": f"{stalled_count} of 10",
                "first layer's gradient / last's": layer_gradients[0] / layer_gradients[-1],
            }
        )
    save_page("depth", "A 4-4-4-4-1 network on Iris", "Medians of 10 seeds.", pd.DataFrame(rows))
    figure = create_figure(11, 4.2)
    loss_ax, gradient_ax = figure.subplots(1, 2)
    loss_curves(median_losses, loss_ax)
    gradients(median_gradients, gradient_ax).set_title("Gradient by layer, before training")
    save_figure("depth", figure)
    plot_activations()
