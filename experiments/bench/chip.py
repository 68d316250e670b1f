"""Measure integer C on a Cortex-M0+, and compare it with emlearn at equal error."""

import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import cpu_count
from threadpoolctl import threadpool_limits

import evowire
from evowire.integer.costs import COST_NAMES
from experiments.bench import tasks
from experiments.chip import peers, toolchain
from experiments.output import save_page

DATASETS = ("concrete", "energy", "power-plant", "phoneme", "vehicle", "ann-thyroid")
MANY_CLASS_DATASETS = ("pendigits", "letter")
SMALL_SIZE, LARGE_SIZE = 30, 250
SEARCH_SETTINGS = {"generations": 60, "holdout": 0, "jobs": 1}
FLASH_SEARCH_SETTINGS = {"objectives": "train_error,test_error,flash", "max_synapses": 60}
FLASH_LIMIT = 700


def measure_model(model, task, y_true, build_directory):
    """Return a table row with the errors of `model`, and its estimated and measured costs."""
    integer_model = model.fixed_point()
    raw_inputs = model.read(task.x_holdout)
    float_error, integer_error = (
        tasks.compute_error(np.squeeze(predictor.compute_outputs(raw_inputs)), y_true)
        for predictor in (model, integer_model)
    )
    inputs = integer_model.encode(task.x_holdout[:16])
    source_path = model.export("c-fixed", build_directory / "model.c")[0]
    emulation = toolchain.run_in_emulator(source_path, inputs, integer_model.program.output_count)
    assert np.array_equal(emulation.outputs, integer_model.run(inputs))
    flash_bytes = toolchain.measure_flash_bytes(source_path)
    costs = (flash_bytes, round(emulation.instruction_count), emulation.stack_bytes)
    row = {
        "synapses": model.synapses,
        "float error": float_error,
        "in integers": f"{integer_error / float_error - 1:+.2%}",
    }
    for name, cost in zip(COST_NAMES, costs, strict=True):
        row |= {name: cost, f"{name}, stated": integer_model.costs[name]}
    return row


def compare_with_emlearn(model, row, task, y_true, build_directory):
    """Return table rows for `model`, whose costs are in `row`, and for emlearn at its error."""
    error = peers.compute_error(model.fixed_point().predict(task.x_holdout), y_true, task)
    measurements = {
        "evowire": peers.Measurement(error, row["flash"], row["instructions"]),
        "emlearn, trees": peers.measure_trees(task, y_true, error, build_directory),
        "emlearn, MLP": peers.measure_mlp(task, y_true, error, build_directory),
    }
    return [
        {
            "set": row["set"],
            "model": method,
            "error": measurement.error,
            "flash": measurement.flash_bytes,
            "instructions": measurement.instruction_count,
            "flash ×": measurement.flash_bytes / row["flash"],
            "instructions ×": measurement.instruction_count / row["instructions"],
        }
        for method, measurement in measurements.items()
    ]


def measure_dataset(data_directory, dataset_name):
    """Return the dataset's rows of the cost table, and of the comparison table."""
    warnings.simplefilter("ignore")
    task, y_true = tasks.load_task(dataset_name, 0, data_directory)
    run_search = partial(evowire.evolve, task.x, task.y, task=task.task_type, **SEARCH_SETTINGS)
    run = run_search(max_synapses=LARGE_SIZE)
    models = {
        f"{SMALL_SIZE} synapses": run.pick(max_synapses=SMALL_SIZE),
        "largest": run.models[-1],
    }
    if dataset_name in DATASETS:
        flash_run = run_search(**FLASH_SEARCH_SETTINGS)
        models[f"{FLASH_LIMIT} bytes"] = flash_run.pick(max_flash=FLASH_LIMIT)
    with tempfile.TemporaryDirectory() as directory_name, threadpool_limits(1):
        arguments = (task, y_true, Path(directory_name))
        rows = [
            {"set": dataset_name, "pick": name} | measure_model(model, *arguments)
            for name, model in models.items()
        ]
        if dataset_name not in DATASETS:
            return rows, []
        return rows, compare_with_emlearn(models[rows[-1]["pick"]], rows[-1], *arguments)


def main(arguments):
    with ProcessPoolExecutor(cpu_count()) as pool:
        dataset_names = (*MANY_CLASS_DATASETS, *DATASETS)
        results = pool.map(partial(measure_dataset, arguments.data), dataset_names)
        cost_rows, comparison_rows = zip(*results, strict=True)
    save_page(
        "chip",
        "On a Cortex-M0+",
        "Errors are on the first split's holdout rows. Flash and RAM are in bytes, linked by "
        "arm-none-eabi-gcc with `-Os`, and instructions are counted in QEMU.",
        "## Costs, measured and stated",
        f"Two picks are from a run within {LARGE_SIZE} synapses. The one within {FLASH_LIMIT} "
        "bytes is from a run with `flash` as its size objective. The error is the RMSE or the log "
        "loss. pendigits has 10 classes, and letter 26.",
        pd.DataFrame(chain.from_iterable(cost_rows)),
        "## At equal error (RMSE or misclassification rate)",
        f"evowire's is the pick within {FLASH_LIMIT} bytes. emlearn's is the cheapest of a grid "
        "that matches its error, or else the most accurate. × is the ratio to evowire's cost.",
        pd.DataFrame(chain.from_iterable(comparison_rows)),
    )
