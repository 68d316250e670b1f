"""The checkpoint's files: `.npz` archives of plain arrays and one JSON text, never pickles.

A file is untrusted input, so its shapes and indices are validated before any kernel uses them.
"""

import io
import json
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from evowire.data.dataset import Dataset
from evowire.data.schema import Schema
from evowire.data.window_array import WindowArray
from evowire.errors import InputError
from evowire.storage import migrations
from evowire.storage.run_state import RunState
from evowire.storage.schema_codec import decode_schema, encode_schema
from evowire.storage.state_codec import StateDecoder, StateEncoder
from evowire.stored_fields import StoredFields, read_fields

FORMAT_VERSION = 4
# The exceptions that reading a corrupt or malicious file can raise.
CORRUPTION_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    EOFError,
    OSError,
    zipfile.BadZipFile,
)
# A dataset has each of these arrays only where it applies.
_OPTIONAL_ARRAYS = (
    "folds",
    "units",
    "time_ranks",
    "places",
    "days",
    "series_ids",
    "window_starts",
    "calibration_dataset",
    "anomalies",
)


class NewerFormatError(InputError):
    pass


@dataclass(frozen=True)
class _Archive:
    format_number: int
    metadata: dict[str, Any]
    arrays: dict[str, np.ndarray]


def write_dataset(file: IO[bytes], dataset: Dataset) -> None:
    metadata = {
        "schema": encode_schema(dataset.schema),
        "source": dataset.source_name,
        "notes": dataset.notes,
        "rare_share": dataset.balanced_sample_fraction,
    }
    arrays = {
        "y": _cast_array(dataset.y, np.float64),
        "weights": _cast_array(dataset.sample_weights, np.float32),
        "train": _cast_array(dataset.train_indices, np.int64),
        "test": _cast_array(dataset.test_indices, np.int64),
        "holdout": _cast_array(dataset.holdout_indices, np.int64),
        "folds": _cast_array(dataset.fold_ids, np.int64),
        "units": _cast_array(dataset.cluster_ids, np.int64),
        "time_ranks": _cast_array(dataset.time_ranks, np.int64),
        "places": _cast_array(dataset.time_steps, np.int64),
        "days": _cast_array(dataset.local_days, np.float64),
        "series_ids": _cast_array(dataset.series_ids, np.int64),
        "anomalies": dataset.anomalies,
    }
    if dataset.calibration_dataset:
        nested_file = io.BytesIO()
        write_dataset(nested_file, dataset.calibration_dataset)
        arrays["calibration_dataset"] = np.frombuffer(nested_file.getbuffer(), np.uint8)
    if isinstance(dataset.x, WindowArray):
        arrays |= {
            "x": dataset.x.samples,
            "window_starts": _cast_array(dataset.x.start_indices, np.int64),
        }
    else:
        arrays["x"] = dataset.x
    _write_archive(
        file, metadata, {key: array for key, array in arrays.items() if array is not None}
    )


def read_dataset(path: Path) -> Dataset:
    return _decode_dataset(_read_archive(path))


def _decode_dataset(archive: _Archive) -> Dataset:
    migrations.upgrade_dataset(archive.metadata, archive.format_number)
    with (
        read_fields(archive.metadata, "the dataset") as fields,
        read_fields(dict.fromkeys(_OPTIONAL_ARRAYS) | archive.arrays, "the archive") as arrays,
    ):
        schema = _decode_valid_schema(fields.read_value("schema"))
        x = _read_inputs(arrays, schema)
        row_count = len(x)
        anomaly_count = len(archive.arrays.get("anomalies", ()))
        target_count = len(schema.targets) if schema.has_targets else 0
        dataset = Dataset(
            schema=schema,
            source_name=fields.read_value("source", str),
            notes=fields.read_value("notes", tuple[str, ...]),
            x=x,
            y=_read_array(arrays, "y", np.float64, (row_count, target_count)),
            sample_weights=_read_array(arrays, "weights", np.float32, (row_count,)),
            train_indices=_read_indices(arrays, "train", row_count),
            test_indices=_read_indices(arrays, "test", row_count),
            holdout_indices=_read_indices(arrays, "holdout", row_count),
            fold_ids=_read_indices(arrays, "folds", row_count, shape=(row_count,)),
            cluster_ids=_read_array(arrays, "units", np.int64, (row_count,)),
            balanced_sample_fraction=fields.read_value("rare_share", float),
            time_ranks=_read_array(arrays, "time_ranks", np.int64, (row_count,)),
            time_steps=_read_array(arrays, "places", np.int64, (row_count,)),
            local_days=_read_array(arrays, "days", np.float64, (row_count,)),
            series_ids=_read_array(arrays, "series_ids", np.int64, (row_count,)),
            anomalies=_read_array(arrays, "anomalies", np.float64, (anomaly_count, *x.shape[1:])),
        )
        nested_bytes = _read_array(arrays, "calibration_dataset", np.uint8, None)
    if nested_bytes is not None:
        nested_archive = _parse_archive(io.BytesIO(nested_bytes.tobytes()), "the calibration data")
        dataset = replace(dataset, calibration_dataset=_decode_dataset(nested_archive))
    if not (len(dataset.train_indices) and len(dataset.test_indices)):
        raise ValueError("there are no train or no test rows")
    return dataset


