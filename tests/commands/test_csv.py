import numpy as np
import pandas as pd
import pytest

from evowire.runs import csv_file

MIXED_TABLE = pd.DataFrame(
    {
        'a "b", c': [0.1, np.nan, -2 / 3, 1234.5],
        "label": ["red", 'a, "b"\nc', None, "é"],
        "kind": pd.Categorical(["x", None, "y", "x"]),
        "whole": [1.0, 2.0, np.nan, -1.0],
        "count": [1, -2, 3, 4],
        "flag": [True, False, True, True],
        "mixed": np.array([1, None, 0, 1], object),
        "day": pd.to_datetime(["2020-01-02", None, "2021-03-04", "2020-01-02"]),
        "moment": pd.date_range("2020-01-02", periods=4, freq="7h", tz="UTC"),
        "single": np.float32([0.1, 0.25, 3.7, np.nan]),
    }
)


@pytest.mark.parametrize(
    "table", [MIXED_TABLE, MIXED_TABLE.iloc[:, :1], MIXED_TABLE[["label"]], MIXED_TABLE[:0]]
)
def test_csv_matches_pandas_output(table, tmp_path, monkeypatch):
    monkeypatch.setattr(csv_file, "_BLOCK_ROWS", 3)
    csv_file.write_csv(table, path := tmp_path / "t.csv")
    assert path.read_bytes().decode() == table.to_csv(index=False, lineterminator="\n")


def test_floats_round_trip_exactly(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"y": rng.normal(size=999) * 10.0 ** rng.integers(-30, 30, 999)})
    csv_file.write_csv(table, path := tmp_path / "t.csv")
    assert pd.read_csv(path).equals(table)
