"""Selection of the inputs that are not clipped if a network is linear in them."""

from dataclasses import replace

import numpy as np

from evowire.data.dataset import MAX_SEARCH_TEST_ROWS, Dataset
from evowire.data.schema_fields import InputFeature

# A test value is an outlier if it lies this many times as far from the mean as the clip bound...
_MIN_OUTLIER_RATIO = 2.0
# ...and no target of its row deviates by this fraction of that, both in standard deviations.
_MIN_TARGET_RESPONSE = 0.1
_BLOCK_ROWS = 4096  # bounds the memory for a wide table


def enable_extrapolation(dataset: Dataset) -> Dataset:
    """Return `dataset` with `extrapolates` set on the numeric inputs that have no test outlier.

    One outlier would dominate the test error of every network that is linear in its column. The
    clip range of an extrapolating input is widened to cover the test rows, so the engines score and
    refit on the values that `predict` uses. Inputs that clip training values are unchanged, as is a
    dataset without targets or flat inputs. Holdout rows are not read.
    """
    schema = dataset.schema
    if not schema.has_targets or not schema.has_flat_inputs or schema.anomaly:
        return dataset
    features = {
        index: feature
        for index, feature in enumerate(schema.inputs)
        if feature.match_value is None
        and not feature.is_clipped(schema.columns[feature.column_index])
    }
    if not features:
        return dataset
    outlier_columns: set[int] = set()
    test_indices = dataset.test_indices
    if schema.has_window_features:
        test_indices = test_indices[:MAX_SEARCH_TEST_ROWS]
    block_size = min(_BLOCK_ROWS, schema.block_row_count)
    for start in range(0, len(test_indices), block_size):
        block = test_indices[start : start + block_size]
        raw_rows = dataset.x[block]
        deviations = np.zeros(len(block))
        if not (schema.classes or schema.has_log_link):
            deviations = np.abs(schema.encode_targets(dataset.y[block], raw_rows)).max(axis=1)
        feature_values = schema.extract_feature_values(list(features.values()), raw_rows)
        for index, values in zip(list(features), feature_values.T, strict=True):
            feature = _widen_clip_range(features[index], values)
            if feature is not features[index]:
                max_scaled = _MIN_OUTLIER_RATIO * np.abs(schema.inputs[index].encoded_bounds).max()
                with np.errstate(over="ignore"):
                    scaled_values = np.abs(feature.encode_values(values.astype(float)))
                if (
                    (scaled_values > max_scaled)
                    & (deviations < _MIN_TARGET_RESPONSE * scaled_values)
                ).any():
                    outlier_columns.add(feature.column_index)
                features[index] = feature
    inputs = list(schema.inputs)
    for index, feature in features.items():
        if feature.column_index not in outlier_columns:
            inputs[index] = replace(feature, extrapolates=True)
    return replace(dataset, schema=replace(schema, inputs=tuple(inputs)))


def _widen_clip_range(feature: InputFeature, values: np.ndarray) -> InputFeature:
    """Return `feature` itself if it clips none of `values`, else a copy with a wider range."""
    high = float(np.fmax.reduce(values, dtype=float, initial=feature.clip_max))
    low = float(np.fmin.reduce(values, dtype=float, initial=feature.clip_min))
    if feature.log_offset is not None:  # a logarithm keeps its lower clip
        low = feature.clip_min
    if (low, high) == (feature.clip_min, feature.clip_max):
        return feature
    return replace(feature, clip_min=low, clip_max=high)
