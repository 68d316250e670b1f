"""Reliability of finished runs: extrapolation, drift, coverage and overwrite protection."""

import pickle
import shutil
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import evowire
from evowire import EvoWireRegressor, EvoWireWarning
from evowire.evaluation.metrics import HoldoutEvaluator
from evowire.search.scorer import Scorer
from evowire.training.compiled.engine import CompiledEngine
from evowire.training.keras.engine import KerasEngine
from tests.helpers import (
    SMALL_SEARCH_SETTINGS,
    make_mixed_table,
    make_numeric_table,
    prepare_dataset,
    run_cli,
    run_small_search,
)


def make_exponential_graph(weight):
    """Return a graph that computes exp(`weight` · a)."""
    activation_codes = np.uint8([evowire.ACTIVATIONS.index("exponential"), 0])
    return evowire.Graph(
        3, 1, activation_codes, np.int32([0, 4]), np.int32([4, 5]), np.float32([weight, 1])
    )


def test_outputs_are_clipped_in_prediction_and_scoring():
    table = make_numeric_table()
    run = run_small_search(table, generations=1)
    model = replace(run.pick(), network=make_exponential_graph(3))
    dataset = run.dataset
    train_targets = table["y"].iloc[dataset.get_seen_indices()]
    assert model.predict(table.assign(a=9))[0] == pytest.approx(
        train_targets.max() + 1.5 * np.ptp(train_targets)
    )
    scorer = Scorer(CompiledEngine(), dataset.schema, dataset.train_rows, dataset.test_rows)
    residuals = (model.predict(table) - table["y"]).iloc[dataset.test_indices]
    scores = scorer.verify_scores(model.network, scorer.compute_scores(model.network))
    assert scores["test_error"] == pytest.approx(np.sqrt((residuals**2).mean()), rel=1e-5)


def test_linear_network_extrapolates_without_clipping():
    table = make_numeric_table().assign(y=lambda frame: 3 * frame["a"])
    linear_network = evowire.Graph(
        3, 1, np.uint8([0]), np.int32([0]), np.int32([4]), np.float32([1])
    )
    model = replace(run_small_search(table, generations=1).pick(), network=linear_network)
    assert model.predict(table.assign(a=6))[0] == pytest.approx(18, rel=1e-3)


@pytest.mark.keras
def test_keras_engine_rejects_network_that_exploits_rounding():
    dataset = prepare_dataset(make_numeric_table())
    activations = np.uint8([9, 9, 0])
    sources = np.int32([0, 0, 4, 5])
    targets = np.int32([4, 5, 6, 6])
    weights = np.float32([1, 1.0000001, 1e7, -1e7])
    network = evowire.Graph(3, 1, activations, sources, targets, weights)
    scorer = Scorer(KerasEngine(), dataset.schema, dataset.train_rows, dataset.test_rows)
    assert "exact arithmetic" in scorer.verify_scores(network, {}).reason


@pytest.mark.slow
@pytest.mark.parametrize(
    "column_overrides",
    [{"a": np.nan}, {"a": lambda frame: 1000 * frame["a"]}, {"a": lambda frame: frame["a"] / 1000}],
)
def test_every_interface_warns_of_empty_or_rescaled_column(column_overrides, tmp_path):
    X, y = make_numeric_table().iloc[:, :3], make_numeric_table()["y"]
    estimator = EvoWireRegressor(generations=2, population=8, out=tmp_path / "run").fit(X, y)
    run = estimator.run_
    drifted_inputs = X.assign(**column_overrides)
    for method in (estimator.predict, run.predict, run.predict_table, run.pick().read):
        with pytest.warns(EvoWireWarning, match="Column 'a'"):
            method(drifted_inputs)
        with warnings.catch_warnings(action="error"):
            method(make_numeric_table(seed=1).iloc[:, :3])
    drifted_inputs.to_csv(tmp_path / "new.csv", index=False)
    assert "Warning: Column 'a'" in run_cli("predict", run.path, tmp_path / "new.csv").stderr


