"""Run one case and save its results as arrays, under keys of the form `section/name`."""

import json
import logging
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

import evowire
from experiments.snapshot.cases import Case
from experiments.snapshot.runtimes import RUNTIMES, SUFFIXES, extract_literals

type Arrays = dict[str, np.ndarray]


def convert_table(section: str, table: pd.DataFrame) -> Arrays:
    arrays = {f"{section}/column order": np.array(table.columns, str)}
    for name, column in table.items():
        dtype = float if pd.api.types.is_numeric_dtype(column) else str
        arrays[f"{section}/{name}"] = np.array(column.tolist(), dtype)
    return arrays


def add_outliers(data: Any, case: Case) -> Any:
    """Return a copy of the DataFrame `data`, or `data` itself if it is of another type.

    A table from `generate_table` gets NaN, out-of-range values and an unseen category. A forecast
    `case` gets one out-of-range row.
    """
    if not isinstance(data, pd.DataFrame):
        return data
    table = data.copy()
    if "colour" in table:
        table.loc[:3, "size"] = [np.nan, 1e9, 0, -5]
        table.loc[4:5, "age"] = [-400, 900]
        table.loc[6, "colour"] = "amber"
    elif "window" in case.settings:
        table.loc[20, ["price", "y"]] = [40, 900]
    return table


def record_predictions(run: evowire.Run, case: Case, data: Any) -> Arrays:
    """Return each front network's predictions, and the recommended one's intervals."""
    arrays: Arrays = {}
    for model_id in run.front["id"]:
        if case.settings.get("family") == "adversarial":
            table = run.sample(50, id=model_id)
        else:
            table = run.predict_table(data, id=model_id)
        arrays |= convert_table(f"predictions/{model_id}", table)
    if case.interval:
        arrays |= convert_table("intervals", run.predict_table(data, interval=case.interval))
    return arrays


def record_baselines(report_path: Path) -> Arrays:
    """Return the baselines' holdout errors from the report, which has them unrounded."""
    text = report_path.read_text("utf-8").partition('"baselines":')[2]
    baselines, _ = json.JSONDecoder().raw_decode(text)
    return {"baselines/holdout_error": np.array([entry["error"] for entry in baselines])}


def record_exports(
    model: evowire.Model, case: Case, train_data: Any, new_data: Any, directory: Path
) -> Arrays:
    """Export `model` to `directory` in `case.formats`; return inputs, outputs and numeric literals.

    The inputs are from `new_data`, except that "c-fixed" rejects outliers and so uses `train_data`.
    """
    if case.settings.get("family") == "adversarial":
        noise_size = model.to_keras().input_shape[1]
        float_inputs = np.random.default_rng(0).normal(size=(50, noise_size))
    else:
        float_inputs = model.read(new_data)
    arrays = {"exports/inputs": np.ascontiguousarray(float_inputs, np.float32)}
    for format_name in case.formats:
        path = directory / format_name / f"model{SUFFIXES[format_name]}"
        model.export(format_name, path)
        inputs = arrays["exports/inputs"]
        if format_name == "c-fixed":
            fixed_point = model.fixed_point()
            inputs = np.ascontiguousarray(fixed_point.encode(train_data), np.int32)
            arrays["exports/integer inputs"] = inputs
            arrays["exports/integer predictions"] = fixed_point.decode(fixed_point.run(inputs))
        if format_name in RUNTIMES:
            arrays[f"exports/{format_name}"] = RUNTIMES[format_name](path, inputs)
        if literals := extract_literals(path):
            arrays[f"literals/{format_name}"] = np.array(literals)
    return arrays


def record_case(case: Case, output_path: Path) -> None:
    """Write the arrays of `case` to `output_path`. If the case fails, no file remains."""
    output_path.unlink(missing_ok=True)
    logging.getLogger("evowire").setLevel(logging.ERROR)
    train_data = case.generate_data(np.random.default_rng(0))
    new_data = add_outliers(case.generate_data(np.random.default_rng(1)), case)
    with TemporaryDirectory() as directory_name, warnings.catch_warnings(action="ignore"):
        directory = Path(directory_name)
        run_directory = directory / "run"
        evowire.evolve(train_data, out=run_directory, seed=0, jobs=1, **case.settings)
        if case.resume_generations:
            evowire.resume(run_directory, generations=case.resume_generations, jobs=1)
        run = evowire.load(run_directory)
        front = pd.read_csv(run_directory / "front.csv", float_precision="round_trip")
        arrays = convert_table("front.csv", front) | convert_table("front", run.front)
        arrays |= convert_table("history", run.history.drop(columns="seconds"))
        arrays |= record_predictions(run, case, new_data)
        # The recommended network of a short search is often linear, so export the largest.
        largest_id = int(front.loc[front["synapses"].idxmax(), "id"])
        arrays |= record_exports(run.pick(id=largest_id), case, train_data, new_data, directory)
        if case.baselines:
            arrays |= record_baselines(run.report())
    np.savez_compressed(output_path, allow_pickle=False, **arrays)
