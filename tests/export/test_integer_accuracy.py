"""Integer networks preserve threshold decisions and relative accuracy, and validate inputs."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import evowire
from evowire.data.window_features import WindowFeature
from tests.export.test_chip import assert_sanitized_c_matches_fixed_point
from tests.helpers import make_numeric_table, run_small_search


def build_linear_model(model, weights_by_input, bias=0.0):
    """Return `model` with a linear network that has only `weights_by_input` and `bias`."""
    input_count = model.schema.network_shape[0]
    sources = [*sorted(weights_by_input), input_count]
    weights = [*(weights_by_input[index] for index in sources[:-1]), bias]
    edges = np.int32([sources, [input_count + 1] * len(sources)])
    graph = evowire.Graph(input_count, 1, np.uint8([0]), *edges, np.float32(weights))
    return replace(model, network=graph)


def find_input_index(model, name):
    return [feature.name for feature in model.schema.inputs].index(name)


def read_macros(header_path):
    matches = re.findall(r"#define EVOWIRE_(\w+) \(?([-+.\de]+)\)?$", header_path.read_text(), re.M)
    return {name: float(value) for name, value in matches}


@pytest.fixture(scope="module")
def binary_model():
    return run_small_search(
        make_numeric_table(1000).assign(y=lambda table: table["y"] > 0.5), generations=1
    ).pick()


@pytest.mark.parametrize("class_code", [0, 1])
@pytest.mark.parametrize("threshold", [1e-20, 1e-7, 2e-4, 0.3, 1 - 1e-6])
def test_decisions_match_at_any_threshold(binary_model, class_code, threshold):
    bias = np.log(threshold / (1 - threshold)) * (1 if class_code else -1)
    model = build_linear_model(binary_model, {0: 3.0, 1: -1.0}, bias)
    model = replace(model, schema=replace(model.schema, threshold=(class_code, threshold)))
    table = make_numeric_table(5000, seed=1)
    fixed_point = model.fixed_point()
    expected, actual = model.predict(table), fixed_point.predict(table)
    assert 0.3 < expected.mean() < 0.7
    assert (actual != expected).mean() < 0.002
    probabilities = model.schema.decode_outputs(
        fixed_point.compute_scaled_outputs(model.read(table))
    )
    assert np.array_equal(model.schema.predict_class_codes(probabilities), actual)


@pytest.mark.toolchain
@pytest.mark.parametrize("threshold", [0.0, 1.0])
def test_extreme_threshold_predicts_one_class(binary_model, threshold, tmp_path):
    model = build_linear_model(binary_model, {0: 10.0})
    model = replace(model, schema=replace(model.schema, threshold=(1, threshold)))
    fixed_point = model.fixed_point()
    assert (fixed_point.predict(make_numeric_table()) == (threshold == 0)).all()
    assert_sanitized_c_matches_fixed_point(
        model, tmp_path, fixed_point.encode(make_numeric_table())
    )


@pytest.mark.toolchain
@pytest.mark.parametrize("decades", [2, 5, 7, 15])
def test_log_columns_keep_relative_accuracy(decades, tmp_path):
    x = 10 ** np.random.default_rng(0).uniform(-3, decades - 3, 600)
    table = pd.DataFrame({"x": x, "y": 40 / x})
    model = run_small_search(table, log=["x", "y"], generations=1, population=2).pick()
    model = build_linear_model(model, {0: -1.0})
    fixed_point = model.fixed_point()
    assert np.abs(fixed_point.predict(table) / model.predict(table) - 1).max() < 0.01
    inputs = fixed_point.encode(table)
    assert_sanitized_c_matches_fixed_point(model, tmp_path, inputs)
    macros = read_macros(tmp_path / "m.h")
    outputs = fixed_point.run(inputs)[:, 0]
    if decades <= 5:
        x_decoded = macros["INPUT_0_ORIGIN"] + macros["INPUT_0_STEP"] * inputs[:, 0]
    else:
        assert "INPUT_0_STEP" not in macros
        x_decoded = np.exp(macros["INPUT_0_LOG_STEP"] * inputs[:, 0]) - macros["INPUT_0_LOG_OFFSET"]
    np.testing.assert_allclose(x_decoded, x, rtol=0.005)
    if "OUTPUT_0_STEP" in macros:
        y_decoded = macros["OUTPUT_0_ORIGIN"] + macros["OUTPUT_0_STEP"] * outputs
    else:
        assert decades > 2
        y_decoded = np.exp(macros["OUTPUT_0_LOG_STEP"] * outputs)
    np.testing.assert_allclose(y_decoded, model.predict(table), rtol=0.01)


@pytest.mark.toolchain
def test_log_quantizer_is_used_only_for_log_features(tmp_path):
    x = 10 ** np.random.default_rng(0).uniform(0, 9, 600)
    table = pd.DataFrame({"x": x, "y": np.log(x)})
    model = run_small_search(table, generations=1, population=2).pick()
    linear_index, log_index = find_input_index(model, "x"), find_input_index(model, "log x")
    table.loc[0, "x"] = np.nan
    for weights in ({linear_index: 0.2}, {log_index: 1.0}, {linear_index: 0.2, log_index: 1.0}):
        linear_model = build_linear_model(model, weights)
        fixed_point = linear_model.fixed_point()
        assert_sanitized_c_matches_fixed_point(linear_model, tmp_path, fixed_point.encode(table))
        assert ("INPUT_0_LOG_STEP" in read_macros(tmp_path / "m.h")) == (log_index in weights)
        linear_model = replace(
            linear_model, get_dataset=lambda: None
        )  # the tolerance is then at its minimum
        assert (
            np.abs(linear_model.fixed_point().predict(table) - linear_model.predict(table)).max()
            < 0.05
        )


@pytest.mark.toolchain
@pytest.mark.parametrize("decades", [4, 9])
def test_log_forecast_keeps_relative_accuracy(decades, tmp_path):
    exponents = decades / 2 * np.sin(np.arange(600) / 11)
    noise = np.random.default_rng(0).normal(0, 0.003, 600)
    table = pd.DataFrame({"flux": 10 ** (exponents + noise)})
    model = run_small_search(table, window=8, log=["flux"], generations=1, population=2).pick()
    weights = {
        find_input_index(model, "log flux[t-1]"): 2,
        find_input_index(model, "log flux[t-2]"): -1,
    }
    window_features = [feature.window_feature for feature in model.schema.inputs]
    for window_feature in (
        *(WindowFeature(pooling, 0, 4, 4) for pooling in ("max", "min", "mad")),
        WindowFeature("mean", 0, 4, 4, is_relative=True),
        WindowFeature("mean", 0, 5, 1, 1, 1),
    ):
        weights[window_features.index(window_feature)] = 0.003
    model = build_linear_model(model, weights)
    fixed_point = model.fixed_point()
    assert np.nanmax(np.abs(np.log(fixed_point.predict(table) / model.predict(table)))) < 0.02
    assert_sanitized_c_matches_fixed_point(model, tmp_path, fixed_point.encode(table))


@pytest.fixture(scope="module")
def count_model():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"volts": rng.integers(1, 6, 300), "unused": rng.integers(9, size=300)})
    table["income"] = rng.integers(10**6, 2 * 10**6, 300)
    model = run_small_search(
        table.eval("y = volts + income / 1e6"), generations=1, population=2
    ).pick()
    return build_linear_model(
        model, {find_input_index(model, name): 1 for name in ("volts", "income")}
    )


def test_integer_column_rejects_fractional_value(count_model, tmp_path):
    fixed_point = count_model.fixed_point()
    row = pd.DataFrame({"volts": [2.5], "income": [10]})
    for function in (fixed_point.encode, fixed_point.predict):
        with pytest.raises(evowire.InputError, match=r"integer values in 'volts'.* 2\.5"):
            function(row)
    row = pd.DataFrame({"volts": [2 + 1e-9], "unused": [0.5], "income": [1000.25]})
    assert fixed_point.predict(row) == pytest.approx(count_model.predict(row), abs=0.01)
    _, header_path = count_model.export("c-fixed", tmp_path / "m.c")
    assert re.search(r'"volts": .*integer values only', header_path.read_text())


def test_header_macros_match_saturation_bounds(count_model, tmp_path):
    macros = read_macros(count_model.export("c-fixed", tmp_path / "m.c")[1])
    low, high = int(macros["INPUT_0_MIN"]), int(macros["INPUT_0_MAX"])
    rows = [[volts, 0, 0] for volts in (low - 1, low, low + 1, high - 1, high, high + 1)]
    signs = np.sign(np.diff(count_model.fixed_point().run(rows)[:, 0]))
    assert signs.tolist() == [0, 1, 1, 1, 0]


@pytest.mark.parametrize("multiplier", [1, 2])
def test_integer_column_imputes_fractional_median(count_model, multiplier):
    inputs = list(count_model.schema.inputs)
    inputs[0] = replace(inputs[0], fill_value=2.5 * multiplier)
    model = replace(count_model, schema=replace(count_model.schema, inputs=tuple(inputs)))
    row = pd.DataFrame({"volts": [np.nan], "income": [10]})
    assert model.fixed_point().predict(row) == pytest.approx(model.predict(row), abs=0.01)


@pytest.mark.toolchain
def test_window_imputes_missing_and_rejects_unrepresentable_samples(tmp_path):
    table = pd.DataFrame({"count": np.random.default_rng(0).integers(6, size=400)}, dtype=float)
    model = run_small_search(table, window=4, generations=1, population=2).pick()
    model = build_linear_model(model, {find_input_index(model, "count[t-2] - count[t-1]"): 1})
    model = replace(model, schema=replace(model.schema, channel_fill_values=(2.5,)))
    fixed_point = model.fixed_point()
    raw_rows = model.read(table)[:50].astype(float)
    raw_rows[::2, 2] = np.nan
    np.testing.assert_allclose(
        fixed_point.compute_outputs(raw_rows), model.compute_outputs(raw_rows), atol=0.02
    )
    assert_sanitized_c_matches_fixed_point(
        model, tmp_path, fixed_point.calibration_set.quantize_inputs(raw_rows)
    )
    table.loc[10, "count"] = 1.5
    with pytest.raises(evowire.InputError, match=r"integer values in 'count"):
        fixed_point.predict(table)
    with pytest.raises(evowire.InputError, match=r"count.*saturate"):
        fixed_point.predict(table.round() + 1000)


def test_quantization_error_is_below_noise_on_steep_trend():
    noise = np.random.default_rng(0).normal(0, 0.02, 900)
    table = pd.DataFrame({"level": 3 * np.arange(900) + noise})
    model = run_small_search(table, window=8, generations=1, population=2).pick()
    model = build_linear_model(model, {find_input_index(model, "level[t-2] - level[t-3]"): 1})
    assert np.nanstd(model.fixed_point().predict(table) - model.predict(table)) < 0.003
