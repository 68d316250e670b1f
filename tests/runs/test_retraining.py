"""Retraining a chosen network, and starting a search from other rows or from its Keras file."""

import pickle
import re

import numpy as np
import pandas as pd
import pytest
import sympy

import evowire
from evowire.driver.schema_transfer import transfer_networks
from evowire.network.monotonicity import is_monotonic
from tests.families.test_signals import make_gait_recording, make_sales_table
from tests.helpers import make_mixed_table, prepare_dataset, run_cli, run_small_search
from tests.laws.test_runs import make_lever_table


def make_sensor_table(row_count, beta=3950, seed=0):
    rng = np.random.default_rng(seed)
    celsius = rng.permutation(np.linspace(-20, 85, row_count))
    ratio = np.exp(beta * (1 / (celsius + 273.15) - 1 / 298.15))
    counts = np.rint(4095 * ratio / (ratio + 1))
    return pd.DataFrame({"counts": counts, "celsius": celsius + rng.normal(0, 0.05, row_count)})


def compute_rmse(model, table):
    return np.sqrt(np.mean((model.predict(table) - table.iloc[:, -1]) ** 2))


def list_macros(model, path):
    _, header_path = model.export("c-fixed", path)
    return re.findall(r"#define .*", header_path.read_text())


@pytest.fixture(scope="module")
def sensor_run(tmp_path_factory):
    settings = {"generations": 7, "population": 16, "decreasing": "counts"}
    return run_small_search(make_sensor_table(400), **settings, out=tmp_path_factory.mktemp("unit"))


def test_twelve_rows_cut_the_error_and_keep_the_interface(sensor_run, tmp_path):
    make_sensor_table(12, beta=4070).to_csv(tmp_path / "unit2.csv", index=False)
    result = run_cli("retrain", sensor_run.path, tmp_path / "unit2.csv", "--out", tmp_path / "new")
    old_model, model = sensor_run.pick(), evowire.load(tmp_path / "new").pick()
    unseen_table = make_sensor_table(500, beta=4070, seed=1)
    assert compute_rmse(model, unseen_table) < 0.3 * compute_rmse(old_model, unseen_table)
    previous_error = compute_rmse(old_model, make_sensor_table(12, beta=4070))
    assert model.measures["previous_error"] == pytest.approx(previous_error, rel=1e-3)
    assert model.train_error < model.test_error < previous_error
    assert f"where the previous network has {previous_error:.3g}"[:-1] in result.stdout
    for name in ("activations", "source", "target"):
        assert np.array_equal(getattr(model.network, name), getattr(old_model.network, name))
    assert is_monotonic(model.network, model.schema.input_directions)
    expected_macros = list_macros(old_model, tmp_path / "old.c")
    assert list_macros(model, tmp_path / "new.c") == expected_macros
    assert list_macros(model.retrain(unseen_table[:9]), tmp_path / "third.c") == expected_macros
    assert compute_rmse(model.fixed_point(), unseen_table) < 1.2 * compute_rmse(model, unseen_table)
    for command in (["show"], ["show", "--id", model.id], ["plot"], ["report"]):
        assert run_cli(command[0], tmp_path / "new", *command[1:]).exit_code == 0
    assert "no search to resume" in run_cli("resume", tmp_path / "new").stderr


def test_cross_validation_does_not_reward_memorized_noise(regression_run):
    table = make_mixed_table(12, seed=3)
    model = regression_run.models[-1]
    noisy_prices = model.predict(table) + np.random.default_rng(0).normal(0, 1, 12)
    metrics = model.retrain(table.drop(columns="price"), noisy_prices).measures
    assert metrics["cross_validated_error"] > 0.7 * metrics["previous_error"]


def test_pickled_model_retrains_with_the_same_units(sensor_run, tmp_path):
    old_model = pickle.loads(pickle.dumps(sensor_run.pick()))
    model = pickle.loads(pickle.dumps(old_model.retrain(make_sensor_table(12, beta=4070))))
    assert model.test_error < model.measures["previous_error"]
    assert list_macros(model, tmp_path / "a.c") == list_macros(old_model, tmp_path / "b.c")


def test_law_keeps_its_formula_with_new_constants():
    run = run_small_search(make_lever_table(), generations=9)
    table = make_lever_table(noise=0.01)[:12]
    model = run.pick().retrain(table.assign(torque=1.05 * table["torque"]))
    assert model.network.is_law
    table = make_lever_table()
    formula_values = sympy.lambdify(list(table)[:3], model.to_sympy())(*table.to_numpy().T[:3])
    np.testing.assert_allclose(formula_values, 1.05 * table["torque"], atol=0.2)
    np.testing.assert_allclose(model.predict(table), formula_values, atol=1e-3)


