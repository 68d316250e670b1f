"""The loops that load and pool a window's samples, in C and in NumPy."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from evowire.data.window_features import WindowFeature
from evowire.integer.routines import MISSING_INT32

# By order. Each is computed in an order that cannot overflow.
_DIFFERENCE_SOURCES = ("x[0]", "x[lag] - x[0]", "x[2 * lag] + x[0] - 2 * x[lag]")
_LOAD_TEMPLATE = """\
int32_t @load_samples(int32_t *x, const int32_t *input, int count, const int32_t *channel)
{{
    const int32_t *const end = x + count;
    const uint32_t low = (uint32_t)@READ_32(channel), span = (uint32_t)@READ_32(channel + 1);
    const int shift = (int)@READ_32(channel + 3);
    uint32_t total = 0;
    for (;; input += {column_count}) {{
        uint32_t sample = (uint32_t)*input - low;
        if (sample > span && *input == @GAP) {{
            sample = (uint32_t)@READ_32(channel + 2);
        }} else {{
            if (sample > span) sample = *input < (int32_t)low ? 0 : span;
            sample <<= shift;
        }}
        sample >>= {right_shift};
        total += sample;
        *x++ = (int32_t)sample;
        if (x == end) return (int32_t)total;
    }}
}}"""
_SUM_SOURCE = """\
int32_t @sum_samples(const int32_t *x, int count)
{
    int32_t total = 0;
    do total += *x++; while (--count);
    return total;
}"""
_EXTREMUM_TEMPLATE = """\
int32_t @{name}(const int32_t *x, int count, int lag)
{{
    int32_t result = {initial_value};
    (void)lag;
    do {{
        const int32_t value = {difference};
        if (value {operator} result) result = value;
        x++;
    }} while (--count);
    return result;
}}"""
_MAD_TEMPLATE = """\
int32_t @{name}(const int32_t *x, int count, int lag, int32_t total)
{{
    int32_t result = 0, multiplier = count;
    (void)lag;
    for (; multiplier <= {max_doubled_multiplier}; multiplier *= 2) total *= 2;
    do {{ /* The deviations above the mean are half of all. */
        const int32_t deviation = multiplier * ({difference}) - total;
        if (deviation >= 0) result += deviation >> {count_bits};
        x++;
    }} while (--count);
    return result;
}}"""
_CORRELATION_SOURCE = """\
int32_t @correlate_signs(
    const int32_t *x, int distance, int count, int32_t x_total, int32_t y_total)
{
    const int32_t *const end = x + count;
    int32_t result = 0;
    do {
        if (count * *x > x_total) {
            if (count * x[distance] > y_total) result++;
            else if (count * x[distance] < y_total) result--;
        } else if (count * *x < x_total) {
            if (count * x[distance] < y_total) result++;
            else if (count * x[distance] > y_total) result--;
        }
    } while (++x != end);
    return result;
}"""


def get_pooling_routine_name(feature: WindowFeature) -> str:
    return f"compute_{feature.pooling}_{feature.difference_order}"


def scale_multiplier(count: int, count_bits: int) -> int:
    """Return `count` doubled until it exceeds half of 2^`count_bits`, as the MAD routine does."""
    return count << (count_bits - (count - 1).bit_length())


@dataclass(frozen=True)
class Pointer:
    """A C pointer into the first axis of `array`."""

    array: np.ndarray
    offset: int = 0

    def __add__(self, distance: int) -> Pointer:
        return Pointer(self.array, self.offset + distance)

    def __getitem__(self, index: int) -> Any:
        return self.array[self.offset + index]

    def get_entries(self, count: int, stride: int = 1) -> np.ndarray:
        return self.array[self.offset :: stride][:count]


def _take_differences(order: int, x: Pointer, count: int, lag: int) -> np.ndarray:
    values = x.get_entries(count + order * lag)
    for _ in range(order):
        values = values[lag:] - values[:-lag]
    return values


def _compute_extremum(pooling: str, order: int, x: Pointer, count: int, lag: int) -> Any:
    return getattr(_take_differences(order, x, count, lag), pooling)(axis=0)


def _correlate_signs(x: Pointer, distance: int, count: int, x_total: Any, y_total: Any) -> Any:
    x_signs = np.sign(count * x.get_entries(count) - x_total)
    return (x_signs * np.sign(count * (x + distance).get_entries(count) - y_total)).sum(axis=0)


@dataclass(frozen=True)
class WindowRoutines:
    column_count: int
    count_bits: int  # 2 to this power is at least the window's step count

    @property
    def sample_bits(self) -> int:
        """The bits of a loaded sample. A second difference times a count then has 30."""
        return 28 - self.count_bits

    def _load_samples(self, x: Pointer, inputs: Pointer, count: int, channel: Pointer) -> Any:
        low, span, fill_value, shift = channel.get_entries(4)
        values = inputs.get_entries(count, self.column_count)
        samples = (values - low).clip(0, span) << shift
        samples = np.where(values == MISSING_INT32, fill_value % 2**32, samples)
        x.get_entries(count)[:] = samples >> (32 - self.sample_bits)
        return x.get_entries(count).sum(axis=0)

    def _compute_mad(self, order: int, x: Pointer, count: int, lag: int, total: Any) -> Any:
        gain = scale_multiplier(count, self.count_bits) // count
        deviations = gain * (count * _take_differences(order, x, count, lag) - total)
        return (deviations.clip(0) >> self.count_bits).sum(axis=0)

    def build_numpy_routines(self) -> dict[str, Any]:
        routines: dict[str, Any] = {
            "load_samples": self._load_samples,
            "sum_samples": lambda x, count: x.get_entries(count).sum(axis=0),
            "correlate_signs": _correlate_signs,
        }
        for order in range(len(_DIFFERENCE_SOURCES)):
            routines[f"compute_mad_{order}"] = partial(self._compute_mad, order)
            for pooling in ("max", "min"):
                routines[f"compute_{pooling}_{order}"] = partial(_compute_extremum, pooling, order)
        return routines

    def generate_c_routines(self) -> dict[str, str]:
        routines = {
            "load_samples": _LOAD_TEMPLATE.format(
                column_count=self.column_count, right_shift=32 - self.sample_bits
            ),
            "sum_samples": _SUM_SOURCE,
            "correlate_signs": _CORRELATION_SOURCE,
        }
        for order, difference in enumerate(_DIFFERENCE_SOURCES):
            routines[f"compute_mad_{order}"] = _MAD_TEMPLATE.format(
                name=f"compute_mad_{order}",
                difference=difference,
                count_bits=self.count_bits,
                max_doubled_multiplier=2**self.count_bits // 2,
            )
            for pooling, operator, initial_value in (("max", ">", -(2**30)), ("min", "<", 2**30)):
                name = f"compute_{pooling}_{order}"
                routines[name] = _EXTREMUM_TEMPLATE.format(
                    name=name, difference=difference, operator=operator, initial_value=initial_value
                )
        return routines
