"""Preparing a table or recording for anomaly detection, which trains on its normal rows alone."""

from dataclasses import replace
from typing import Any

import numpy as np

from evowire.data.anomaly_spec import (
    MAX_SCORE,
    MIN_SCORE,
    SCORE_NAME,
    UNCHECKED_BOUNDS,
    AnomalySpec,
)
from evowire.data.dataset import MAX_SEARCH_TRAIN_ROWS, Dataset
from evowire.data.layouts import SegmentLayout
from evowire.data.scaling import NOTE_CONSTANT
from evowire.data.schema_fields import Column, InputFeature, Target
from evowire.data.signal_inputs import add_window_features
from evowire.data.tables.anomaly_labels import read_anomaly_labels
from evowire.data.tables.cells import Dialect
from evowire.data.tables.examples import find_example_rows, read_raw_examples
from evowire.data.tables.frames import Table
from evowire.data.tables.preparation import Splitter, exclude_time_columns, prepare_table
from evowire.data.tables.segments import prepare_segments
from evowire.data.tables.targets import validate_weights
from evowire.settings import Settings

_MAX_ANOMALY_VALUES = 20_000_000  # Labeled anomalies are sampled to this many raw values.
_DRIFT_LAG_FRACTION = 1 / 30  # of the training period
_MIN_STATIONARITY = 0.01
_MARGIN_RANGE = (1.0, 100.0)  # of the range check, in widths of a column's range
_RANGE_CHECK_SHARE = 0.25  # of the false-positive rate


