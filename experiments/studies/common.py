"""Data, network and error helpers for the studies."""

from itertools import pairwise

import numpy as np

import evowire
from evowire.network.neurons import NEURON_TYPES

KERAS_ACTIVATIONS = tuple(name for name, neuron in NEURON_TYPES.items() if neuron.is_keras_builtin)


def sample_problem(problem_name, row_count, seed):
    table = evowire.PROBLEMS[problem_name].table(row_count, seed)
    return table.iloc[:, :-1].to_numpy(), table["y"].to_numpy()


def compute_rmse(predictions, y_true):
    return float(np.sqrt(np.mean((np.ravel(predictions) - y_true) ** 2)))


def build_dense_network(widths, activation, seed):
    """Return a randomly initialized `Stack`. `widths` includes the input and output counts."""
    matrices = tuple(
        np.zeros((fan_in + 1, fan_out), np.float32) for fan_in, fan_out in pairwise(widths)
    )
    layers = (evowire.Layer(activation),) * (len(widths) - 2)
    return evowire.reset(evowire.Stack(layers, matrices), seed)


def get_scaled_split(run, split_name):
    """Return the scaled (x, y) of `run`. `split_name` is "train", "test" or "holdout"."""
    rows = getattr(run.dataset, f"{split_name}_rows")
    y = rows.y.argmax(axis=1) if run.schema.classes else rows.y[:, 0]
    return rows.x, y
