"""Linear inputs are not clipped, and a non-negative target gets no negative prediction."""

import runpy
import subprocess
from dataclasses import replace
from itertools import product

import numpy as np
import openpyxl
import pandas as pd
import pytest
import sympy

import evowire
from evowire.network.backend import load_keras
from evowire.network.neurons import ACTIVATION_CODES
from tests.export.cases import require_tool
from tests.export.test_exports import run_c, run_litert, run_onnx
from tests.export.test_keras_dtype import set_global_dtypes
from tests.helpers import run_small_search


def run_keras(path, raw_rows, output_count):
    with set_global_dtypes("mixed_float16", "float32"):
        return load_keras().saving.load_model(path)(raw_rows)


RUNTIMES = {
    "c": ("model.c", run_c),
    "onnx": ("model.onnx", run_onnx),
    "litert": ("model.tflite", run_litert),
    "keras": ("model.keras", run_keras),
    "python": ("model.py", lambda path, raw_rows, _: runpy.run_path(path)["predict"](raw_rows)),
}
EXTREME_ROWS = np.float32(list(product((-1e9, -50, 0.3, 50, 1e9), (-1e9, 0.5, 1e9))))


def make_table(row_count=300):
    x1, x2, noise = np.random.default_rng(0).uniform(-1, 1, (3, row_count))
    return pd.DataFrame({"a": x1, "b": x2, "y": 2 * x1 + x2 * x2 + 0.01 * noise})


def replace_graph(model, synapses, hidden_activations=()):
    """Return `model` with a graph whose `synapses` map (source, target) to a weight.

    The nodes are numbered in the order inputs, bias, hidden neurons, outputs.
    """
    input_count, output_count = model.schema.network_shape
    activations = [*hidden_activations, *["linear"] * output_count]
    codes = np.uint8([ACTIVATION_CODES[name] for name in activations])
    pairs = sorted(synapses, key=lambda pair: pair[::-1])
    source, target = np.int32(pairs).T.copy()
    weights = np.float32([synapses[pair] for pair in pairs])
    graph = evowire.Graph(input_count, output_count, codes, source, target, weights)
    return replace(model, network=graph)


def compute_rmse(model, dataset, row_indices):
    residuals = model.compute_outputs(dataset.x[row_indices]) - dataset.y[row_indices]
    return np.sqrt(np.mean(residuals**2))


def assert_errors_match_predictions(run):
    for model in run.models:
        scored_model = replace(model, network=model.candidate.network)
        expected = compute_rmse(scored_model, run.dataset, run.dataset.test_indices)
        assert model.test_error == pytest.approx(expected, rel=2e-3)
        expected = compute_rmse(model, run.dataset, run.dataset.holdout_indices)
        assert model.holdout_error == pytest.approx(expected, rel=2e-3)


@pytest.fixture(scope="module")
def table_run():
    return run_small_search(make_table(), generations=1)


@pytest.fixture(scope="module")
def mixed_model(table_run):
    """Return a model that is linear in "a", also via a linear neuron, and exponential in "b"."""
    synapses = {(0, 3): 0.5, (1, 4): 1.5, (0, 5): 0.3, (3, 5): 1.2, (4, 5): 0.1}
    return replace_graph(table_run.pick(), synapses, ("linear", "exponential"))


@pytest.fixture(scope="module")
def floored_run():
    table = make_table()
    return run_small_search(table.assign(y=table["y"].clip(0)))


@pytest.fixture(scope="module")
def two_target_model():
    """Return a linear model with two targets, of which only the first is non-negative."""
    table = make_table().assign(z=lambda table: table["y"], y=lambda table: table["y"].clip(0))
    model = run_small_search(table, target=["y", "z"], generations=1).pick()
    return replace_graph(model, {(0, 3): 1.0, (1, 3): 0.1, (0, 4): 1.0})


@pytest.fixture(scope="module")
def solar_series():
    rng = np.random.default_rng(0)
    daylight = np.clip(np.sin(np.arange(480) * np.pi / 12), 0, None)
    return pd.DataFrame({"watts": daylight * rng.uniform(300, 900, 20).repeat(24)})


@pytest.fixture(scope="module")
def forecast_run(solar_series):
    return run_small_search(solar_series, target="watts", window=6, horizon=2)


