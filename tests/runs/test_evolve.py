import itertools

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer, load_iris
from sklearn.metrics import confusion_matrix, log_loss

import evowire
from evowire.data import dataset
from tests.helpers import make_mixed_table, make_numeric_table, run_small_search

SCORE_COLUMNS = ["id", "synapses", "train_error", "test_error"]


def compute_rmse(predictions, targets):
    return np.sqrt(np.mean((np.asarray(predictions) - np.asarray(targets)) ** 2))


def test_search_finds_small_accurate_network():
    run = evowire.evolve("sum-of-squares", generations=30, max_synapses=25)
    test_table = evowire.PROBLEMS["sum-of-squares"].table(2000, seed=99)
    assert compute_rmse(run.predict(test_table, max_synapses=25), test_table["y"]) < 2e-3
    assert run.front["synapses"].max() <= 25


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("genome", ["synapses", "layers"])
def test_reported_errors_match_rmse_on_each_split(genome, seed):
    table = make_numeric_table()
    run = run_small_search(table, refit=False, genome=genome, seed=seed)
    for model, split_name in itertools.product(run.models, ("train", "test", "holdout")):
        rows = table.iloc[run.dataset.split_indices[split_name]]
        assert getattr(model, f"{split_name}_error") == pytest.approx(
            compute_rmse(model.predict(rows), rows["y"]), rel=1e-3
        )


def test_refit_preserves_search_scores_and_determines_holdout_error():
    table = make_mixed_table()
    unrefitted_run = run_small_search(table, refit=False)
    refitted_run = run_small_search(table)
    pd.testing.assert_frame_equal(
        unrefitted_run.front[SCORE_COLUMNS], refitted_run.front[SCORE_COLUMNS]
    )
    model = refitted_run.pick()
    holdout_table = table.iloc[refitted_run.dataset.holdout_indices]
    seen_table = table.drop(holdout_table.index)
    assert compute_rmse(model.predict(seen_table), seen_table["price"]) < compute_rmse(
        unrefitted_run.predict(seen_table), seen_table["price"]
    )
    assert model.holdout_error == pytest.approx(
        compute_rmse(model.predict(holdout_table), holdout_table["price"]), rel=1e-5
    )
    assert model.measures["holdout_low"] < model.holdout_error < model.measures["holdout_high"]


def test_holdout_rows_do_not_affect_search():
    table = make_mixed_table().astype({"colour": object})
    run = run_small_search(table, teacher=True)
    holdout_indices = run.dataset.holdout_indices
    table.loc[holdout_indices, ["size", "price"]] *= 3
    table.loc[holdout_indices, "colour"] = "amber"
    perturbed_run = run_small_search(table, teacher=True)
    assert perturbed_run.schema == run.schema
    pd.testing.assert_frame_equal(
        perturbed_run.front[[*SCORE_COLUMNS, "recommended"]],
        run.front[[*SCORE_COLUMNS, "recommended"]],
    )
    assert np.array_equal(perturbed_run.pick().network.weights, run.pick().network.weights)
    assert perturbed_run.pick().holdout_error > 2 * run.pick().holdout_error


def test_front_depends_on_seed_but_not_job_count():
    first_front, repeated_front, other_seed_front = (
        run_small_search(make_numeric_table(), seed=seed, jobs=jobs).front
        for seed, jobs in ((1, 1), (1, 3), (2, 1))
    )
    pd.testing.assert_frame_equal(first_front, repeated_front, check_exact=True)
    assert not first_front.equals(other_seed_front)


@pytest.mark.parametrize("objective_count", [1, 2, 3])
def test_front_is_nondominated_for_each_objective_subset(objective_count):
    for objectives in itertools.combinations(
        ("train_error", "test_error", "synapses", "inputs"), objective_count
    ):
        points = (
            run_small_search(make_numeric_table(), objectives=objectives)
            .front[list(objectives)]
            .to_numpy()
        )
        assert ((points[:, None] <= points).all(axis=2).sum(axis=0) == 1).all()


def test_pick_applies_constraints_and_rejects_invalid_options(regression_run):
    front = regression_run.front
    assert regression_run.pick().id == front.query("recommended")["id"].item()
    assert (
        regression_run.pick(max_synapses=9, tolerance=0).test_error
        == front.query("synapses <= 9")["test_error"].min()
    )
    assert (
        regression_run.pick(max_error=0.5).synapses
        == front.query("test_error <= 0.5")["synapses"].min()
    )
    for invalid_options in (
        {"id": -1},
        {"max_synapses": 0},
        {"max_error": 0},
        {"id": 1, "max_error": 1},
    ):
        with pytest.raises(evowire.InputError):
            regression_run.pick(**invalid_options)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_noise_target_selects_small_network_matching_mean_baseline(seed):
    x = np.random.default_rng(seed).normal(size=(2400, 6))
    run = evowire.evolve(
        x[:400, 1:], x[:400, 0], generations=25, population=24, max_synapses=80, seed=seed
    )
    assert run.pick().synapses <= 3
    assert compute_rmse(run.predict(x[400:, 1:]), x[400:, 0]) < 1.02 * compute_rmse(
        x[:400, 0].mean(), x[400:, 0]
    )


