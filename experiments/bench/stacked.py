"""Compare the stacked engine with Keras's `fit`, and measure the set-up time of one candidate.

`python -m experiments.bench.stacked` instead compares the stacked engine on a GPU with the
compiled engine on all cores.
"""

import os
import time
from importlib.metadata import version
from itertools import pairwise
from platform import python_version
from unittest import mock

import numpy as np
import pandas as pd
from joblib.externals.loky import ProcessPoolExecutor

import evowire
from evowire.network.backend import get_gpu_name
from experiments.bench.engines import (
    CORE_COUNT,
    build_workload,
    measure_compiled_throughput,
    measure_keras_throughput,
    measure_min_seconds,
    run_on_each_core,
)
from experiments.bench.fronts import SINGLE_THREAD_ENVIRONMENT, get_cpu_name
from experiments.output import save_page

CPU_NETWORK_COUNTS = {"small": 128, "table": 64}
WIDE_ROW_COUNT = 32_768
WIDE_INPUT_COUNT = 64
WIDE_BATCH_SIZE = 256
WIDE_STEP_COUNT = 512
# Each entry is (workload name, networks in one call).
GPU_WORKLOADS = [
    ("small", 128),
    ("table", 64),
    ("table", 1024),
    ("wide sparse", 256),
    ("wide dense", 256),
]
# Each value is (row count, settings for both engines).
GPU_SEARCHES = {
    "sparse": (1000, {"population": 64, "generations": 30}),
    "dense": (
        30_000,
        {
            "population": 256,
            "generations": 10,
            "genome": "layers",
            "max_synapses": 5000,
            "layers": {"depth": [2, 2], "width": [32, 64]},
        },
    ),
}


def run_with_backend(backend, function, *arguments):
    """Return `function(*arguments)` from a new process, since Keras cannot switch its backend."""
    with (
        mock.patch.dict(os.environ, SINGLE_THREAD_ENVIRONMENT | {"KERAS_BACKEND": backend}),
        ProcessPoolExecutor(1) as pool,
    ):
        return pool.submit(function, *arguments).result()


def measure_stacked_cpu_throughput(workload_name):
    """Return networks per second after compilation, and the compilation time in seconds."""
    from evowire.network.backend import load_keras

    load_keras()
    network_count = CPU_NETWORK_COUNTS[workload_name]
    throughput, first_call_seconds = measure_throughput("stacked", workload_name, network_count)
    return throughput, first_call_seconds - network_count / throughput


def build_dense_network(seed):
    """Return a 64-48-32-1 tanh network, which has 4,721 synapses."""
    rng = np.random.default_rng(seed)
    matrices = tuple(
        rng.normal(0, fan_in**-0.5, (fan_in + 1, width)).astype(np.float32)
        for fan_in, width in pairwise([WIDE_INPUT_COUNT, 48, 32, 1])
    )
    return evowire.Stack((evowire.Layer("tanh"),) * 2, matrices)


def build_any_workload(name, network_count):
    """Return (networks, x, y, batch size, step count) for the workload `name`.

    `name` is "wide sparse", "wide dense" or a key of `engines.WORKLOAD_SPECS`.
    """
    if name == "wide sparse":
        networks = [
            evowire.random_network(WIDE_INPUT_COUNT, 128, seed=seed)
            for seed in range(network_count)
        ]
    elif name == "wide dense":
        networks = [build_dense_network(seed) for seed in range(network_count)]
    else:
        return build_workload(name, network_count)
    shape = (WIDE_ROW_COUNT, WIDE_INPUT_COUNT)
    x = np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
    return networks, x, (x**2).sum(axis=1), WIDE_BATCH_SIZE, WIDE_STEP_COUNT


def count_compiled_programs():
    """Return a search's count of compiled programs after each generation, and its seconds."""
    from evowire.training.stacked.engine import get_training_loop

    program_counts = []

    def record_program_count(state):
        program_counts.append(get_training_loop.cache_info().currsize)

    run = evowire.evolve(
        "friedman", engine="stacked", generations=12, refit=False, callback=record_program_count
    )
    return program_counts, run.state.seconds


