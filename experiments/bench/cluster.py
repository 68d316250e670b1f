"""Measure Dask's dispatch overhead on loopback, and estimate from it how a cluster scales."""

import pickle
import time
from functools import partial
from typing import NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
from distributed import Client, LocalCluster
from joblib import cpu_count

import evowire
from evowire.parallel import cluster
from evowire.search import loop
from evowire.training.compiled.engine import CompiledEngine
from experiments.bench.engines import measure_min_seconds
from experiments.bench.fronts import get_cpu_name
from experiments.output import save_page

SEARCH_SETTINGS = {"refit": False, "teacher": False}
OFFSPRING_PER_CORE = 4
KERAS_OFFSPRING_SECONDS = 3.0


class MapCall(NamedTuple):
    start_time: float
    end_time: float
    seconds_per_item: float


class DispatchTiming(NamedTuple):
    generation_seconds: float
    dispatch_fraction: float
    offspring_seconds: float


def measure_dispatch(client, table, population_size):
    """Run a search on `table` through the Dask `client`, and return its `DispatchTiming`."""
    map_calls = []
    original_map_items = cluster.ClusterMap._map_items

    def record_map_call(self, items):
        start_time = time.time()
        results = original_map_items(self, items)
        map_calls.append(MapCall(start_time, time.time(), self.seconds_per_item))
        return results

    with mock.patch.object(cluster.ClusterMap, "_map_items", record_map_call):
        evowire.evolve(
            table,
            dask=client,
            population=population_size,
            generations=2000 // population_size + 3,
            **SEARCH_SETTINGS,
        )
    # The first two calls include the initial population and the start-up.
    steady_calls = map_calls[2:]
    span_rows = []
    for task in client.get_task_stream(start=steady_calls[0].start_time):
        for span in task["startstops"]:
            if span["action"] == "compute":
                span_rows.append((task["worker"], span["start"], span["stop"] - span["start"]))
    spans = pd.DataFrame(span_rows, columns=["worker", "start", "seconds"])
    busy_seconds = 0.0
    for call in steady_calls:
        call_spans = spans[spans["start"].between(call.start_time, call.end_time)]
        busy_seconds += call_spans.groupby("worker")["seconds"].sum().max()
    wall_seconds = sum(call.end_time - call.start_time for call in steady_calls)
    return DispatchTiming(
        generation_seconds=wall_seconds / len(steady_calls),
        dispatch_fraction=1 - busy_seconds / wall_seconds,
        offspring_seconds=float(np.mean([call.seconds_per_item for call in steady_calls])),
    )


def measure_call_overhead(client):
    """Return the seconds of a map call with 2 trivial tasks, and of each additional task."""
    load_backend = CompiledEngine().load_backend
    with cluster.ClusterMap(client, load_backend, requires_lock=False) as cluster_map:

        def run_trivial_tasks(task_count):
            cluster_map.seconds_per_item = 10.0  # This makes each item a separate task.
            cluster_map(abs, range(task_count))

        small_call_seconds = measure_min_seconds(partial(run_trivial_tasks, 2), 5)
        large_call_seconds = measure_min_seconds(partial(run_trivial_tasks, 202), 5)
    return small_call_seconds, (large_call_seconds - small_call_seconds) / 200


def measure_client_seconds(table, population_size):
    """Return one generation's seconds for selection and for pickling the specs and offspring."""
    state = evowire.evolve(
        table, population=population_size, generations=2, max_synapses=40, **SEARCH_SETTINGS
    ).state
    all_offspring = []
    for candidate in state.population:
        scores = {name: 1.01 * score for name, score in candidate.scores.items()}
        all_offspring.append(loop.Offspring(candidate.network, scores))
    objectives = ("train_error", "test_error", "synapses")

    def simulate_generation():
        for spec in loop._build_offspring_specs(state, objectives, population_size, 0):
            pickle.dumps(spec)
        for offspring in all_offspring:
            pickle.loads(pickle.dumps(offspring))
        loop._advance_generation(state, all_offspring, objectives, population_size)

    return measure_min_seconds(simulate_generation, 2)


def estimate_scaling(table, compiled_offspring_seconds, call_seconds, task_seconds):
    """Return a table of the speed-up over one core, for clusters of 16, 256 and 1,000 cores."""
    rows = []
    for core_count in (16, 256, 1000):
        population_size = OFFSPRING_PER_CORE * core_count
        client_seconds = measure_client_seconds(table[:300], population_size)
        row = {
            "cores": core_count,
            "population": population_size,
            "client's seconds": client_seconds,
            "dispatch seconds": call_seconds + task_seconds * core_count,
        }
        for label, offspring_seconds, task_count in (
            ("compiled", compiled_offspring_seconds, core_count),
            (
                f"{KERAS_OFFSPRING_SECONDS:.0f} s candidates",
                KERAS_OFFSPRING_SECONDS,
                population_size,
            ),
        ):
            overhead_seconds = client_seconds + call_seconds + task_seconds * task_count
            generation_seconds = OFFSPRING_PER_CORE * offspring_seconds + overhead_seconds
            row[f"speed-up, {label}"] = population_size * offspring_seconds / generation_seconds
        rows.append(row)
    return pd.DataFrame(rows)


def main(arguments):
    table = evowire.PROBLEMS["friedman"].table(10_000)
    with (
        LocalCluster(
            n_workers=cpu_count(),
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            threads_per_worker=1,
        ) as local_cluster,
        Client(local_cluster) as client,
    ):
        client.get_task_stream()
        timings = {
            population_size: measure_dispatch(client, table, population_size)
            for population_size in (32, 128, 512)
        }
        call_seconds, task_seconds = measure_call_overhead(client)
    offspring_seconds = timings[512].offspring_seconds
    dispatch_rows = [
        (population_size, timing.generation_seconds, f"{timing.dispatch_fraction:.1%}")
        for population_size, timing in timings.items()
    ]
    save_page(
        "cluster",
        "A Dask cluster",
        f"{cpu_count()} workers on loopback, sharing {cpu_count()} cores of an {get_cpu_name()} "
        "with the scheduler and the client. Compiled candidates on 10,000 rows of `friedman`. "
        "Dispatch is the fraction of a generation's task time in which even the busiest worker is "
        "not computing.",
        pd.DataFrame(dispatch_rows, columns=["population", "seconds per generation", "dispatch"]),
        f"An empty call takes {call_seconds * 1e3:.0f} ms, and each additional task "
        f"{task_seconds * 1e3:.1f} ms. An offspring takes {offspring_seconds * 1e3:.0f} ms.",
        f"**An estimate** from those costs, with {OFFSPRING_PER_CORE} offspring per core. The "
        "client's seconds are measured. It leaves out the network and the wait for the slowest "
        "task, and no such cluster was run.",
        estimate_scaling(table, offspring_seconds, call_seconds, task_seconds),
    )
