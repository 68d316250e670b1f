"""Detection of out-of-distribution inputs and of drift from the training data."""

from collections.abc import Iterator, Sequence

import numpy as np

from evowire.data.schema import Schema
from evowire.data.schema_fields import UNSEEN_CATEGORY_CODE, Column, InputFeature

_UNSEEN_CATEGORY_EXCESS = 0.2  # the range excess that is assigned to an unseen category
_MAX_SAMPLE_SIZE = 20_000  # values per column that the drift check reads
# Even with ten training rows, a smaller fraction of new values is out of range by chance.
_MAX_OUT_OF_RANGE_FRACTION = 0.2
# Values within this many training standard deviations of 0 are probably in a larger unit.
_MIN_RELATIVE_MAGNITUDE = 0.05
_MAX_TIME_EXCESS = 3  # later times are expected, up to this multiple of the training range


def compute_range_excess(
    raw_rows: np.ndarray, schema: Schema, column_indices: Sequence[int]
) -> np.ndarray:
    """Return each row's largest distance from the training range, shape (rows,).

    The maximum is over `column_indices`. Distances are multiples of the width of the column's
    training range. An unseen category has the distance `_UNSEEN_CATEGORY_EXCESS`.
    """
    distances = []
    for block in np.array_split(raw_rows, len(raw_rows) // schema.block_row_count + 1):
        max_excess = np.zeros(block.shape[:-1])
        for index in column_indices:
            excess = _compute_column_excess(schema.columns[index], block[..., index])
            max_excess = np.fmax(max_excess, excess)
        position_axes = tuple(range(1, max_excess.ndim))
        distances.append((max_excess * schema.compute_valid_mask(block)).max(position_axes))
    return np.concatenate(distances)


def generate_drift_warnings(
    raw_rows: np.ndarray, schema: Schema, column_indices: Sequence[int]
) -> Iterator[str]:
    """Yield a warning for each of `column_indices` whose values differ from the training data.

    That is a column that is all NaN, has mostly unseen categories, is often outside its training
    range, or is near 0 relative to its training standard deviation.
    """
    if not len(raw_rows):
        return
    sample = raw_rows[:: raw_rows[..., 0].size // _MAX_SAMPLE_SIZE + 1]
    valid_rows = sample[schema.compute_valid_mask(sample)]
    features_by_column: dict[int, list[InputFeature]] = {index: [] for index in column_indices}
    for feature in schema.inputs:
        if feature.column_index in features_by_column:
            features_by_column[feature.column_index].append(feature)
    for index, features in features_by_column.items():
        column = schema.columns[index]
        values = valid_rows[:, index].astype(float)
        observed_values = values[~np.isnan(values)]
        if len(observed_values):
            if description := _describe_drift(column, features, observed_values):
                yield f"Column {column.name!r} {description}."
        elif len(raw_rows) < 10 and any(feature.match_value == "missing" for feature in features):
            continue  # The training rows had missing values in this column too.
        elif np.isnan(raw_rows[..., index]).all():
            yield f"Column {column.name!r} is empty, so it is treated as missing."


def _compute_column_excess(column: Column, values: np.ndarray) -> np.ndarray:
    """Return the distance of `values` from the training range, divided by that range's width.

    In a categorical `column`, it is `_UNSEEN_CATEGORY_EXCESS` for an unseen category, else 0.
    """
    if column.kind == "category":
        return np.where(values == UNSEEN_CATEGORY_CODE, _UNSEEN_CATEGORY_EXCESS, 0.0)
    distance = np.fmax(np.fmax(column.train_min - values, values - column.train_max), 0.0)
    return np.asarray(distance / ((column.train_max - column.train_min) or 1.0))


def _describe_drift(column: Column, features: list[InputFeature], values: np.ndarray) -> str:
    """Return how the non-missing `values` differ from the training data, or "" if they do not."""
    if column.kind == "category":
        unseen_fraction = (values == UNSEEN_CATEGORY_CODE).mean()
        if unseen_fraction > 0.5:
            return f"has categories unseen in training in {unseen_fraction:.0%} of its rows"
        return ""
    max_excess = _MAX_TIME_EXCESS if column.kind == "date" or column.origin else 0
    is_out_of_range = _compute_column_excess(column, values) > max_excess
    linear_scales = [
        feature.scale
        for feature in features
        if feature.match_value is None and feature.log_offset is None
    ]
    min_magnitude = _MIN_RELATIVE_MAGNITUDE * min(linear_scales, default=0.0)
    is_near_zero = len(values) >= 10 and np.ptp(values) > 0 and np.abs(values).max() < min_magnitude
    if is_out_of_range.mean() <= _MAX_OUT_OF_RANGE_FRACTION and not is_near_zero:
        return ""
    new_column = Column(column.name, column.kind, (), values.min(), values.max(), "", column.origin)
    return (
        f"ranges from {new_column.value_summary}, but in training from {column.value_summary}. "
        "Check its units"
    )
