"""Forecasts and recordings on their time index: gaps, intervals, directions and local time."""

import numpy as np
import pandas as pd
import pytest

from evowire import EvoWireWarning, InputError
from evowire.data.loading import load_prediction_rows
from evowire.data.window_array import WindowArray
from evowire.storage import checkpoint
from tests.helpers import prepare_dataset

STEPS = np.arange(600)
HOURS = pd.date_range("2024-01-01", periods=600, freq="h")
DAYS = pd.date_range("1961-01-01", periods=600)
JITTER = np.random.default_rng(0).normal(0, 0.08, 600)
# Each entry encodes the times of 600 adjacent rows, mostly under names that do not suggest a time.
TIME_COLUMNS = {
    "datetime": {"c": HOURS},
    "text": {"c": HOURS.strftime("%d.%m.%Y %H:%M")},
    "date and time": {"c": HOURS.strftime("%Y-%m-%d"), "d": HOURS.strftime("%H:%M")},
    "date and hour": {"c": HOURS.normalize(), "d": HOURS.hour},
    "time of day": {"c": pd.date_range("2024-01-01 20:00", periods=600, freq="min").time},
    "unix": {"c": 1_700_000_000_000 + 20 * STEPS},
    "seconds": {"c": 0.02 * STEPS},
    "jitter": {"c": 0.02 * (STEPS + JITTER)},
    "dates with jitter": {"c": HOURS + pd.to_timedelta(JITTER, "h")},
    "years": {"c": 1500 + STEPS},
    "months": {"c": pd.date_range("1950-01-01", periods=600, freq="MS")},
    "packed days": {"c": DAYS.strftime("%Y%m%d").astype(int)},
    "packed hours": {"c": HOURS.strftime("%Y%m%d%H").astype(int)},
    "fields": {"Jahr": DAYS.year, "Monat": DAYS.month, "Tag": DAYS.day},
    "two-digit years": {"year": DAYS.year - 1900, "month": DAYS.month, "day": DAYS.day},
    "business days": {"c": pd.bdate_range("2020-01-01", periods=600)},
    "local days": {"c": pd.date_range("2022-01-01", periods=600, tz="Europe/Berlin")},
}
parametrize_time_columns = pytest.mark.parametrize(
    "columns", TIME_COLUMNS.values(), ids=list(TIME_COLUMNS)
)


def make_series(columns):
    """Return a table of `columns` and the target "y", which is the row index plus 0.5."""
    return pd.DataFrame({**columns, "y": STEPS + 0.5})