def measure_setup_seconds():
    """Return three set-up times in seconds, each the median of 8 random convolutional networks.

    They are for `to_keras`, for `to_keras` plus one step of Keras's `fit`, and for one step of
    `fit_layer_network`.
    """
    from evowire.driver.hooks import Hooks
    from evowire.driver.plan import create_run
    from evowire.network.backend import load_keras
    from evowire.settings import parse_settings
    from evowire.training.engine import TrainingConfig
    from evowire.training.keras.layer_trainer import fit_layer_network

    keras = load_keras()
    rng = np.random.default_rng(0)
    x = rng.random((700, 28, 28))
    y = rng.integers(10, size=700)
    plan, _ = create_run(x, y, None, parse_settings({}), None, Hooks())
    batch = plan.dataset.train_rows.select_rows(slice(32))
    durations = []
    for _ in range(9):
        network = plan.search_space.sample_network(rng)
        start_time = time.perf_counter()
        model = network.to_keras()
        build_seconds = time.perf_counter() - start_time
        model.compile(
            keras.optimizers.Adam(), keras.losses.CategoricalCrossentropy(True), jit_compile=False
        )
        model.fit(batch.x, batch.y, verbose=0)
        keras_seconds = time.perf_counter() - start_time
        start_time = time.perf_counter()
        fit_layer_network(network, batch, TrainingConfig(1, batch_size=32))
        durations.append((build_seconds, keras_seconds, time.perf_counter() - start_time))
    return np.median(durations[1:], axis=0)


def main(arguments):
    rows = []
    for workload_name in CPU_NETWORK_COUNTS:
        keras_rate = sum(run_on_each_core(measure_keras_throughput, workload_name))
        compiled_rate, _ = measure_compiled_throughput(workload_name)
        for backend in ("tensorflow", "jax"):
            stacked_rate, compile_seconds = run_with_backend(
                backend, measure_stacked_cpu_throughput, workload_name
            )
            rows.append(
                {
                    "workload": workload_name,
                    "backend": backend,
                    "stacked": stacked_rate,
                    "Keras fit": keras_rate,
                    "times Keras": stacked_rate / keras_rate,
                    "compiled": compiled_rate,
                    "seconds compiling": compile_seconds,
                }
            )
    program_counts, search_seconds = run_with_backend("tensorflow", count_compiled_programs)
    save_page(
        "stacked",
        "The stacked engine on a CPU",
        f"Networks per second on {CORE_COUNT} cores of an {get_cpu_name()}. Compilation is timed "
        "separately for the stacked engine, which reuses its programs; `fit` has to trace each "
        "network.",
        pd.DataFrame(rows),
        f"Twelve generations on `friedman` took {search_seconds:.0f} s on TensorFlow. Programs "
        f"compiled by the end of each: {', '.join(map(str, program_counts))}.",
    )
    labels = ["building the model", "building, and one step of `fit`", "the same in evowire"]
    save_page(
        "tracing",
        "Set-up time of a candidate",
        f"The median of eight random convolutional networks, on one core of an {get_cpu_name()}.",
        pd.DataFrame(
            {"": labels, "seconds": run_with_backend("tensorflow", measure_setup_seconds)}
        ),
    )


def measure_throughput(engine, name, network_count, jobs=None):
    """Train `network_count` networks of the workload `name` on `engine` three times.

    Return the networks per second of the faster of calls 2 and 3, and the seconds of call 1, which
    include any compilation.
    """
    networks, x, y, batch_size, step_count = build_any_workload(name, network_count)

    def train_networks():
        evowire.train_all(
            networks, x, y, steps=step_count, batch_size=batch_size, engine=engine, jobs=jobs
        )

    first_call_seconds = measure_min_seconds(train_networks, 1)
    return network_count / measure_min_seconds(train_networks, 2), first_call_seconds


