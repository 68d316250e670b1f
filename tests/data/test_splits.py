import itertools

import numpy as np
import pandas as pd
import pytest

from evowire import InputError
from evowire.data.loading import load_prediction_rows
from tests.helpers import make_mixed_table, make_numeric_table, prepare_dataset


def get_split_indices(dataset):
    return dataset.train_indices, dataset.test_indices, dataset.holdout_indices


def assert_keys_in_one_split(dataset, keys):
    key_sets = [set(np.asarray(keys)[indices]) for indices in get_split_indices(dataset)]
    assert all(key_sets) and sum(map(len, key_sets)) == len(set(keys))


@pytest.mark.parametrize("row_count", [10, 11, 37, 1000])
def test_split_partitions_rows_in_default_fractions(row_count):
    dataset = prepare_dataset(make_numeric_table(row_count))
    assert sorted(np.concatenate(get_split_indices(dataset))) == list(range(row_count))
    expected_sizes = row_count * np.array([0.65, 0.2, 0.15])
    assert [len(indices) for indices in get_split_indices(dataset)] == pytest.approx(
        expected_sizes, abs=1
    )
    assert len(prepare_dataset(make_numeric_table(row_count), holdout=0).holdout_indices) == 0


@pytest.mark.parametrize("copy_count", [2, 5, 20])
def test_duplicate_inputs_stay_in_one_split(copy_count):
    table = pd.concat([make_numeric_table(100)] * copy_count, ignore_index=True)
    table.insert(0, "id", range(len(table)))
    assert_keys_in_one_split(prepare_dataset(table), np.arange(len(table)) % 100)


def test_train_split_covers_all_discrete_level_combinations():
    a, b = np.arange(200) % 2, np.arange(200) // 2 % 2
    dataset = prepare_dataset(pd.DataFrame({"a": a, "b": b, "y": a ^ b}))
    assert len(np.unique(dataset.x[dataset.train_indices], axis=0)) == 4


@pytest.mark.parametrize("seed", range(8))
def test_stratified_split_puts_rare_classes_in_training(seed):
    table = make_numeric_table(203).assign(y=["a"] * 160 + ["b"] * 40 + ["rare"] * 2 + ["single"])
    dataset = prepare_dataset(table, split_seed=seed)
    assert set(table["y"].iloc[dataset.train_indices]) == {"a", "b", "rare", "single"}
    assert [
        (table["y"].iloc[indices] == "b").sum() for indices in get_split_indices(dataset)
    ] == pytest.approx([26, 8, 6], abs=1)


@pytest.mark.parametrize("group_count", [3, 7, 40])
@pytest.mark.parametrize("settings", [{}, {"ordered": True}, {"task": "classification"}])
def test_each_group_stays_in_one_split(group_count, settings):
    table = make_numeric_table().assign(
        y=lambda frame: frame["y"].round(), patient=np.arange(200) % group_count
    )
    dataset = prepare_dataset(table, target="y", group="patient", **settings)
    assert_keys_in_one_split(dataset, table["patient"])
    assert "patient" not in [column.name for column in dataset.schema.columns]


@pytest.mark.parametrize("ascending", [True, False])
def test_date_sorted_table_is_split_chronologically(ascending):
    table = make_mixed_table().sort_values("sold", ascending=ascending)
    train, test, holdout = (
        table["sold"].iloc[indices] for indices in get_split_indices(prepare_dataset(table))
    )
    assert train.max() < test.min() and test.max() < holdout.min()
    assert (
        table["sold"].iloc[prepare_dataset(table, ordered=False).train_indices].max()
        > holdout.min()
    )


def test_ordered_split_holds_out_last_rows():
    assert sorted(prepare_dataset(make_numeric_table(100), ordered=True).holdout_indices) == list(
        range(85, 100)
    )


def test_datetime_index_gives_chronological_split():
    dataset = prepare_dataset(
        make_numeric_table(100).set_axis(pd.date_range("2024-01-01", periods=100))
    )
    assert (
        sorted(dataset.holdout_indices) == list(range(85, 100)) and len(dataset.schema.columns) == 3
    )


def compute_best_class_coverage(groups, labels):
    """Return the maximal (train, test + holdout) class counts, by exhaustive search of splits."""
    has_class = pd.crosstab(groups, labels).to_numpy() > 0
    assignments = np.array(list(itertools.product(range(3), repeat=len(has_class))))
    class_counts = np.stack(
        [((assignments == split_id) @ has_class).sum(axis=1) for split_id in range(3)], axis=1
    )
    valid_counts = class_counts[class_counts.all(axis=1)].tolist()
    return max((train, test + holdout) for train, test, holdout in valid_counts)


@pytest.mark.parametrize("seed", range(40))
def test_group_split_maximizes_class_coverage(seed):
    rng = np.random.default_rng(seed)
    group_count = rng.integers(3, 9)
    groups = np.repeat(np.arange(group_count), rng.integers(4, 40, group_count))
    probabilities = rng.dirichlet(np.full(rng.integers(2, 6), 0.15), group_count)
    labels = np.array(
        [rng.choice(probabilities.shape[1], p=probabilities[group]) for group in groups]
    )
    labels[:2] = 0, 1
    table = make_numeric_table(len(groups)).assign(site=groups, y=labels)
    dataset = prepare_dataset(
        table, target="y", group="site", task="classification", split_seed=seed
    )
    assert_keys_in_one_split(dataset, groups)
    train, test, holdout = (len(set(labels[indices])) for indices in get_split_indices(dataset))
    assert (train, test + holdout) == compute_best_class_coverage(groups, labels)


