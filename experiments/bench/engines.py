"""Measure networks trained per second: compiled engine, Keras `fit`, JAX and KerasTuner.

Each uses all cores. The compiled engine and JAX use threads, and Keras uses one process per core.
"""

import os
import time
from functools import partial
from itertools import pairwise
from typing import NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
from joblib import Parallel, cpu_count, delayed

import evowire
from experiments.bench.fronts import SINGLE_THREAD_ENVIRONMENT, get_cpu_name
from experiments.output import save_page


class WorkloadSpec(NamedTuple):
    """The dimensions of a workload. All use connection probability 0.2, tanh and Adam."""

    row_count: int
    input_count: int
    hidden_count: int
    batch_size: int
    epoch_count: int


WORKLOAD_SPECS = {
    "small": WorkloadSpec(100, 2, 30, 100, 500),
    "table": WorkloadSpec(768, 8, 32, 64, 100),
    "large": WorkloadSpec(32_768, 32, 96, 256, 4),
}
STAGE_COUNT = 8
CORE_COUNT = cpu_count()


def build_workload(workload_name, network_count):
    """Return (networks, x, y, batch size, step count) for an entry of `WORKLOAD_SPECS`."""
    spec = WORKLOAD_SPECS[workload_name]
    x = np.random.default_rng(0).uniform(-1, 1, (spec.row_count, spec.input_count)).astype("f")
    networks = [
        evowire.random_network(spec.input_count, spec.hidden_count, seed=seed)
        for seed in range(network_count)
    ]
    step_count = spec.epoch_count * spec.row_count // spec.batch_size
    return networks, x, (x**2).sum(axis=1), spec.batch_size, step_count


def measure_min_seconds(function, repeat_count=3):
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def measure_compiled_throughput(workload_name):
    """Return networks per second, and FLOP/s counted as 6 operations per synapse and row."""
    network_count = 64 if workload_name == "large" else 512
    networks, x, y, batch_size, step_count = build_workload(workload_name, network_count)
    seconds = measure_min_seconds(
        lambda: evowire.train_all(networks, x, y, steps=step_count, batch_size=batch_size)
    )
    operation_count = 6 * sum(network.synapses for network in networks) * step_count * batch_size
    return network_count / seconds, operation_count / seconds


def measure_keras_throughput(workload_name):
    """Return networks per second for the faster of two Keras models of the same graph.

    One has a fully connected Dense layer for each depth, and the other is `Graph.to_keras`.
    """
    import keras

    from experiments.bench.peers.keras_tuner import fit_in_one_call, warm_up

    def build_dense_model(network):
        depths = network.compute_depths()
        inputs = keras.Input((network.inputs,))
        activations = inputs
        for depth in range(1, depths[-1]):
            layer = keras.layers.Dense((depths == depth).sum().item(), "tanh")
            activations = keras.layers.Concatenate()([activations, layer(activations)])
        return keras.Model(inputs, keras.layers.Dense(1)(activations))

    warm_up()
    networks, x, y, batch_size, step_count = build_workload(workload_name, 3)

    def train_networks(build_model):
        for network in networks:
            fit_in_one_call(build_model(network), x, y, step_count, batch_size, 0.01)

    seconds = min(
        measure_min_seconds(partial(train_networks, build_model), 1)
        for build_model in (build_dense_model, evowire.Graph.to_keras)
    )
    return len(networks) / seconds


def run_on_each_core(function, *arguments):
    """Return the results of `function(*arguments)` from one single-threaded process per core."""
    with mock.patch.dict(os.environ, SINGLE_THREAD_ENVIRONMENT):
        return Parallel(CORE_COUNT)(delayed(function)(*arguments) for _ in range(CORE_COUNT))


def measure_jax_throughput(workload_name, population_size=64):
    """Return networks per second of one JAX program, excluding its compilation.

    The population is stored as stacked, masked weight matrices in `STAGE_COUNT` equal stages.
    """
    import jax
    import jax.numpy as jnp

    _, x, y, batch_size, step_count = build_workload(workload_name, 0)
    spec = WORKLOAD_SPECS[workload_name]
    stage_boundaries = [
        spec.input_count + 1 + spec.hidden_count * stage // STAGE_COUNT
        for stage in range(STAGE_COUNT + 1)
    ]
    shapes = [(end - start, start) for start, end in pairwise(stage_boundaries)]
    shapes.append((1, stage_boundaries[-1]))
    rng = np.random.default_rng(0)
    population_masks = [
        jnp.asarray(rng.random((population_size, *shape)) < 0.2, "float32") for shape in shapes
    ]
    initial_weights = [
        mask * rng.normal(0, 0.3, mask.shape).astype("f") for mask in population_masks
    ]
    rows = np.c_[x, np.ones(len(x), "f"), y]
    batches = jnp.asarray(rows.reshape(-1, batch_size, spec.input_count + 2).transpose(0, 2, 1))

    def compute_loss(weights, masks, batch):
        activations = batch[:-1]
        for matrix, mask in zip(weights[:-1], masks, strict=False):
            activations = jnp.concatenate([activations, jnp.tanh((matrix * mask) @ activations)])
        return jnp.mean(((weights[-1] * masks[-1]) @ activations - batch[-1]) ** 2)

    def train_network(weights, masks):
        def apply_adam_step(step, state):
            """Apply one Adam update. w, g, m and v are the weight, gradient and two moments."""
            weights, first_moments, second_moments = state
            gradients = jax.grad(compute_loss)(weights, masks, batches[step % len(batches)])
            first_moments = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first_moments, gradients)
            second_moments = jax.tree.map(
                lambda v, g: 0.999 * v + 0.001 * g * g, second_moments, gradients
            )
            step_size = 0.01 * jnp.sqrt(1 - 0.999 ** (step + 1)) / (1 - 0.9 ** (step + 1))
            weights = jax.tree.map(
                lambda w, m, v: w - step_size * m / (jnp.sqrt(v) + 1e-7),
                weights,
                first_moments,
                second_moments,
            )
            return weights, first_moments, second_moments

        zeros = jax.tree.map(jnp.zeros_like, weights)
        initial_state = (weights, zeros, zeros)
        trained_weights, _, _ = jax.lax.fori_loop(0, step_count, apply_adam_step, initial_state)
        return trained_weights

    program = jax.jit(jax.vmap(train_network)).lower(initial_weights, population_masks).compile()
    seconds = measure_min_seconds(
        lambda: jax.block_until_ready(program(initial_weights, population_masks)),
        1 if workload_name == "large" else 3,
    )
    return population_size / seconds


