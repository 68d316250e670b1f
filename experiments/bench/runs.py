"""Measure the wall time, memory and parallel speed-up of complete runs."""

import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from joblib import cpu_count

import evowire
from evowire.search.offspring import OffspringEvaluator
from experiments.bench import tasks
from experiments.bench.fronts import get_cpu_name
from experiments.bench.processes import run_command
from experiments.output import save_page


def measure_run_usage(*arguments):
    """Return the wall time and peak memory of `evowire run` with `arguments`, as text."""
    usage = run_command("run", *arguments)
    return f"{usage.wall_seconds:.0f} s, {usage.peak_gigabytes:.2f} GB"


def measure_default_runs(output_directory, power_plant_path):
    """Run and time evowire commands in `output_directory`; yield (description, result) strings."""
    squares_directory = output_directory / "sum-of-squares"
    power_plant_directory = output_directory / "power-plant"
    yield (
        "default run on sum-of-squares",
        measure_run_usage("sum-of-squares", "--out", squares_directory),
    )
    holdout_table = evowire.PROBLEMS["sum-of-squares"].table(5000, seed=99)
    model = evowire.load(squares_directory).pick(max_synapses=25)
    rmse = np.sqrt(np.mean((model.predict(holdout_table) - holdout_table["y"]) ** 2))
    yield (
        "its best within 25 synapses, on 5,000 new points",
        f"RMSE {rmse:.1e} with {model.synapses}",
    )
    yield (
        "default run on power-plant (9,568 rows)",
        measure_run_usage(power_plant_path, "--out", power_plant_directory),
    )
    yield (
        "default run on sum-of-squares, keras engine",
        measure_run_usage(
            "sum-of-squares", "--engine", "keras", "--out", output_directory / "keras"
        ),
    )
    for command, *arguments in (["--help"], ["show", power_plant_directory]):
        seconds = min(run_command(command, *arguments).wall_seconds for _ in range(3))
        yield f"`evowire {command}`", f"{seconds:.2f} s"


def measure_search_seconds(task, job_count, callback=None):
    settings = {"generations": 30, "jobs": job_count, "refit": False, "callback": callback}
    return evowire.evolve(task.x, task.y, task=task.task_type, **settings).state.seconds


def measure_parallel_speedup(dataset_name, data_directory):
    """Return a table row with the speed-up on two cores and the time between generations.

    That time is what the main process spends neither evaluating offspring nor waiting for them.
    """
    task, _ = tasks.load_task(dataset_name, 0, data_directory)
    parallel_seconds = 0.0
    serial_seconds = 0.0

    def patch_with_timer(owner_class, method_name):
        original_method = getattr(owner_class, method_name)

        def call_with_timer(*arguments):
            nonlocal parallel_seconds
            start_time = time.perf_counter()
            result = original_method(*arguments)
            parallel_seconds += time.perf_counter() - start_time
            return result

        return mock.patch.object(owner_class, method_name, call_with_timer)

    def record_serial_seconds(state):
        nonlocal serial_seconds
        serial_seconds = state.seconds - parallel_seconds

    one_core_seconds = min(measure_search_seconds(task, 1) for _ in range(2))
    two_core_seconds = min(measure_search_seconds(task, 2) for _ in range(2))
    with patch_with_timer(OffspringEvaluator, "__call__"), patch_with_timer(Connection, "poll"):
        measure_search_seconds(task, 2, record_serial_seconds)
    return {
        "table": dataset_name,
        "seconds on 1 core": one_core_seconds,
        "2 cores against 1": f"{one_core_seconds / two_core_seconds:.2f}",
        "between generations": f"{serial_seconds / one_core_seconds:.1%}",
    }


def main(arguments):
    power_plant_path = arguments.data / "uci" / "power-plant.csv"
    speedup_rows = [
        measure_parallel_speedup(dataset_name, arguments.data)
        for dataset_name in (*tasks.REGRESSION_DATASETS, *tasks.CLASSIFICATION_DATASETS)
    ]
    time_limited_run = evowire.evolve(power_plant_path, time=5, refit=False)
    end_seconds = time_limited_run.history["seconds"].iloc[-1]
    with tempfile.TemporaryDirectory() as directory:
        run_rows = list(measure_default_runs(Path(directory), power_plant_path))
    run_rows.append(("last generation of `--time 5s`", f"ends at {end_seconds:.2f} s"))
    save_page(
        "runs",
        "Whole runs",
        f"On {cpu_count()} cores of an {get_cpu_name()}, start-up and `model.keras` included.",
        pd.DataFrame(run_rows, columns=["case", "measured"]),
        "The search of 30 generations, the faster of two. The last column is the time in which no "
        "offspring is evaluated, divided by the time on one core. It holds selection, pickling and "
        "forking, and three steps that a run takes once: the search for a law, the teacher's fit "
        "and the students. A longer run spreads those over more generations.",
        pd.DataFrame(speedup_rows),
    )
