"""Directories with one table for each recording."""

import gzip

import numpy as np
import pandas as pd
import pytest

import evowire
from evowire.errors import InputError
from tests.helpers import prepare_dataset, run_cli, run_small_search

FREQUENCIES = {"wave": 0.3, "punch": 1.1, "idle": 0.0}
RECORDING_COUNT = 12


def make_recording(label, index, length=40, interval=0.02):
    rng = np.random.default_rng([index, len(label), ord(label[0])])
    steps = np.arange(length)
    ax = np.sin(FREQUENCIES[label] * steps + (rng.uniform(0, 6) if FREQUENCIES[label] else 0))
    noise = rng.normal(0, 0.1, (2, length))
    table = pd.DataFrame({"time": steps * interval, "ax": ax + noise[0], "ay": noise[1]})
    return table.round(4)


def write_recordings(directory, pattern="{label}.{index:02}.csv", transform=None, header=True):
    for label in FREQUENCIES:
        for index in range(RECORDING_COUNT):
            path = directory / pattern.format(label=label, index=index, person=index % 6)
            path.parent.mkdir(parents=True, exist_ok=True)
            table = make_recording(label, index)
            table = transform(table, label, index) if transform else table
            table.to_csv(path, index=False, header=header)
    return directory


def list_windows(dataset):
    """Return each window's label and its channels ax and ay, in a canonical order."""
    columns = [[column.name for column in dataset.schema.columns].index(n) for n in ("ax", "ay")]
    labels = [dataset.schema.classes[int(code)] for code in dataset.y[:, 0]]
    return sorted(zip(labels, dataset.x[:][..., columns].tolist(), strict=True))


def list_expected_windows():
    return sorted(
        (label, make_recording(label, index)[["ax", "ay"]].to_numpy().tolist())
        for label in FREQUENCIES
        for index in range(RECORDING_COUNT)
    )


@pytest.mark.parametrize(
    "pattern",
    [
        "{label}.{index:02}.csv",
        "{label}_{index}.csv.gz",
        "{label}/{index}.csv",
        "train/{label}/r{index}.txt",
    ],
)
def test_label_comes_from_path_and_each_file_is_one_window(pattern, tmp_path):
    write_recordings(tmp_path, pattern)
    (tmp_path / "README.txt").write_text("Recorded at 50 Hz.")
    (tmp_path / ".DS_Store").write_bytes(b"\0")
    dataset = prepare_dataset(tmp_path)
    assert list_windows(dataset) == list_expected_windows()
    assert {
        dataset.schema.columns[feature.column_index].name for feature in dataset.schema.inputs
    } == {"ax", "ay"}


def test_files_may_differ_in_format_and_column_order(tmp_path):
    write_recordings(tmp_path)
    for index, suffix in enumerate(("parquet", "xlsx", "jsonl", "tsv.gz")):
        (tmp_path / f"wave.{index:02}.csv").unlink()
        table, path = (
            make_recording("wave", index).iloc[:, ::-1],
            tmp_path / f"wave.{index:02}.{suffix}",
        )
        if suffix == "parquet":
            table.to_parquet(path)
        elif suffix == "xlsx":
            table.to_excel(path, index=False)
        elif suffix == "jsonl":
            table.to_json(path, orient="records", lines=True)
        else:
            path.write_bytes(gzip.compress(table.to_csv(sep="\t", index=False).encode()))
    assert list_windows(prepare_dataset(tmp_path)) == list_expected_windows()


@pytest.mark.parametrize("group", [None, "directory", "person"])
def test_no_file_or_group_is_in_two_splits(group, tmp_path):
    def add_columns(table, label, index):
        marker = index * 3 + list(FREQUENCIES).index(label) + table.index / 1000
        return table.assign(marker=marker, person=f"p{index % 6}", activity=label)

    write_recordings(tmp_path, "p{person}/{index}{label}.csv", add_columns)
    options = {"target": "activity", "segment": 16, "keep": "marker", "group": group}
    dataset = prepare_dataset(tmp_path, **options)
    marker_index = [column.name for column in dataset.schema.columns].index("marker")
    file_ids = dataset.x[:][..., marker_index].astype(int)
    assert (file_ids == file_ids[:, :1]).all()
    group_ids = file_ids[:, 0] // 3 % 6 if group else file_ids[:, 0]
    id_sets = [set(group_ids[indices]) for indices in dataset.split_indices.values()]
    assert sum(map(len, id_sets)) == len(set(group_ids))


