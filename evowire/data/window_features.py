"""Window features: scalar statistics of a signal's window.

Every feature pools a channel, or its first or second difference, over a range of steps. So one
short routine computes all of them, in NumPy, Keras, ONNX and C.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, get_args

import numpy as np

# "mad" is the mean absolute deviation from the mean. "sign_correlation" is the mean product of the
# signs of the centred `channel` and, `lag` steps later, of the centred `other_channel`.
Pooling = Literal["mean", "max", "min", "mad", "sign_correlation"]
POOLINGS = get_args(Pooling)


@dataclass(frozen=True)
class WindowFeature:
    pooling: Pooling
    channel: int
    start_step: int
    step_count: int = 1  # the number of steps that are pooled
    difference_order: int = 0  # the order of the forward difference over `lag` steps
    lag: int = 0
    other_channel: int = 0
    is_relative: bool = False  # whether the channel's last value is subtracted from the mean

    @property
    def channels(self) -> set[int]:
        if self.pooling == "sign_correlation":
            return {self.channel, self.other_channel}
        return {self.channel}

    @property
    def is_shift_equivariant(self) -> bool:
        """Whether adding a constant to the channel adds the same constant to the feature."""
        return (
            self.pooling in ("mean", "max", "min")
            and not self.difference_order
            and not self.is_relative
        )

    @property
    def output_scale(self) -> float:
        """The factor that converts the float C's accumulator to the feature's value."""
        exponent = {"max": 0, "min": 0, "mad": 2}.get(self.pooling, 1)
        return float(1 / self.step_count**exponent)

    @property
    def c_table_row(self) -> list[int]:
        """The feature's row in the descriptor table of the float C."""
        return [
            POOLINGS.index(self.pooling),
            self.channel,
            self.start_step,
            self.step_count,
            self.difference_order,
            self.lag,
            self.other_channel,
            int(self.is_relative),
        ]

    def fits_window(self, window_size: int, channel_count: int) -> bool:
        """Return whether the feature reads only within `window_size` and `channel_count`."""
        lag_count = self.difference_order
        if self.pooling == "sign_correlation":
            lag_count = max(lag_count, 1)
        stop_step = self.start_step + self.step_count + self.lag * lag_count
        non_negative_fields = (
            self.channel,
            self.start_step,
            self.step_count - 1,
            self.difference_order,
            self.lag,
            self.other_channel,
        )
        return (
            min(non_negative_fields) >= 0
            and self.difference_order <= 2
            and stop_step <= window_size
            and max(self.channels) < channel_count
        )

    def compute_values(self, series: Any, window_size: int, ops: Any) -> Any:
        """Return the feature, shape (rows, 1), of `series`, shape (rows, channels × steps).

        `window_size` is the step count. `ops` provides the array functions, with NumPy's API.
        """

        def slice_channel(channel: int, start_step: int, step_count: int = self.step_count) -> Any:
            offset = channel * window_size + start_step
            if ops is np:  # A view saves a copy of each window.
                return series[:, offset : offset + step_count]
            return ops.take(series, list(range(offset, offset + step_count)), axis=1)

        def subtract_mean(values: Any) -> Any:
            # Subtracting the first value first makes a constant signal exactly 0.
            values = ops.subtract(values, ops.take(values, [0], axis=1))
            return ops.subtract(values, ops.mean(values, axis=1, keepdims=True))

        taps = [
            slice_channel(self.channel, self.start_step + i * self.lag)
            for i in range(self.difference_order + 1)
        ]
        while len(taps) > 1:
            taps = [ops.subtract(later, earlier) for earlier, later in pairwise(taps)]
        values = taps[0]
        if self.pooling == "mad":
            values = ops.abs(subtract_mean(values))
        elif self.pooling == "sign_correlation":
            other_values = slice_channel(self.other_channel, self.start_step + self.lag)
            signs = ops.sign(subtract_mean(values))
            values = ops.multiply(signs, ops.sign(subtract_mean(other_values)))
        if self.step_count > 1:
            reduction_name = self.pooling if self.pooling in ("max", "min") else "mean"
            values = getattr(ops, reduction_name)(values, axis=1, keepdims=True)
        if self.is_relative:
            values = ops.subtract(values, slice_channel(self.channel, window_size - 1, 1))
        return values


def to_series(windows: Any, window_size: int, fill_values: Sequence[float], ops: Any = np) -> Any:
    """Return `windows`, shape (rows, steps, channels), in the shape (rows, channels × steps).

    A missing value is replaced by its channel's entry in `fill_values`.
    """
    fill_array = np.array(fill_values, float if ops is np else "f")
    imputed_windows = ops.where(ops.equal(windows, windows), windows, fill_array)
    return ops.reshape(
        ops.transpose(imputed_windows, (0, 2, 1)), (-1, len(fill_values) * window_size)
    )


def compute_window_features(
    features: Sequence[WindowFeature],
    windows: Any,
    window_size: int,
    fill_values: Sequence[float],
    ops: Any = np,
) -> Any:
    """Return `features`, shape (rows, features), of `windows`, shape (rows, steps, channels)."""
    series = to_series(windows, window_size, fill_values, ops)
    values_by_feature = {
        feature: feature.compute_values(series, window_size, ops)
        for feature in dict.fromkeys(features)
    }
    return ops.concatenate([values_by_feature[feature] for feature in features], axis=1)
