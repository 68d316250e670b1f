"""Time the commands on data of unusual shapes: many classes, many columns and long windows."""

import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import cpu_count

from evowire.export import FORMATS
from experiments.bench.fronts import get_cpu_name
from experiments.bench.processes import EVOWIRE_COMMAND
from experiments.output import save_page

GENERATION_COUNT = 20
INPUT_ERROR_CODE = 2
COMMANDS = [
    "show DIR --tolerance 0",
    "show DIR --max-flash 8000",
    "plot DIR",
    "report DIR",
    "predict DIR DATA --out NEW.csv",
    "predict DIR DATA --interval 0.9 --out NEW.csv",
    "retrain DIR DATA --out NEW",
    *(
        f"export DIR --format {name} --out NEW{suffix}"
        for name, (_, suffix) in FORMATS.items()
        if name not in ("litert", "arduino")  # TensorFlow's import and c-fixed dominate these.
    ),
]


def generate_many_classes(rng):
    class_indices = rng.integers(100, size=10_000)
    x = rng.normal(size=(100, 20))[class_indices] + rng.normal(0, 0.8, (10_000, 20))
    return pd.DataFrame(np.tanh(x)).add_prefix("x").assign(y=[f"c{i}" for i in class_indices])


def generate_many_columns(rng):
    x = rng.normal(size=(5000, 40)) @ rng.normal(size=(40, 1000)) / 6
    x += rng.normal(size=x.shape)
    y = np.tanh(x[:, :30].sum(axis=1) / 5) + x[:, 500] * x[:, 900] / 3 + rng.normal(0, 0.2, 5000)
    return pd.DataFrame(x).add_prefix("x").assign(y=y)


def generate_long_windows(rng):
    states = np.repeat(rng.integers(4, size=100), 8192)
    phases = np.cumsum(0.2 + 0.03 * states)
    channels = {
        name: np.sin(phases * harmonic) + rng.normal(0, 1.5, len(states))
        for harmonic, name in enumerate("xyz", 1)
    }
    return pd.DataFrame(channels).assign(state=[f"s{state}" for state in states])


def generate_hourly_series(rng):
    hours = np.arange(20_000)
    temperature = np.sin(hours / 1395) * 10 + rng.normal(0, 0.3, len(hours)).cumsum() % 5
    load = 50 + 10 * np.sin(hours * np.pi / 12) + 5 * (hours % 168 < 120) - temperature
    return pd.DataFrame(
        {
            "time": pd.Timestamp("2020-01-01") + pd.to_timedelta(hours, "h"),
            "temperature": temperature,
            "load": load + rng.normal(size=len(hours)),
        }
    )


def generate_normal_rows(rng):
    x = np.tanh(rng.normal(size=(100_000, 5)) @ rng.normal(size=(5, 30)) / 2)
    return pd.DataFrame(x + rng.normal(0, 0.1, x.shape)).add_prefix("x")


# Each value is (generator, options of `evowire run`, description).
CASES = {
    "100 classes": (generate_many_classes, "", "10,000 rows of 20 columns"),
    "1,000 columns": (generate_many_columns, "", "5,000 rows, with correlated columns"),
    "long windows": (generate_long_windows, "--segment 2048", "819,200 samples of 3 channels"),
    "long forecast": (generate_hourly_series, "--window 336 --horizon 24", "20,000 hours"),
    "anomalies": (generate_normal_rows, "--task anomaly", "100,000 rows of 30 columns"),
}


def time_command(arguments):
    """Return the wall seconds of the command as text, or "refused" after an input error."""
    start_time = time.perf_counter()
    result = subprocess.run([*EVOWIRE_COMMAND, *map(str, arguments)], capture_output=True)
    if result.returncode == INPUT_ERROR_CODE:
        return "refused"
    result.check_returncode()
    return f"{time.perf_counter() - start_time:.1f}"


def time_case(case_name, directory):
    """Yield (command, seconds as text) for a run on the case's data, and for all `COMMANDS`."""
    generate_table, options, _ = CASES[case_name]
    paths = {"DATA": directory / "data.csv", "DIR": directory / "run"}
    generate_table(np.random.default_rng(0)).round(4).to_csv(paths["DATA"], index=False)
    run_command = f"run DATA --generations {GENERATION_COUNT} --out DIR"
    for index, command in enumerate([run_command, *COMMANDS]):
        new_path = str(directory / f"new{index}")
        arguments = [paths.get(token, token.replace("NEW", new_path)) for token in command.split()]
        yield f"`{command}`", time_command(arguments + ([] if index else options.split()))


def main(arguments):
    columns = {}
    for case_name in CASES:
        with tempfile.TemporaryDirectory() as directory:
            columns[case_name] = dict(time_case(case_name, Path(directory)))
    save_page(
        "shapes",
        "Seconds on data of unusual shapes",
        f"On {cpu_count()} cores of an {get_cpu_name()}, measured once, on generated data.",
        "\n".join(
            f"- {name}: {description}" + (f", `{options}`" if options else "")
            for name, (_, options, description) in CASES.items()
        ),
        pd.DataFrame(columns).reset_index(names=""),
    )
