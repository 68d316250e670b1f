"""Every container and file format of one table yields the same dataset."""

import datetime
import io
from functools import partial

import numpy as np
import pandas as pd
import polars
import pyarrow
import pytest
from PIL import Image

from evowire import InputError
from evowire.data.loading import load_prediction_rows
from tests.helpers import make_numeric_table, prepare_dataset, run_small_search


def make_random_table(seed, row_count=60):
    """Return a table with one column of each type. `seed` also varies the order and the task."""
    rng = np.random.default_rng(seed)
    missing_mask = rng.random(row_count) < 0.1
    table = pd.DataFrame(
        {
            "size": np.where(missing_mask, np.nan, rng.uniform(1, 3000, row_count).round(3)),
            "rooms": rng.integers(1, 9, row_count),
            "town": rng.choice(["Köln", "New York", "Oslo"], row_count),
            "new": rng.random(row_count) < 0.5,
            "sold": pd.Timestamp("2023-01-13")
            + pd.to_timedelta(rng.integers(0, 9000, row_count), "h"),
            "wait": pd.to_timedelta(rng.integers(0, 200_000, row_count), "s"),
            "opens": [
                datetime.time(*fields) for fields in rng.integers(0, 24, (row_count, 3)).tolist()
            ],
        }
    )
    table = table.iloc[:, rng.permutation(7)]
    if seed % 2:
        table = table.sort_values("sold", ignore_index=True)
    y = rng.choice(["low", "high"], row_count) if seed % 3 else rng.random(row_count).round(4)
    return table.assign(y=y)


def make_file_converter(file_name, write_file):
    """Return a function that saves a table with `write_file` and returns the file's path."""

    def save_table(table, directory):
        write_file(table, directory / file_name)
        return directory / file_name

    return save_table


def write_excel(table, path):
    import openpyxl

    workbook = openpyxl.Workbook()
    for row in [list(table), *table.astype(object).where(table.notna(), None).to_numpy().tolist()]:
        workbook.active.append(row)
    workbook.save(path)


def write_json(table, path, lines=False):
    text_table = table.astype(dict.fromkeys(["sold", "wait", "opens"], str))
    text_table.to_json(path, orient="records", lines=lines)


