"""Prediction intervals and prediction sets: coverage, width, validation and caching."""

import numpy as np
import pandas as pd
import pytest

import evowire
from tests.helpers import make_mixed_table, make_numeric_table, run_small_search


def make_heteroscedastic_table(row_count, seed):
    """Return a table whose noise standard deviation grows tenfold from x = 0 to x = 1."""
    rng = np.random.default_rng(seed)
    x = rng.random(row_count)
    return pd.DataFrame({"x": x, "y": np.sin(4 * x) + rng.normal(0, 0.03 + 0.27 * x)})


@pytest.fixture(scope="module")
def heteroscedastic_run():
    return run_small_search(make_heteroscedastic_table(3000, 0), holdout=0.3)


@pytest.mark.parametrize("level", [0.5, 0.9])
@pytest.mark.parametrize("pick", [{}, {"max_synapses": 2}])
def test_intervals_reach_nominal_coverage_on_new_rows(heteroscedastic_run, level, pick):
    new_table = make_heteroscedastic_table(5000, 1)
    table = heteroscedastic_run.predict_table(new_table, level, **pick)
    assert list(table) == ["y", "y_low", "y_high", "outside_range"]
    assert new_table["y"].between(table["y_low"], table["y_high"]).mean() == pytest.approx(
        level, abs=0.04
    )


def test_interval_width_grows_with_noise_and_extrapolation(heteroscedastic_run):
    table = heteroscedastic_run.predict_table(pd.DataFrame({"x": [0.05, 0.95, -1, 2]}), 0.9)
    low_noise_width, high_noise_width, below_range_width, above_range_width = (
        table["y_high"] - table["y_low"]
    )
    assert high_noise_width == pytest.approx(2 * 1.645 * 0.287, rel=0.25)
    assert low_noise_width < high_noise_width / 2.5
    assert below_range_width > 3 * low_noise_width and above_range_width > 3 * high_noise_width
    assert list(table["outside_range"]) == [False, False, True, True]


def test_prediction_sets_cover_true_class(multiclass_run):
    new_table = make_mixed_table(2000, seed=1)
    y_true = np.select([new_table["price"] < 6, new_table["price"] < 8], ["=low", "mid"], "high")
    prediction_sets = multiclass_run.predict_table(new_table, 0.95)["price_set"].str.split("|")
    assert (
        np.mean([label in labels for label, labels in zip(y_true, prediction_sets, strict=True)])
        > 0.88
    )
    assert prediction_sets.map(len).mean() < 2


def test_each_target_has_separate_interval():
    table = make_numeric_table(300).assign(z=lambda frame: np.exp(frame["c"]))
    predictions = run_small_search(table, target="y,z", log="z", genome="layers").predict_table(
        table, 0.8
    )
    for name in "yz":
        assert (
            0.6
            < table[name].between(predictions[f"{name}_low"], predictions[f"{name}_high"]).mean()
            < 0.97
        )


def test_interval_requires_enough_holdout_rows():
    with pytest.raises(evowire.InputError, match="needs 9 holdout rows"):
        run_small_search(make_numeric_table(), holdout=0).predict_table(make_numeric_table(), 0.9)


@pytest.mark.parametrize("level", [0, 1, 90, -0.5, float("nan")])
def test_coverage_level_outside_unit_interval_is_rejected(regression_run, level):
    with pytest.raises(evowire.InputError, match="between 0 and 1"):
        regression_run.get_uncertainty_estimator().predict_interval(
            regression_run.dataset.x[:1], level
        )


def test_fit_cache_is_reused_and_rebuilt_when_corrupt_or_stale(tmp_path, monkeypatch):
    def compute_outputs():
        loaded_run = evowire.load(tmp_path)
        return loaded_run.predict_table(
            make_numeric_table(20), 0.8
        ).to_csv(), loaded_run.report().read_text()

    model = run_small_search(make_numeric_table(), out=tmp_path).pick()
    expected = compute_outputs()
    with monkeypatch.context() as patch:
        patch.delattr("evowire.evaluation.intervals.UncertaintyEstimator._fit_ensemble")
        patch.delattr("evowire.evaluation.baselines.evaluate_boosting_baseline")
        assert compute_outputs() == expected
    path = tmp_path / f"checkpoint/fits/intervals-{model.id}.npz"
    cached_arrays = dict(np.load(path))
    for corruption in (
        {"0.source": cached_arrays["0.source"] + 99},
        {"key": "other", "ensemble_weights": [9.0]},
    ):
        np.savez(path, **cached_arrays | corruption)
        assert compute_outputs() == expected
    for path in (tmp_path / "checkpoint/fits").iterdir():
        path.write_bytes(path.read_bytes()[:100])
    assert compute_outputs() == expected