@pytest.mark.parametrize("options", [{"group": "site"}, {"ordered": True}])
def test_confidence_interval_covers_true_error_for_correlated_rows(options):
    site_ids = np.repeat(np.arange(120), 15)
    coverage_flags = []
    dataset = prepare_dataset(make_numeric_table(1800).assign(site=site_ids), target="y", **options)
    evaluator = HoldoutEvaluator(dataset)
    rng = np.random.default_rng(0)
    for _ in range(300):
        residuals = (
            rng.normal(size=120)[site_ids[dataset.holdout_indices], None]
            / dataset.schema.targets[0].scale
        )
        metrics = evaluator.compute_metrics(evaluator.rows.y + residuals)
        coverage_flags.append(metrics["holdout_low"] < 1 < metrics["holdout_high"])
    assert 0.88 < np.mean(coverage_flags) < 0.99


def test_intervals_keep_coverage_during_and_after_training_period():
    def make_dated_table(days, seed):
        x, noise = np.random.default_rng(seed).normal(size=(2, len(days)))
        dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D")
        return pd.DataFrame({"day": dates, "x": x, "y": x + days / 500 + noise / 2})

    run = run_small_search(make_dated_table(np.arange(3000), 0))
    for first_day, max_coverage in ((0, 1.0), (2550, 0.98)):
        new_table = make_dated_table(np.arange(first_day, first_day + 450).repeat(4), 1)
        bounds = run.predict_table(new_table, 0.9)
        assert (
            0.8 < new_table["y"].between(bounds["y_low"], bounds["y_high"]).mean() <= max_coverage
        )


def test_outputs_do_not_overwrite_data_run_or_unrelated_files(
    tmp_path, monkeypatch, regression_run
):
    monkeypatch.chdir(tmp_path)
    for name in ("train.csv", "new.csv", "mine/history.csv", "plots/wiring.png", "m.onnx.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        make_numeric_table().to_csv(name, index=False)
    run = run_small_search("train.csv", out="run")
    shutil.copytree(regression_run.path, "other")
    (tmp_path / "link.csv").symlink_to("train.csv")
    original_contents = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    commands = [
        "export run --format onnx --out m.onnx",
        "run new.csv --out mine",
        "run new.csv --out plots",
    ]
    for output_path in ("train.csv", "link.csv", "run/front.csv", "other/checkpoint/state.npz"):
        commands += [
            f"predict run new.csv --out {output_path}",
            f"export run --format c --out {output_path}",
        ]
        with pytest.raises(evowire.InputError):
            run.report(output_path)
    assert [command for command in commands if run_cli(*command.split()).exit_code != 2] == []
    assert original_contents == {
        path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()
    }
    for command in [
        "predict run new.csv --out run/mine.csv",
        "export run --format onnx --out n",
    ] * 2:
        assert run_cli(*command.split()).exit_code == 0


def test_pickled_estimator_stores_only_rows_for_intervals(monkeypatch):
    monkeypatch.setattr("evowire.evaluation.intervals.MAX_ENSEMBLE_ROWS", 300)
    X, y = make_numeric_table(4000).iloc[:, :3], make_numeric_table(4000)["y"]
    search_settings = {
        name: SMALL_SEARCH_SETTINGS[name] for name in ("generations", "population", "max_synapses")
    }
    for holdout_fraction, stored_row_count in ((0.0, 0), (0.05, 500)):
        estimator = EvoWireRegressor(
            **search_settings, holdout=holdout_fraction, settings={"teacher": False}
        ).fit(X, y)
        payload = pickle.dumps(estimator)
        restored_estimator = pickle.loads(payload)
        assert len(payload) < 60_000 + 60 * stored_row_count
        assert np.array_equal(restored_estimator.predict(X), estimator.predict(X))
    assert np.array_equal(restored_estimator.predict_interval(X), estimator.predict_interval(X))


@pytest.mark.slow
def test_estimator_uses_all_columns_and_refits_on_all_cores(tmp_path):
    X, y = make_mixed_table().iloc[:, :-1], make_mixed_table()["price"]
    estimator = EvoWireRegressor(generations=1, population=4, jobs=-1, out=tmp_path / "run")
    assert estimator.fit(X, y).run_.path != estimator.fit(X, y).run_.path
    assert all(column.kind != "left out" for column in estimator.run_.schema.columns)
