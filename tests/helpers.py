"""Shared test data, networks and command-line runners."""

import contextlib
import io
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pandas as pd

import evowire
from evowire import cli
from evowire.data.loading import load_dataset
from evowire.data.rows import Rows
from evowire.losses import LOGISTIC_LOSS, SQUARED_LOSS
from evowire.network.graph_editing import extend_graph
from evowire.network.neurons import ACTIVATION_NAMES
from evowire.settings import parse_settings
from evowire.training.compiled.engine import CompiledEngine
from evowire.training.trainer import Trainer

SMALL_SEARCH_SETTINGS = {
    "generations": 3,
    "population": 8,
    "max_synapses": 40,
    "teacher": False,
    "jobs": 1,
}
SMALL_SEARCH_OPTIONS = ["--population", "8", "--max-synapses", "30", "--no-teacher"]
SPECIAL_CHARACTER_NAME = '<b>&"$x$ */ ??/ </script> [red] $\\frac$'
EVOWIRE_COMMAND = [sys.executable, "-m", "evowire"]


def run_small_search(X, y=None, **settings):
    return evowire.evolve(X, y, **(SMALL_SEARCH_SETTINGS | settings))


def make_numeric_table(row_count=200, seed=0):
    x = np.random.default_rng(seed).uniform(-1, 1, (row_count, 3)).round(4)
    return pd.DataFrame(
        {"a": x[:, 0], "b": x[:, 1], "c": x[:, 2], "y": (x[:, 0] * x[:, 1] + x[:, 0]).round(4)}
    )


def make_mixed_table(row_count=300, seed=0):
    """Return a table with every column type. `price` depends on all but `id` and `remark`."""
    rng = np.random.default_rng(seed)
    size = rng.lognormal(3, 1.2, row_count).round(2)
    colour = rng.choice(["red", "green", "blue"], row_count)
    age = rng.uniform(0, 50, row_count).round(1)
    days = rng.integers(0, 700, row_count)
    is_new = rng.random(row_count) < 0.4
    missing_mask = rng.random(row_count) < 0.15
    colour_effect = np.where(colour == "red", 2, 0)
    age_effect = np.where(missing_mask, 3, age / 20)
    price = np.log(size) + colour_effect + age_effect + days / 300 + np.where(is_new, 1, 0)
    return pd.DataFrame(
        {
            "id": np.arange(1, row_count + 1),
            "remark": [f"note {row_index}" for row_index in range(row_count)],
            "size": size,
            "colour": colour,
            SPECIAL_CHARACTER_NAME: np.where(missing_mask, np.nan, age),
            "sold": pd.Timestamp("2023-01-01") + pd.to_timedelta(days, "D"),
            "new": is_new,
            "price": (price + rng.normal(0, 0.1, row_count)).round(3),
        }
    )


def make_random_rows(row_count, shape, loss=SQUARED_LOSS, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, shape[0]))
    y = np.tanh(x @ rng.normal(size=shape))
    if loss is not SQUARED_LOSS:
        y = y > 0 if loss is LOGISTIC_LOSS else y == y.max(axis=1, keepdims=True)
    weights = rng.uniform(0.5, 1.5, row_count)
    return Rows(*(array.astype(np.float32) for array in (x, y, weights)), loss)


def make_graph_with_all_activations(input_count=3, output_count=1, seed=0):
    """Return a random graph. Its neurons with a singularity read 0.55 + 0.3 × the tanh neuron."""
    regular_count = ACTIVATION_NAMES.index("log")
    graph = evowire.random_network(
        input_count, regular_count, output_count, probability=0.3, seed=seed
    )
    graph.activations[:regular_count] = np.arange(regular_count)
    singular_codes = range(regular_count, len(ACTIVATION_NAMES))
    tanh_node = graph.first_neuron_index + ACTIVATION_NAMES.index("tanh")
    synapses = []
    for node in graph.node_count + np.arange(len(singular_codes)):
        synapses += [(tanh_node, node, 0.3), (graph.inputs, node, 0.55)]
        synapses.append((node, graph.first_output_index, 0.2))
    graph, _ = extend_graph(
        graph.replace_weights(0.6 * graph.weights),
        *np.transpose(synapses),
        singular_codes,
        [graph.first_output_index] * len(singular_codes),
    )
    return graph


def make_trainer(rows, seed=0):
    return Trainer(CompiledEngine(), rows, np.random.default_rng(seed), 0.1)


def assert_no_dead_neurons(graph):
    """Assert that each hidden neuron of `graph` is on a path from an input to an output.

    This uses powers of the adjacency matrix, which is independent of `filter_synapses`. It also
    asserts that no neuron has more than one bias synapse.
    """
    reachability = np.eye(graph.node_count)
    reachability[graph.source, graph.target] = 1
    for _ in range(8):
        reachability = (reachability @ reachability > 0).astype(float)
    hidden_slice = slice(graph.first_neuron_index, graph.first_output_index)
    assert reachability[: graph.inputs, hidden_slice].any(axis=0).all()
    assert reachability[hidden_slice, graph.first_output_index :].any(axis=1).all()
    assert np.bincount(graph.target[graph.bias_mask]).max(initial=0) <= 1


@dataclass
class CliResult:
    exit_code: int
    stdout: str
    stderr: str


def run_cli(*arguments):
    """Run the command line with `arguments` in this process, and return a `CliResult`."""
    stdout = io.StringIO()
    stderr = io.StringIO()
    exit_code = 0
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            cli.main([str(argument) for argument in arguments])
        except SystemExit as exit_request:
            exit_code = exit_request.code
    return CliResult(exit_code, stdout.getvalue(), stderr.getvalue())


def run_cli_subprocess(*arguments, **options):
    """Run the command line with `arguments` in a subprocess. `options` go to `subprocess.run`."""
    command = [*EVOWIRE_COMMAND, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=300, check=False, **options
    )


def prepare_dataset(data, **options):
    """Return the dataset that a run would load from `data` with the settings in `options`."""
    return load_dataset(data, None, None, parse_settings(options))
