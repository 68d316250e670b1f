"""Window features in integer arithmetic, as assignments that are valid in C and in NumPy.

Each channel's samples are checked and scaled once, into a buffer. The features are then short loops
over that buffer, and share their sums.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from evowire.data.schema import Schema
from evowire.data.window_features import WindowFeature
from evowire.errors import InputError
from evowire.integer.quantization import MAX_MAGNITUDE, Quantizer, compute_required_range
from evowire.integer.routines import LookupTable
from evowire.integer.window_routines import (
    Pointer,
    WindowRoutines,
    get_pooling_routine_name,
    scale_multiplier,
)

MAX_WINDOW_STEPS = 16_000  # a step index has 16 bits
_CHANNEL_FIELD_COUNT = 4  # in a row of the channel table: low, span, scaled fill value, left shift


@dataclass(frozen=True)
class _Channel:
    low: int  # the integer input at which the channel saturates, like `high`
    high: int
    table_row: list[int]
    quantizer: Quantizer  # of a sample in the buffer


def _quantize_channel(
    schema: Schema, index: int, quantizer: Quantizer, sample_bits: int
) -> _Channel:
    low, high = (
        int(np.clip(round(quantizer.to_integer_scale(x)), -MAX_MAGNITUDE, MAX_MAGNITUDE))
        for x in compute_required_range(schema, index)
    )
    left_shift = 32 - max(high - low, 1).bit_length()
    gain = 2.0 ** (left_shift + sample_bits - 32)
    fill_value = min(max(quantizer.to_integer_scale(schema.channel_fill_values[index]), low), high)
    rounding_offset = max(1 / gain - 1, 0) / 2  # A right shift rounds down.
    origin = quantizer.raw_origin + quantizer.scale * (low + rounding_offset)
    table_row = [low, high - low, int((fill_value - low) * 2**left_shift), left_shift]
    return _Channel(
        low, high, table_row, Quantizer(scale=quantizer.scale / gain, raw_origin=origin)
    )


def _get_step_range(feature: WindowFeature) -> tuple[int, int]:
    lag_count = 1 if feature.pooling == "sign_correlation" else feature.difference_order
    return feature.start_step, feature.start_step + feature.step_count + lag_count * feature.lag


class WindowProgram:
    """The assignments that store a network's window features in the array `features`."""

    def __init__(
        self, schema: Schema, input_quantizers: list[Quantizer], features: Sequence[WindowFeature]
    ) -> None:
        (self.step_count,) = schema.axes
        if self.step_count > MAX_WINDOW_STEPS:
            raise InputError(
                f"In C a window has at most {MAX_WINDOW_STEPS:,} steps, and this one has "
                f"{self.step_count:,}. Train with a shorter window."
            )
        self.routines = WindowRoutines(len(input_quantizers), (self.step_count - 1).bit_length())
        self.channels = {
            index: _quantize_channel(
                schema, index, input_quantizers[index], self.routines.sample_bits
            )
            for index in sorted({index for feature in features for index in feature.channels})
        }
        self.assignments: list[tuple[str, str]] = []
        self.operation_counts: Counter[str] = Counter()
        self.feature_count = 0
        self.buffer_size = 1  # The first entry takes samples that are read singly.
        self.feature_indices: dict[WindowFeature, int] = {}
        self._buffers: dict[int, tuple[int, range]] = {}  # by channel: its offset and its steps
        self._totals: dict[tuple[int, int, int], str] = {}  # by (channel, start step, step count)
        self._compile_features(list(dict.fromkeys(features)))

    @property
    def channel_table(self) -> LookupTable:
        rows = [channel.table_row for channel in self.channels.values()]
        return LookupTable(np.ravel(rows).astype(np.int32), 32)

    def _compile_features(self, features: list[WindowFeature]) -> None:
        """Compile `features` by channel. Channels share a buffer unless a feature pairs them."""
        pair_features = [feature for feature in features if len(feature.channels) > 1]
        paired_channels = {index for feature in pair_features for index in feature.channels}
        buffer_offset = 1
        for channel in sorted(self.channels, key=paired_channels.__contains__):
            step_ranges = [
                _get_step_range(feature)
                for feature in features
                if channel in feature.channels and feature.step_count > 1
            ]
            if step_ranges:
                steps = range(np.min(step_ranges), np.max(step_ranges))
                self._buffers[channel] = buffer_offset, steps
                self._load_samples(channel, steps.start, len(steps), buffer_offset)
                self.buffer_size = max(self.buffer_size, buffer_offset + len(steps))
                buffer_offset += len(steps) if channel in paired_channels else 0
            for feature in features:
                if feature.channels == {channel}:
                    self.feature_indices[feature] = self.add_feature(self._format_feature(feature))
        for feature in pair_features:
            self.feature_indices[feature] = self.add_feature(self._format_feature(feature))

    def add_feature(self, expression: str) -> int:
        """Append an entry with the value of `expression` to `features`, and return its index."""
        self.assignments.append((f"features[{self.feature_count}]", expression))
        self.operation_counts["window feature"] += 1
        self.feature_count += 1
        return self.feature_count - 1

    def _format_call(self, routine: str, sample_count: int, *arguments: str | int) -> str:
        self.operation_counts.update({routine: 1, f"each sample of {routine}": sample_count})
        return f"@{routine}({', '.join(map(str, arguments))})"

    def _bind_variable(self, expression: str) -> str:
        variable = f"w{len(self.assignments)}"
        self.assignments.append((variable, expression))
        return variable

    def _load_samples(self, channel: int, start: int, count: int, buffer_offset: int) -> None:
        source = f"inputs + {start * self.routines.column_count + channel}"
        row = f"@channels + {_CHANNEL_FIELD_COUNT * list(self.channels).index(channel)}"
        call = self._format_call(
            "load_samples", count, f"samples + {buffer_offset}", source, count, row
        )
        self._totals[channel, start, count] = self._bind_variable(call)

    def _locate_sample(self, channel: int, step: int) -> int:
        buffer_offset, steps = self._buffers[channel]
        return buffer_offset + step - steps.start

    def _format_pointer(self, channel: int, step: int) -> str:
        return f"samples + {self._locate_sample(channel, step)}"

    def _format_sample_total(self, channel: int, start: int, count: int) -> str:
        """Return the sum of `count` samples from step `start`, by the least further work."""
        key = (channel, start, count)
        _, steps = self._buffers.get(channel, (0, range(0)))
        if key in self._totals or not count:
            return self._totals.get(key, "0")
        if count == 1 and start not in steps:
            self._load_samples(channel, start, 1, 0)
            return self._totals[key]
        if count == 1:
            expression = f"samples[{self._locate_sample(channel, start)}]"
        elif 2 * count > len(steps):
            whole = self._format_sample_total(channel, steps.start, len(steps))
            head = self._format_sample_total(channel, steps.start, start - steps.start)
            tail = self._format_sample_total(channel, start + count, steps.stop - start - count)
            expression = f"{whole} - {head} - {tail}".replace(" - 0", "")
        else:
            expression = self._format_call(
                "sum_samples", count, self._format_pointer(channel, start), count
            )
        self.operation_counts["window total"] += 1
        self._totals[key] = self._bind_variable(expression)
        return self._totals[key]

    def _format_total(self, feature: WindowFeature, order: int, start: int, count: int) -> str:
        """Return the sum of `count` differences of `order`. All but `lag` of them cancel."""
        if not order:
            return self._format_sample_total(feature.channel, start, count)
        count, distance = sorted((count, feature.lag))
        later = self._format_total(feature, order - 1, start + distance, count)
        return f"({later} - {self._format_total(feature, order - 1, start, count)})"

    def _format_feature(self, feature: WindowFeature) -> str:
        channel, start, count = feature.channel, feature.start_step, feature.step_count
        if count == 1 and feature.pooling in ("mad", "sign_correlation"):
            return "0"
        if count > 1 and feature.pooling in ("max", "min"):
            pointer = self._format_pointer(channel, start)
            return self._format_call(
                get_pooling_routine_name(feature), count, pointer, count, feature.lag
            )
        total = self._format_total(feature, feature.difference_order, start, count)
        if feature.pooling == "mad":
            arguments = (self._format_pointer(channel, start), count, feature.lag, total)
            return self._format_call(get_pooling_routine_name(feature), count, *arguments)
        if feature.pooling == "sign_correlation":
            other_start = start + feature.lag
            other_total = self._format_sample_total(feature.other_channel, other_start, count)
            pointer = self._format_pointer(channel, start)
            distance = self._locate_sample(feature.other_channel, other_start)
            distance -= self._locate_sample(channel, start)
            return self._format_call(
                "correlate_signs", count, pointer, distance, count, total, other_total
            )
        if feature.is_relative:
            return (
                f"{total} - {count} * {self._format_sample_total(channel, self.step_count - 1, 1)}"
            )
        return total

    def get_quantizer(self, feature: WindowFeature) -> Quantizer:
        """Return the mapping from the integer value of `feature` to its raw value."""
        quantizer, count = self.channels[feature.channel].quantizer, feature.step_count
        count_bits = self.routines.count_bits
        scale = {
            "mean": quantizer.scale / count,
            "mad": quantizer.scale
            * 2 ** (count_bits + 1)
            / count
            / scale_multiplier(count, count_bits),
            "sign_correlation": 1 / count,
        }.get(feature.pooling, quantizer.scale)
        origin = quantizer.raw_origin if feature.is_shift_equivariant else 0.0
        return Quantizer(scale=scale, raw_origin=origin)

    def compute_features(self, inputs: np.ndarray) -> np.ndarray:
        """Return shape (features, rows), for int64 `inputs` of shape (steps × columns, rows)."""
        features = np.zeros((self.feature_count, inputs.shape[1]), np.int64)
        namespace = self.routines.build_numpy_routines() | {
            "inputs": Pointer(inputs),
            "samples": Pointer(np.zeros((self.buffer_size, inputs.shape[1]), np.int64)),
            "channels": Pointer(self.channel_table.entries.astype(np.int64)),
            "features": features,
        }
        source = "\n".join(f"{variable} = 1 * ({text})" for variable, text in self.assignments)
        exec(source.replace("@", ""), namespace)  # the code holds only generated names and numbers
        return features