@pytest.mark.parametrize("seed", range(10))
def test_mixed_label_duplicates_preserve_class_fractions(seed):
    rng = np.random.default_rng(seed)
    table = make_numeric_table(3000, seed).assign(y=rng.random(3000) < 0.03)
    table.loc[: rng.integers(300, 1500), ["a", "b", "c"]] = 0.0
    dataset = prepare_dataset(table, split_seed=seed)
    assert_keys_in_one_split(dataset, table.groupby(["a", "b", "c"]).ngroup())
    counts = np.array(list(dataset.count_classes().values()))
    np.testing.assert_allclose(counts, np.outer([0.65, 0.2, 0.15], counts.sum(axis=0)), atol=1.5)


@pytest.mark.parametrize("seed", range(6))
def test_split_is_independent_of_input_selection(seed):
    table = pd.concat([make_mixed_table(100, seed)] * 2, ignore_index=True).assign(id=range(200))
    table = table.sort_values("sold") if seed % 2 else table
    table.insert(0, "odd", [1.5] * 199 + ["broken"])
    expected = prepare_dataset(table, ignore="odd", split_seed=seed)
    for settings in ({"inputs": "new"}, {"inputs": "id,remark"}, {"ignore": "odd,sold,size"}):
        actual = prepare_dataset(table, split_seed=seed, **settings)
        assert all(
            map(np.array_equal, get_split_indices(expected), get_split_indices(actual), strict=True)
        )


def test_subsample_preserves_minority_class_weight():
    table = make_numeric_table(20_000).assign(y=np.arange(20_000) % 500 == 0)
    dataset = prepare_dataset(table)
    rows = dataset.sample_rows(dataset.train_indices, 1000)
    train_labels = table["y"].iloc[dataset.train_indices]
    assert len(rows) <= 1000 and rows.y.sum() == train_labels.sum()
    assert np.average(rows.y[:, 0], weights=rows.weights) == pytest.approx(train_labels.mean())


STEPS = np.arange(200)
DAYS = pd.date_range("2021-03-01", periods=200)


@pytest.mark.parametrize(
    ("columns", "is_chronological"),
    [
        ({"timestamp": 1_700_000_000 + 60 * STEPS}, True),
        ({"x9": 1_700_000_000_000 + 250 * STEPS}, True),
        ({"logged_at": 9e17 + 1e15 * STEPS}, True),
        ({"date": DAYS.strftime("%Y%m%d").astype(int)}, True),
        ({"year": DAYS.year, "month": DAYS.month, "day": DAYS.day}, True),
        ({"adc": 20 * STEPS}, False),
        ({"frequency": 1.3e9 + 3.5e6 * STEPS}, False),
        ({"timestamp": 1_700_000_000 + 60 * (STEPS * 77 % 200)}, False),
    ],
)
def test_numeric_timestamps_give_chronological_split(columns, is_chronological):
    dataset = prepare_dataset(make_numeric_table().assign(**columns), target="y")
    assert (dataset.holdout_indices.min() > dataset.train_indices.max()) == is_chronological
    assert dataset.schema.columns[-1].kind == "number"


@pytest.mark.parametrize("site", [STEPS // 10, STEPS % 20])
def test_group_split_notes_match_actual_time_order(site):
    dataset = prepare_dataset(
        make_numeric_table().assign(day=DAYS, site=site), target="y", group="site"
    )
    assert_keys_in_one_split(dataset, site)
    is_chronological = (
        dataset.train_indices.max() < dataset.test_indices.min()
        and dataset.test_indices.max() < dataset.holdout_indices.min()
    )
    assert (
        is_chronological
        == (site[1] == 0)
        == any("test rows come later" in note for note in dataset.notes)
    )
    assert is_chronological or any("overlap in time" in note for note in dataset.notes)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"day": DAYS[STEPS * 77 % 200]}, "earlier than the row above"),
        ({"day": DAYS[STEPS // 4], "shop": STEPS % 4}, "each value of 'shop'"),
        ({"day": DAYS[STEPS % 100], "shop": np.repeat(["a", "b"], 100)}, "each value of 'shop'"),
        ({"day": STEPS // 2, "shop": STEPS % 2}, "each value of 'shop'"),
    ],
)
def test_window_rejects_unsorted_or_multiple_series(columns, message):
    with pytest.raises(InputError, match=message):
        prepare_dataset(make_numeric_table().assign(**columns), target="y", window=3, inputs="a")


def test_date_and_hour_columns_form_one_series():
    table = make_numeric_table().assign(date=DAYS[STEPS // 24], hour=STEPS % 24)
    assert len(prepare_dataset(table, target="y", window=3).x) == 197


@pytest.mark.parametrize(
    ("missing_rows", "is_predictable"), [([], False), (range(0, 120, 10), True)]
)
def test_missing_past_target_is_predictable_only_if_missing_in_training(
    missing_rows, is_predictable
):
    table = make_numeric_table()
    table.loc[missing_rows, "y"] = np.nan
    schema = prepare_dataset(table, window=3).schema
    new_table = make_numeric_table(20)
    new_table.loc[[5, 16, 17, 18, 19], "y"] = np.nan
    windows, _ = load_prediction_rows(new_table, schema, [])
    predictable_by_row = dict(enumerate(schema.find_predictable_rows(windows), 3))
    assert [predictable_by_row[row] for row in (5, 6, 8, 9)] == [
        True,
        is_predictable,
        is_predictable,
        True,
    ]
    assert [predictable_by_row[row] for row in range(16, 20)] == [True, False, False, False]
