"""Semantic inference for columns: id detection, task inference and label merging."""

import numpy as np
import pandas as pd
import pytest

from evowire import EvoWireWarning, InputError
from evowire.data.loading import load_prediction_rows
from tests.helpers import make_numeric_table, prepare_dataset, run_small_search

RNG = np.random.default_rng(0)
ROW_INDICES = np.arange(300)
NOISE = RNG.normal(size=300)
SORTED_LABELS = np.repeat(["case", "control"], 150)


def get_input_column_names(dataset):
    return {dataset.schema.columns[feature.column_index].name for feature in dataset.schema.inputs}


@pytest.mark.parametrize("position", [0, 2])
@pytest.mark.parametrize(
    ("values", "y", "is_shuffled"),
    [
        (ROW_INDICES + 1001, SORTED_LABELS, True),
        (ROW_INDICES + 5000 * (ROW_INDICES >= 150), SORTED_LABELS, True),
        (np.cumsum(RNG.integers(1, 900, 300)), SORTED_LABELS, False),
        (np.cumsum(RNG.integers(1, 900, 300)), np.sort(NOISE), False),
        (ROW_INDICES, np.tile(np.repeat(["a", "b"], 15), 10), False),
        (ROW_INDICES + 70, np.repeat(NOISE[:10], 30) + NOISE / 3, True),
    ],
)
def test_counter_that_leaks_target_requires_ignore_or_keep(values, y, is_shuffled, position):
    table = make_numeric_table(300).assign(y=y)
    table.insert(position, "specimen", values)
    table = table.sample(frac=1, random_state=0) if is_shuffled else table
    with pytest.raises(InputError, match=r"--ignore 'specimen'.*--keep 'specimen'"):
        prepare_dataset(table)
    assert "specimen" in get_input_column_names(prepare_dataset(table, keep="specimen"))
    assert "specimen" not in get_input_column_names(prepare_dataset(table, ignore="specimen"))


@pytest.mark.parametrize(
    ("name", "values", "y"),
    [
        ("cycle", ROW_INDICES + 1, 2 - ROW_INDICES / 500 + NOISE / 100),
        ("adc", ROW_INDICES + 200, np.log(ROW_INDICES + 200).round(3)),
        ("setting", 8 * ROW_INDICES, np.sqrt(ROW_INDICES)),
        ("pulse", ROW_INDICES, NOISE * np.sign(np.sin(ROW_INDICES))),
        ("income", RNG.permutation(np.cumsum(RNG.integers(1, 900, 300))), NOISE),
    ],
)
def test_measured_counter_or_sweep_is_kept_as_input(name, values, y):
    table = make_numeric_table(300).assign(y=y)
    table.insert(0, name, values)
    assert name in get_input_column_names(prepare_dataset(table))


def test_repeated_id_that_determines_target_requires_group():
    table = make_numeric_table(300).assign(
        subject=[f"P{index // 5}" for index in ROW_INDICES], y=np.repeat(NOISE[:60], 5)
    )
    with pytest.raises(InputError, match="--group 'subject'"):
        prepare_dataset(table, target="y")
    assert get_input_column_names(prepare_dataset(table, target="y", group="subject")) == {
        "a",
        "b",
        "c",
    }


def test_saved_pandas_index_is_excluded(tmp_path):
    make_numeric_table(300).assign(y=SORTED_LABELS).to_csv(tmp_path / "t.csv")
    assert get_input_column_names(prepare_dataset(tmp_path / "t.csv")) == {"a", "b", "c"}


