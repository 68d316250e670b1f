"""Fit the cost model to measured flash, instructions and RAM, and write `operation_costs.py`."""

import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import cpu_count
from scipy.optimize import nnls

import evowire
from evowire.integer import operation_costs
from evowire.integer.costs import COST_NAMES, count_array_bytes, count_operations
from experiments.chip import toolchain

run_small_search = partial(evowire.evolve, population=12, teacher=False)


def generate_runs():
    """Yield runs whose fronts cover tables, window features, forecasts and many classes."""
    rng = np.random.default_rng(0)
    a, b, c = rng.uniform(1, 5, (3, 600))
    categories = rng.choice(list("pqrs"), 600)
    adc_counts = rng.integers(0, 1024, (600, 6))
    formula_table = pd.DataFrame({"a": a, "b": b, "c": c, "y": a / b * np.sin(c) + np.sqrt(b)})
    mixed_y = formula_table["y"] + np.where(categories == "p", 1, 0) + rng.normal(0, 0.3, 600)
    mixed_table = formula_table.assign(kind=categories, a=np.exp(a), y=mixed_y)
    incomplete_table = mixed_table.assign(
        b=np.where(c > 4.4, np.nan, b), flag=c > 2, y=mixed_y + 2 * (c > 4.4) + (c > 2)
    )
    sensor_labels = adc_counts[:, 0] * adc_counts[:, 1] > 300 * adc_counts[:, 2]
    sensor_table = pd.DataFrame(adc_counts).assign(y=sensor_labels)
    frequencies = np.repeat(rng.integers(1, 4, 60), 64)
    noise_channel = rng.normal(size=len(frequencies))
    recording = pd.DataFrame(
        {
            "a": np.sin(np.cumsum(frequencies) / 3) + rng.normal(0, 0.7, len(frequencies)),
            "b": noise_channel,
            "y": [f"class {frequency}" for frequency in frequencies],
        }
    )
    for data, settings in (
        ("friedman", {}),
        ("friedman", {"genome": "layers", "max_synapses": 200}),
        ("waveform", {}),
        ("sum-of-squares", {}),
        (formula_table, {}),
        (formula_table, {"activations": "relu,elu,silu,softplus,softsign,sigmoid"}),
        (mixed_table, {"target": "y"}),
        (incomplete_table, {"target": "y", "max_synapses": 20}),
        (mixed_table.assign(y=np.log(a) + mixed_y), {"target": "y", "max_synapses": 12}),
        (sensor_table, {}),
        (sensor_table, {"objectives": "test_error,flash", "max_synapses": 20}),
        (recording, {"segment": 32}),
        (recording.assign(y=recording["a"].rolling(9, 1).max()), {"segment": 16}),
        (recording[["a"]], {"window": 12}),
    ):
        yield run_small_search(data, generations=6, **settings)
    channels = {name: np.cumsum(rng.normal(size=len(frequencies))) % 7 for name in "cd"}
    for segment in (24, 64):
        yield run_small_search(
            recording.assign(**channels), target="y", segment=segment, generations=2
        )
    for activations in ("step,relu", "tanh", "gelu,square"):
        yield run_small_search(sensor_table, activations=activations, generations=2)
    for class_count in (2, 3, 6, 10, 16, 26):
        yield run_small_search(generate_classes(rng, class_count), generations=3)
    multi_target_table = formula_table.assign(
        u=a * b + rng.normal(0, 0.2, 600), v=np.exp(c), w=np.sin(a) - b
    )
    yield run_small_search(multi_target_table, target=list("yuvw"), log="v", generations=4)
    yield run_small_search(recording[["a"]], window=12, horizon=8, generations=3)
    yield from generate_anomaly_runs()


def generate_anomaly_runs():
    """Yield anomaly runs, whose range checks cover 3 to 30 columns and a window."""
    rng = np.random.default_rng(1)
    for column_count in (3, 10, 30):
        table = pd.DataFrame(rng.normal(size=(600, 3)) @ rng.normal(size=(3, column_count)))
        yield run_small_search(table, task="anomaly", generations=2)
    recording = pd.DataFrame(rng.normal(size=(4000, 2)))
    yield run_small_search(recording, task="anomaly", segment=16, generations=2)


