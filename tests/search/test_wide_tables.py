"""The default size limit fits a wide table's linear model, and the search finds that model."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeCV
from sklearn.metrics import log_loss, root_mean_squared_error

import evowire
from evowire.driver.hooks import Hooks
from evowire.driver.plan import create_run
from evowire.evaluation import results
from evowire.settings import parse_settings
from tests.helpers import make_numeric_table, run_cli, run_small_search

pytestmark = pytest.mark.slow

MINIMAL_SEARCH_SETTINGS = {"generations": 1, "population": 2, "max_synapses": None}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def compute_error_ratio(run, table, x, y, reference_model):
    """Return the holdout RMSE of `run` on `table`, divided by that of `reference_model`.

    `reference_model` is fitted in place on the run's training and test rows of `x` and `y`.
    """
    seen_indices = run.dataset.get_seen_indices()
    holdout_indices = run.dataset.holdout_indices
    expected = reference_model.fit(x[seen_indices], y[seen_indices]).predict(x[holdout_indices])
    error = root_mean_squared_error(y[holdout_indices], run.predict(table)[holdout_indices])
    return error / root_mean_squared_error(y[holdout_indices], expected)


@pytest.mark.parametrize(
    ("column_count", "target_count", "genome"),
    [(300, 1, "synapses"), (80, 8, "synapses"), (100, 12, "layers")],
)
def test_regression_matches_least_squares(rng, column_count, target_count, genome):
    # The columns are positive, so each also gets a logarithmic input.
    x = rng.uniform(1, 9, (1000, column_count))
    y = x @ rng.normal(size=(column_count, target_count)) + rng.normal(size=(1000, target_count))
    run = run_small_search(x, y, genome=genome, **MINIMAL_SEARCH_SETTINGS)
    assert compute_error_ratio(run, x, x, y, LinearRegression()) < 1.05


def test_noisy_regression_matches_ridge(rng):
    x = rng.normal(size=(600, 300))
    y = x @ rng.normal(size=300) + rng.normal(0, 10, 600)
    run = run_small_search(x, y, **MINIMAL_SEARCH_SETTINGS)
    assert compute_error_ratio(run, x, x, y, RidgeCV(np.logspace(0, 4, 9))) < 1.15


def test_one_hot_inputs_match_least_squares(rng):
    category_codes = rng.integers(60, size=(2000, 5))
    table = pd.DataFrame(category_codes, columns=list("abcde")).map("v{}".format)
    y = rng.normal(0, 5, (5, 60))[np.arange(5), category_codes].sum(axis=1) + rng.normal(size=2000)
    run = run_small_search(table, y, **MINIMAL_SEARCH_SETTINGS)
    x = pd.get_dummies(table).to_numpy(float)
    assert compute_error_ratio(run, table, x, y, LinearRegression()) < 1.05


def test_many_classes_match_logistic_regression(rng):
    x = rng.normal(size=(3000, 80))
    y = (x @ rng.normal(0, 0.4, (80, 8)) + rng.gumbel(size=(3000, 8))).argmax(axis=1)
    run = run_small_search(x, y, task="classification", **MINIMAL_SEARCH_SETTINGS)
    seen_indices = run.dataset.get_seen_indices()
    holdout_indices = run.dataset.holdout_indices
    expected = (
        LogisticRegression().fit(x[seen_indices], y[seen_indices]).predict_proba(x[holdout_indices])
    )
    assert run.pick().holdout_error < 1.05 * log_loss(y[holdout_indices], expected)


def test_narrow_tables_and_signals_keep_base_size_limit(rng):
    series = pd.DataFrame(rng.normal(size=(600, 16))).add_prefix("c")
    for table, settings in ((make_numeric_table(), {}), (series, {"window": 48})):
        plan, run_state = create_run(table, None, None, parse_settings(settings), None, Hooks())
        assert (run_state.settings.max_grown_synapses or run_state.settings.max_synapses) == 250
        assert not plan.search_space.build_linear_networks()
    assert plan.dataset.schema.network_shape[0] > 250


def test_integer_costs_are_skipped_only_for_large_networks(monkeypatch, tmp_path):
    monkeypatch.setattr(results, "_MAX_COST_ESTIMATE_SYNAPSES", 4)
    run_small_search(make_numeric_table(), population=16, out=tmp_path)
    run = evowire.load(tmp_path)
    assert (run.front["flash"].isna() == (run.front["synapses"] > 4)).all()
    assert run.pick(max_flash=10**6).synapses <= 4 < run.models[-1].synapses
    assert "nan" not in run_cli("show", tmp_path, "--id", run.models[-1].id).stdout
    assert ":NaN" not in run.report().read_text("utf-8")