def make_recording(columns, seed=0):
    """Return a table of `columns`, "signal" and a label "y" that alternates every 50 rows.

    "signal" is a permutation of 0 to 599, plus 0.5, so each value identifies its row.
    """
    signal = np.random.default_rng(seed).permutation(600) + 0.5
    return pd.DataFrame({**columns, "signal": signal, "y": np.where(STEPS // 50 % 2, "a", "b")})


def get_channel(windows, schema, name):
    return windows[:][..., [column.name for column in schema.columns].index(name)]


def get_input_columns(dataset):
    return {dataset.schema.columns[feature.column_index].name for feature in dataset.schema.inputs}


def read_windows(table, schema):
    return load_prediction_rows(
        table, schema, schema.get_used_columns(np.arange(len(schema.inputs)))
    )


def find_positions(windows, schema, table):
    return np.argsort(table["signal"].to_numpy())[
        get_channel(windows, schema, "signal").astype(int)
    ]


@parametrize_time_columns
def test_complete_series_loses_no_window(columns):
    dataset = prepare_dataset(make_series(columns), window=5)
    assert len(dataset.x) == 595
    assert next(iter(columns)) not in get_input_columns(dataset)
    assert dataset.schema.find_predictable_rows(
        read_windows(make_series(columns), dataset.schema)[0]
    ).all()


@parametrize_time_columns
@pytest.mark.parametrize("gap_length", [1, 7])
def test_forecast_windows_span_no_missing_timestamp(columns, gap_length):
    table = make_series(columns)
    incomplete_table = table[~np.isin(STEPS, np.r_[200 : 200 + gap_length, 400 : 400 + gap_length])]
    dataset = prepare_dataset(incomplete_table, window=5, horizon=2)
    past_and_future = np.c_[get_channel(dataset.x, dataset.schema, "y (past)"), dataset.y]
    assert (np.diff(past_and_future) == 1).all()
    assert len(dataset.x) == len(incomplete_table) - 3 * 6

    schema = prepare_dataset(table, window=5).schema
    with pytest.warns(EvoWireWarning, match="10 rows get no forecast"):
        windows, _ = read_windows(incomplete_table, schema)
    is_predictable = schema.find_predictable_rows(windows)
    first_values = get_channel(windows, schema, "y (past)")[is_predictable, 0]
    assert np.array_equal(first_values + 5, incomplete_table["y"][5:][is_predictable])


@parametrize_time_columns
def test_recording_windows_span_no_missing_timestamp(columns):
    table = make_recording(columns)
    incomplete_table = table[~np.isin(STEPS, [*range(120, 127), *range(333, 336)])]
    dataset = prepare_dataset(incomplete_table, segment=8, stride=1)
    assert get_input_columns(dataset) == {"signal"}
    for windows in (dataset.x, read_windows(incomplete_table, dataset.schema)[0]):
        assert (np.diff(find_positions(windows, dataset.schema, table)) == 1).all()
        assert len(windows) == len(incomplete_table) - 14 * 7


@parametrize_time_columns
@pytest.mark.parametrize("settings", [{"window": 5}, {"segment": 8}])
def test_mismatched_sampling_interval_is_rejected(columns, settings):
    table = make_series(columns) if "window" in settings else make_recording(columns)
    with pytest.raises(InputError, match=r"sampling interval is .*, but that of the training rows"):
        read_windows(table[::3], prepare_dataset(table, **settings).schema)


def test_interval_error_names_both_intervals():
    table = make_series({"c": HOURS})
    with pytest.raises(InputError, match="is 1 hour, but that of the training rows is 6 hours"):
        read_windows(table, prepare_dataset(table[::6], window=5).schema)
    with pytest.raises(InputError, match="is 3 hours, but that of the other rows is 1 hour"):
        prepare_dataset(table[(STEPS < 300) | (STEPS % 3 == 0)], window=5)


def test_business_day_forecast_rejects_weekend_rows():
    schema = prepare_dataset(make_series(TIME_COLUMNS["business days"]), window=5).schema
    with pytest.raises(InputError, match=r"is 1 day, but .* is 1 business day"):
        read_windows(make_series({"c": DAYS}), schema)


@parametrize_time_columns
def test_descending_rows_are_rejected_or_reversed(columns):
    with pytest.raises(InputError, match="newest rows come first"):
        prepare_dataset(make_series(columns)[::-1], window=5)
    table = make_recording(columns)
    dataset = prepare_dataset(table[::-1], segment=8)
    for windows in (dataset.x, read_windows(table, dataset.schema)[0]):
        assert (np.diff(find_positions(windows, dataset.schema, table)) == 1).all()


@pytest.mark.parametrize(
    "values",
    [
        np.linspace(4.2, 3.0, 600),
        4.2 * np.exp(-STEPS / 900),
        1000 - 0.5 * STEPS,
        100 - 0.05 * STEPS + JITTER / 100,
        100 - np.cumsum(np.random.default_rng(1).exponential(0.1, 600)),
        100 - STEPS // 17,
    ],
)
@pytest.mark.parametrize("settings", [{"window": 5}, {"segment": 8}])
@pytest.mark.parametrize("name", ["battery", "min_pressure_at_inlet"])
def test_falling_sensor_is_an_input(values, settings, name):
    make_table = make_series if "window" in settings else make_recording
    dataset = prepare_dataset(make_table({name: values}), **settings)
    assert dataset.schema.layout.time_index is None and name in get_input_columns(dataset)


@pytest.mark.parametrize("values", [STEPS % 24, STEPS % 7, np.r_[:170, :90, :340]])
def test_cyclic_counter_is_an_input_of_a_forecast(values):
    dataset = prepare_dataset(make_series({"phase": values}), window=5)
    assert len(dataset.x) == 595 and "phase" in get_input_columns(dataset)


def test_holidays_are_forward_filled():
    table = make_series(TIME_COLUMNS["business days"])[STEPS % 30 != 29]
    dataset = prepare_dataset(table, window=40)
    windows = get_channel(dataset.x, dataset.schema, "y (past)")
    positions = dataset.y - 0.5 + np.arange(-40, 0)
    assert len(windows) == (table.index >= 40).sum()
    assert np.array_equal(windows - 0.5, positions - (positions % 30 == 29))


def test_trading_hours_are_adjacent_where_no_window_fits_in_a_day():
    hours = pd.date_range("2024-01-01", periods=4000, freq="h")
    hours = hours[(hours.hour >= 9) & (hours.hour < 17) & (hours.day_of_week < 5)][:600]
    assert len(prepare_dataset(make_series({"c": hours}), window=12).x) == 588


@pytest.mark.parametrize(
    "times",
    [
        np.floor(STEPS * 4 / 3) / 100,  # 75 Hz on a timer of 10 ms
        STEPS // 10 * 0.2 + STEPS % 10 * 1e-4,  # delivered in batches
        pd.Timestamp("2024-01-01") + pd.to_timedelta(STEPS // 25, "s"),
    ],
)
def test_coarse_timer_leaves_no_gaps(times):
    dataset = prepare_dataset(make_recording({"time": times}), segment=20, stride=10)
    assert len(dataset.x) == 12 * 4 and get_input_columns(dataset) == {"signal"}


@pytest.mark.parametrize("zone", ["Europe/Berlin", "America/Los_Angeles", "Asia/Kolkata"])
@pytest.mark.parametrize("as_text", [False, True])
def test_calendar_is_in_local_time(zone, as_text):
    dates = pd.date_range("2022-01-01", periods=600, tz=zone)
    table = make_series({"c": dates.astype(str) if as_text else dates})
    dataset = prepare_dataset(table, window=2)
    expected = dates.day_of_week[2:] == 5
    assert np.array_equal(
        get_channel(dataset.x, dataset.schema, "Saturday (ahead)")[:, -1], expected
    )
    new_table = table if as_text else table.assign(c=dates.tz_convert("UTC"))
    windows, _ = read_windows(new_table, dataset.schema)
    assert np.array_equal(get_channel(windows, dataset.schema, "Saturday (ahead)")[:, -1], expected)


def make_store_table(time_values, interleaved):
    """Return six (store, item) series whose targets are 1000 apart and increase by 1 per step.

    Rows are ordered by step if `interleaved`, else by series. Column "c" has the `time_values` of
    the 100 steps, unless that is None.
    """
    rows = [(step, store, item) for step in range(100) for store in range(3) for item in range(2)]
    steps, stores, items = np.array(
        rows if interleaved else sorted(rows, key=lambda row: row[1:])
    ).T
    table = pd.DataFrame({"store": np.array(list("ABC"))[stores], "item": items})
    if time_values is not None:
        table["c"] = np.asarray(time_values)[steps]
    return table.assign(y=steps + 0.5 + 1000 * (2 * stores + items))


@pytest.mark.parametrize("time_values", [DAYS, 1900 + STEPS, 0.5 * STEPS, None])
@pytest.mark.parametrize("interleaved", [True, False])
def test_multiple_series_are_rejected_unless_grouped(time_values, interleaved):
    table = make_store_table(time_values, interleaved)
    with pytest.raises(InputError, match="--group 'store"):
        prepare_dataset(table, window=5)
    dataset = prepare_dataset(table, window=5, horizon=2, group="store,item")
    past_and_future = np.c_[get_channel(dataset.x, dataset.schema, "y (past)"), dataset.y]
    assert len(dataset.x) == 6 * 94 and (np.diff(past_and_future) == 1).all()
    train, test, holdout = (
        dataset.y[indices] % 1000
        for indices in (dataset.train_indices, dataset.test_indices, dataset.holdout_indices)
    )
    assert train.max() < test.min() and test.max() < holdout.min()

    windows, locations = read_windows(table, dataset.schema)
    is_predictable = dataset.schema.find_predictable_rows(windows)
    last_values = get_channel(windows, dataset.schema, "y (past)")[is_predictable, -1]
    assert is_predictable.sum() == 6 * 95 and (locations["store"] == table["store"]).all()
    assert np.array_equal(last_values + 1, table["y"][5:][is_predictable])


def test_group_with_multiple_series_is_rejected():
    with pytest.raises(InputError, match="--group 'store,item'"):
        prepare_dataset(make_store_table(DAYS, True), window=5, group="store")


def test_interleaved_sensors_are_rejected_unless_grouped():
    table = make_recording({"c": STEPS // 3 * 0.02, "device": np.tile(list("pqr"), 200)})
    with pytest.raises(InputError, match="--group 'device'"):
        prepare_dataset(table, segment=4)
    dataset = prepare_dataset(table, segment=4, group="device")
    assert (np.diff(find_positions(dataset.x, dataset.schema, table)) == 3).all()


@pytest.mark.parametrize("capture_count", [7, 23, 30])
def test_windows_align_with_fixed_length_captures(capture_count):
    rows = np.arange(2 * capture_count * 12)
    table = pd.DataFrame({"offset": np.sin(rows % 12), "noise": np.cos(rows**2)})
    table["y"] = np.where(rows < len(rows) / 2, "left", "right")
    dataset = prepare_dataset(pd.concat([table] * 2), segment=12, stride=12)
    assert len(dataset.x) == 4 * capture_count
    assert (get_channel(dataset.x, dataset.schema, "offset")[:, 0] == 0).all()


def test_group_end_is_covered_by_window_or_warned_about():
    table = make_recording({"unit": np.repeat([1, 2, 3, 4], [131, 177, 286, 6])})
    schema = prepare_dataset(table.assign(y=JITTER), segment=20, group="unit", holdout=0).schema
    with pytest.warns(EvoWireWarning, match="last row of unit 4 gets no prediction"):
        _, locations = read_windows(table, schema)
    assert {130, 307, 593} <= set(locations["last_row"])


@pytest.mark.parametrize("prices", [[1.0], [1.0, np.nan, 1.0], [np.nan] * 3])
def test_forecast_warns_about_missing_future_inputs(prices):
    table = make_series({"c": HOURS, "price": JITTER})
    schema = prepare_dataset(table, window=5, horizon=3, ahead="price").schema
    future = table[100 : 100 + len(prices)].assign(price=prices, y=np.nan)
    with pytest.warns(EvoWireWarning, match="needs 'price' for the 3 rows"):
        windows, _ = read_windows(pd.concat([table[:100], future]), schema)
    assert not schema.find_predictable_rows(windows)[95:].any()


def test_checkpoint_stores_each_sample_once(tmp_path):
    dataset = prepare_dataset(make_series({"c": HOURS}), window=200)
    with (tmp_path / "data.npz").open("wb") as file:
        checkpoint.write_dataset(file, dataset)
    restored = checkpoint.read_dataset(tmp_path / "data.npz")
    assert restored.schema == dataset.schema and len(restored.x.samples) == 600
    assert np.array_equal(restored.x[:], dataset.x[:])


@pytest.mark.parametrize(
    "key", [0, slice(2), [2, 0], ([1, 2], -1), (..., 1), (slice(None), 0, [1])]
)
def test_window_array_indexing_matches_dense_array(key):
    samples = np.arange(40.0).reshape(20, 2)
    starts = np.array([0, 3, 11, 16])
    expected = samples[starts[:, None] + np.arange(4)]
    assert np.array_equal(WindowArray(samples, starts, 4)[key], expected[key])


def test_stacked_series_with_only_a_numeric_label_are_rejected():
    with pytest.raises(InputError, match="--group 'shop'"):
        prepare_dataset(make_series({"shop": STEPS // 150}), window=5)