def test_dense_classifier_learns_a_shifted_boundary(multiclass_run):
    table = make_mixed_table(400, seed=4)
    labels = np.select([table["price"] < 7, table["price"] < 9], ["=low", "mid"], "high")
    model = multiclass_run.pick().retrain(table.assign(price=labels))
    assert isinstance(model.network, evowire.Stack)
    assert model.measures["cross_validated_accuracy"] > model.measures["previous_accuracy"] + 0.15
    with pytest.raises(evowire.InputError, match=r"'huge'.* is no class of the network"):
        model.retrain(table.assign(price="huge"))


def test_recording_and_forecast_retrain(tmp_path):
    gait_model = run_small_search(make_gait_recording(), segment=32, group="who").pick()
    for name, rows in make_gait_recording(3, seed=1).groupby("who"):
        swapped_gaits = rows["gait"].map({"slow": "fast", "fast": "slow"})
        rows.assign(gait=swapped_gaits).to_csv(tmp_path / f"{name}.csv", index=False)
    metrics = gait_model.retrain(tmp_path).measures
    assert metrics["previous_accuracy"] < 0.1 and metrics["cross_validated_accuracy"] > 0.8

    run = run_small_search(make_sales_table(), window=7, horizon=2, ahead="offer")
    table = make_sales_table(200, seed=1)
    table["sold"] += 15 * table["offer"]
    old_model = run.pick()
    model = old_model.retrain(table)
    targets = np.c_[table["sold"], table["sold"].shift(-1)]
    previous_error = np.sqrt(np.nanmean((old_model.predict(table) - targets) ** 2))
    assert model.measures["previous_error"] == pytest.approx(previous_error, rel=0.02)
    assert model.test_error < previous_error


@pytest.mark.parametrize(
    ("change_table", "message"),
    [
        (lambda table: table[:2], "at least 3 examples"),
        (lambda table: table.drop(columns="celsius"), "no column 'celsius'"),
        (lambda table: table.rename(columns={"counts": "adc"}), "no column 'counts'"),
        (lambda table: table.assign(celsius="warm"), "is not a number"),
    ],
)
def test_bad_rows_are_refused_and_nothing_is_written(sensor_run, change_table, message, tmp_path):
    with pytest.raises(evowire.InputError, match=message):
        evowire.retrain(sensor_run.path, change_table(make_sensor_table(12)), tmp_path / "new")
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("seed", range(4))
def test_transferred_networks_predict_the_same(regression_run, multiclass_run, seed):
    table = make_mixed_table(200, seed=seed + 1).dropna(thresh=7 + seed % 2)
    table = table[table["colour"] != ("blue" if seed > 1 else "")]
    graph = evowire.random_network(
        regression_run.schema.network_shape[0], 4, activations=("product", "tanh"), seed=seed
    )
    labels = np.select([table["price"] < 6, table["price"] < 8], ["=low", "mid"], "high")
    for run, network, new_table in (
        (regression_run, graph.replace_weights(0.5 * graph.weights), table),
        (multiclass_run, multiclass_run.pick().network, table.assign(price=labels)),
    ):
        dataset = prepare_dataset(new_table)
        (new_network,) = transfer_networks((network,), run.schema, dataset)
        columns = range(len(run.schema.columns))
        old_rows, _ = evowire.data.loading.load_prediction_rows(new_table, run.schema, columns[2:])
        expected = network.predict_targets(old_rows, run.schema)
        actual = new_network.predict_targets(dataset.x, dataset.schema)
        assert np.median(abs(actual - expected)) < 0.02


def test_start_from_overlapping_rows_holds_none_of_them_out(tmp_path):
    table = make_mixed_table(500).drop(columns=["id", "remark"])
    old_run = run_small_search(table[:300], generations=6, out=tmp_path)
    with pytest.warns(evowire.EvoWireWarning, match="moved out of the test and holdout rows"):
        run = run_small_search(table, start=tmp_path, generations=1, split_seed=1)
    old_dataset, dataset = old_run.dataset, run.dataset
    assert not set(dataset.holdout_indices) & set(old_dataset.get_seen_indices())
    assert not set(dataset.test_indices) & set(old_dataset.train_indices)
    assert len(dataset.holdout_indices) > 20
    assert run.pick(tolerance=0).test_error < 1.5 * old_run.pick(tolerance=0).test_error


def test_start_takes_the_keras_file_of_a_run(regression_run):
    table = make_mixed_table(seed=5)
    run = run_small_search(table, start=regression_run.path / "model.keras", generations=1)
    (start_model,) = [model for model in run.models if model.id == 0] or [run.pick(tolerance=0)]
    test_table = table.iloc[run.dataset.test_indices]
    assert start_model.test_error <= 1.05 * compute_rmse(regression_run.pick(), test_table)
    assert not len(run.dataset.holdout_indices)
