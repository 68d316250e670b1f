"""`folds` on tables and signals, and the pick on all seen rows of a small table."""

import numpy as np
import pandas as pd
import pytest

import evowire
from evowire.data.folds import iter_fold_datasets
from evowire.evaluation.model_selection import compute_selection_scores, select_best_candidate
from evowire.network.stack import Stack
from evowire.search.state import Candidate, State
from tests.helpers import make_numeric_table, prepare_dataset, run_cli, run_small_search


def make_noise_table(row_count, seed=0):
    return pd.DataFrame(np.random.default_rng(seed).normal(size=(row_count, 4)), columns=[*"abcy"])


def list_sample_indices(dataset, row_indices, offsets):
    return set((dataset.x.start_indices[row_indices, None] + offsets).ravel())


@pytest.mark.parametrize("seed", range(5))
def test_folds_partition_the_seen_rows_and_keep_groups_together(seed):
    table = make_noise_table(300, seed)
    table["person"] = np.random.default_rng(seed).integers(20, size=300)
    dataset = prepare_dataset(table, target="y", group="person", split_seed=seed)
    folds = list(iter_fold_datasets(dataset, 4, seed))
    held_out_indices = np.concatenate([fold.holdout_indices for fold in folds])
    assert sorted(held_out_indices) == sorted(dataset.get_seen_indices())
    for fold in folds:
        people = [set(table["person"][indices]) for indices in fold.split_indices.values()]
        assert sum(map(len, people)) == len(set.union(*people))
        assert not set(fold.get_seen_indices()) & set(dataset.holdout_indices)
        expected_mean = table["y"][fold.train_indices].mean()
        assert fold.schema.targets[0].shift == pytest.approx(expected_mean, abs=1e-5)


def test_folds_of_a_dated_table_train_only_on_the_past():
    table = make_noise_table(200).assign(day=pd.date_range("2020-01-01", periods=200))
    dataset = prepare_dataset(table, target="y")
    folds = list(iter_fold_datasets(dataset, 3, 0))
    for fold in folds:
        assert fold.train_indices.max() < fold.test_indices.min()
        assert fold.test_indices.max() < fold.holdout_indices.min()
    held_out_indices = sorted(np.concatenate([fold.holdout_indices for fold in folds]))
    assert held_out_indices == list(range(85, 170))


def test_forecast_folds_share_no_target_step():
    dataset = prepare_dataset(make_noise_table(400)[["y"]], window=8, horizon=5)
    for fold in iter_fold_datasets(dataset, 3, 0):
        train, test, holdout = (
            list_sample_indices(fold, indices, 8 + np.arange(5))
            for indices in fold.split_indices.values()
        )
        assert max(train) < min(test) and max(test) < min(holdout)


@pytest.mark.parametrize("is_regression", [False, True])
def test_segment_folds_share_no_sample(is_regression):
    table = make_noise_table(2400)
    if not is_regression:
        table["y"] = np.repeat(["walk", "run"], 1200)
    dataset = prepare_dataset(table, segment=16, stride=2)
    for fold in iter_fold_datasets(dataset, 3, 0):
        samples = [
            list_sample_indices(fold, indices, np.arange(16))
            for indices in fold.split_indices.values()
        ]
        assert sum(map(len, samples)) == len(set.union(*samples))


def test_cross_validated_error_of_noise_is_not_optimistic(tmp_path):
    table = make_noise_table(120)
    run = run_small_search(table, folds=4, holdout=0, generations=6, out=tmp_path)
    folds = run.folds.set_index("max_synapses")
    assert (folds["mean"] > 0.93 * table["y"].std()).all()
    fold_errors = folds.filter(like="fold_")
    assert fold_errors.shape[1] == 4
    np.testing.assert_allclose(folds["std"], fold_errors.std(axis=1))
    np.testing.assert_allclose(pd.read_csv(tmp_path / "folds.csv")["mean"], folds["mean"])
    assert evowire.load(tmp_path).folds.equals(run.folds)
    assert "cross-validated on 4 folds" in run_cli("show", tmp_path).stdout
    assert run.front.equals(run_small_search(table, holdout=0, generations=6).front)


@pytest.mark.parametrize("settings", [{"window": 6}, {"segment": 6}])
def test_signals_are_cross_validated(settings):
    level = np.sin(np.arange(600) / 3)
    run = run_small_search(pd.DataFrame({"a": np.roll(level, 1), "y": level}), folds=2, **settings)
    assert run.folds.set_index("max_synapses")["mean"]["recommended"] < 0.5 * level.std()


def test_impossible_folds_are_refused_before_the_search(tmp_path):
    table = make_numeric_table().assign(person=np.arange(200) % 6)
    with pytest.raises(evowire.InputError, match="--folds 8 needs 8 groups"):
        run_small_search(table, target="y", group="person", folds=8, callback=pytest.fail)
    with pytest.raises(evowire.InputError, match="--folds needs the signal family"):
        evowire.evolve(make_noise_table(200), window=8, family="recurrent", folds=3)
    run_small_search(make_numeric_table(), out=tmp_path)
    with pytest.raises(evowire.InputError, match="takes no --folds"):
        run_small_search(make_numeric_table(), start=tmp_path, folds=3)


def test_pick_on_a_small_table_overrules_a_lucky_test_error():
    """The second network has the true slope, and the first has a test error that is too good."""
    table = make_noise_table(80).assign(y=lambda table: table["a"] + 0.1 * table["y"])
    dataset = prepare_dataset(table)
    networks = [
        Stack((), (np.float32([[slope], [0], [0], [0]]),)).to_graph() for slope in (0.5, 1.0)
    ]
    front = tuple(
        Candidate(index, 1, networks[index], {"synapses": 4, "test_error": test_error})
        for index, test_error in enumerate([0.09, 0.11])
    )
    state = State(1, front, front, 100)
    assert select_best_candidate(front, state, 0.01).id == 0
    selection_scores = compute_selection_scores(state, dataset, networks)
    assert select_best_candidate(front, state, 0.01, selection_scores).id == 1
    assert select_best_candidate(front, state, 0, selection_scores).id == 0


def test_selection_score_applies_only_to_independent_refitted_rows():
    table = make_numeric_table().assign(person=np.arange(200) % 20)
    run = run_small_search(table, target="y")
    assert run.pick(max_synapses=40).id == run.front["id"][run.front["selection_score"].idxmin()]
    for settings in ({"group": "person"}, {"refit": False}):
        assert "selection_score" not in run_small_search(table, target="y", **settings).front


def test_run_reports_boosting_and_warns_first_when_it_is_ahead(tmp_path):
    table = make_numeric_table(600).assign(y=lambda table: np.sin(6 * table["a"]) + table["b"] ** 2)
    run = run_small_search(table, max_synapses=1, out=tmp_path)
    baselines = run.results.baseline_metrics
    boosting_error = baselines["gradient boosting"]["holdout_error"]
    assert boosting_error < 0.5 * baselines["linear model"]["holdout_error"]
    first_line = run_cli("show", tmp_path).stdout.splitlines()[0]
    assert first_line.startswith("Warning") and f"boosting {boosting_error:.4g}" in first_line
