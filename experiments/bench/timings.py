"""Time every command and public call on a small and a large table, first and repeated."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from joblib import cpu_count

from evowire.export import FORMATS
from experiments.bench.fronts import get_cpu_name
from experiments.bench.processes import run_command
from experiments.output import save_page

ROW_COUNTS = {"small": 400, "large": 400_000}
RUN_COMMAND = "run DATA --generations 20 --out NEW"
TABLE_COMMANDS = [
    "--help",
    RUN_COMMAND,
    "run DATA --generations 20 --error max --out NEW",
    "run DATA --generations 5 --objectives test_error,flash --out NEW",
    "run SERIES --generations 20 --window 24 --out NEW",
    "resume DIR --time 1s",
    "show DIR",
    "show DIR --max-synapses 50",
    "plot DIR",
    "plot DIR DIR",
    "report DIR",
    "predict DIR DATA --out NEW.csv",
    "predict DIR DATA --interval 0.9 --out NEW.csv",
    *(f"export DIR --format {name} --out NEW{suffix}" for name, (_, suffix) in FORMATS.items()),
]
API_CALLS = [
    "evowire.evolve(X, y, generations=20)",
    "evowire.EvoWireRegressor(generations=20).fit(X, y)",
    "evowire.load(DIR).front",
    "evowire.compare([DIR, DIR])",
    "run.predict(X)",
    "run.predict_table(X, 0.9)",
    "run.pick().equations()",
    "run.pick().to_sympy()",
    "run.pick().importance()",
    "run.pick().effects()",
    "run.pick().fixed_point().predict(X)",
    "run.pick().to_keras()",
    "run.pick().draw()",
    "evowire.random_network(12, 30)",
    "evowire.random_layers(12, 3, 16)",
    "evowire.train(network, X_numeric, y)",
    "evowire.train_all([network] * 32, X_numeric, y)",
    "evowire.gradient_by_depth(network, X_numeric, y)",
]
FAMILY_COMMANDS = [
    "predict IMAGES DATA --out NEW.csv",
    "sample GENERATOR --rows ROWS --out NEW.csv",
]
# `run` and `network` are created only for the calls that use them, so that the first timing of
# every other call includes its imports.
CALL_TIMING_SCRIPT = """
import json, sys, time, pandas as pd, evowire
DIR, table_path, call = sys.argv[1:]
X = pd.read_parquet(table_path)
y = X.pop("yield")
X_numeric = X.select_dtypes("float").fillna(0)
if "run." in call:
    run = evowire.load(DIR)
if "(network" in call.replace("[", ""):
    network = evowire.random_network(12, 30, seed=0)
durations = []
for _ in range(2):
    start_time = time.perf_counter()
    eval(call)
    durations.append(time.perf_counter() - start_time)