CONVERTERS = {
    "arrow": lambda table, _: pyarrow.table(table),
    "polars": lambda table, _: polars.from_pandas(table),
    "objects": lambda table, _: table.astype(object),
    "nullable": lambda table, _: table.convert_dtypes(),
    "arrow dtypes": lambda table, _: pyarrow.table(table).to_pandas(types_mapper=pd.ArrowDtype),
    "parquet": make_file_converter("t.parquet", pd.DataFrame.to_parquet),
    "parquet's index": make_file_converter(
        "t.parquet", lambda table, path: table.set_index(table.columns[0]).to_parquet(path)
    ),
    "feather": make_file_converter("t.feather", pd.DataFrame.to_feather),
    "xlsx": make_file_converter("t.xlsx", write_excel),
    "json": make_file_converter("t.json", write_json),
    "jsonl": make_file_converter("t.jsonl.gz", partial(write_json, lines=True)),
}
for suffix in ("", ".gz", ".bz2", ".xz", ".zip"):
    CONVERTERS[f"csv{suffix}"] = make_file_converter(
        f"t.csv{suffix}", partial(pd.DataFrame.to_csv, index=False)
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", CONVERTERS)
@pytest.mark.parametrize("seed", range(4))
def test_every_container_yields_same_dataset_and_prediction_rows(name, seed, tmp_path):
    table = make_random_table(seed)
    container = CONVERTERS[name](table, tmp_path)
    expected = prepare_dataset(table)
    actual = prepare_dataset(container)
    assert actual.schema.columns == expected.schema.columns
    assert actual.schema.inputs == expected.schema.inputs
    assert actual.schema.targets == expected.schema.targets and len(expected.schema.inputs) >= 9
    for attribute in ("x", "y", "train_indices", "test_indices", "holdout_indices"):
        np.testing.assert_array_equal(getattr(actual, attribute), getattr(expected, attribute))
    raw_rows, *_ = load_prediction_rows(container, expected.schema, range(7))
    np.testing.assert_array_equal(raw_rows, expected.x)


def test_polars_and_pandas_inputs_yield_same_front():
    table = make_numeric_table()
    X = table.iloc[:, :3]
    y = table["y"]
    polars_run = run_small_search(polars.from_pandas(X), polars.from_pandas(y))
    pd.testing.assert_frame_equal(polars_run.front, run_small_search(X, y).front)
    assert np.array_equal(
        polars_run.predict(polars.from_pandas(X[["c", "b", "a"]])), polars_run.predict(X)
    )


DATA_LINES = make_numeric_table(30).to_csv(index=False, header=False)
HEADERS = {
    "units": "a,b,c,y\nm/s,°C,-,[W]\n",
    "units and statistics": "a,b,c,y\nm,1,,W\nAvg,Smp,Max,Tot\n",
    "campbell": '"TOA5","North","CR1000","1234","CR1000.Std.32","CPU:x.CR1","5","T1"\n'
    '"a","b","c","y"\n"TS","RN","V",""\n"","","Avg","Smp"\n',
    "preamble": "Logger,X9\nSerial,1234,Rate,50\n\na,b,c,y\nV,V,V,V\n",
    "arff": "% note\n@RELATION t\n"
    + "".join(f"@attribute {name} real\n" for name in "abcy")
    + "@data\n",
}


@pytest.mark.parametrize("name", HEADERS)
def test_multiline_header_yields_column_names(name, tmp_path):
    path = tmp_path / "t.dat"
    path.write_text(HEADERS[name] + DATA_LINES, "utf-8")
    actual = prepare_dataset(path)
    expected = prepare_dataset(make_numeric_table(30))
    assert actual.schema == expected.schema and np.array_equal(actual.x, expected.x)
    path.write_text(HEADERS[name] + DATA_LINES.splitlines()[0], "utf-8")
    raw_rows, *_ = load_prediction_rows(path, expected.schema, range(3))
    assert np.array_equal(raw_rows, expected.x[:1])


def test_invalid_cell_in_first_row_is_not_parsed_as_unit(tmp_path):
    (tmp_path / "t.csv").write_text("a,b,c,y\nbroken,1,2,3\n" + DATA_LINES)
    with pytest.raises(InputError, match="'broken' in column 'a', line 2"):
        prepare_dataset(tmp_path / "t.csv")


def test_arff_preserves_categories_and_missing_values(tmp_path):
    header = "@relation t\n@attribute a real\n@attribute b {1,2}\n@attribute c {x,z}\n@data\n"
    rows = "".join(f"{i % 7}.5,{'12?'[i % 3]},{'xz'[i % 2]}\n" for i in range(30))
    (tmp_path / "t.arff").write_text(header + rows)
    dataset = prepare_dataset(tmp_path / "t.arff")
    assert (dataset.schema.columns[1].categories, dataset.schema.classes) == (
        ("1", "2"),
        ("x", "z"),
    )
    assert np.isnan(dataset.x[2::3, 1]).all()


@pytest.mark.parametrize("name", ["t.csv.gz", "t.csv.xz", "t.csv.bz2", "t.zip", "t.csv.zst"])
def test_corrupt_archive_raises_input_error(name, tmp_path):
    (tmp_path / name).write_bytes(b"a,y\n1,2\n" * 20)
    with pytest.raises(InputError, match="Cannot read"):
        prepare_dataset(tmp_path / name)


def parse_epoch_days(texts, **options):
    """Return the days since 1970 that a table's column of `texts` is parsed as."""
    dataset = prepare_dataset(make_numeric_table(len(texts)).assign(a=list(texts)), **options)
    return dataset.x[:, 0] + dataset.schema.columns[0].origin


@pytest.mark.parametrize("date_format", ["%d-%b-%y", "%m/%d/%y", "%b %d, %y", "%d.%m.%y"])
@pytest.mark.parametrize(("first_year", "last_year"), [(1940, 2005), (1962, 1975), (1995, 2030)])
def test_two_digit_years_resolve_to_contiguous_range(date_format, first_year, last_year):
    days = pd.date_range(str(first_year), str(last_year), periods=80).floor("D")
    assert np.array_equal(parse_epoch_days(days.strftime(date_format)), parse_epoch_days(days))
    schema = prepare_dataset(make_numeric_table(80).assign(a=days)).schema
    single_row = pd.DataFrame({"a": days[:1].strftime(date_format)})
    raw_rows, *_ = load_prediction_rows(single_row, schema, [0], dates="day-first")
    assert raw_rows[0, 0] == parse_epoch_days(days)[0]


def test_year_first_dates_with_two_digit_years_are_detected():
    days = pd.date_range("2023-11-01", periods=120)
    assert np.array_equal(parse_epoch_days(days.strftime("%y-%m-%d")), parse_epoch_days(days))


@pytest.mark.parametrize(
    ("zone", "hours"),
    [(" UTC+2", 2), (" GMT-03:30", -3.5), (" CET", 1), (" PDT", -7), ("+01:00", 1), ("Z", 0)],
)
def test_timestamps_are_converted_to_utc(zone, hours):
    local_times = pd.date_range("2024-01-01", periods=20, freq="37h")
    expected = parse_epoch_days(local_times - pd.Timedelta(hours=hours))
    np.testing.assert_allclose(
        parse_epoch_days(local_times.strftime(f"%Y-%m-%d %H:%M{zone}")), expected, 0, 1e-8
    )


def test_ambiguous_time_zone_or_duration_is_rejected():
    with pytest.raises(InputError, match="time zone"):
        parse_epoch_days(["2024-01-01 10:00 IST"] * 20)
    with pytest.raises(InputError, match="hours or minutes"):
        parse_epoch_days(["59:30", "1:02:03"] * 10)


@pytest.mark.parametrize(
    ("dtype", "pixel_scale"),
    [(np.uint16, 4095), (np.int32, 2**24), (np.float32, 1.0), (np.float32, -3.0)],
)
def test_high_bit_depth_images_preserve_pixel_values(dtype, pixel_scale, tmp_path):
    x = (np.random.default_rng(0).random((12, 8, 9)) * pixel_scale).astype(dtype)
    for index, image in enumerate(x):
        class_directory = tmp_path / ("a" if index < 6 else "b")
        class_directory.mkdir(exist_ok=True)
        content = io.BytesIO()
        Image.fromarray(image).save(content, "tiff")
        (class_directory / f"{index:02}.tif").write_bytes(content.getvalue())
    dataset = prepare_dataset(tmp_path, folds=1)
    assert np.array_equal(dataset.x[..., 0], x)
    raw_rows, *_ = load_prediction_rows(tmp_path / "a/00.tif", dataset.schema, [0])
    assert np.array_equal(raw_rows[0, ..., 0], x[0])
