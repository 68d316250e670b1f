"""End-to-end forecasts of grouped series: baselines, resuming and the C header."""

import numpy as np
import pandas as pd
import pytest

import evowire
from tests.helpers import run_small_search


def make_sales_table():
    """Return interleaved sales of three stores with weekly seasonality. Store B lacks 9 days."""
    rng = np.random.default_rng(0)
    days = np.arange(200)
    stores = [
        pd.DataFrame(
            {
                "date": pd.date_range("2024-01-01", periods=200),
                "store": store,
                "sold": level + 5 * np.sin(2 * np.pi * days / 7 + level) + rng.normal(0, 0.1, 200),
            }
        )
        for store, level in (("A", 20), ("B", 300), ("C", 71))
    ]
    stores[1] = stores[1].drop(index=range(172, 181))
    return pd.concat(stores).sort_values("date", kind="stable", ignore_index=True)


@pytest.fixture(scope="module")
def grouped_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stores")
    run_small_search(make_sales_table(), window=8, group="store", generations=2, out=directory)
    return evowire.resume(directory, generations=8, jobs=1)


def test_single_model_forecasts_every_series(grouped_run):
    table = make_sales_table()
    future_rows = table.tail(3).assign(date=pd.Timestamp("2024-07-19"), sold=np.nan)
    predictions = grouped_run.predict_table(pd.concat([table, future_rows]), interval=0.9).tail(3)
    assert predictions["store"].tolist() == ["A", "B", "C"]
    levels = np.array([20, 300, 71])
    expected = levels + 5 * np.sin(2 * np.pi * 200 / 7 + levels)
    np.testing.assert_allclose(predictions["sold"], expected, atol=1.5)


@pytest.mark.parametrize(
    ("name", "lag"), [("naive forecast", 1), ("seasonal naive forecast (7 steps)", 7)]
)
def test_naive_forecasts_stay_within_each_series(grouped_run, name, lag):
    dataset = grouped_run.dataset
    sales_by_store = make_sales_table().pivot(index="date", columns="store", values="sold")
    cell_indices = (
        dataset.time_steps[dataset.holdout_indices],
        dataset.series_ids[dataset.holdout_indices],
    )
    expected = np.sqrt(np.mean(sales_by_store.diff(lag).to_numpy()[cell_indices] ** 2))
    holdout_error = grouped_run.results.baseline_metrics[name]["holdout_error"]
    assert holdout_error == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("export_format", ["c", "c-fixed"])
def test_c_header_states_the_sampling_interval(grouped_run, export_format, tmp_path):
    grouped_run.export(export_format, tmp_path / "model.c")
    assert 'interval of "1 day"' in (tmp_path / "model.h").read_text()
