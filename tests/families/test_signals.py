"""The signal family: its window features, recordings, forecasts and exports."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import evowire
from evowire.data.window_features import WindowFeature, compute_window_features
from evowire.network.backend import load_keras
from tests.export.cases import assert_outputs_close
from tests.export.test_chip import assert_sanitized_c_matches_fixed_point
from tests.export.test_exports import FILE_SUFFIXES, run_c, run_litert, run_onnx
from tests.helpers import prepare_dataset, run_cli, run_small_search


def make_gait_recording(person_count=6, seed=0):
    """Return a slow and a fast walk for each person, each with a one-second gap in the middle."""
    rng = np.random.default_rng(seed)
    frames = []
    for person in range(person_count):
        for walk_index, (gait, frequency) in enumerate({"slow": 0.3, "fast": 1.2}.items()):
            time = 10 * walk_index + np.r_[:100, 150:250] / 50
            acceleration = np.sin(frequency * 50 * time + person) + rng.normal(0, 0.1, 200)
            columns = {"time": time, "az": acceleration.round(3), "adc": rng.integers(0, 1024, 200)}
            frames.append(pd.DataFrame(columns | {"who": f"p{person}", "gait": gait}))
    return pd.concat(frames, ignore_index=True)


def make_sales_table(row_count=400, seed=0):
    """Return daily sales with a trend, weekly seasonality and a promotion that is known ahead."""
    rng = np.random.default_rng(seed)
    day = np.arange(row_count)
    has_promotion = rng.random(row_count) < 0.3
    noise = rng.normal(0, 0.5, row_count)
    sold = 100 + 0.5 * day + 6 * np.sin(2 * np.pi * day / 7) + 20 * has_promotion + noise
    dates = pd.date_range("2021-01-01", periods=row_count)
    return pd.DataFrame({"date": dates, "offer": has_promotion, "sold": sold.round(2)})


@pytest.fixture(scope="module")
def gait_run(tmp_path_factory):
    return run_small_search(
        make_gait_recording(),
        segment=32,
        stride=8,
        group="who",
        out=tmp_path_factory.mktemp("walks"),
    )


@pytest.fixture(scope="module")
def forecast_run(tmp_path_factory):
    settings = {"window": 14, "horizon": 2, "ahead": "offer", "generations": 20, "population": 16}
    return run_small_search(make_sales_table(), **settings, out=tmp_path_factory.mktemp("sales"))


def test_window_features_match_numpy_reference():
    raw_rows = np.random.default_rng(0).normal(size=(5, 16, 2))
    raw_rows[0, 3, 0] = np.nan
    first_channel, second_channel = np.nan_to_num(raw_rows, nan=7).transpose(2, 0, 1)

    def subtract_mean(x):
        return x - x.mean(axis=1, keepdims=True)

    expected = {
        WindowFeature("mean", 0, 8, 8): first_channel[:, 8:].mean(axis=1),
        WindowFeature("mean", 1, 12, 4, is_relative=True): second_channel[:, 12:].mean(axis=1)
        - second_channel[:, -1],
        WindowFeature("min", 1, 0, 14, 1, 2): (second_channel[:, 2:] - second_channel[:, :-2]).min(
            axis=1
        ),
        WindowFeature("max", 0, 0, 14, 2, 1): np.diff(first_channel, 2).max(axis=1),
        WindowFeature("mad", 0, 0, 16): abs(subtract_mean(first_channel)).mean(axis=1),
        WindowFeature("sign_correlation", 0, 0, 15, 0, 1, 1): np.sign(
            subtract_mean(first_channel[:, :-1]) * subtract_mean(second_channel[:, 1:])
        ).mean(axis=1),
    }
    np.testing.assert_allclose(
        compute_window_features(list(expected), raw_rows, 16, (7, 7)).T,
        list(expected.values()),
        atol=1e-12,
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("settings", [{"group": "who"}, {}, {"ordered": True}])
def test_windows_cross_no_segment_or_split_boundary(settings, seed):
    table = make_gait_recording(3 + seed).assign(
        row=lambda frame: np.random.default_rng(0).permutation(len(frame)) + 0.5
    )
    ignore_settings = {"ignore": "who"} if "group" not in settings else {}
    dataset = prepare_dataset(
        table, target="gait", segment=20, stride=3, split_seed=seed, **settings, **ignore_settings
    )
    names = [column.name for column in dataset.schema.columns]
    rows = np.argsort(table["row"].to_numpy())[dataset.x[..., names.index("row")].astype(int)]
    assert (np.diff(rows) == 1).all() and (rows[:, 0] // 100 == rows[:, -1] // 100).all()
    assert np.array_equal(
        np.array(dataset.schema.classes)[dataset.y[:, 0].astype(int)], table["gait"][rows[:, 0]]
    )
    row_sets = [
        set(rows[indices].ravel())
        for indices in (dataset.train_indices, dataset.test_indices, dataset.holdout_indices)
    ]
    assert all(row_sets) and sum(map(len, row_sets)) == len(set.union(*row_sets))
    if "group" in settings:
        assert sum(table["who"][list(indices)].nunique() for indices in row_sets) == 3 + seed
    assert {names[feature.column_index] for feature in dataset.schema.inputs} == {
        "az",
        "adc",
        "row",
    }


def test_recording_predictions_are_accurate_and_have_row_ranges(gait_run, tmp_path):
    new_table = make_gait_recording(2, seed=1)
    new_table.drop(columns="gait").to_csv(tmp_path / "new.csv", index=False)
    result = run_cli("predict", gait_run.path, tmp_path / "new.csv", "--out", tmp_path / "out.csv")
    table = pd.read_csv(tmp_path / "out.csv")
    assert result.exit_code == 0 and len(table) == 8 * 9 + 2  # and each person's last rows
    assert (table["last_row"] - table["first_row"] == 31).all()
    assert (table["who"] == new_table["who"][table["first_row"]].to_numpy()).all()
    assert (table["gait"] == new_table["gait"][table["last_row"]].to_numpy()).mean() > 0.95
    assert gait_run.settings.family == "signal" and "az" in " ".join(gait_run.pick().input_names)
    assert (
        gait_run.pick().input_names[0]
        in run_cli("show", gait_run.path, "--max-synapses", gait_run.pick().synapses).stdout
    )


def test_variable_length_sequences_are_resampled():
    rng = np.random.default_rng(0)

    def make_ramps(sequence_count, max_length):
        signs = rng.choice([-1, 1], sequence_count)
        sequences = []
        for sign, length in zip(signs, rng.integers(8, max_length, sequence_count), strict=True):
            ramp = sign * np.linspace(1, 2, length) + rng.normal(0, 0.1, length) - 1.5 * sign
            sequences.append(ramp[:, None])
        return sequences, np.where(signs > 0, "up", "down")

    run = run_small_search(*make_ramps(120, 30))
    x, y = make_ramps(40, 60)
    assert run.settings.family == "signal" and (run.predict(x) == y).mean() > 0.9


def test_forecast_extrapolates_trend_beyond_training_range():
    table = (
        make_sales_table(4000)
        .drop(columns="offer")
        .assign(sold=lambda frame: 5 + 0.5 * frame.index + np.sin(frame.index))
    )
    run = run_small_search(table[:300], window=4, generations=10)
    residuals = run.predict(table[-50:])[4:] - table["sold"][-46:]
    assert residuals.abs().max() < 2  # the series has risen by twelve training ranges


def test_forecast_reports_step_errors_intervals_dates_and_naive_baselines(forecast_run):
    table = make_sales_table()
    model = forecast_run.pick(tolerance=0)
    holdout_steps = forecast_run.dataset.time_steps[forecast_run.dataset.holdout_indices]
    sold = table["sold"].to_numpy()
    baseline_errors = {
        name: metrics["holdout_error"]
        for name, metrics in forecast_run.results.baseline_metrics.items()
    }
    steps = holdout_steps[:, None] + [0, 1]
    assert baseline_errors["naive forecast"] == pytest.approx(
        np.mean((sold[steps] - sold[holdout_steps - 1, None]) ** 2) ** 0.5, 1e-4
    )
    assert baseline_errors["seasonal naive forecast (7 steps)"] == pytest.approx(
        np.mean((sold[steps] - sold[steps - 7]) ** 2) ** 0.5, 1e-4
    )
    assert model.holdout_error < 0.6 * min(
        baseline_errors["naive forecast"], baseline_errors["seasonal naive forecast (7 steps)"]
    )
    predictions = forecast_run.predict_table(table, 0.8, id=model.id)
    assert (predictions["date"] == table["date"]).all()
    for step, name in enumerate(("sold", "sold+1")):
        rmse = np.mean((predictions[name][holdout_steps] - sold[holdout_steps + step]) ** 2) ** 0.5
        assert model.measures[f"holdout_rmse_{name}"] == pytest.approx(rmse, 1e-3)
        is_covered = (predictions[f"{name}_low"][holdout_steps] <= sold[holdout_steps + step]) & (
            sold[holdout_steps + step] <= predictions[f"{name}_high"][holdout_steps]
        )
        assert is_covered.mean() >= 0.78


def test_forecast_ignores_future_targets_and_requires_ahead_inputs(forecast_run):
    table = make_sales_table()
    dataset = forecast_run.dataset
    masked_table = table.assign(sold=table["sold"].mask(table.index >= 200))
    expected, actual = (forecast_run.predict(frame, tolerance=0) for frame in (table, masked_table))
    np.testing.assert_array_equal(expected[:201], actual[:201])
    assert np.isnan(actual[201:]).all()
    assert np.isnan(expected[-1]).all()  # the last row's next "offer" value is unknown
    train, test, holdout = (
        dataset.time_steps[indices]
        for indices in (dataset.train_indices, dataset.test_indices, dataset.holdout_indices)
    )
    assert train.max() + 1 < test.min() and test.max() + 1 < holdout.min()


def build_model_with_all_feature_kinds(run):
    """Return the run's model with a random linear network on one input of each feature kind."""
    model = run.pick()
    input_index_by_kind = {}
    for index, feature in enumerate(model.schema.inputs):
        window_feature = feature.window_feature
        feature_kind = (
            window_feature.pooling,
            window_feature.difference_order,
            window_feature.is_relative,
            len(window_feature.channels),
            window_feature.step_count > 1,
            feature.match_value,
        )
        input_index_by_kind[feature_kind] = index
    input_count, output_count = model.schema.network_shape
    graph = evowire.random_network(input_count, 0, output_count, probability=1)
    graph = graph.replace_weights(np.random.default_rng(0).normal(0, 0.2, graph.synapses))
    is_used = np.isin(graph.source, [*input_index_by_kind.values(), graph.inputs])
    return replace(model, network=evowire.wire(graph, remove=np.flatnonzero(~is_used)))


