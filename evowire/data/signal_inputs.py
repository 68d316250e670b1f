"""Turning each window into a flat vector of window features, from which the search selects."""

from dataclasses import replace

import numpy as np

from evowire.data.dataset import MAX_SEARCH_TRAIN_ROWS, Dataset
from evowire.data.feature_bank import build_feature_bank, format_step
from evowire.data.layouts import ForecastLayout, TensorLayout
from evowire.data.parsed_column import ParsedColumn
from evowire.data.scaling import fit_column_encoding, fit_target_scaling
from evowire.data.schema import Schema
from evowire.data.schema_fields import MISSING_CATEGORY_CODE, Column, InputFeature
from evowire.data.window_features import WindowFeature, compute_window_features
from evowire.errors import InputError

_SCALING_SAMPLE_SIZE = 2_000_000  # values per channel on which the features' scales are fitted
_BLOCK_VALUE_COUNT = 4_000_000  # raw values whose window features are computed at once
# A channel has a trend if this fraction of test rows is outside its training range. Far fewer are
# outside by chance.
_MIN_TREND_FRACTION = 0.2
_BASE_CLIP_MARGIN = 30.0  # a forecast's base is clipped this many widths beyond its training range


def resample_sequences(raw_rows: np.ndarray, padded_schema: Schema) -> np.ndarray:
    """Interpolate each padded sequence to the full step count, and add its length as a channel.

    `raw_rows` has shape (rows, steps, channels), and the result (rows, steps, channels + 1).
    """
    (step_count,) = padded_schema.axes
    valid_masks = padded_schema.compute_valid_mask(raw_rows)
    resampled_rows = np.full((len(raw_rows), step_count, raw_rows.shape[2] + 1), np.nan)
    for sequence, valid_mask, output in zip(raw_rows, valid_masks, resampled_rows, strict=True):
        first_step, last_step = np.flatnonzero(valid_mask)[[0, -1]]
        output[:, -1] = last_step - first_step + 1
        positions = np.linspace(first_step, last_step, step_count)
        for channel, values in enumerate(sequence.T):
            observed_steps = np.flatnonzero(valid_mask & ~np.isnan(values))
            if len(observed_steps):
                output[:, channel] = np.interp(positions, observed_steps, values[observed_steps])
    return resampled_rows