def test_recordings_of_unequal_length_are_resampled(tmp_path):
    def make_ramp(table, label, index):
        length = 30 + 2 * index
        return make_recording(label, index, length).assign(
            ay=np.linspace(-1, 1, length) ** 3 - index
        )

    dataset = prepare_dataset(write_recordings(tmp_path, transform=make_ramp), keep="ay")
    ramps = np.array([window for _, window in list_windows(dataset)])[..., 1]
    assert ramps.shape == (36, 41)
    np.testing.assert_allclose(
        ramps - ramps[:, :1] - 1, [np.linspace(-1, 1, 41) ** 3] * 36, atol=0.01
    )


@pytest.mark.parametrize(
    ("bad_table", "message"),
    [
        (make_recording("wave", 5).rename(columns={"ay": "az"}), "lacks 'ay' and adds 'az'"),
        (make_recording("wave", 5, interval=0.04), "sampling interval is"),
        (make_recording("wave", 5, interval=0.018), "sampling interval is"),
        (make_recording("wave", 5).assign(ax=[*range(9), "oops", *range(30)]), "line 11 of"),
        (make_recording("wave", 5).drop(range(10, 20)), "a gap in time"),
        (make_recording("wave", 5)[:0], ""),
    ],
)
def test_error_names_the_odd_file(bad_table, message, tmp_path):
    bad_table.to_csv(write_recordings(tmp_path) / "wave.05.csv", index=False)
    with pytest.raises(InputError, match=r"wave\.05\.csv") as error:
        prepare_dataset(tmp_path)
    assert message in str(error.value)


def test_ambiguous_label_stops_the_run(tmp_path):
    write_recordings(tmp_path, "p{person}/{label}.{index}.csv")
    with pytest.raises(InputError, match="--target 'directory' or --target 'prefix'"):
        prepare_dataset(tmp_path)
    assert list_windows(prepare_dataset(tmp_path, group="directory")) == list_expected_windows()


@pytest.mark.parametrize(("segment", "header"), [(None, True), (None, False), (20, True)])
def test_saved_run_predicts_directory_and_single_file(segment, header, tmp_path):
    directory = write_recordings(tmp_path / "data", header=header)
    run_small_search(directory, segment=segment, out=tmp_path / "run")
    run = evowire.load(tmp_path / "run")
    result = run_cli("predict", run.path, directory, "--out", tmp_path / "out.csv")
    assert result.exit_code == 0, result.stderr
    predictions = pd.read_csv(tmp_path / "out.csv")
    assert (
        predictions["label"] == predictions["recording_file"].str.split(".").str[0]
    ).mean() > 0.8
    rows = predictions[predictions["recording_file"] == "wave.03.csv"]
    assert rows["first_row"].tolist() == ([0, 10, 20] if segment else [0])
    assert run.predict(directory / "wave.03.csv").tolist() == rows["label"].tolist()


def test_forecast_treats_each_file_as_a_series(tmp_path):
    directory = write_recordings(tmp_path)
    run = run_small_search(directory, window=4, target="ax")
    forecasts = run.predict(directory).reshape(-1, 40)
    assert np.isnan(forecasts[:, :4]).all() and np.isfinite(forecasts[:, 4:]).all()
    np.testing.assert_allclose(run.predict(directory / "idle.00.csv"), forecasts[0], rtol=1e-6)


def test_column_names_match_in_any_case(tmp_path):
    def capitalize_some_headers(table, label, index):
        return table.rename(columns=str.upper) if index % 5 == 4 else table

    dataset = prepare_dataset(write_recordings(tmp_path, transform=capitalize_some_headers))
    assert list_windows(dataset) == list_expected_windows()


def test_thousands_point_in_one_semicolon_file_is_not_read_as_decimal(tmp_path):
    write_recordings(tmp_path, transform=lambda table, *_: (100 * table[["ax", "ay"]]).astype(int))
    (tmp_path / "wave.03.csv").write_text("ax;ay\n" + "1.016;3\n12;4\n" * 20)
    with pytest.raises(InputError, match=r"1\.016.*wave\.03\.csv.*--decimal"):
        prepare_dataset(tmp_path)