@pytest.mark.keras
@pytest.mark.toolchain
@pytest.mark.parametrize("export_format", ["c", "onnx", "litert", "keras", "c-fixed"])
@pytest.mark.parametrize("run_fixture", ["gait_run", "forecast_run"])
def test_export_matches_predict_on_raw_windows(run_fixture, export_format, request, tmp_path):
    model = build_model_with_all_feature_kinds(request.getfixturevalue(run_fixture))
    raw_rows = model.read(
        make_gait_recording(1, seed=3) if run_fixture == "gait_run" else make_sales_table(60)[:-1]
    )[:-2].copy()
    raw_rows[0, 2] = np.nan
    expected = model.compute_outputs(raw_rows)
    rows = np.ascontiguousarray(raw_rows, np.float32)
    if export_format == "c-fixed":
        fixed_point_model = model.fixed_point()
        assert_sanitized_c_matches_fixed_point(
            model, tmp_path, fixed_point_model.calibration_set.quantize_inputs(raw_rows)
        )
        tolerance = 0.03 if run_fixture == "gait_run" else 0.2 * model.schema.targets[0].scale
        assert (
            np.quantile(abs(fixed_point_model.compute_outputs(raw_rows) - expected), 0.9)
            < tolerance
        )
        return
    path = tmp_path / f"m.{FILE_SUFFIXES[export_format]}"
    model.export(export_format, path)
    runtimes = {"c": run_c, "onnx": run_onnx, "litert": run_litert}
    actual = (
        runtimes[export_format](path, rows, expected.shape[1])
        if export_format in runtimes
        else load_keras().saving.load_model(path)(rows)
    )
    assert_outputs_close(model, np.asarray(actual), expected)


