"""Fitting input features and target scaling. Fill values and scales use only training rows."""

import math
from dataclasses import replace

import numpy as np

from evowire.data.parsed_column import ParsedColumn
from evowire.data.schema_fields import UNSEEN_CATEGORY_CODE, Column, InputFeature, Target
from evowire.errors import InputError

MAX_CATEGORIES = 10_000  # rarer categories are treated as unseen
MAX_ONE_HOT_INPUTS = 100  # for a column's rarer categories, all its one-hot inputs are 0
NOTE_CONSTANT = "constant"  # the note on a numeric column with a single value
NOTE_CONSTANT_IN_TRAINING = "varies only outside the training rows"
_INPUT_CLIP_MARGIN = 3.0  # inputs are clipped this many widths beyond the trimmed training range
# Predictions are clipped this many widths beyond the targets' range, so a trend can continue.
_OUTPUT_CLIP_MARGIN = 1.5
# With at least this count and this fraction of zeros, 0 is treated as a target's lower bound.
_MIN_ZERO_ROWS, _MIN_ZERO_FRACTION = 5, 0.02
_MIN_LOG_SKEWNESS = 1.5  # between the skewness of a half-normal and an exponential distribution
_MIN_LOG_RANGE_RATIO = 1.5  # maximum / minimum; below this ratio a logarithm is nearly linear
_MAX_ORDINAL_LEVELS = 4  # so few distinct values are ordinal, and their spacing is uninformative
# An input or a target gets an origin if float32's rounding error exceeds this fraction of its
# standard deviation. Exports guarantee 1e-4, and a network may amplify its inputs' rounding error.
_MAX_INPUT_ROUNDING_ERROR, _MAX_TARGET_ROUNDING_ERROR = 4e-5, 1e-4