def test_linear_part_is_unclipped_and_nonlinear_part_is_clipped(mixed_model):
    schema = mixed_model.schema
    slope = 0.9 * schema.targets[0].scale / schema.inputs[0].scale
    raw_rows = EXTREME_ROWS.astype(float)
    nonlinear_part = (mixed_model.compute_outputs(raw_rows)[:, 0] - slope * raw_rows[:, 0]).reshape(
        5, 3
    )
    tolerance = 1e-6 * np.abs(raw_rows[::3, :1]) + 1e-4
    assert (np.abs(nonlinear_part[:, :2] - nonlinear_part[2, :2]) < tolerance).all()
    assert (np.abs(nonlinear_part[2:4, 2]) < 3 * np.ptp(make_table()["y"])).all()


def test_extreme_inputs_do_not_overflow(mixed_model):
    raw_rows = np.array([[np.inf, 1e300], [-1e300, 0.0], [3e38, -np.inf]])
    assert np.isfinite(mixed_model.compute_outputs(raw_rows).astype(np.float32)).all()


def test_input_that_also_feeds_a_nonlinear_neuron_stays_clipped(table_run):
    model = replace_graph(table_run.pick(), {(0, 3): 1.0, (0, 4): 0.1, (3, 4): 0.1}, ("tanh",))
    prediction, extreme_prediction = model.compute_outputs(np.array([[50.0, 0.0], [1e9, 0.0]]))
    assert prediction == extreme_prediction


def test_second_input_for_outliers_stays_clipped():
    table = make_table()
    table.loc[run_small_search(table, generations=1).dataset.train_indices[0], "a"] = 1e6
    model = run_small_search(table, generations=1).pick()
    input_index = [feature.name for feature in model.schema.inputs].index("clipped a")
    model = replace_graph(model, {(input_index, model.schema.network_shape[0] + 1): 1.0})
    prediction, extreme_prediction = model.compute_outputs(np.array([[50.0, 0.0], [1e9, 0.0]]))
    assert prediction == extreme_prediction


def test_schema_without_extrapolation_clips_linear_inputs(mixed_model):
    inputs = tuple(replace(feature, extrapolates=False) for feature in mixed_model.schema.inputs)
    model = replace(mixed_model, schema=replace(mixed_model.schema, inputs=inputs))
    prediction, extreme_prediction = model.compute_outputs(np.array([[50.0, 0.0], [1e9, 0.0]]))
    assert prediction == extreme_prediction


def test_errors_match_predictions_for_extreme_test_and_holdout_rows(table_run):
    table = make_table()
    dataset = table_run.dataset
    for row_index, value in ((dataset.test_indices[0], 60.0), (dataset.holdout_indices[0], -90.0)):
        table.loc[row_index, "y"] += 2 * (value - table.loc[row_index, "a"])
        table.loc[row_index, "a"] = value
    run = run_small_search(table, generations=6)
    assert run.dataset.x[run.dataset.test_indices, 0].max() == 60
    assert_errors_match_predictions(run)
    assert run.pick().holdout_error < 2  # Clipping the holdout row would give an error over 20.


def test_outlier_in_a_test_row_keeps_its_column_clipped(table_run):
    table = make_table()
    table.loc[table_run.dataset.test_indices[0], "a"] = 1e12
    run = run_small_search(table)
    assert [feature.extrapolates for feature in run.schema.inputs] == [False, True]
    assert max(model.test_error for model in run.models) < 5
    assert_errors_match_predictions(run)


