"""Ids, times and duplicate rows must not leak the target between splits."""

import numpy as np
import pandas as pd
import pytest

from evowire import EvoWireRegressor, InputError
from evowire.data.loading import load_dataset
from evowire.families import FAMILIES
from evowire.settings import parse_settings
from tests.helpers import make_numeric_table, prepare_dataset, run_small_search

RECORDING_LENGTH = 40  # rows of one recording


def make_id_column(rng, recording_count):
    """Return `recording_count` ids in a random format, each repeated `RECORDING_LENGTH` times."""
    counter = np.arange(recording_count)
    variants = [
        counter,
        counter[::-1] + 1000,
        np.cumsum(rng.integers(1, 900, recording_count)),
        counter / 10,
        np.array([f"take {number}" for number in counter]),
        pd.date_range("2024-01-01", periods=recording_count, freq="37min").to_numpy(),
        1.7e9 + 3600 * counter,
    ]
    return variants[rng.integers(len(variants))].repeat(RECORDING_LENGTH)


def make_time_column(rng, row_count):
    rows = np.arange(row_count)
    variants = [
        rows,
        -rows,
        rows // 4,
        0.02 * rows + rng.normal(0, rng.choice([0.001, 0.004, 0.03]), row_count),
        np.cumsum(rng.exponential(0.02, row_count)),
        np.cumsum(0.02 + rng.exponential(0.001, row_count)),
        0.02 * rows + 100 * (rows // RECORDING_LENGTH),
        0.02 * (rows % RECORDING_LENGTH),
        1.7e12 + 20 * rows,
        pd.date_range("2024-01-01", periods=row_count, freq="20ms"),
        pd.to_timedelta(rows, "s"),
    ]
    return variants[rng.integers(len(variants))]


def make_noise_recordings(rng):
    """Return recordings of pure noise with random id and time columns, in a random label order."""
    recording_count = rng.choice([8, 40, 80])
    counter = np.arange(recording_count)
    label_orders = [2 * counter // recording_count, counter % 2, rng.permutation(counter % 2)]
    labels = label_orders[rng.integers(3)]
    table = pd.DataFrame({"ax": rng.normal(size=recording_count * RECORDING_LENGTH)})
    for name in rng.choice(["recording_id", "take", "q"], rng.integers(3), replace=False):
        table[name] = make_id_column(rng, recording_count)
    for name in rng.choice(["time", "elapsed", "k"], rng.integers(3), replace=False):
        table[name] = make_time_column(rng, len(table))
    return table.assign(y=np.array(["a", "b"])[labels].repeat(RECORDING_LENGTH))


def prepare_ignoring_rejected_columns(table, **settings):
    """Return the dataset and its settings, after ignoring each column that an error names."""
    ignored_columns = []
    while True:
        try:
            return prepare_dataset(table, ignore=ignored_columns, **settings), settings | {
                "ignore": ignored_columns
            }
        except InputError as error:
            rejected_columns = [
                name for name in table if f"{name!r}" in str(error) and name not in ignored_columns
            ]
            assert rejected_columns, error
            ignored_columns.append(rejected_columns[0])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(150))
def test_recording_id_and_time_columns_are_excluded(seed):
    table = make_noise_recordings(np.random.default_rng(seed))
    dataset, _ = prepare_ignoring_rejected_columns(table, target="y", segment=10)
    columns = {
        dataset.schema.columns[feature.column_index].name for feature in dataset.schema.inputs
    }
    assert columns == {"ax"}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_noise_never_scores_above_chance(seed):
    table = make_noise_recordings(np.random.default_rng(1000 + seed))
    _, settings = prepare_ignoring_rejected_columns(
        table, target="y", segment=10, stride=10, holdout=0.4
    )
    run = run_small_search(table, **settings)
    holdout = run.dataset.y[run.dataset.holdout_indices, 0]
    chance_accuracy = max(holdout.mean(), 1 - holdout.mean())
    four_standard_errors = 2 / len(holdout) ** 0.5
    assert run.pick().measures["holdout_accuracy"] < chance_accuracy + four_standard_errors


def test_settings_and_covariates_of_a_recording_stay_inputs():
    rng = np.random.default_rng(0)
    subjects = np.arange(20).repeat(120)
    table = pd.DataFrame(
        {
            "ax": rng.normal(size=2400),
            "id": rng.normal(size=2400),  # a motor's d-axis current
            "gear": rng.integers(1, 4, 80).repeat(30),
            "age": rng.permutation(np.arange(20, 80, 3))[subjects],
            "subject": subjects,
            "y": np.where(subjects % 2, "healthy", "ill"),
        }
    )
    dataset = prepare_dataset(table, segment=10, group="subject")
    columns = {
        dataset.schema.columns[feature.column_index].name for feature in dataset.schema.inputs
    }
    assert columns == {"ax", "id", "gear", "age"}


@pytest.mark.parametrize("seed", range(4))
def test_autoencoder_reconstructs_no_time_column(seed):
    rng = np.random.default_rng(seed)
    times = [
        pd.date_range("2024-01-01", periods=200, freq="s"),
        1.7e9 + rng.permutation(200),
        0.02 * np.arange(200) + rng.normal(0, 0.001, 200),
        np.arange(200),
    ]
    table = make_numeric_table().assign(q=times[seed % 4])
    settings = parse_settings({})
    schema = load_dataset(table, None, None, settings, FAMILIES["autoencoder"]).schema
    assert schema.output_names == ["a", "b", "c", "y"]


def test_duplicate_recordings_stay_in_one_split():
    signal = np.random.default_rng(0).normal(size=20 * RECORDING_LENGTH)
    table = pd.DataFrame({"ax": signal, "y": np.tile(np.repeat(["a", "b"], RECORDING_LENGTH), 10)})
    dataset = prepare_dataset(pd.concat([table] * 3), segment=10)
    train, test, holdout = (
        set(dataset.x[rows].ravel())
        for rows in (dataset.train_indices, dataset.test_indices, dataset.holdout_indices)
    )
    assert not (train & test or train & holdout or test & holdout)


@pytest.mark.parametrize("distinct_count", [12, 30, 200])
@pytest.mark.parametrize("copy_count", [2, 6, 20])
@pytest.mark.parametrize("kind", ["floats", "one float", "integers", "classes"])
def test_duplicate_rows_stay_in_one_split(distinct_count, copy_count, kind):
    rng = np.random.default_rng(distinct_count)
    x = rng.normal(size=(distinct_count, 1 if kind == "one float" else 6))
    table = pd.DataFrame((2 * x).round() if kind == "integers" else x)
    table["y"] = np.resize(["a", "b"], len(x)) if kind == "classes" else rng.normal(size=len(x))
    dataset = prepare_dataset(pd.concat([table] * copy_count))
    row_id_sets = [
        set(rows % len(x))
        for rows in (dataset.train_indices, dataset.test_indices, dataset.holdout_indices)
    ]
    assert sum(map(len, row_id_sets)) == distinct_count


@pytest.mark.parametrize("level_count", [5, 30])
def test_integer_weighted_rows_stay_in_one_split(level_count):
    rng = np.random.default_rng(0)
    x = np.resize(rng.normal(size=level_count), (30, 1))
    y = rng.normal(size=30)
    estimator = EvoWireRegressor(generations=1, population=4)
    dataset = estimator.fit(x, y, sample_weight=rng.integers(3, 6, 30)).run_.dataset
    assert not set(dataset.y[dataset.train_indices, 0]) & set(dataset.y[dataset.test_indices, 0])


def test_dose_replicates_span_splits_but_duplicates_do_not():
    doses = np.resize([0.1, 0.3, 1.0, 3.0], 120)
    table = pd.DataFrame({"dose": doses, "y": np.random.default_rng(0).normal(doses)})
    dataset = prepare_dataset(pd.concat([table] * 2))
    assert len(np.unique(dataset.x[dataset.train_indices])) == 4
    assert not set(dataset.y[dataset.train_indices, 0]) & set(dataset.y[dataset.holdout_indices, 0])


@pytest.mark.parametrize(
    "settings", [{"holdout": 0.4}, {"test": 0.1}, {"ordered": True}, {"group": "c"}, {"log": "y"}]
)
def test_warm_start_rejects_changed_split_or_scaling(settings, tmp_path):
    table = make_numeric_table().assign(y=lambda rows: rows["y"] + 3)
    run_small_search(table, generations=1, out=tmp_path)
    (name,) = settings
    # A group column is no longer an input.
    expected_message = "'c' as a number" if name == "group" else f"another --{name}"
    with pytest.raises(InputError, match=expected_message):
        run_small_search(table, start=tmp_path, **settings)


def test_warm_start_applies_weights_and_records_inherited_split(tmp_path):
    weights = np.resize([0.5, 1.5], 200)
    run_small_search(make_numeric_table(), generations=1, holdout=0.3, out=tmp_path)
    run = run_small_search(
        make_numeric_table(), generations=1, start=tmp_path, sample_weight=weights
    )
    assert np.array_equal(run.dataset.sample_weights, weights) and run.settings.holdout == 0.3


@pytest.mark.parametrize("jitter", [0, 0.001])
def test_reversed_timer_with_sorted_labels_is_rejected(jitter):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"ax": rng.normal(size=4000), "y": np.repeat(["a", "b"], 2000)})
    table.insert(0, "q", 500 - 0.02 * np.arange(4000) + rng.normal(0, jitter, 4000))
    with pytest.raises(InputError, match="--ignore 'q'"):
        prepare_dataset(table, segment=20)