@pytest.mark.parametrize(
    ("spellings", "expected_count"),
    [
        (["red", "Red", "RED", "blue"], 2),
        (["yes", "Yes", "no", "NO"], 2),
        (["M", "m", "F", "f"], 2),
        (["AA", "Aa", "aa"], 3),
        (["mW", "MW", "kW"], 3),
        (["AAA", "Aaa", "BBB"], 3),
        (["Co", "CO"], 2),
    ],
)
def test_case_variants_merge_for_words_but_not_symbols(spellings, expected_count):
    table = make_numeric_table().assign(a=np.resize(spellings, 200))
    dataset = prepare_dataset(table)
    assert len(dataset.schema.columns[0].categories) == len(set(dataset.x[:, 0])) == expected_count
    raw_rows, *_ = load_prediction_rows(table, dataset.schema, range(3))
    assert np.array_equal(raw_rows, dataset.x)


@pytest.mark.parametrize(
    "labels", [["01", "1"], ["1.1", "1.10"], ["1", "2"], ["NA", "EU"], ["a", "A"], [0.5, 2.0]]
)
def test_in_memory_class_labels_are_preserved(labels):
    dataset = prepare_dataset(
        make_numeric_table().assign(y=np.resize(labels, 200)), task="classification"
    )
    assert [dataset.schema.classes[int(code)] for code in dataset.y[:2, 0]] == labels


def test_file_labels_become_numbers_only_if_lossless(tmp_path):
    def read_classes(labels, **options):
        make_numeric_table().assign(y=np.resize(labels, 200)).to_csv(
            tmp_path / "t.csv", index=False
        )
        return prepare_dataset(tmp_path / "t.csv", **options).schema.classes

    assert read_classes(["1.0", "2", "2.0"]) == (1, 2)
    assert read_classes(["01", "02", "03"]) == ("01", "02", "03")
    assert read_classes(["NA", "EU", "AS"], keep="NA") == ("AS", "EU", "NA")
    with pytest.raises(InputError, match="--keep NA or --missing NA"):
        read_classes(["NA", "EU", "AS"])


@pytest.mark.parametrize(
    ("name", "task", "alternative_task"),
    [
        ("class", "classification", "regression"),
        ("TrueLabel", "classification", "regression"),
        ("quality", "regression", "classification"),
    ],
)
def test_integer_target_task_is_inferred_from_name_with_warning(name, task, alternative_task):
    table = make_numeric_table().drop(columns="y").assign(**{name: np.arange(200) % 4})
    with pytest.warns(EvoWireWarning, match=f"--task {alternative_task}"):
        assert run_small_search(table, generations=1).schema.task == task


@pytest.mark.parametrize("train_values", [[True, False], [1, 0], ["TRUE", "FALSE"], [1.0, 0.0]])
@pytest.mark.parametrize(
    "prediction_values", [[True, False], [1, 0], ["true", "False"], [1.0, 0.0]]
)
def test_booleans_and_binary_numbers_are_interchangeable(train_values, prediction_values):
    schema = prepare_dataset(make_numeric_table().assign(a=np.resize(train_values, 200))).schema
    raw_rows, *_ = load_prediction_rows(pd.DataFrame({"a": prediction_values}), schema, [0])
    assert raw_rows[:, 0].tolist() == [1, 0]


@pytest.mark.parametrize("options", [{}, {"log": "a"}])
def test_input_encoding_is_strictly_increasing_over_training_range(options):
    table = make_numeric_table(2000)
    table["a"] += 2
    table.loc[:7, "a"] = np.geomspace(1e3, 1e6, 8)
    dataset = prepare_dataset(table, **options)
    values = np.unique(table["a"].iloc[dataset.train_indices])
    assert (np.diff(dataset.schema.inputs[0].encode_values(values)) > 0).all()


def test_time_column_is_not_clipped_on_holdout_rows():
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(np.geomspace(1, 3000, 200), "D")
    dataset = prepare_dataset(make_numeric_table().assign(a=days))
    assert (np.diff(dataset.schema.inputs[0].encode_values(dataset.x[:, 0])) > 0).all()


def test_column_constant_in_training_rows_emits_warning():
    table = make_numeric_table().assign(heater=np.arange(200) > 180)
    with pytest.warns(EvoWireWarning, match="varies only outside the training rows: 'heater'"):
        run_small_search(table, target="y", ordered=True, generations=1)
