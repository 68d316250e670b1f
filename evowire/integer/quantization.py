"""The mapping between real values and the integers of a network's inputs and outputs.

All networks of a run share their quantizers, except that one that reads a column's logarithm may
use a finer or logarithmic quantizer for that column.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from evowire.data.schema import Schema
from evowire.data.schema_fields import InputFeature

MAX_MAGNITUDE = 2**30 - 1  # of any integer, so that negating one or adding two cannot overflow
_RELATIVE_RESOLUTION = 1e-5  # a step of this fraction of a value's scale adds a negligible error
_RANGE_MARGIN = 3.0  # inputs are representable this many training ranges beyond either end
_PROBABILITY_BITS = 16
MIN_PROBABILITY = 2.0**-_PROBABILITY_BITS
MIN_LOG_ARGUMENT = 1e-300
_LOG_STEP = 1e-6  # of a natural logarithm; int32 then spans all of float64
# A linear quantizer suits a logarithm if rounding changes its values by at most these fractions.
_MAX_RELATIVE_ERROR = 5e-3
_MAX_RMS_RELATIVE_ERROR = 3e-4
# `IntegerCompiler.compile_exp` resolves this many levels up to a target's upper limit.
_EXP_LEVEL_COUNT = 2**27


@dataclass(frozen=True)
class Quantizer:
    """Maps an integer to x = origin + scale × integer, or to exp(x) - `log_offset` if not None."""

    origin: float = 0.0
    scale: float = 1.0
    raw_origin: float = 0.0  # `origin` in raw rows, which have the column's origin subtracted
    integer_bounds: tuple[int, int] = (-MAX_MAGNITUDE, MAX_MAGNITUDE)
    requires_integers: bool = False  # `scale` is 1, which is too coarse for fractional values
    log_offset: float | None = None
    resolution: float = 0.0  # of a logarithmic input: smaller values count as 0

    def to_integer_scale(self, raw_value: float) -> float:
        return (raw_value - self.raw_origin) / self.scale

    def apply_log_transform(self, raw_values: np.ndarray) -> np.ndarray:
        """Return the logarithm of `raw_values` if `log_offset` is set, or else `raw_values`."""
        if self.log_offset is None:
            return raw_values
        return np.asarray(np.log(np.maximum(raw_values + self.log_offset, MIN_LOG_ARGUMENT)))

    def dequantize_values(self, integers: np.ndarray) -> np.ndarray:
        values = self.origin + self.scale * integers
        return values if self.log_offset is None else np.exp(values) - self.log_offset


def _build_decimal_quantizer(
    low: float, high: float, resolution: float, column_origin: float, is_integer: bool = False
) -> Quantizer:
    """Return a linear quantizer for `low` to `high`, which are relative to `column_origin`.

    Its scale is `resolution` rounded down to a power of ten, or 1 with `is_integer`, but is raised
    if the range would exceed `MAX_MAGNITUDE` steps. Its origin is 0 if the integers then stay
    within ±`MAX_MAGNITUDE`, or else the rounded midpoint.
    """
    if is_integer and high - low < MAX_MAGNITUDE:
        scale = 1.0
    else:
        min_exponent = math.ceil(math.log10((high - low) / MAX_MAGNITUDE))
        scale = 10.0 ** max(math.floor(math.log10(resolution)), min_exponent)
    origin = 0.0
    if max(abs(low + column_origin), abs(high + column_origin)) >= scale * MAX_MAGNITUDE:
        decimal_count = -math.floor(math.log10(high - low)) + 1
        origin = float(round((low + high) / 2 + column_origin, decimal_count))
    requires_integers = is_integer and scale == 1 and resolution < 0.5
    return Quantizer(origin, scale, origin - column_origin, requires_integers=requires_integers)


def _preserves_relative_accuracy(scale: float, values: np.ndarray) -> bool:
    """Return whether rounding the positive `values` to multiples of `scale` is accurate enough.

    The limits on the relative error are `_MAX_RELATIVE_ERROR` and `_MAX_RMS_RELATIVE_ERROR`.
    """
    relative_steps = scale / values[~np.isnan(values)]
    max_error = relative_steps.max() / 2
    rms_error = np.sqrt(np.mean(relative_steps**2) / 12)
    return bool(max_error <= _MAX_RELATIVE_ERROR and rms_error <= _MAX_RMS_RELATIVE_ERROR)


def is_log_of_sample(feature: InputFeature) -> bool:
    """Return whether `feature` is the logarithm of one table cell or one sample of a window."""
    window_feature = feature.window_feature
    is_sample = window_feature is None or (
        window_feature.is_shift_equivariant and window_feature.step_count == 1
    )
    return feature.log_offset is not None and is_sample


def compute_required_range(schema: Schema, column_index: int) -> tuple[float, float]:
    """Return the minimum and maximum raw value that column `column_index` must represent."""
    for target in schema.targets:
        if target.base_feature and target.base_feature.column_index == column_index:
            return target.base_feature.clip_min, target.base_feature.clip_max
    column = schema.columns[column_index]
    margin = _RANGE_MARGIN * (column.train_max - column.train_min) or 1.0
    column_features = [
        feature
        for feature in schema.inputs
        if feature.column_index == column_index
        and feature.match_value is None
        and not feature.window_feature
    ]
    low = min((feature.clip_min for feature in column_features), default=-math.inf)
    high = max((feature.clip_max for feature in column_features), default=math.inf)
    return max(low, column.train_min - margin), min(high, column.train_max + margin)


def choose_input_quantizers(schema: Schema, raw_rows: np.ndarray) -> list[Quantizer]:
    """Return a linear quantizer for each column of `schema`.

    The scale is 1 for a column with only integers in `raw_rows`, if its range is below
    `MAX_MAGNITUDE`.
    """
    resolutions: dict[int, float] = {}
    for feature in schema.inputs:
        if feature.match_value is not None:
            continue
        column = schema.columns[feature.column_index]
        if feature.window_feature:
            raw_scale = (column.train_max - column.train_min or 1.0) / 4
        elif feature.log_offset is not None:
            raw_scale = feature.scale * (column.train_min + feature.log_offset)
        else:
            raw_scale = feature.scale
        resolutions[feature.column_index] = min(
            resolutions.get(feature.column_index, math.inf), _RELATIVE_RESOLUTION * raw_scale
        )
    quantizers = [Quantizer()] * len(schema.columns)
    for column_index, resolution in resolutions.items():
        origin = schema.columns[column_index].origin
        values = np.nan_to_num(raw_rows[..., column_index].astype(float) + origin)
        is_integer = not (values % 1).any()
        low, high = compute_required_range(schema, column_index)
        quantizers[column_index] = _build_decimal_quantizer(
            low, high, resolution, origin, is_integer
        )
    return quantizers


def choose_log_quantizers(
    schema: Schema, raw_rows: np.ndarray, input_quantizers: list[Quantizer]
) -> dict[int, Quantizer]:
    """Return, by column index, replacement quantizers for columns whose logarithm is a feature.

    A column gets one if its entry in `input_quantizers` has too large a relative error on
    `raw_rows`. The replacement is linear if that is accurate enough, or else logarithmic.
    """
    log_offsets: dict[int, float] = {}
    for feature in filter(is_log_of_sample, schema.inputs):
        log_offsets[feature.column_index] = min(
            log_offsets.get(feature.column_index, math.inf), feature.log_offset or 0.0
        )
    log_quantizers = {}
    for column_index, log_offset in log_offsets.items():
        column = schema.columns[column_index]
        linear_scale = input_quantizers[column_index].scale
        values = np.append(raw_rows[..., column_index].astype(float).ravel(), column.train_min)
        values = values[values + log_offset > 0]
        if not len(values) or (linear_scale == 1 and not (values % 1).any()):
            continue
        log_arguments = values + log_offset
        if _preserves_relative_accuracy(linear_scale, log_arguments):
            continue
        resolution = _RELATIVE_RESOLUTION * log_arguments.min()
        low, high = compute_required_range(schema, column_index)
        quantizer = _build_decimal_quantizer(low, high, resolution, column.origin)
        if not _preserves_relative_accuracy(quantizer.scale, log_arguments):
            quantizer = Quantizer(scale=_LOG_STEP, log_offset=log_offset, resolution=resolution)
        log_quantizers[column_index] = quantizer
    return log_quantizers


def choose_output_quantizers(schema: Schema, y: np.ndarray | None = None) -> list[Quantizer]:
    """Return a quantizer for each output.

    `y` holds raw targets, shape (rows, targets). Without it, a log-scaled target is assumed to be
    log-normal.
    """
    if schema.classes:
        # The bounds keep every probability above 0 and below 1.
        probability_quantizer = Quantizer(
            scale=MIN_PROBABILITY, integer_bounds=(1, 2**_PROBABILITY_BITS - 1)
        )
        class_quantizers = [probability_quantizer] * len(schema.classes)
        if schema.threshold:
            class_quantizers.append(Quantizer())  # for the decision
        return class_quantizers
    quantizers = []
    for target_index, target in enumerate(schema.targets):
        low, high = target.shift + target.scale * np.array(target.output_limits or (-20.0, 20.0))
        resolution = 10 * _RELATIVE_RESOLUTION * target.scale
        if target.is_log_scaled:
            resolution *= math.exp(target.shift - 3 * target.scale)
            low, high = 0.0, math.exp(high)
        if target.base_feature:
            low, high = low + target.base_feature.clip_min, high + target.base_feature.clip_max
        quantizer = _build_decimal_quantizer(low, high, resolution, 0.0)
        if target.is_non_negative:
            min_integer = max(math.ceil(quantizer.to_integer_scale(0.0)), -MAX_MAGNITUDE)
            quantizer = replace(quantizer, integer_bounds=(min_integer, MAX_MAGNITUDE))
        if target.is_log_scaled:
            quantiles = np.exp(target.shift + target.scale * np.linspace(-3, 3, 25))
            # An observed count of 0 says nothing of the precision that its rate needs.
            values = (
                quantiles if y is None or schema.has_log_link else y[:, target_index].astype(float)
            )
            effective_scale = max(quantizer.scale, high / _EXP_LEVEL_COUNT)
            if not _preserves_relative_accuracy(effective_scale, values):
                quantizer = Quantizer(scale=_LOG_STEP, log_offset=0.0)
        quantizers.append(quantizer)
    return [*quantizers, Quantizer()] if schema.anomaly else quantizers
