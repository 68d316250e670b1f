"""Column type inference, missing values, sentinel detection and invalid tables."""

import numpy as np
import pandas as pd
import pytest

from evowire import InputError
from tests.helpers import (
    SPECIAL_CHARACTER_NAME,
    make_mixed_table,
    make_numeric_table,
    prepare_dataset,
)


def replace_cells(column, value, row_indices=(5,), table=None):
    """Return a copy of `table`, by default the numeric one, with `value` in the given cells."""
    table = (make_numeric_table() if table is None else table).astype({column: object})
    table.loc[list(row_indices), column] = value
    return table


def get_column_kinds(dataset):
    return {column.name: column.kind for column in dataset.schema.columns}


def test_column_kinds_are_inferred():
    dataset = prepare_dataset(make_mixed_table().assign(constant=1), target="price")
    assert get_column_kinds(dataset) == {
        "id": "left out",
        "remark": "left out",
        "constant": "left out",
        "size": "number",
        SPECIAL_CHARACTER_NAME: "number",
        "colour": "category",
        "new": "category",
        "sold": "date",
    }


def test_options_override_inferred_column_kinds():
    table = make_mixed_table()
    table["floor"] = table["id"] % 3
    dataset = prepare_dataset(table, target="price", ignore="size,sold", categorical="floor")
    column_kinds = get_column_kinds(dataset)
    assert column_kinds["floor"] == "category" and not {"size", "sold"} & set(column_kinds)
    dataset = prepare_dataset(table, target="price", inputs="ID, size")
    assert get_column_kinds(dataset) == {"id": "number", "size": "number"}


def test_missing_values_are_imputed_with_training_median():
    table = make_mixed_table()
    dataset = prepare_dataset(table)
    (feature,) = (
        feature for feature in dataset.schema.inputs if feature.name == SPECIAL_CHARACTER_NAME
    )
    values = table[SPECIAL_CHARACTER_NAME]
    assert feature.fill_value == values.iloc[dataset.train_indices].median() != values.median()


def test_rows_with_missing_target_are_dropped_and_counted():
    dataset = prepare_dataset(replace_cells("y", "NA", range(7)))
    assert len(dataset.x) == 193 and "7 rows lack a target" in dataset.notes[0]


@pytest.mark.parametrize("column", ["a", "y"])
def test_text_cell_in_numeric_column_is_rejected_unless_declared_missing(column):
    with pytest.raises(
        InputError, match=f"'broken' in column '{column}', row 6.*--missing 'broken'"
    ):
        prepare_dataset(replace_cells(column, "broken"))
    dataset = prepare_dataset(replace_cells(column, "broken"), missing="broken")
    assert dataset.schema.task == "regression" and get_column_kinds(dataset)["a"] == "number"


@pytest.mark.parametrize("column", ["a", "y"])
@pytest.mark.parametrize("sentinels", [[-200], [-999], [9999], [-999, 999], [-999, -998]])
def test_sentinel_value_requires_missing_or_keep_option(column, sentinels):
    table = replace_cells(column, sentinels * 5, range(5 * len(sentinels)))
    with pytest.raises(InputError, match=f"--missing {sentinels[0]} .* --keep {sentinels[0]} "):
        prepare_dataset(table)
    dataset = prepare_dataset(table, missing=sentinels)
    assert np.nanmax(np.abs(dataset.x)) <= 2
    assert np.nanmax(np.abs(dataset.y)) <= 2
    assert len(prepare_dataset(table, keep=sentinels).x) == 200


def test_negative_sentinel_is_detected_below_wide_positive_range():
    table = make_numeric_table()
    table["a"] = 800 + 790 * table["a"]
    with pytest.raises(InputError, match="--missing -200"):
        prepare_dataset(replace_cells("a", -200, range(9), table))


