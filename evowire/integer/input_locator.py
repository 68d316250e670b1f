"""Where integer code reads each input of a trace, and the bounds at which that input saturates."""

import math
from dataclasses import dataclass

import numpy as np

from evowire.integer.quantization import MAX_MAGNITUDE, Quantizer
from evowire.integer.routines import MISSING_INT32
from evowire.integer.trace import TraceStep
from evowire.integer.windows import WindowProgram

# The input of a logarithm saturates at this multiple of its largest calibration value.
_LOG_SATURATION_FACTOR = 256


@dataclass(frozen=True)
class RawInput:
    """An entry of `inputs` or `features`, which is clipped to `low` and `high`."""

    index: int
    low: int
    high: int
    fill_value: float  # The median of integers may be fractional.
    scale: float  # as in `QuantizedValue`, like `offset`
    offset: float


class InputLocator:
    def __init__(self, input_quantizers: list[Quantizer], window: WindowProgram | None) -> None:
        self.input_quantizers = input_quantizers
        self.window = window
        # The saturation bounds of the inputs, keyed by (column_index, is_log).
        self._input_bounds: dict[tuple[int, bool], tuple[int, int]] = {}

    def locate_indicator(self, step: TraceStep) -> tuple[int, int]:
        """Return the index into `inputs` and the code that the indicator `step` compares."""
        feature = step.parameters
        input_index = feature.column_index
        if self.window and feature.window_feature:  # an indicator reads the last time step
            input_index += (self.window.step_count - 1) * len(self.input_quantizers)
        return (
            input_index,
            MISSING_INT32 if feature.match_value == "missing" else feature.match_value,
        )

    def describe_input(self, step: TraceStep) -> RawInput:
        """Return where the numeric input `step` is read from, and record its column's bounds."""
        feature = step.parameters
        if step.kind == "window_feature":
            assert self.window
            quantizer = self.window.get_quantizer(feature.window_feature)
            index = self.window.feature_indices[feature.window_feature]
        else:
            quantizer = self.input_quantizers[feature.column_index % len(self.input_quantizers)]
            index = feature.column_index
        low, high = (
            int(np.clip(integer, -MAX_MAGNITUDE, MAX_MAGNITUDE))
            for integer in (
                math.floor(quantizer.to_integer_scale(feature.clip_min)),
                math.ceil(quantizer.to_integer_scale(feature.clip_max)),
            )
        )
        log_offset = feature.log_offset
        if self.window and step.kind == "window_feature":
            for channel_index in feature.window_feature.channels:
                channel = self.window.channels[channel_index]
                self._record_bounds(channel_index, False, channel.low, channel.high)
        else:
            if log_offset is not None:  # a lower maximum leaves bits for the offset's fraction
                raw_max = _LOG_SATURATION_FACTOR * (step.values.max() + log_offset) - log_offset
                high = min(high, math.ceil(quantizer.to_integer_scale(raw_max)))
            self._record_bounds(
                index % len(self.input_quantizers), log_offset is not None, low, high
            )
        fill_value = min(max(quantizer.to_integer_scale(feature.fill_value), low), high)
        return RawInput(index, low, high, fill_value, quantizer.scale, quantizer.raw_origin)

    def get_input_bounds(self) -> dict[int, tuple[int, int]]:
        """Return, by column index, the (low, high) integer inputs between which nothing saturates.

        For a column that is read both linearly and as a logarithm, the two ranges are intersected.
        """
        bounds: dict[int, tuple[int, int]] = {}
        for (column_index, _), (low, high) in self._input_bounds.items():
            other_low, other_high = bounds.get(column_index, (low, high))
            bounds[column_index] = max(low, other_low), min(high, other_high)
        return bounds

    def _record_bounds(self, column_index: int, is_log: bool, low: int, high: int) -> None:
        """Extend the stored saturation bounds of (`column_index`, `is_log`) to `low` and `high`.

        The union suffices, because the float network also clips a feature with narrower bounds.
        """
        other_low, other_high = self._input_bounds.get((column_index, is_log), (low, high))
        self._input_bounds[column_index, is_log] = min(low, other_low), max(high, other_high)