def add_window_features(dataset: Dataset) -> Dataset:
    """Return `dataset` with the scaled features of the feature bank as its inputs.

    Padded sequences are resampled, and a regression forecast's targets are differenced. Raise
    InputError if no feature varies.
    """
    feature_bank = build_feature_bank(dataset.schema)
    is_forecast = isinstance(dataset.schema.layout, ForecastLayout)
    if is_forecast:
        feature_bank = _drop_trending_features(feature_bank, dataset)
    if dataset.schema.layout.padding:
        dataset = _resample_dataset(dataset)
        feature_bank[WindowFeature("mean", len(dataset.schema.columns) - 1, 0)] = "length"
    schema = dataset.schema
    (window_size,) = schema.axes
    sample_count = min(max(_SCALING_SAMPLE_SIZE // window_size, 100), MAX_SEARCH_TRAIN_ROWS)
    windows = dataset.x[dataset.train_indices[:sample_count]]
    fill_values = tuple(
        _compute_fill_value(column, values)
        for column, values in zip(schema.columns, windows.T, strict=True)
    )
    inputs = [
        replace(
            feature,
            window_feature=WindowFeature("mean", feature.column_index, window_size - 1),
            window_feature_name=feature.name,
        )
        for feature in schema.inputs
        if isinstance(feature.match_value, int)
    ]
    if feature_bank:
        inputs += _fit_window_inputs(feature_bank, windows, fill_values, is_forecast)
    if not inputs:
        raise InputError("All windows are identical, so there is nothing to learn from.")
    schema = replace(schema, inputs=tuple(inputs), channel_fill_values=fill_values)
    note = f"The search selects from {len(inputs):,} window features."
    dataset = replace(dataset, schema=schema, notes=(*dataset.notes, note))
    return _difference_targets(dataset) if is_forecast and not schema.classes else dataset


def _drop_trending_features(
    feature_bank: dict[WindowFeature, str], dataset: Dataset
) -> dict[WindowFeature, str]:
    """Return `feature_bank` without the shift-equivariant features of trending channels.

    A channel is trending if more than `_MIN_TREND_FRACTION` of its test values are outside its
    training range, where a neuron would extrapolate badly. The feature for its last value is
    retained. Nothing is dropped if a target is log-scaled.
    """
    if any(target.is_log_scaled for target in dataset.schema.targets):
        return feature_bank
    train_values = dataset.x[dataset.train_indices, -1]
    test_values = dataset.x[dataset.test_indices, -1]
    train_min, train_max = np.fmin.reduce(train_values), np.fmax.reduce(train_values)
    is_out_of_range = (test_values < train_min) | (test_values > train_max)
    trending_channels = np.flatnonzero(is_out_of_range.mean(axis=0) > _MIN_TREND_FRACTION)
    last_step = dataset.schema.axes[0] - 1
    retained_features = {}
    for feature, name in feature_bank.items():
        has_trend = feature.is_shift_equivariant and feature.channel in trending_channels
        if not has_trend or feature.start_step >= last_step:
            retained_features[feature] = name
    return retained_features


def _resample_dataset(dataset: Dataset) -> Dataset:
    """Return `dataset` with its padded sequences resampled, and with a length channel."""
    schema = dataset.schema
    x = resample_sequences(dataset.x[:], schema)
    lengths = x[dataset.train_indices, 0, -1]
    columns = (*schema.columns, Column("length", "number", (), lengths.min(), lengths.max()))
    assert isinstance(schema.layout, TensorLayout)
    layout = replace(schema.layout, padded_with=None, resampled_from=schema.layout.padded_with)
    schema = replace(schema, columns=columns, layout=layout)
    note = f"Each sequence is resampled to {schema.axes[0]} steps. Its length is the last channel."
    return replace(dataset, schema=schema, x=x, notes=(*dataset.notes, note))


def _compute_fill_value(column: Column, values: np.ndarray) -> float:
    """Return the value that replaces NaN in `column`: the median of `values`, or 0 if all NaN.

    For a categorical `column`, it is `MISSING_CATEGORY_CODE`.
    """
    if column.categories:
        return MISSING_CATEGORY_CODE
    observed_values = values[~np.isnan(values)]
    return float(np.median(observed_values)) if len(observed_values) else 0.0


def _fit_window_inputs(
    feature_bank: dict[WindowFeature, str],
    windows: np.ndarray,
    fill_values: tuple[float, ...],
    is_forecast: bool,
) -> list[InputFeature]:
    """Return inputs for `feature_bank`, scaled on `windows` of shape (rows, steps, channels)."""
    window_features = list(reversed(feature_bank))
    window_size = windows.shape[1]
    value_blocks = [
        compute_window_features(window_features, block.astype(float), window_size, fill_values)
        for block in np.array_split(windows, windows.size // _BLOCK_VALUE_COUNT + 1)
    ]
    feature_values = np.concatenate(value_blocks)
    row_indices = np.arange(len(windows))
    inputs = []
    for index, window_feature in enumerate(window_features):
        name = feature_bank[window_feature]
        is_lag_feature = is_forecast and window_feature.step_count == 1
        column, features, _ = fit_column_encoding(
            ParsedColumn(name, "number", feature_values[:, index]),
            window_feature.channel,
            row_indices,
            use_log=False,
            offer_log=window_feature.pooling == "mad" or is_lag_feature,
        )
        if not column.origin:
            inputs += [
                replace(feature, window_feature=window_feature, window_feature_name=name)
                for feature in features
            ]
    return inputs


def _difference_targets(dataset: Dataset) -> Dataset:
    """Return `dataset` with each forecast target encoded as its change from the last value.

    The last value becomes the `base_feature`, so predictions can leave the training range. A target
    that is log-scaled or has no past column is unchanged.
    """
    schema = dataset.schema
    targets = list(schema.targets)
    horizon = schema.layout.steps_per_target
    past_column_indices = schema.find_past_columns()
    for start in range(0, len(targets), horizon):
        first_target = targets[start]
        column_index = past_column_indices.get(first_target.name)
        if column_index is None or first_target.is_log_scaled:
            continue
        column = schema.columns[column_index]
        target_slice = slice(start, start + horizon)
        margin = _BASE_CLIP_MARGIN * (column.train_max - column.train_min)
        base_name = format_step(column.table_name, -1)
        base_feature = InputFeature(
            base_name,
            column_index,
            clip_min=column.train_min - margin,
            clip_max=column.train_max + margin,
            window_feature=WindowFeature("mean", column_index, schema.axes[0] - 1),
            window_feature_name=base_name,
        )
        last_values = np.nan_to_num(
            dataset.x[:, -1, [column_index]], nan=schema.channel_fill_values[column_index]
        )
        changes = dataset.y[:, target_slice] - last_values
        if not np.ptp(changes[dataset.train_indices]) > 1e-9 * first_target.scale:
            # A linear series has constant changes, which could not be standardised.
            changes = changes + first_target.scale * 1e-3 * np.resize([-1, 0, 1], changes.shape)
        scaling = fit_target_scaling(
            "", changes[dataset.train_indices].ravel(), changes[dataset.test_indices].ravel(), False
        )
        targets[target_slice] = [
            replace(
                target,
                shift=scaling.shift,
                scale=scaling.scale,
                output_limits=scaling.output_limits,
                base_feature=base_feature,
                origin=column.origin,
            )
            for target in targets[target_slice]
        ]
    return replace(dataset, schema=replace(schema, targets=tuple(targets)))
