"""Datasets without targets, whose networks reconstruct or generate the input rows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from evowire.data.dataset import Dataset
from evowire.data.scaling import NOTE_CONSTANT, NOTE_CONSTANT_IN_TRAINING, compute_target_origin
from evowire.data.schema import Goal
from evowire.data.schema_fields import Column, InputFeature, Target
from evowire.errors import InputError

_SAMPLE_ROW_COUNT = 4096  # enough rows to estimate a standard deviation
# If outliers inflate a column's scale by more than this, its other values cannot be reconstructed.
_MAX_OUTLIER_SCALE_RATIO = 30


def build_unsupervised_dataset(dataset: Dataset, goal: Goal) -> Dataset:
    """Return `dataset` with the given `goal`, and with a target for each input."""
    schema = dataset.schema
    if schema.layout.padding:
        raise InputError("An autoencoder needs sequences of equal length.")
    columns = list(schema.columns)
    inputs = _deduplicate_inputs(schema.inputs)
    for index, column in enumerate(columns):
        values = dataset.x[dataset.train_indices, ..., index]
        has_missing_values = column.kind != "left out" and np.isnan(values).any()
        if goal == "generation" and (column.kind in ("category", "date") or has_missing_values):
            raise InputError(
                "The adversarial family needs numeric columns without missing values, unlike "
                f"{column.name!r}. Exclude it with --ignore."
            )
        if column.note == NOTE_CONSTANT or (
            column.note == NOTE_CONSTANT_IN_TRAINING and not np.isnan(values).all()
        ):
            # Constant columns are restored, so that the output rows have all the columns.
            value = float(np.nanmax(values))
            columns[index] = Column(column.name, "number", (), value, value)
            inputs.append(InputFeature(column.name, index, None, value, value, value, None, value))
    inputs.sort(key=lambda feature: feature.column_index)
    if any(feature.log_offset for feature in inputs):
        raise InputError("Without a target, --log needs values above zero.")
    notes = dataset.notes
    if goal == "reconstruction" and _has_common_range(columns, inputs):
        low = min(feature.clip_min for feature in inputs)
        high = max(feature.clip_max for feature in inputs)
        sample = dataset.x[dataset.train_indices[:_SAMPLE_ROW_COUNT]].reshape(-1, len(columns))
        scale = float(np.nanvar(sample, axis=0, dtype=float).mean() ** 0.5)
        inputs = [replace(feature, clip_min=low, clip_max=high, scale=scale) for feature in inputs]
        notes += ("The columns have a common range, so they share a scale and a unit of error.",)
    targets = tuple(_build_target(feature, columns[feature.column_index]) for feature in inputs)
    schema = replace(schema, columns=tuple(columns), inputs=tuple(inputs), targets=targets)
    return replace(dataset, schema=replace(schema, goal=goal), notes=notes)


def _build_target(feature: InputFeature, column: Column) -> Target:
    """Return the target that inverts the scaling of `feature`. Its scale is 0 for a constant."""
    is_numeric = feature.match_value is None
    origin = column.origin if is_numeric else 0.0
    shift = feature.shift + origin
    return Target(
        column.name if is_numeric else feature.name,
        is_log_scaled=feature.log_offset is not None,
        shift=shift,
        scale=feature.scale if feature.clip_min < feature.clip_max else 0.0,
        origin=compute_target_origin(shift, feature.scale) if origin else 0.0,
    )


def _deduplicate_inputs(inputs: Sequence[InputFeature]) -> list[InputFeature]:
    """Return one of `inputs` for each column and `match_value`.

    It is the full-range input, or the clipped one if the full-range scale is more than
    `_MAX_OUTLIER_SCALE_RATIO` times the clipped scale.
    """
    inputs_by_key: dict[object, InputFeature] = {}
    for feature in inputs:
        key = (feature.column_index, feature.match_value)
        full_range_feature = inputs_by_key.setdefault(key, feature)
        if full_range_feature.scale > _MAX_OUTLIER_SCALE_RATIO * feature.scale:
            inputs_by_key[key] = replace(feature, name=full_range_feature.name)
    return list(inputs_by_key.values())


def _has_common_range(columns: list[Column], inputs: list[InputFeature]) -> bool:
    """Return whether the median range of `columns` is at least 80% of their combined range.

    It is False unless all are numeric, without an origin, indicator or logarithm. Standardising
    such columns, like pixels, separately would give the rarely nonzero ones the most weight.
    """
    if any(feature.match_value is not None or feature.log_offset is not None for feature in inputs):
        return False
    if any(column.kind != "number" or column.origin for column in columns):
        return False
    low = min(column.train_min for column in columns)
    high = max(column.train_max for column in columns)
    median_width = np.median([column.train_max - column.train_min for column in columns])
    return bool(median_width >= 0.8 * (high - low))
