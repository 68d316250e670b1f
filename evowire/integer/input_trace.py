"""Tracing of a network's input features, according to the quantizer of each column."""

import math
from dataclasses import replace
from functools import reduce
from itertools import pairwise
from operator import add

import numpy as np

from evowire.data.schema_fields import InputFeature
from evowire.integer.calibration import CalibrationSet
from evowire.integer.quantization import MIN_LOG_ARGUMENT, compute_required_range, is_log_of_sample
from evowire.integer.trace import LinearCombination, Trace

_MAX_UNROLLED_SAMPLES = 32


class InputTrace(Trace):
    """A trace in which the `column_index` of an "input" step indexes the flat C input array."""

    def __init__(
        self,
        calibration_set: CalibrationSet,
        max_exponent: float = np.inf,
        unroll: bool = False,
        rounds_fill_values: bool = True,
    ) -> None:
        """Start a trace on `calibration_set` that clips the argument of `exp` to `max_exponent`.

        With `unroll`, window features of at most `_MAX_UNROLLED_SAMPLES` steps, except sign
        correlations, are traced per sample, because the window routine discards low-order bits.
        Pass `rounds_fill_values` if the program can impute only integers.
        """
        super().__init__(calibration_set.raw_rows, calibration_set.schema, max_exponent)
        self.input_quantizers = calibration_set.input_quantizers
        self._calibration_set = calibration_set
        self._unroll = unroll
        self._rounds_fill_values = rounds_fill_values
        self._flat_rows = calibration_set.raw_rows.reshape(len(calibration_set.raw_rows), -1)
        self._input_cache: dict[InputFeature, LinearCombination] = {}
        self._element_cache: dict[InputFeature, LinearCombination] = {}

    def extract_values(self, feature: InputFeature) -> np.ndarray:
        if not feature.window_feature:
            return super().extract_values(feature)
        series = self._calibration_set.series
        return feature.window_feature.compute_values(series, self.schema.axes[0], np)[:, 0]

    def read_input(self, feature: InputFeature) -> LinearCombination:
        """Return the traced value of `feature`, cached because forecast targets share a feature."""
        if feature not in self._input_cache:
            self._input_cache[feature] = self._trace_input(feature)
        return self._input_cache[feature]

    def _trace_input(self, feature: InputFeature) -> LinearCombination:
        quantizer = self.input_quantizers[feature.column_index]
        window_feature = feature.window_feature
        if feature.match_value is not None:
            return super().read_input(feature)
        if not window_feature:
            return self._read_element(feature)
        if is_log_of_sample(feature):  # the window routine would drop its low bits
            return self._read_element(self._locate_sample(feature, window_feature.start_step))
        can_unroll = (
            window_feature.pooling != "sign_correlation"
            and window_feature.step_count <= _MAX_UNROLLED_SAMPLES
        )
        if quantizer.log_offset is None and not (self._unroll and can_unroll):
            return super().read_input(feature)
        value = self._unroll_window_feature(feature)
        return self.clip_value(value, feature.clip_min, feature.clip_max)

    def _locate_sample(self, feature: InputFeature, step_index: int) -> InputFeature:
        """Return a feature that reads the channel of `feature` at `step_index` of the window."""
        return replace(
            feature,
            column_index=step_index * len(self.input_quantizers) + feature.column_index,
            fill_value=self.schema.channel_fill_values[feature.column_index],
            window_feature=None,
        )

    def _read_element(self, feature: InputFeature) -> LinearCombination:
        """Return the raw value at the flat index `feature.column_index`, imputed and clipped."""
        if feature in self._element_cache:
            return self._element_cache[feature]
        quantizer = self.input_quantizers[feature.column_index % len(self.input_quantizers)]
        raw_values = self._flat_rows[:, feature.column_index]
        fill_value = min(max(feature.fill_value, feature.clip_min), feature.clip_max)
        log_offset = quantizer.log_offset
        if log_offset is not None:
            log_fill, log_min, log_max = (
                math.log(max(raw_value + log_offset, MIN_LOG_ARGUMENT))
                for raw_value in (fill_value, feature.clip_min, feature.clip_max)
            )
            log_min = max(log_min, math.log(quantizer.resolution))
            log_feature = InputFeature(
                feature.name, feature.column_index, None, log_fill, log_min, log_max
            )
            logarithm = self._record_input(log_feature, quantizer.apply_log_transform(raw_values))
            value = self.trace_unclipped_exp(logarithm) - log_offset
        elif self._rounds_fill_values and quantizer.requires_integers and fill_value % 1:
            # The median of integers may be fractional, so an indicator adds the remainder.
            indicator = replace(feature, match_value="missing")
            is_missing = self.record_step("indicator", (), np.isnan(raw_values), (), indicator)
            value = self._record_input(replace(feature, fill_value=round(fill_value)), raw_values)
            value += is_missing * (fill_value - round(fill_value))
        else:
            value = self._record_input(feature, raw_values)
        self._element_cache[feature] = value
        return value

    def _record_input(self, feature: InputFeature, raw_values: np.ndarray) -> LinearCombination:
        imputed_values = np.where(np.isnan(raw_values), feature.fill_value, raw_values)
        values = np.clip(imputed_values, feature.clip_min, feature.clip_max)
        return self.record_step("input", (), values, (), feature)

    def _unroll_window_feature(self, feature: InputFeature) -> LinearCombination:
        """Return the unclipped window `feature`, traced per sample without the window routine.

        The pooling must not be "sign_correlation". Channels with a logarithmic quantizer need
        this method, since the window routine supports only linear quantizers.
        """
        window_feature = feature.window_feature
        assert window_feature and window_feature.pooling != "sign_correlation"
        low, high = compute_required_range(self.schema, feature.column_index)
        channel_feature = InputFeature("sample", feature.column_index, clip_min=low, clip_max=high)

        def read_sample(step_index: int) -> LinearCombination:
            return self._read_element(self._locate_sample(channel_feature, step_index))

        values = []
        start_step, step_count = window_feature.start_step, window_feature.step_count
        for step_index in range(start_step, start_step + step_count):
            taps = [
                read_sample(step_index + tap_index * window_feature.lag)
                for tap_index in range(window_feature.difference_order + 1)
            ]
            while len(taps) > 1:
                taps = [later - earlier for earlier, later in pairwise(taps)]
            values.append(taps[0])
        if window_feature.pooling == "max":
            return self.compute_max(values)
        if window_feature.pooling == "min":
            return self.compute_max([value * -1.0 for value in values]) * -1.0
        mean = reduce(add, values) / step_count
        if window_feature.pooling == "mad":
            # The deviations sum to 0, so the positive ones are half of the absolute sum.
            mean = self.bind_variable(mean)
            positive_parts = (self.clip_value(value - mean, 0.0, np.inf) for value in values)
            return reduce(add, positive_parts) * (2 / step_count)
        if window_feature.is_relative:
            return mean - read_sample(self.schema.axes[0] - 1)
        return mean