def read_schema_and_source(path: Path) -> tuple[Schema, str]:
    """Return the schema and `source_name` of the dataset at `path`, without reading its rows."""
    archive = _read_archive(path, with_arrays=False)
    migrations.upgrade_dataset(archive.metadata, archive.format_number)
    return _decode_valid_schema(archive.metadata["schema"]), str(archive.metadata["source"])


def write_run_state(file: IO[bytes], run_state: RunState) -> None:
    encoder = StateEncoder()
    metadata = encoder.encode_run(run_state)
    _write_archive(file, metadata, encoder.concatenate_arrays())


def read_run_state(path: Path, schema: Schema, load_dataset: Callable[[], Dataset]) -> RunState:
    archive = _read_archive(path)
    migrations.upgrade_state(archive.metadata, archive.format_number)
    absent_settings = migrations.list_later_settings(archive.format_number)
    return StateDecoder(archive.arrays, schema, load_dataset).decode_run(
        archive.metadata, absent_settings
    )


def _write_archive(file: IO[bytes], metadata: dict[str, Any], arrays: dict[str, Any]) -> None:
    text = json.dumps({"format": FORMAT_VERSION} | metadata)
    np.savez(file, meta=np.frombuffer(text.encode(), np.uint8), **arrays)


def _read_archive(path: Path, with_arrays: bool = True) -> _Archive:
    with path.open("rb") as stream:
        return _parse_archive(stream, str(path), with_arrays)


def _parse_archive(stream: IO[bytes], name: str, with_arrays: bool = True) -> _Archive:
    with np.load(stream, allow_pickle=False) as file:
        metadata = json.loads(file["meta"].tobytes())
        format_number = metadata.pop("format")
        if format_number > FORMAT_VERSION:
            raise NewerFormatError(
                f"{name} has format {format_number}, and this evowire reads up to "
                f"{FORMAT_VERSION}. Upgrade evowire to open it."
            )
        keys = [key for key in file.files if key != "meta"] if with_arrays else []
        return _Archive(format_number, metadata, {key: file[key] for key in keys})


def _cast_array(array: np.ndarray | None, dtype: type) -> np.ndarray | None:
    return None if array is None else array.astype(dtype, copy=False)


def _read_array(arrays: StoredFields, key: str, dtype: type, shape: tuple[int, ...] | None) -> Any:
    """Return the array `key`, or None if it is optional and absent.

    Raise ValueError unless it has this `dtype` and `shape`. A `shape` of None accepts any 1-D
    array.
    """
    array = arrays.read_value(key)
    if array is not None and (array.dtype != dtype or array.shape != (shape or (array.size,))):
        raise ValueError(f"the array {key} has the wrong type or shape")
    return array


def _read_indices(
    arrays: StoredFields, key: str, upper_bound: int, shape: tuple[int, ...] | None = None
) -> Any:
    indices = _read_array(arrays, key, np.int64, shape)
    if indices is not None and not ((indices >= 0) & (indices < upper_bound)).all():
        raise ValueError(f"the array {key} has an index out of range")
    return indices


def _read_inputs(arrays: StoredFields, schema: Schema) -> np.ndarray | WindowArray:
    """Return the stored array `x`, as a `WindowArray` if `arrays` has `window_starts`.

    Raise ValueError if its dtype is invalid or its shape does not match `schema`.
    """
    x = arrays.read_value("x")
    window_size = sum(schema.axes)
    window_starts = _read_indices(arrays, "window_starts", len(x) - window_size + 1)
    width = len(schema.columns) + schema.layout.adjacency_width
    axes = schema.axes if window_starts is None else schema.axes[1:]
    if x.dtype.kind not in "fu" or x.shape[1:] != (*axes, width):
        raise ValueError("the array x has the wrong type or shape")
    if window_starts is None:
        return np.asarray(x)
    (window_size,) = schema.axes
    return WindowArray(x, window_starts, window_size)


def _decode_valid_schema(stored_schema: dict[str, Any]) -> Schema:
    schema = decode_schema(stored_schema)
    column_count = len(schema.columns)
    has_valid_columns = all(0 <= feature.column_index < column_count for feature in schema.inputs)
    if not (schema.targets and schema.loss and has_valid_columns):
        raise ValueError("the schema lacks a target, or an input names no column")
    if schema.anomaly and len(schema.anomaly.bounds) != column_count:
        raise ValueError("the range check does not match the columns")
    base_features = [target.base_feature for target in schema.targets if target.base_feature]
    has_valid_fill_values = len(schema.channel_fill_values) in (0, column_count)
    for feature in (*schema.inputs, *base_features):
        window_feature = feature.window_feature
        fits_window = window_feature and window_feature.fits_window(sum(schema.axes), column_count)
        if bool(fits_window) != schema.has_window_features or not has_valid_fill_values:
            raise ValueError("a window feature lies outside the window")
    return schema