def measure_matmul_flops():
    matrix = np.ones((1500, 1500), np.float32)
    return 2 * 1500**3 / measure_min_seconds(lambda: matrix @ matrix, 10)


def measure_tuner_throughput(budget_seconds, step_count):
    """Return KerasTuner's trials per second on the layer genome's default search space."""
    import keras

    from experiments.bench.peers.keras_tuner import fit_in_one_call, run_tuner, warm_up

    table = evowire.PROBLEMS["friedman"].table(1000).to_numpy("f")
    x, y = table[:, :-1], table[:, -1]

    def run_trial(hyperparameters):
        layers = []
        for layer_index in range(hyperparameters.Int("depth", 0, 3)):
            width = hyperparameters.Int(f"width{layer_index}", 1, 32, sampling="log")
            activation = hyperparameters.Choice(
                f"activation{layer_index}", ["relu", "tanh", "gelu", "silu", "elu", "sigmoid"]
            )
            regularizer = keras.regularizers.L1L2(
                hyperparameters.Choice(f"l1{layer_index}", [0.0, 1e-4]),
                hyperparameters.Choice(f"l2{layer_index}", [0.0, 1e-3]),
            )
            layers.append(keras.layers.Dense(width, activation, kernel_regularizer=regularizer))
            if hyperparameters.Int(f"dropout{layer_index}", 0, 3) == 3:
                layers.append(keras.layers.Dropout(0.15))
        model = keras.Sequential([keras.Input((10,)), *layers, keras.layers.Dense(1)])
        learning_rate = hyperparameters.Float("rate", 1e-3, 5e-2, sampling="log")
        fit_in_one_call(model, x, y, step_count, 64, learning_rate)
        return float(np.mean((model(x).numpy()[:, 0] - y) ** 2))

    warm_up()
    start_time = time.monotonic()
    trial_count = run_tuner(run_trial, start_time + budget_seconds, 0)
    return trial_count / (time.monotonic() - start_time)


def measure_layer_search_throughput():
    """Return the networks evaluated per second by a 40-generation search with the layer genome.

    With `max_synapses` at 780, each network trains for 1,000 steps, as the KerasTuner trials do.
    """
    settings = {"teacher": False, "refit": False, "max_synapses": 780}
    run = evowire.evolve("friedman", genome="layers", generations=40, **settings)
    return run.state.evaluations / run.state.seconds


def main(arguments):
    compiled_results = {name: measure_compiled_throughput(name) for name in WORKLOAD_SPECS}
    layer_search_rate = measure_layer_search_throughput()
    keras_rates = {
        name: sum(run_on_each_core(measure_keras_throughput, name)) for name in ("small", "table")
    }
    tuner_rate = sum(run_on_each_core(measure_tuner_throughput, 12, 1000))
    peak_flops = sum(run_on_each_core(measure_matmul_flops))
    rows = []
    for workload_name, (compiled_rate, compiled_flops) in compiled_results.items():
        jax_rate = measure_jax_throughput(workload_name, 16 if workload_name == "large" else 64)
        keras_rate = keras_rates.get(workload_name, np.nan)
        rows.append(
            {
                "workload": workload_name,
                "compiled": compiled_rate,
                "Keras fit": keras_rate,
                "times Keras": compiled_rate / keras_rate,
                "one JAX program": jax_rate,
                "times JAX": compiled_rate / jax_rate,
                "compiled GFLOP/s": compiled_flops / 1e9,
                "of the matrix product": f"{compiled_flops / peak_flops:.0%}",
            }
        )
    save_page(
        "engines",
        "Networks trained per second",
        f"On {CORE_COUNT} cores of an {get_cpu_name()}, whose float32 matrix product reaches "
        f"{peak_flops / 1e9:.0f} GFLOP/s.",
        pd.DataFrame(rows),
        f"Layer genome, whole search, 1,000 steps of 64 rows: {layer_search_rate:.0f} networks per "
        f"second. KerasTuner: {tuner_rate:.2f}. That is {layer_search_rate / tuner_rate:.0f} times "
        "as many.",
    )