def measure_search(engine, row_count, settings):
    """Search on `row_count` rows of Friedman's problem with `engine`, and return a table row.

    It has the evaluation count, wall seconds, and the recommended network's size and holdout RMSE.
    """
    table = evowire.PROBLEMS["friedman"].table(row_count)
    start_time = time.perf_counter()
    run = evowire.evolve(table, engine=engine, **settings)
    seconds = time.perf_counter() - start_time
    model = run.pick()
    return {
        "networks": run.state.evaluations,
        "seconds": seconds,
        "synapses": model.synapses,
        "holdout RMSE": model.holdout_error,
    }


def compare_throughput():
    results = []
    for name, network_count in GPU_WORKLOADS:
        networks, *_ = build_any_workload(name, 16)
        gpu_rate, first_call_seconds = run_with_backend(
            "jax", measure_throughput, "stacked", name, network_count
        )
        cpu_rate, _ = measure_throughput("compiled", name, network_count)
        one_core_rate, _ = measure_throughput("compiled", name, 16, jobs=1)
        results.append(
            {
                "workload": name,
                "synapses": round(np.mean([network.synapses for network in networks])),
                "networks": network_count,
                "stacked, GPU": gpu_rate,
                f"compiled, {CORE_COUNT} cores": cpu_rate,
                "ratio": gpu_rate / cpu_rate,
                "compiled, 1 core": one_core_rate,
                "seconds compiling": first_call_seconds - network_count / gpu_rate,
            }
        )
        print(results[-1], flush=True)
    return pd.DataFrame(results)


def compare_searches():
    results = []
    for name, (row_count, settings) in GPU_SEARCHES.items():
        for engine in ("stacked", "compiled"):
            result = run_with_backend("jax", measure_search, engine, row_count, settings)
            results.append({"search": name, "engine": engine} | result)
            print(results[-1], flush=True)
    return pd.DataFrame(results)


def write_gpu_page():
    device = run_with_backend("jax", get_gpu_name)
    if device is None:
        raise SystemExit("JAX finds no GPU. See docs/scaling.md for installing it with CUDA.")
    versions = ", ".join(f"{name} {version(name)}" for name in ("jax", "keras", "numba", "numpy"))
    save_page(
        "stacked-gpu",
        "The stacked engine on a GPU",
        f"One {device} and {CORE_COUNT} cores of an {get_cpu_name()}. Python {python_version()}, "
        f"{versions}. Keras runs on JAX; TensorFlow on a GPU is unmeasured. "
        "`python -m experiments.bench.stacked` writes this page.",
        "## Networks trained per second",
        "Wall time of `train_all`, with its preparation on the host: the best of two calls after "
        "a first one, whose excess is counted as compiling. Both engines take the same Adam steps "
        "on the same batches, in float32 without TF32. The compiled engine runs on threads here, "
        "which share the GIL; a search runs it in processes.",
        "`small` is 500 steps on all of 100 rows, and `table` 1,200 steps of 64 from 768 rows. "
        f"The wide workloads are {WIDE_STEP_COUNT} steps of {WIDE_BATCH_SIZE} from "
        f"{WIDE_ROW_COUNT:,} rows of {WIDE_INPUT_COUNT} inputs: random graphs of 128 hidden "
        "neurons, and dense layers of 48 and 32.",
        compare_throughput(),
        "## Whole searches",
        "One `evolve` call each, with seed 0, on Friedman's problem, whose noise has an RMSE of 1. "
        "The seconds include XLA's compiling, the teacher and the refit. Each engine trains a "
        "candidate with its defaults, so the steps differ. Synapses and error are those of the "
        "recommended network.",
        "\n".join(
            f"- {name}: {row_count:,} rows, `{settings}`"
            for name, (row_count, settings) in GPU_SEARCHES.items()
        ),
        compare_searches(),
    )


if __name__ == "__main__":
    write_gpu_page()