print(json.dumps(durations))
"""


def generate_mixed_table(row_count):
    """Return 12 numeric columns (one with missing values), 2 categorical, a date and a target."""
    rng = np.random.default_rng(row_count)
    x = np.c_[rng.lognormal(0, 0.5, (row_count, 4)), rng.normal(size=(row_count, 8))].round(4)
    table = pd.DataFrame(x).add_prefix("gauge ")
    table["clay"] = rng.choice(["ball", "china", "fire", "red", "stone"], row_count)
    table["kiln"] = rng.choice([f"kiln {index}" for index in range(9)], row_count)
    day_offsets = pd.to_timedelta(rng.integers(900, size=row_count), "D")
    table["fired"] = pd.Timestamp("2021-01-01") + day_offsets
    signal = x[:, 0] / x[:, 1] + np.where(table["clay"] == "red", np.sin(x[:, 5]), 0)
    signal += np.where(x[:, 6] > 0.5, 1, 0)
    table["yield"] = (signal + 0.25 * rng.normal(size=row_count)).round(3)
    table.loc[rng.random(row_count) < 0.05, "gauge 4"] = np.nan
    return table


def generate_tide_series(row_count):
    hours = np.arange(row_count)
    noise = 0.1 * np.random.default_rng(row_count).normal(size=row_count)
    water_level = np.sin(hours / 1.98) * (2 + np.sin(hours / 56)) + noise
    return pd.DataFrame({"level": water_level.round(3)})


def time_command(command_line, directory, **placeholders):
    """Return the seconds of a first and a second execution of `command_line`.

    Only commands that cache their fits are repeated; the second value is NaN for the others.
    """
    durations = [np.nan, np.nan]
    output_directory = tempfile.mkdtemp(dir=directory)
    caches_fits = "--interval" in command_line or command_line.startswith("report")
    repeat_count = 2 if caches_fits else 1
    for repeat_index in range(repeat_count):
        output_stem = f"{output_directory}/new{repeat_index}"
        arguments = [
            placeholders.get(token, token.replace("NEW", output_stem))
            for token in command_line.split()
        ]
        durations[repeat_index] = run_command(*arguments, track_memory=False).wall_seconds
    return durations


def time_table_operations(directory, row_count):
    """Return the (first, second) seconds of each of `TABLE_COMMANDS` and `API_CALLS`."""
    csv_path = directory / f"{row_count}.csv"
    parquet_path = csv_path.with_suffix(".parquet")
    series_path = directory / "series.csv"
    run_directory = directory / str(row_count)
    table = generate_mixed_table(row_count)
    table.to_csv(csv_path, index=False)
    table.to_parquet(parquet_path)
    generate_tide_series(row_count).to_csv(series_path, index=False)
    run_command("run", csv_path, "--generations", 20, "--out", run_directory)
    durations = [
        time_command(command_line, directory, DATA=csv_path, DIR=run_directory, SERIES=series_path)
        for command_line in TABLE_COMMANDS
    ]
    for call in API_CALLS:
        shutil.rmtree(run_directory / "checkpoint/fits", ignore_errors=True)
        command = [sys.executable, "-c", CALL_TIMING_SCRIPT, run_directory, parquet_path, call]
        durations.append(json.loads(subprocess.check_output(command)))
    return durations


def time_cold_start(directory):
    """Return the seconds of a small run with an empty kernel cache and font cache."""
    cache_directory = tempfile.mkdtemp(dir=directory)
    csv_path = directory / f"{ROW_COUNTS['small']}.csv"
    with mock.patch.dict(os.environ, NUMBA_CACHE_DIR=cache_directory, MPLCONFIGDIR=cache_directory):
        seconds, _ = time_command(RUN_COMMAND, directory, DATA=csv_path)
    return seconds


def time_family_commands(directory):
    """Yield the (first, second) seconds of all `FAMILY_COMMANDS`, for each of `ROW_COUNTS`."""
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(40_000, 28, 28), dtype=np.uint8)
    np.savez(directory / "images.npz", x=images[:700], y=np.arange(700) % 10)
    np.savez(directory / "rows.npz", x=rng.normal(size=(700, 12)))
    run_directories = {"IMAGES": directory / "images", "GENERATOR": directory / "generator"}
    budget_options = ("--generations", 1, "--population", 2)
    image_options = (*budget_options, "--out", run_directories["IMAGES"])
    generator_options = (*budget_options, "--out", run_directories["GENERATOR"])
    run_command("run", directory / "images.npz", *image_options)
    run_command("run", directory / "rows.npz", "--family", "adversarial", *generator_options)
    data_path = directory / "new.npz"
    for row_count in ROW_COUNTS.values():
        np.savez(data_path, x=images[:row_count])
        yield [
            time_command(command_line, directory, DATA=data_path, ROWS=row_count, **run_directories)
            for command_line in FAMILY_COMMANDS
        ]


def main(arguments):
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        table_durations = [
            time_table_operations(directory, row_count) for row_count in ROW_COUNTS.values()
        ]
        family_durations = list(time_family_commands(directory))
        cold_start_seconds = time_cold_start(directory)
    durations = np.vstack([np.hstack(table_durations), np.hstack(family_durations)])
    columns = []
    for size_name in ROW_COUNTS:
        columns += [size_name, f"{size_name}, again"]
    table = pd.DataFrame(durations, columns=columns).map("{:.2f}".format, na_action="ignore")
    operations = (*TABLE_COMMANDS, *API_CALLS, *FAMILY_COMMANDS)
    table.insert(0, "", [f"`{operation}`" for operation in operations])
    is_api_call = table[""].str.contains("(", regex=False)
    save_page(
        "timings",
        "Seconds for each command and call",
        f"On {cpu_count()} cores of an {get_cpu_name()}, measured once. The tables have "
        f"{ROW_COUNTS['small']:,} and {ROW_COUNTS['large']:,} rows, with 12 numeric columns, two "
        "categorical columns and a date. The images are 400 and 40,000 of 28 × 28 pixels.",
        "The first run on a machine compiles the kernels: a small one takes "
        f"{cold_start_seconds:.0f} s.",
        table[~is_api_call],
        "A first call includes its imports:",
        table[is_api_call],
    )