@pytest.mark.keras
@pytest.mark.toolchain
@pytest.mark.parametrize("model_name", ["mixed_model", "two_target_model"])
@pytest.mark.parametrize("export_format", RUNTIMES)
def test_export_matches_predict_outside_the_training_range(
    model_name, export_format, request, tmp_path
):
    model = request.getfixturevalue(model_name)
    file_name, run_export = RUNTIMES[export_format]
    path = tmp_path / file_name
    model.export(export_format, path)
    expected = model.compute_outputs(EXTREME_ROWS.astype(float))
    actual = run_export(path, EXTREME_ROWS, expected.shape[1])
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.toolchain
@pytest.mark.parametrize("model_name", ["mixed_model", "two_target_model"])
def test_workbook_matches_predict_outside_the_training_range(model_name, request, tmp_path):
    require_tool("soffice")
    model = request.getfixturevalue(model_name)
    path = tmp_path / "model.xlsx"
    model.export("excel", path)
    workbook = openpyxl.load_workbook(path)
    sheet = workbook.active
    formulas = [cell for cell in sheet[2] if cell.data_type == "f"]
    for row_index, values in enumerate(EXTREME_ROWS.tolist(), 2):
        sheet.cell(row_index, 1).value, sheet.cell(row_index, 2).value = values
        for formula in formulas:
            translator = openpyxl.formula.translate.Translator(formula.value, formula.coordinate)
            cell = sheet.cell(row_index, formula.column)
            cell.value = translator.translate_formula(cell.coordinate)
    workbook.save(path)
    profile = f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}"
    arguments = ["soffice", profile, "--headless", "--convert-to", "xlsx", "--outdir", "out"]
    subprocess.run([*arguments, path], cwd=tmp_path, check=True)
    actual = pd.read_excel(tmp_path / "out/model.xlsx", engine="calamine")
    expected = model.compute_outputs(EXTREME_ROWS.astype(float))
    np.testing.assert_allclose(actual[model.schema.output_names], expected, rtol=1e-5, atol=1e-5)


def test_formulas_of_a_linear_network_match_predict(two_target_model):
    raw_rows = EXTREME_ROWS.astype(float)
    function = sympy.lambdify(["a", "b"], list(two_target_model.to_sympy().values()))
    for (x1, x2), expected in zip(
        raw_rows, two_target_model.compute_outputs(raw_rows), strict=True
    ):
        scope = {"a": x1, "b": x2}
        exec(two_target_model.equations().replace("'", "_"), scope)
        assert [scope["y"], scope["z"]] == pytest.approx(expected, rel=1e-5)
        assert function(x1, x2) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("model_name", ["mixed_model", "two_target_model"])
def test_integer_network_is_linear_up_to_its_input_range(model_name, request):
    model = request.getfixturevalue(model_name)
    feature = model.schema.inputs[0]
    integer_model = model.fixed_point()
    raw_rows = np.c_[np.linspace(2 * feature.clip_min, 2 * feature.clip_max, 41), np.zeros(41)]
    expected = model.compute_outputs(raw_rows.clip(feature.clip_min, feature.clip_max))
    np.testing.assert_allclose(integer_model.compute_outputs(raw_rows), expected, atol=0.03)


def test_only_a_target_with_many_zeros_and_no_negative_value_is_floored(two_target_model):
    predictions = two_target_model.compute_outputs(np.array([[-50.0, 0.0]]))[0]
    assert predictions.tolist() == [0.0, pytest.approx(-100, rel=0.2)]
    x = np.arange(300.0)[:, None]
    linear_model = run_small_search(x, 2 * x[:, 0], max_synapses=2).pick()
    assert linear_model.compute_outputs(np.array([[-50.0]])) == pytest.approx(-100, abs=1)


def test_floor_applies_to_predictions_intervals_and_errors(floored_run):
    table = floored_run.predict_table(make_table(), interval=0.9)
    assert table["y"].min() >= 0 and table["y_low"].min() == 0
    assert_errors_match_predictions(floored_run)


def test_floor_applies_to_forecasts_intervals_and_errors(forecast_run, solar_series):
    table = forecast_run.predict_table(solar_series, interval=0.9)
    assert table.filter(like="watts").min().min() == 0
    assert_errors_match_predictions(forecast_run)


@pytest.mark.keras
@pytest.mark.toolchain
@pytest.mark.parametrize("export_format", ["c", "onnx", "litert", "keras", "c-fixed"])
def test_exported_forecast_is_floored(forecast_run, solar_series, export_format, tmp_path):
    bias_node = forecast_run.schema.network_shape[0]
    model = replace_graph(
        forecast_run.pick(), {(bias_node, bias_node + 1): -1.0, (bias_node, bias_node + 2): -2.0}
    )
    raw_rows = np.ascontiguousarray(model.read(solar_series), np.float32)
    expected = model.compute_outputs(raw_rows)
    if export_format == "c-fixed":
        actual = model.fixed_point().compute_outputs(raw_rows)
    else:
        file_name, run_export = RUNTIMES[export_format]
        path = tmp_path / file_name
        model.export(export_format, path)
        actual = np.asarray(run_export(path, raw_rows, 2))
    assert actual.min() == expected.min() == 0 < expected.max()
    np.testing.assert_allclose(actual, expected, atol=1.0)