def generate_classes(rng, class_count):
    """Return a table of Gaussian clusters in six dimensions, one for each class."""
    class_indices = rng.integers(class_count, size=600)
    x = rng.normal(size=(class_count, 6))[class_indices] + rng.normal(0, 0.5, (600, 6))
    return pd.DataFrame(x).assign(y=[f"class {class_index}" for class_index in class_indices])


def measure_model(model):
    """Return the operation counts of `model`, and its exactly known and its measured costs."""
    integer_model = model.fixed_point()
    program = integer_model.program
    dataset = model.get_dataset()
    with tempfile.TemporaryDirectory() as directory:
        source_path = model.export("c-fixed", Path(directory) / "model.c")[0]
        inputs = integer_model.calibration_set.quantize_inputs(dataset.x[dataset.test_indices[:3]])
        emulation = toolchain.run_in_emulator(source_path, inputs, program.output_count)
        assert np.array_equal(emulation.outputs, integer_model.run(inputs))
        flash_bytes = toolchain.measure_flash_bytes(source_path)
    state_bytes = inputs[0].nbytes + 4 if program.window else 0
    costs = (flash_bytes, emulation.instruction_count, emulation.stack_bytes + state_bytes)
    return count_operations(program), count_array_bytes(program), costs


def fit_unit_costs(name, count_table, measured_costs, fixed_costs, has_cost):
    """Return the non-negative cost of each column of `count_table`, and print the fit's errors.

    The fit minimizes the relative error against `measured_costs`, of which `fixed_costs` is known
    exactly. Columns where `has_cost` is false are constrained to 0.
    """
    scales = np.maximum(measured_costs, 50)
    design_matrix = np.where(has_cost, count_table.to_numpy(float), 0) / scales[:, None]
    unit_costs, _ = nnls(design_matrix, (measured_costs - fixed_costs) / scales)
    errors = np.abs(count_table @ unit_costs + fixed_costs - measured_costs) / scales
    print(
        f"{name} of {len(errors)} networks: median error {errors.median():.1%}, "
        f"maximum {errors.max():.1%}, {(errors < 0.1).mean():.0%} within 10%"
    )
    return unit_costs


def measure_models():
    warnings.simplefilter("ignore")
    models = []
    for run in generate_runs():
        stride = len(run.models) // 9 + 1
        models.extend(dict.fromkeys([*run.models[:4], *run.models[::stride]]))
    with ThreadPoolExecutor(cpu_count()) as pool:
        return list(pool.map(measure_model, models))


def write_cost_table(measurements):
    operation_counts, fixed_costs, measured_costs = zip(*measurements, strict=True)
    count_table = pd.DataFrame(operation_counts).fillna(0).sort_index(axis=1)
    # A loop's iterations take only instructions, and the presence of a routine takes none.
    is_iteration = count_table.columns.str.startswith("each ")
    is_routine = count_table.columns.str.startswith("has ")
    takes_stack = is_routine | count_table.columns.str.contains("prologue|live|spill|wide sum")
    unit_costs = [
        fit_unit_costs(name, count_table, *columns)
        for name, *columns in zip(
            COST_NAMES,
            np.transpose(measured_costs),
            np.transpose(fixed_costs),
            (~is_iteration, ~is_routine, takes_stack),
            strict=True,
        )
    ]
    rows = zip(count_table, np.transpose(unit_costs).round(1).tolist(), strict=True)
    lines = "".join(f'    "{name}": {tuple(costs)},\n' for name, costs in rows if any(costs))
    Path(operation_costs.__file__).write_text(
        '"""(flash, instructions, RAM) by operation. `experiments.chip.prices` writes this."""\n'
        f"\nOPERATION_COSTS: dict[str, tuple[float, float, float]] = {{\n{lines}}}\n"
    )


if __name__ == "__main__":
    write_cost_table(measure_models())
