"""Run every method on every split, each on one core with the same CPU time budget."""

import hashlib
import json
import os
import platform
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module, metadata
from itertools import chain, product, repeat
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
from joblib import cpu_count

import evowire
from experiments.bench import tasks


class MethodSpec(NamedTuple):
    """A method's module in `peers`, and the number of splits that it runs on."""

    module_name: str
    regression_split_count: int
    classification_split_count: int


CACHE_DIRECTORY = Path("results/cache")
EVOWIRE_METHOD = "evowire"
PEER_METHODS = ("pruning", "Optuna", "random wiring", "KerasTuner", "NEAT")
BASELINE_METHODS = ("boosting", "linear")
METHOD_SPECS = {
    EVOWIRE_METHOD: MethodSpec("evolution", 5, 3),
    "pruning": MethodSpec("pruning", 5, 3),
    "Optuna": MethodSpec("optuna_mlp", 5, 3),
    "random wiring": MethodSpec("random_wiring", 1, 0),
    "KerasTuner": MethodSpec("keras_tuner", 1, 0),
    "NEAT": MethodSpec("neat_python", 1, 0),
    "boosting": MethodSpec("boosting", 5, 3),
    "linear": MethodSpec("linear", 5, 3),
}
MODULE_NAMES = {method: spec.module_name for method, spec in METHOD_SPECS.items()} | {
    "no evolution": "no_evolution",
    "evowire, default": "default_evolution",
    "Operon": "operon",
    "LightGBM": "light_gbm",
}
SINGLE_THREAD_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TF_NUM_INTRAOP_THREADS": "1",
    "TF_NUM_INTEROP_THREADS": "1",
    "TF_CPP_MIN_LOG_LEVEL": "3",
}


def get_cpu_name():
    cpuinfo_path = Path("/proc/cpuinfo")
    if cpuinfo_path.exists():
        for line in cpuinfo_path.read_text().splitlines():
            if line.startswith("model name"):
                return line.split(":")[1].strip()
    return platform.processor()


def run_job(job, data_directory, budget_seconds, use_inner_split):
    """Return (method, dataset name, split index, size cap, holdout error, CPU seconds) tuples.

    `job` is the first three fields. Results are cached in `CACHE_DIRECTORY` by job, budget,
    `use_inner_split`, CPU model, package versions and, if the method uses it, evowire's source.
    """
    method, dataset_name, split_index = job
    module_name = MODULE_NAMES[method]
    module = import_module(f"experiments.bench.peers.{module_name}")
    versions = map(metadata.version, module.PACKAGES)
    cache_key = [get_cpu_name(), budget_seconds, use_inner_split, *versions]
    if "evowire" in module.PACKAGES:
        source_paths = sorted(Path(evowire.__file__).parent.rglob("*.py"))
        cache_key += [path.read_text() for path in source_paths]
    digest = hashlib.sha256(json.dumps(cache_key).encode()).hexdigest()[:12]
    cache_path = CACHE_DIRECTORY / f"{module_name}-{dataset_name}-{split_index}-{digest}.json"
    if not cache_path.exists():
        warnings.simplefilter("ignore")
        task, y_true = tasks.load_task(dataset_name, split_index, data_directory, use_inner_split)
        module.warm_up()
        # Python's clocks count CPU time here, so that other processes do not shorten a search.
        cpu_clock = time.process_time
        with mock.patch.multiple(time, time=cpu_clock, monotonic=cpu_clock, perf_counter=cpu_clock):
            start_time = time.monotonic()
            predictions_by_cap = module.run_search(task, start_time + budget_seconds)
            elapsed_seconds = time.monotonic() - start_time
        rows = []
        for size_cap, value in predictions_by_cap.items():
            # A scalar, such as "recommended size", is stored unchanged.
            score = tasks.compute_error(value, y_true) if np.ndim(value) else value
            rows.append((str(size_cap), score, elapsed_seconds))
        cache_path.write_text(json.dumps(rows))
        print(
            f"{method} on {dataset_name}, split {split_index}: {elapsed_seconds:.0f} s", flush=True
        )
    return [(*job, *row) for row in json.loads(cache_path.read_text())]


def run_methods(
    data_directory,
    methods=tuple(METHOD_SPECS),
    budget_seconds=30.0,
    use_inner_split=False,
    max_splits=5,
):
    jobs = []
    for method in methods:
        spec = METHOD_SPECS[method]
        for dataset_names, split_count in (
            (tasks.REGRESSION_DATASETS, spec.regression_split_count),
            (tasks.CLASSIFICATION_DATASETS, spec.classification_split_count),
        ):
            jobs.extend(product([method], dataset_names, range(min(split_count, max_splits))))
    return run_jobs(jobs, data_directory, budget_seconds, use_inner_split)


def run_jobs(jobs, data_directory, budget_seconds, use_inner_split=False):
    """Run `jobs` in one process per core, and return the rows of `run_job` as a DataFrame."""
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    arguments = (jobs, repeat(data_directory), repeat(budget_seconds), repeat(use_inner_split))
    with (
        mock.patch.dict(os.environ, SINGLE_THREAD_ENVIRONMENT),
        ProcessPoolExecutor(cpu_count(), get_context("spawn")) as pool,
    ):
        rows = list(chain.from_iterable(pool.map(run_job, *arguments)))
    return pd.DataFrame(rows, columns=["method", "set", "split", "cap", "error", "seconds"])
