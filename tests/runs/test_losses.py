"""The Poisson and pinball losses, sample weights, and picks by a user's own objective."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.linear_model import PoissonRegressor, QuantileRegressor

import evowire
from evowire.data.rows import Rows
from evowire.evaluation.linear import fit_predict_quantile
from evowire.losses import POISSON_LOSS, get_quantile_loss
from evowire.network.backend import load_keras
from evowire.training.compiled.engine import GraphEvaluator
from tests.helpers import make_numeric_table, prepare_dataset, run_cli, run_small_search


def make_claims_table(row_count=4000, seed=0):
    rng = np.random.default_rng(seed)
    age, exposure = rng.uniform([18, 0.2], [80, 1], (row_count, 2)).T
    rate = 0.2 + 3 * ((age - 50) / 30) ** 2
    frequency = rng.poisson(rate * exposure) / exposure
    return pd.DataFrame({"age": age, "frequency": frequency, "exposure": exposure})


def make_noisy_table(row_count=3000, seed=0):
    rng = np.random.default_rng(seed)
    load = rng.uniform(0, 1, row_count)
    return pd.DataFrame({"load": load, "y": load + rng.normal(0, 0.1 + load)})


@pytest.fixture(scope="module")
def claims_run(tmp_path_factory):
    settings = {"error": "poisson", "weight": "exposure", "teacher": True, "generations": 8}
    return run_small_search(make_claims_table(), **settings, out=tmp_path_factory.mktemp("claims"))


@pytest.mark.keras
@pytest.mark.parametrize("loss", [POISSON_LOSS, get_quantile_loss(0.9), get_quantile_loss(0.2)])
def test_kernel_equals_keras_and_finite_differences(loss):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(100, 3)), rng.poisson(1.0, (100, 2))
    rows = Rows(*map(np.float32, (x, y, rng.uniform(0.5, 2, 100))), loss)
    graph = evowire.random_network(3, 3, 2, probability=0.8, activations=("tanh",))

    def compute_keras_loss(weights):
        outputs = graph.replace_weights(weights).predict(rows.x)
        row_losses = loss.compute_keras_loss(load_keras(), outputs, rows.y.astype(float), 0.7)
        return np.average(row_losses, weights=rows.weights)

    evaluator = GraphEvaluator(graph, rows, 0.7)
    assert evaluator.compute_loss() == pytest.approx(compute_keras_loss(graph.weights), rel=1e-4)
    expected = [
        (compute_keras_loss(graph.weights + step) - compute_keras_loss(graph.weights - step)) / 2e-3
        for step in 1e-3 * np.eye(graph.synapses)
    ]
    np.testing.assert_allclose(evaluator.compute_gradient(), expected, rtol=0.01, atol=3e-3)


def test_poisson_run_reports_the_deviance_and_beats_a_glm(claims_run):
    table = make_claims_table()
    holdout_table = table.iloc[claims_run.dataset.holdout_indices]
    seen_table = table.drop(holdout_table.index)
    model = evowire.load(claims_run.path).pick()

    def compute_deviance(rates):
        return metrics.mean_poisson_deviance(
            holdout_table["frequency"], rates, sample_weight=holdout_table["exposure"]
        )

    assert model.columns == ["age"] and model.schema.error_name == "Poisson deviance"
    assert model.holdout_error == pytest.approx(
        compute_deviance(model.predict(holdout_table)), 1e-3
    )
    glm = PoissonRegressor(alpha=0, solver="newton-cholesky")
    glm.fit(seen_table[["age"]], seen_table["frequency"], seen_table["exposure"])
    assert model.holdout_error < 0.9 * compute_deviance(glm.predict(holdout_table[["age"]]))
    boosting_error = claims_run.results.baseline_metrics["gradient boosting"]["holdout_error"]
    assert boosting_error == pytest.approx(model.holdout_error, rel=0.15)
    for member in claims_run.models:
        assert (member.predict(pd.DataFrame({"age": [-500.0, 0, 50, 500]})) > 0).all()


def test_poisson_rates_survive_exports_and_plots(claims_run, tmp_path):
    table = make_claims_table(200, seed=1)
    model = claims_run.pick()
    np.testing.assert_allclose(model.fixed_point().predict(table), model.predict(table), rtol=0.05)
    for format_name in ("c", "onnx", "python"):  # Each export verifies itself against predict.
        assert model.export(format_name, tmp_path / format_name)[0].exists()
    assert claims_run.plot(tmp_path, ["predictions"])[0].exists()
    with pytest.raises(evowire.InputError, match="--interval works with neither"):
        claims_run.predict_table(table, 0.9)


def test_poisson_forecast_and_folds_stay_positive():
    counts = np.random.default_rng(0).poisson(1.1 + np.sin(np.arange(600)))
    table = pd.DataFrame({"calls": counts})
    run = run_small_search(table, window=8, error="poisson", folds=2)
    assert (run.predict(table)[8:] > 0).all() and np.isfinite(run.folds["mean"]).all()
    assert (
        run.pick().holdout_error < run.results.baseline_metrics["naive forecast"]["holdout_error"]
    )


@pytest.mark.parametrize("quantile", [0.1, 0.9])
def test_quantile_covers_both_halves(quantile):
    table, new_table = make_noisy_table(), make_noisy_table(20_000, seed=1)
    run = run_small_search(table, quantile=quantile, generations=6)
    model = run.pick()
    coverages = (new_table["y"] <= model.predict(new_table)).groupby(new_table["load"] > 0.5).mean()
    assert coverages.tolist() == pytest.approx([quantile] * 2, abs=0.04)
    holdout_table = table.iloc[run.dataset.holdout_indices]
    predictions = model.predict(holdout_table)
    expected = metrics.mean_pinball_loss(holdout_table["y"], predictions, alpha=quantile)
    assert model.holdout_error == pytest.approx(expected, rel=1e-3)
    for baseline in run.results.baseline_metrics.values():
        assert baseline["holdout_coverage_y"] == pytest.approx(quantile, abs=0.07)


def test_quantile_baseline_equals_the_linear_program():
    x, y = make_noisy_table(500).to_numpy().T
    expected = QuantileRegressor(quantile=0.9, alpha=0).fit(x[:, None], y).predict(x[:, None])
    actual = fit_predict_quantile(x[:, None], y[:, None], np.ones(500), x[:, None], 0.9)[:, 0]
    losses = [metrics.mean_pinball_loss(y, values, alpha=0.9) for values in (actual, expected)]
    assert losses[0] == pytest.approx(losses[1], rel=3e-3)


def test_weight_column_equals_sample_weight(tmp_path):
    table = make_claims_table(300)
    table.to_csv(tmp_path / "claims.csv", index=False)
    dataset = prepare_dataset(tmp_path / "claims.csv", weight=3)
    assert [column.name for column in dataset.schema.columns] == ["age"]
    expected = table["exposure"] / table["exposure"].mean()
    np.testing.assert_allclose(dataset.sample_weights, expected, rtol=1e-5)
    estimator = evowire.EvoWireRegressor(generations=2, settings={"weight": "exposure"})
    estimator.fit(table[["age", "exposure"]], table["frequency"])
    assert np.ptp(estimator.run_.dataset.sample_weights) > 1
    assert [column.name for column in estimator.run_.schema.columns] == ["age"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--error poisson", "'y' has the negative value"),
        ("--error poisson --target w --log w", "takes no --log"),
        ("--error mae --quantile 0.9", "not both"),
        ("--quantile 90", "quantile cannot be"),
        ("--quantile 0.9 --task classification --target w", "--quantile is for a regression"),
        ("--weight a", "at least 0 in every row, but there is .*line"),
        ("--weight w --target w", "is the weight"),
        ("--weight weight", "no column 'weight'|column 'weight'"),
    ],
)
def test_invalid_loss_settings_are_refused(options, message, tmp_path):
    table = make_numeric_table()
    table.insert(0, "w", np.resize([1, 2, 3], len(table)))
    table.to_csv(tmp_path / "t.csv", index=False)
    result = run_cli("run", tmp_path / "t.csv", *options.split(), "--out", tmp_path / "run")
    assert result.exit_code == 2 and not (tmp_path / "run").exists()
    assert pd.Series([result.stderr]).str.contains(message).all(), result.stderr


def compute_error_without_b(network, train_rows, test_rows):
    """Return the test error, plus a large penalty if `network` reads the column b."""
    assert test_rows.output_names == ("y",)
    reads_b = test_rows.input_names.index("b") in network.used_inputs
    return np.abs(network.predict(test_rows.x) - test_rows.y).mean() + 10 * reads_b


def test_picks_follow_the_objective_that_replaces_test_error(tmp_path):
    objectives = ["train_error", compute_error_without_b, "synapses"]
    run_small_search(make_numeric_table(), objectives=objectives, generations=6, out=tmp_path)
    run = evowire.load(tmp_path)
    assert "b" in min(run.models, key=lambda model: model.test_error).columns
    assert run.pick().columns == ["a"] == run.pick(max_synapses=30).columns
