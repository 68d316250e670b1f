"""Evaluate the signal family's default settings on recordings, sequences and forecasts."""

import os
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import RidgeClassifierCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import evowire
from experiments.bench.fronts import get_cpu_name
from experiments.chip import toolchain
from experiments.output import save_page

SEQUENCE_DATASETS = ("BasicMotions", "ItalyPowerDemand", "GunPoint")
SEED_COUNT = 3
SPLIT_SEEDS = range(5, 10)  # The search was developed on splits 0 to 4.
MAX_FLASH_BYTES = 4000
MAX_INSTRUCTIONS = 60_000
FORECAST_SETTINGS = {
    "monthly-airline-passengers": {"window": 12},
    "daily-min-temperatures": {"window": 30},
    "beijing-pm25": {"window": 24, "target": "pm2.5"},
}


def get_cpu_seconds():
    """Return the CPU seconds of this process and its terminated child processes."""
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def run_timed_search(*data, **settings):
    """Return the run of `evowire.evolve(*data, **settings)` and its CPU seconds."""
    start_seconds = get_cpu_seconds()
    run = evowire.evolve(*data, **settings)
    return run, round(get_cpu_seconds() - start_seconds)


def measure_on_chip(model, raw_rows):
    """Return the linked flash and the emulated instructions of the integer C of `model`."""
    fixed_point = model.fixed_point()
    inputs = fixed_point.calibration_set.quantize_inputs(raw_rows)
    with tempfile.TemporaryDirectory() as directory:
        source_path = model.export("c-fixed", Path(directory) / "model.c")[0]
        emulation = toolchain.run_in_emulator(source_path, inputs, fixed_point.program.output_count)
        assert np.array_equal(emulation.outputs, fixed_point.run(inputs))
        flash_bytes = toolchain.measure_flash_bytes(source_path)
    return {"flash": flash_bytes, "instructions": round(emulation.instruction_count)}


def evaluate_recording_split(path, settings, split_seed):
    warnings.simplefilter("ignore")
    run, cpu_seconds = run_timed_search(
        path, group="subject", split_seed=split_seed, jobs=1, **settings
    )
    dataset = run.dataset
    model = run.pick(max_flash=MAX_FLASH_BYTES, max_instructions=MAX_INSTRUCTIONS)
    train_rows = dataset.encode_rows(dataset.get_seen_indices())
    forest = RandomForestClassifier(300, random_state=0).fit(train_rows.x, train_rows.class_codes)
    return {
        "split": str(split_seed),
        "evowire": model.compute_fixed_point_metrics()["holdout_accuracy"],
        "synapses": model.synapses,
        **measure_on_chip(model, dataset.x[dataset.holdout_indices[:2]]),
        "recommended": run.pick().measures["holdout_accuracy"],
        "random forest": forest.score(dataset.holdout_rows.x, dataset.holdout_rows.class_codes),
        "CPU seconds": cpu_seconds,
    }


def evaluate_recordings(path, **settings):
    evaluate_split = delayed(evaluate_recording_split)
    rows = Parallel(-1)(evaluate_split(path, settings, seed) for seed in SPLIT_SEEDS)
    table = pd.DataFrame(rows)
    table.loc[len(table)] = ["mean", *table.iloc[:, 1:].mean()]
    return table


def measure_minirocket_accuracy(arrays):
    from aeon.transformations.collection.convolution_based import MiniRocket

    pipeline = make_pipeline(
        MiniRocket(random_state=0),
        StandardScaler(with_mean=False),
        RidgeClassifierCV(np.logspace(-3, 3, 10)),
    )
    pipeline.fit(arrays["x_train"].transpose(0, 2, 1), arrays["y_train"])
    return pipeline.score(arrays["x_test"].transpose(0, 2, 1), arrays["y_test"])


def evaluate_sequences(data_directory):
    for dataset_name in SEQUENCE_DATASETS:
        path = data_directory / f"sequences/{dataset_name}.npz"
        results = [run_timed_search(path, seed=seed, split_seed=seed) for seed in range(SEED_COUNT)]
        models = [run.pick(max_synapses=40) for run, _ in results]
        accuracies = [model.measures["holdout_accuracy"] for model in models]
        yield {
            "set": dataset_name,
            "evowire": np.mean(accuracies),
            "by seed": ", ".join(f"{accuracy:.3f}" for accuracy in accuracies),
            "synapses": ", ".join(str(model.synapses) for model in models),
            "MiniRocket": measure_minirocket_accuracy(np.load(path)),
            "CPU seconds": max(cpu_seconds for _, cpu_seconds in results),
        }


def evaluate_forecasts(data_directory):
    for series_name, settings in FORECAST_SETTINGS.items():
        path = data_directory / f"signals/{series_name}.csv"
        run, cpu_seconds = run_timed_search(path, **settings)
        model = run.pick()
        row = {
            "series": series_name,
            "window": settings["window"],
            "evowire": model.holdout_error,
            "synapses": model.synapses,
        }
        for baseline_name, metrics in run.results.baseline_metrics.items():
            row[baseline_name.split(" (")[0]] = metrics["holdout_error"]
        yield row | {"CPU seconds": cpu_seconds}


def main(arguments):
    warnings.simplefilter("ignore")
    save_page(
        "signals",
        "Signals and forecasts",
        f"Default settings on an {get_cpu_name()}. CPU seconds are summed over the cores.",
        "## Recordings of held-out people",
        f"The accuracy of the integer C of the pick within {MAX_FLASH_BYTES:,} bytes and "
        f"{MAX_INSTRUCTIONS:,} instructions, with its costs as measured on a Cortex-M0+. The "
        "forest has 300 trees and the same window features.",
        "Shoulder exercises from a watch, in windows of 100 samples:",
        evaluate_recordings(arguments.data / "signals/watch.csv", target="exercise", segment=100),
        "Activities from a phone (hapt, a directory of 61 files), in windows of 128 samples:",
        evaluate_recordings(arguments.data / "signals/hapt", target="activity", segment=128),
        "## Sequences",
        "Accuracy on each set's own test rows, of the pick within 40 synapses; "
        f"{SEED_COUNT} seeds.",
        pd.DataFrame(evaluate_sequences(arguments.data)),
        "## Forecasts, one step ahead",
        "Holdout RMSE of the recommended network. The linear model has lag and calendar features.",
        pd.DataFrame(evaluate_forecasts(arguments.data)),
    )