def _measure_stationarity(dataset: Dataset) -> np.ndarray:
    """Return each input's variance over a short lag, as a fraction of its whole variance.

    It is near 1 for noise and near 0 for a drift. Rows that are not split in time give 1.
    """
    schema = dataset.schema
    if dataset.time_ranks is None:
        return np.ones(len(schema.inputs))
    row_indices = np.sort(dataset.train_indices[:MAX_SEARCH_TRAIN_ROWS])
    row_indices = row_indices[dataset.time_ranks[row_indices].argsort(kind="stable")]
    x = dataset.encode_rows(row_indices).x
    lag = max(_DRIFT_LAG_FRACTION * len(x), 1)
    if isinstance(schema.layout, SegmentLayout):
        lag = max(lag, schema.layout.size / schema.layout.stride)
    lag = min(round(lag), len(x) // 2)
    fractions = ((x[lag:] - x[:-lag]) ** 2).mean(axis=0) / (2 * x.var(axis=0) + 1e-12)
    is_numeric = [feature.match_value is None for feature in schema.inputs]
    return np.where(is_numeric, fractions.clip(_MIN_STATIONARITY, 1), 1.0)


def _select_inputs(dataset: Dataset) -> Dataset:
    """Return `dataset` without second copies of its inputs, so that a distance counts each once."""
    inputs_by_key: dict[object, InputFeature] = {}
    for feature in dataset.schema.inputs:
        key = (feature.column_index, feature.match_value, feature.window_feature)
        inputs_by_key.setdefault(key, feature)
    return replace(dataset, schema=replace(dataset.schema, inputs=tuple(inputs_by_key.values())))


def _restore_constant_columns(dataset: Dataset) -> list[Column]:
    """Return the columns, in which a constant one is numeric, so that the range check reads it."""
    columns = list(dataset.schema.columns)
    for index, column in enumerate(columns):
        if column.note == NOTE_CONSTANT:
            value = float(np.fmax.reduce(dataset.x[dataset.train_indices, ..., index], axis=None))
            columns[index] = Column(column.name, "number", (), value, value, NOTE_CONSTANT)
    return columns


def _fit_bounds(
    dataset: Dataset, column_stationarity: np.ndarray, false_positive_rate: float
) -> tuple[tuple[float, float], ...]:
    """Return each column's range in the train and test rows, plus a margin of at least its width.

    The margin grows until, by leave-one-out, few normal rows lie outside. It is wider for a column
    that drifts.
    """
    row_indices = dataset.get_seen_indices()
    columns = dataset.schema.columns
    ranges = {}
    for index, column in enumerate(columns):
        if column.kind in ("number", "time"):
            values = dataset.x[row_indices, ..., index].reshape(len(row_indices), -1)
            lows, highs = np.sort(np.fmin.reduce(values, 1)), -np.sort(-np.fmax.reduce(values, 1))
            ranges[index] = np.r_[lows[:2], highs[1], highs[0]].astype(float)
    excesses = [
        max((second_low - low) / (high - second_low), (high - second_high) / (second_high - low))
        for low, second_low, second_high, high in ranges.values()
        if second_low < high and low < second_high
    ]
    allowed_count = int(_RANGE_CHECK_SHARE * false_positive_rate * len(row_indices))
    covered_excesses = sorted(excesses, reverse=True)[allowed_count:]
    margin = np.clip(max(covered_excesses, default=0), *_MARGIN_RANGE)
    bounds = [UNCHECKED_BOUNDS] * len(columns)
    for index, (low, _, _, high) in ranges.items():
        width = high - low or max(abs(low), 1.0) / 2
        extension = margin * width / column_stationarity[index]
        bounds[index] = (float(np.float32(low - extension)), float(np.float32(high + extension)))
    return tuple(bounds)


def _fit_anomaly_schema(dataset: Dataset, false_positive_rate: float) -> Dataset:
    """Return `dataset` with its range check, and with less weight on the inputs that drift."""
    stationarity = _measure_stationarity(dataset)
    columns = _restore_constant_columns(dataset)
    column_stationarity = np.ones(len(columns))
    inputs = []
    for feature, fraction in zip(dataset.schema.inputs, stationarity.tolist(), strict=True):
        inputs.append(replace(feature, scale=feature.scale / fraction**0.5))
        index = feature.column_index
        column_stationarity[index] = min(column_stationarity[index], fraction)
    schema = replace(dataset.schema, columns=tuple(columns), inputs=tuple(inputs))
    bounds = _fit_bounds(replace(dataset, schema=schema), column_stationarity, false_positive_rate)
    return replace(dataset, schema=replace(schema, anomaly=AnomalySpec(bounds)))


def _read_anomalies(
    table: Table, dialect: Dialect, dataset: Dataset, is_anomaly: np.ndarray
) -> np.ndarray:
    """Return the raw examples of `table` whose last row is marked in `is_anomaly`."""
    schema = dataset.schema
    column_indices = schema.get_used_columns(np.arange(len(schema.inputs)))
    raw_rows, locations = read_raw_examples(table, dialect, schema, column_indices)
    anomalies = raw_rows[is_anomaly[find_example_rows(table, locations, schema)]]
    return np.asarray(anomalies[:: anomalies.size // _MAX_ANOMALY_VALUES + 1], float)


def prepare_anomaly_detection(
    table: Table,
    settings: Settings,
    source_name: str,
    sample_weight: Any,
    splitter: Splitter | None,
    is_windowed: bool,
) -> Dataset:
    """Return a dataset of the normal rows of `table`. Labeled anomalies are set aside."""
    dialect = Dialect(
        settings.missing, settings.decimal, settings.dates, table.is_semicolon_separated
    )
    dialect.infer_decimal_separator(table.frame[name] for name in table.frame)
    weights = validate_weights(sample_weight, len(table.frame))
    labels = np.zeros(len(weights))
    if settings.target:
        label_name, labels = read_anomaly_labels(table, settings, dialect)
        weights = weights * (labels == 0)
        settings = settings.model_copy(update={"ignore": (*settings.ignore, label_name)})
    if is_windowed:
        dataset = prepare_segments(table, settings, source_name, weights, has_targets=False)
    else:
        prepared_table = prepare_table(
            table, settings, source_name, False, weights, splitter, False
        )
        dataset = exclude_time_columns(prepared_table, settings)
    schema = replace(
        dataset.schema,
        targets=(Target(SCORE_NAME, output_limits=(MIN_SCORE, MAX_SCORE)),),
        anomaly=AnomalySpec(()),
    )
    dataset = replace(dataset, schema=schema, y=np.zeros((len(dataset.y), 1)))
    dataset = _select_inputs(add_window_features(dataset) if is_windowed else dataset)
    assert settings.false_positive_rate
    dataset = _fit_anomaly_schema(dataset, settings.false_positive_rate)
    if not (labels == 1).any():
        return dataset
    anomalies = _read_anomalies(table, dialect, dataset, labels == 1)
    note = f"{len(anomalies):,} labeled anomalies are set aside, and serve only to evaluate."
    return replace(
        dataset, anomalies=anomalies if len(anomalies) else None, notes=(*dataset.notes, note)
    )