def compute_trimmed_range(values: np.ndarray) -> tuple[float, float]:
    """Return (min, max) of `values` after trimming 0.5%, and at least one value, at each end.

    Return the untrimmed range if there are fewer than 10 values, or if the trimmed width is 0.
    """
    trim_count = max(1, len(values) // 200) if len(values) >= 10 else 0
    ranks = [trim_count, -trim_count - 1]
    low, high = np.partition(values, ranks)[ranks]
    return (low, high) if low < high else (values.min(), values.max())


def fit_column_encoding(
    parsed_column: ParsedColumn,
    column_index: int,
    train_indices: np.ndarray,
    use_log: bool,
    offer_log: bool,
    is_split_time: bool = False,
) -> tuple[Column, list[InputFeature], np.ndarray]:
    """Return a `Column` and its input features, fitted on `train_indices`, and its raw values.

    The raw values are recoded to the training categories, or have the origin subtracted. With
    `use_log`, the inputs are logarithmic. With `offer_log`, a skewed or positive column gets an
    additional logarithmic input, which the search may select. With `is_split_time`, the column
    orders a chronological split, so its later values are not clipped as outliers.
    """
    name, kind, values = parsed_column.name, parsed_column.kind, parsed_column.values
    if kind == "left out":
        return Column(name, "left out", note=parsed_column.note), [], values
    train_values = values[train_indices]
    observed_values = train_values[~np.isnan(train_values)]
    missing_count = len(train_values) - len(observed_values)
    indicators = build_missing_indicator(name, column_index, train_values)
    is_empty = not len(observed_values)
    if is_empty or (observed_values.min() == observed_values.max() and not indicators):
        note = _describe_constant_column(parsed_column, is_empty)
        return Column(name, "left out", note=note), [], values
    if kind == "category":
        train_codes = observed_values.astype(int)
        column, features, values = _fit_one_hot_encoding(parsed_column, column_index, train_codes)
        return column, features + indicators, values
    features = []
    origin = 0.0
    if observed_values.min() < observed_values.max():
        if not use_log:
            origin = _compute_origin(observed_values, _MAX_INPUT_ROUNDING_ERROR)
            if origin:
                observed_values = observed_values - origin
                values = values - origin
            features += _fit_numeric_features(name, column_index, observed_values, None)
        if is_split_time and features:
            features[0] = replace(
                features[0],
                clip_min=min(features[0].clip_min, float(np.nanmin(values))),
                clip_max=max(features[0].clip_max, float(np.nanmax(values))),
            )
        can_add_log = offer_log and not origin and kind != "date"
        if use_log or (can_add_log and _is_log_candidate(observed_values)):
            log_offset = 0.0
            if observed_values.min() <= 0:
                log_offset = float(np.median(observed_values[observed_values > 0])) / 10
            log_features = _fit_numeric_features(
                f"log {name}", column_index, observed_values, log_offset
            )
            features += log_features if use_log else log_features[:1]
    note = f"missing: {missing_count:,}, filled with the median" if missing_count else ""
    train_min, train_max = float(observed_values.min()), float(observed_values.max())
    return Column(name, kind, (), train_min, train_max, note, origin), features + indicators, values


def build_missing_indicator(
    column_name: str, column_index: int, train_values: np.ndarray
) -> list[InputFeature]:
    """Return one indicator if at least 3 and 2% of `train_values` are NaN, else none."""
    missing_count = np.isnan(train_values).sum()
    if missing_count < max(3, len(train_values) / 50):
        return []
    return [InputFeature(f"{column_name} is missing", column_index, "missing")]


def _describe_constant_column(column: ParsedColumn, is_empty: bool) -> str:
    """Return the note on a column that is constant, or `is_empty`, in the training rows."""
    if np.fmin.reduce(column.values) < np.fmax.reduce(column.values):
        return NOTE_CONSTANT_IN_TRAINING
    if is_empty:
        return "empty"
    return NOTE_CONSTANT if column.kind == "number" else "one distinct value"


def _is_log_candidate(values: np.ndarray) -> bool:
    """Return whether non-negative `values` are right-skewed, or positive with a wide range.

    A wide range has max / min above `_MIN_LOG_RANGE_RATIO`. The result is False if a value is
    negative or few are distinct. A logarithm lets a network express products as sums.
    """
    if values.min() < 0:
        return False
    deviations = values - values.mean()
    level_count = len(np.unique(values[:10_000]))
    if (deviations * deviations * deviations).mean() > _MIN_LOG_SKEWNESS * deviations.std() ** 3:
        return level_count > _MAX_ORDINAL_LEVELS
    has_wide_range = 0 < _MIN_LOG_RANGE_RATIO * values.min() < values.max()
    return bool(has_wide_range and level_count > 3 * _MAX_ORDINAL_LEVELS)


def _compute_origin(values: np.ndarray, tolerance: float) -> float:
    """Return a round offset to subtract from `values`, or 0 if float32 is precise enough.

    `tolerance` is the largest acceptable rounding error, in standard deviations.
    """
    sample = values[:: len(values) // 10_000 + 1]
    low, high = compute_trimmed_range(sample)
    inliers = sample[(sample >= low) & (sample <= high)]
    if low == high:
        return 0.0
    if np.abs(inliers.astype(np.float32) - inliers).max() <= tolerance * inliers.std():
        return 0.0
    return float(round(float(low), -math.ceil(math.log10(high - low))))


def _fit_numeric_features(
    name: str, column_index: int, train_values: np.ndarray, log_offset: float | None
) -> list[InputFeature]:
    """Return a feature that covers the range of `train_values`, and a clipped one for outliers.

    The second is present only if a value is more than `_INPUT_CLIP_MARGIN` widths outside the
    trimmed range. Such outliers may be signal or faulty data, so the search selects between the
    two. Both are logarithmic unless `log_offset` is None.
    """
    values = train_values if log_offset is None else np.log(train_values + log_offset)
    min_value, max_value = values.min(), values.max()
    low, high = compute_trimmed_range(values)
    margin = _INPUT_CLIP_MARGIN * (high - low)
    low, high = low - margin, high + margin

    def build_feature(feature_name: str, clip_min: float, clip_max: float) -> InputFeature:
        if log_offset is not None:
            clip_min, clip_max = max(clip_min, min_value - 1.0), min(clip_max, 69.0)
        clipped_values = np.clip(values, clip_min, clip_max)
        if log_offset is not None:
            clip_min, clip_max = np.exp([clip_min, clip_max]) - log_offset
        return InputFeature(
            feature_name,
            column_index,
            fill_value=float(np.median(train_values)),
            clip_min=float(clip_min),
            clip_max=float(clip_max),
            log_offset=log_offset,
            shift=float(np.float32(clipped_values.mean())),  # exports store it as float32
            scale=float(clipped_values.std()),
        )

    if low <= min_value and max_value <= high:
        return [build_feature(name, low, high)]
    span = max_value - min_value
    outer_low = min_value - span if min_value < low else low
    outer_high = max_value + span if max_value > high else high
    return [
        build_feature(name, outer_low, outer_high),
        replace(build_feature(f"clipped {name}", low, high), clips_outliers=True),
    ]


def _fit_one_hot_encoding(
    column: ParsedColumn, column_index: int, train_codes: np.ndarray
) -> tuple[Column, list[InputFeature], np.ndarray]:
    """Return a `Column`, its one-hot inputs, and its values recoded to the training categories."""
    seen_codes, counts = np.unique(train_codes, return_counts=True)
    frequent_indices = np.sort(np.argsort(-counts, kind="stable")[:MAX_CATEGORIES])
    seen_codes, counts = seen_codes[frequent_indices], counts[frequent_indices]
    labels = tuple(column.categories[code] for code in seen_codes)
    code_map = np.full(len(column.categories) + 1, float(UNSEEN_CATEGORY_CODE))
    code_map[seen_codes] = np.arange(len(labels))
    code_map[-1] = np.nan  # missing values are looked up at index -1
    if len(labels) == 2:
        one_hot_codes = [1]
    else:
        one_hot_codes = sorted(np.argsort(-counts, kind="stable")[:MAX_ONE_HOT_INPUTS].tolist())
    features = [
        InputFeature(f"{column.name}={labels[code]}", column_index, code) for code in one_hot_codes
    ]
    values = code_map[np.nan_to_num(column.values, nan=-1).astype(int)]
    note = ""
    if len(labels) > MAX_ONE_HOT_INPUTS:
        note = f"the {MAX_ONE_HOT_INPUTS} most frequent are inputs"
    return Column(column.name, "category", labels, note=note), features, values


def fit_target_scaling(
    name: str, train_values: np.ndarray, test_values: np.ndarray, use_log: bool
) -> Target:
    """Return a target standardised on `train_values`, or on their logarithm with `use_log`.

    Its `output_limits` also cover `test_values`. Raise InputError if `train_values` are constant.
    """
    values = np.log(train_values) if use_log else train_values
    if values.min() == values.max():
        raise InputError(
            f"The target {name!r} is {train_values[0]:g} in every training row, so there is "
            "nothing to learn. Name another column with --target."
        )
    shift, scale = float(values.mean()), float(values.std())
    seen_values = np.concatenate([train_values, test_values])  # the refit trains on both
    min_value, max_value = seen_values.min(), seen_values.max()
    margin = _OUTPUT_CLIP_MARGIN * (max_value - min_value)
    low, high = min_value - margin, max_value + margin
    if use_log:
        low = np.log(min_value) - _OUTPUT_CLIP_MARGIN * np.log(max_value / min_value)
        high = np.log(high)
    limits = (float((low - shift) / scale), float((high - shift) / scale))
    origin = 0.0 if use_log else compute_target_origin(shift, scale)
    zero_count = np.count_nonzero(seen_values == 0)
    min_zero_count = max(_MIN_ZERO_ROWS, _MIN_ZERO_FRACTION * len(seen_values))
    is_non_negative = bool(min_value == 0 and zero_count >= min_zero_count)
    return Target(name, (), use_log, shift, scale, limits, origin, is_non_negative=is_non_negative)


def compute_target_origin(shift: float, scale: float) -> float:
    """Return the offset to subtract from a target in exports, or 0 if float32 is precise enough.

    `shift` is the target's mean, and `scale` is its standard deviation.
    """
    return _compute_origin(shift + scale * np.linspace(-1.7, 1.7, 9), _MAX_TARGET_ROUNDING_ERROR)
