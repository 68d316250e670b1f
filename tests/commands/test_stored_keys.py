"""Checkpoints reject missing or unknown keys, and column names do not affect results."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import evowire
from evowire.storage import checkpoint
from evowire.storage.schema_codec import decode_schema, encode_schema
from tests.helpers import prepare_dataset, run_small_search

SAVED_FORECAST = Path(__file__).parent / "format-3" / "forecast"
# Their keys are the user's names, such as objectives, or are checked by other means.
OPEN_OBJECTS = {"scores", "reference", "references", "measures"}


def make_series(name="heat"):
    rng = np.random.default_rng(0)
    heat = rng.normal(size=300)
    heat[100] = 1e4
    table = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=300), name: heat})
    return table.assign(load=np.roll(heat, 1).clip(-3, 3) + rng.normal(0, 0.1, 300))


def list_objects(value):
    """Yield the dicts nested in the JSON `value`, including `value` itself.

    Only the first item of each list is visited, and keys in `OPEN_OBJECTS` are skipped.
    """
    if isinstance(value, list) and value:
        yield from list_objects(value[0])
    elif isinstance(value, dict):
        yield value
        for key in value.keys() - OPEN_OBJECTS:
            yield from list_objects(value[key])


def rewrite_meta(path, arrays, meta):
    np.savez(path, **arrays | {"meta": np.frombuffer(json.dumps(meta).encode(), np.uint8)})


@pytest.mark.parametrize("file_name", ["data.npz", "state.npz"])
@pytest.mark.parametrize("source", ["format 3", "forecast", "layers"])
def test_every_missing_or_unknown_key_is_rejected(source, file_name, tmp_path):
    directory = tmp_path / "run"
    if source == "format 3":
        shutil.copytree(SAVED_FORECAST, directory)
    else:
        options = {"window": 3} if source == "forecast" else {"genome": "layers"}
        run_small_search(make_series(), generations=1, population=4, out=directory, **options)
    path = directory / "checkpoint" / file_name
    dataset = checkpoint.read_dataset(directory / "checkpoint" / "data.npz")
    with np.load(path) as file:
        arrays = dict(file)
    meta = json.loads(arrays["meta"].tobytes())

    def read_meta():
        rewrite_meta(path, arrays, meta)
        if file_name == "data.npz":
            return checkpoint.read_dataset(path)
        return checkpoint.read_run_state(path, dataset.schema, lambda: dataset)

    for stored in list(list_objects(meta)):
        for key in list(stored):
            value = stored.pop(key)
            with pytest.raises(checkpoint.CORRUPTION_ERRORS):
                read_meta()
            stored[key] = value
        stored["unknown"] = 0
        with pytest.raises(checkpoint.CORRUPTION_ERRORS):
            read_meta()
        del stored["unknown"]
    assert read_meta()


@pytest.mark.parametrize("options", [{}, {"window": 3, "ahead": "heat"}, {"segment": 4}])
def test_schema_survives_its_stored_form(options):
    schema = prepare_dataset(make_series(), **options).schema
    assert decode_schema(json.loads(json.dumps(encode_schema(schema)))) == schema


@pytest.mark.parametrize("name", ["clipped heat", "heat (past)", "heat (ahead)", "Saturday"])
def test_column_name_changes_no_result(name):
    expected, actual = (
        run_small_search(make_series(column_name), window=3, generations=2)
        for column_name in ("heat", name)
    )
    assert actual.results.baseline_metrics == expected.results.baseline_metrics
    np.testing.assert_array_equal(
        actual.predict(make_series(name)), expected.predict(make_series())
    )


def test_column_named_like_a_forecast_input_is_refused():
    with pytest.raises(evowire.InputError, match=r"'load \(past\)'.*Rename it"):
        prepare_dataset(make_series("load (past)"), window=3)
