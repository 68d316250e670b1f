"""Measure the evowire command with ten times the rows, columns or population size."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

import evowire
from experiments.bench.processes import run_command
from experiments.output import save_page

# Each case is (row count, input column count, command-line options).
CASES = [
    (100_000, 50, ["--generations", 40]),
    (1_000_000, 50, ["--generations", 40]),
    (5_000, 100, ["--generations", 20]),
    (5_000, 1_000, ["--generations", 20]),
    (5_000, 10, ["--generations", 5, "--population", 100]),
    (5_000, 10, ["--generations", 5, "--population", 1_000]),
]


def measure_case(row_count, column_count, options):
    table = evowire.PROBLEMS["friedman"].table(row_count)
    noise = np.random.default_rng(1).random((row_count, column_count - 10))
    table = pd.concat([pd.DataFrame(noise).add_prefix("noise"), table], axis=1).round(5)
    with tempfile.TemporaryDirectory() as directory:
        table_path = Path(directory) / "table.csv"
        run_directory = Path(directory) / "run"
        csv.write_csv(pa.Table.from_pandas(table), table_path)
        usage = run_command("run", table_path, "--out", run_directory, *options)
        run = evowire.load(run_directory)
        model = run.pick()
        return {
            "CSV file": f"{row_count:,} × {column_count:,}",
            "options": " ".join(map(str, options)),
            "seconds": usage.wall_seconds,
            "of which search": run.state.seconds,
            "peak GB": usage.peak_gigabytes,
            "recommended synapses": model.synapses,
            "holdout RMSE": model.holdout_error,
        }


def main(arguments):
    save_page(
        "scale",
        "Large jobs",
        "`friedman` with added columns of noise. The best possible RMSE is 1.",
        pd.DataFrame([measure_case(*case) for case in CASES]),
    )