def test_multiple_targets_are_standardised_and_reported_separately():
    table = make_numeric_table().assign(z=lambda frame: 1000 * frame["c"] ** 2)
    run = run_small_search(table, target=["y", "z"], generations=8)
    model = run.pick()
    holdout_table = table.iloc[run.dataset.holdout_indices]
    target_rmses = np.sqrt(((model.predict(holdout_table) - holdout_table[["y", "z"]]) ** 2).mean())
    assert [model.measures[f"holdout_rmse_{name}"] for name in "yz"] == pytest.approx(
        list(target_rmses)
    )
    target_stds = table.iloc[run.dataset.train_indices][["y", "z"]].std(ddof=0)
    assert model.holdout_error == pytest.approx(
        compute_rmse(target_rmses / target_stds, 0), rel=1e-4
    )
    assert model.holdout_error < 0.2


@pytest.mark.parametrize("genome", ["synapses", "layers"])
@pytest.mark.parametrize("labels", [["b", "c", "a"], [7, 2, 7], [True, False, False]])
def test_classifier_predicts_original_labels_and_dtype(genome, labels):
    x, class_indices = load_iris(return_X_y=True)
    y = np.array(labels)[class_indices]
    run = run_small_search(x, y, genome=genome, generations=6)
    model = run.pick()
    holdout_indices = run.dataset.holdout_indices
    assert run.schema.task == "classification" and model.predict(x).dtype == y.dtype
    assert (model.predict(x) == y).mean() > 0.9
    assert model.holdout_error == pytest.approx(
        log_loss(y[holdout_indices], model.predict_proba(x[holdout_indices])), rel=1e-4
    )
    assert np.array_equal(
        model.confusion(run.dataset),
        confusion_matrix(y[holdout_indices], model.predict(x[holdout_indices])),
    )


def test_log_target_is_inverted_and_reports_relative_error():
    table = make_numeric_table().assign(y=lambda frame: 10 ** (4 * frame["a"]))
    assert "--log 'y'" in " ".join(run_small_search(table).dataset.notes)
    model = run_small_search(table, log="y").pick()
    np.testing.assert_allclose(model.predict(table), table["y"], rtol=0.01)
    assert model.measures["holdout_relative_error_y"] < 0.01


def test_sample_weights_resolve_conflicting_rows():
    x = np.random.default_rng(0).normal(size=(200, 1))
    sign = np.where(np.arange(200) % 2, 1, -1)
    run = run_small_search(
        x, sign * x[:, 0], sample_weight=np.where(sign > 0, 100, 1), max_synapses=3
    )
    assert run.predict([[1.0]], max_synapses=3)[0] == pytest.approx(1, abs=0.1)


def test_predictions_stay_finite_far_outside_the_training_range():
    run = run_small_search(make_numeric_table(), activations="exponential", generations=6)
    extreme_inputs = np.array(list(itertools.product([-1e30, 0, 1e30], repeat=3)))
    assert all(
        np.isfinite(model.predict(extreme_inputs).astype(np.float32)).all() for model in run.models
    )


def test_training_is_robust_to_extreme_input_outlier():
    table = make_numeric_table(400)
    table.loc[run_small_search(table).dataset.train_indices[0], "a"] = 1e12
    assert run_small_search(table, generations=10).pick(max_synapses=40).holdout_error < 0.1


def test_large_table_subsamples_train_rows_but_not_holdout_rows(monkeypatch):
    monkeypatch.setattr(dataset, "MAX_SEARCH_TRAIN_ROWS", 100)
    run = run_small_search(make_numeric_table(10_000))
    assert len(run.dataset.train_rows) == 100
    assert run.pick().measures["holdout_rows"] == 1500


def test_weight_inheritance_outperforms_reinitialization_and_random_search():
    def compute_lowest_error(**settings):
        run = run_small_search("sum-of-squares", generations=30, activations="tanh", **settings)
        return run.front["train_error"].min()

    inherited_error = compute_lowest_error()
    assert inherited_error < compute_lowest_error(inherit=False)
    assert inherited_error < compute_lowest_error(strategy="random")


def test_time_budget_stops_run_and_is_recorded_as_elapsed():
    run = run_small_search(make_numeric_table(), generations=None, time=0.3)
    assert run.state.seconds >= 0.3 and run.models


def test_run_without_output_directory_writes_no_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "<table" in run_small_search(make_numeric_table())._repr_html_()
    assert not list(tmp_path.iterdir())


def test_classifier_is_not_overconfident_on_separable_data():
    x, y = load_breast_cancer(return_X_y=True)
    test_mask = np.arange(len(y)) % 2 == 0
    run = evowire.evolve(x[~test_mask], y[~test_mask], generations=60, max_synapses=25, holdout=0)
    assert log_loss(y[test_mask], run.predict_proba(x[test_mask], max_synapses=25)) < 0.2