def test_formulas_use_window_feature_names(forecast_run):
    model = forecast_run.pick()
    symbols = {
        symbol.name for formula in model.to_sympy().values() for symbol in formula.free_symbols
    }
    assert symbols == {*model.input_names, "sold[t-1]"}
    assert "sold = `sold[t-1]` + " in model.equations() and model.front_row["flash"] > 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"segment": 150}, "longest run .* has 100"),
        ({"stride": 3}, "goes with --segment"),
        ({"segment": 8, "window": 8}, "not both"),
        ({"window": 8, "ahead": "gait"}, "cannot be known ahead|out of order|earlier"),
    ],
)
def test_invalid_window_settings_are_rejected(settings, message):
    with pytest.raises(evowire.InputError, match=message):
        prepare_dataset(make_gait_recording(1), **settings)


def test_linear_networks_stay_on_front_and_resume_like_one_run(tmp_path):
    settings = {"segment": 32, "group": "who", "max_synapses": 60}
    table = make_gait_recording()
    run = run_small_search(table, generations=5, **settings)
    pinned_models = [model for model in run.models if model.candidate.is_pinned]
    assert pinned_models and not any(model.network.hidden_count for model in pinned_models)
    for model in run.models:
        bias = model.measures["selection_score"] - model.test_error
        assert bias == 0 if model in pinned_models else bias > 0
    run_small_search(table, generations=1, out=tmp_path, **settings)
    pd.testing.assert_frame_equal(evowire.resume(tmp_path, generations=5).front, run.front)