@pytest.mark.parametrize(
    "values",
    [
        [0, 1, 10, 100, 1000],
        [0] * 30 + list(range(50, 120)),
        [-1] * 30 + list(range(1, 71)),
        2 ** np.arange(12),
    ],
)
def test_ordinary_extreme_values_are_not_sentinels(values):
    dataset = prepare_dataset(make_numeric_table().assign(a=np.resize(values, 200)))
    assert get_column_kinds(dataset)["a"] == "number"


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (make_numeric_table(9), {}, "Only 9 rows"),
        (make_numeric_table().assign(y=1.5), {}, "nothing to learn"),
        (make_numeric_table().assign(y="yes"), {}, "only one class"),
        (replace_cells("a", np.inf), {}, "infinite"),
        (replace_cells("y", "-inf"), {}, "infinite"),
        (replace_cells("y", 1e12), {}, "outweigh all other rows"),
        (
            replace_cells("y", 200.0, [199], make_numeric_table().assign(y=[2.0] + [1.0] * 199)),
            {},
            "total of the rows",
        ),
        (make_numeric_table()[["y"]], {}, "No column is left"),
        (make_numeric_table(), {"log": "y"}, "positive values"),
        (make_mixed_table(), {"target": "prize"}, "Did you mean 'price'"),
        (make_mixed_table(), {"target": "remark"}, "300 classes"),
        (make_mixed_table(), {"target": "colour", "task": "regression"}, "not a number"),
        (make_mixed_table(), {"target": ["colour", "price"]}, "predicted alone"),
        (make_mixed_table(), {"inputs": "price"}, "cannot be in --inputs"),
        (make_mixed_table(), {"tagret": "price"}, "Did you mean 'target'"),
        (make_mixed_table(), {"test": 0.6, "holdout": 0.5}, "too few rows"),
    ],
)
def test_invalid_table_or_options_raise_input_error(table, options, message):
    with pytest.raises(InputError, match=message):
        prepare_dataset(table, **options)


def test_predict_matches_columns_by_name_and_accepts_unseen_categories(regression_run):
    table = make_mixed_table(20, seed=1)
    model = regression_run.pick(max_synapses=40)
    reformatted_table = (
        table.iloc[:, ::-1].rename(columns=lambda name: f" {name.upper()}").assign(extra="x")
    )
    np.testing.assert_array_equal(model.predict(reformatted_table), model.predict(table))
    np.testing.assert_array_equal(
        model.predict(table.assign(colour=" RED")), model.predict(table.assign(colour="red"))
    )
    assert np.isfinite(model.predict(table.assign(colour="amber", size=np.nan))).all()
    assert model.predict(table[:0]).shape == (0,)
    with pytest.raises(InputError, match="no column 'size'"):
        model.predict(table.drop(columns="size"))
    with pytest.raises(InputError, match="'big' in column 'size'"):
        model.predict(table.assign(size="big"))


def test_dataframe_with_default_column_names_is_accepted():
    assert len(prepare_dataset(pd.DataFrame(make_numeric_table().to_numpy())).schema.inputs) == 3


def test_predictions_align_with_file_that_has_all_missing_row(regression_run, tmp_path):
    table = make_mixed_table(9).drop(index=4).reindex(range(9))
    (tmp_path / "new.csv").write_text(table.to_csv(index=False).replace("\n", "\n\n", 2))
    np.testing.assert_array_equal(
        regression_run.predict(tmp_path / "new.csv"), regression_run.predict(table)
    )


@pytest.mark.parametrize("column", ["a", "y"])
@pytest.mark.parametrize(
    "values",
    [
        np.linspace(99, 101, 101).round(2),
        np.linspace(97, 99, 21).round(1),
        np.linspace(-99, -97, 41).round(2),
        np.linspace(97.85, 99.9, 42).round(2),
        np.arange(999, 1025),
        np.arange(9790, 10000, 3) + 2,
        [96, 97, 98, 99],
        [999, 1003, 1010, 1017, 1021, 1022],
    ],
)
def test_nines_at_end_of_continuous_range_are_not_sentinels(values, column):
    table = make_numeric_table().assign(**{column: np.resize(values, 200)})
    assert len(prepare_dataset(table).x) == 200


@pytest.mark.parametrize("sentinels", [[99], [98, 99], [97, 98, 99], [9997, 9998, 9999], [99.9]])
def test_sentinels_are_detected_in_rating_column(sentinels):
    ratings = np.resize([1, 2, 3, 4, 5, *sentinels], 200)
    with pytest.raises(InputError, match=f"--missing {sentinels[-1]} "):
        prepare_dataset(make_numeric_table().assign(a=ratings))
