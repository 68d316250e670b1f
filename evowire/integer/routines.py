"""The routines and lookup tables that an integer network uses, in C and in NumPy.

A network's assignments are valid in both languages. In C, `@` is a placeholder for the prefix.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from evowire.algebra import NUMPY_ALGEBRA

MISSING_INT32 = -(2**31)  # the code of a missing value
FRACTION_BITS = 12  # bits of the interpolation fraction between two table entries
AMPLITUDE_BITS = {False: 15, True: 28}  # magnitude bits of a table entry, keyed by `is_wide`


@dataclass(frozen=True)
class LookupTable:
    entries: np.ndarray
    entry_bits: int
    is_unsigned: bool = False


def adjust_table_entries(values: np.ndarray) -> np.ndarray:
    """Return every second of `values`, adjusted so that interpolating them has no mean error."""
    midpoint_errors = values[1::2] - (values[:-1:2] + values[2::2]) / 2
    entries = values[::2] + np.r_[0, midpoint_errors[1:] + midpoint_errors[:-1], 0] / 3
    if (np.diff(values) >= 0).all():  # Monotonic constraints rely on the table increasing too.
        entries = np.maximum.accumulate(entries.clip(values[0], values[-1]))
    return np.asarray(entries)


@dataclass(frozen=True)
class TabulatedFunction:
    """A function on 0 to `domain_end`, with values from -1 to 1, that a lookup table stores."""

    function: Callable[[Any], Any]
    domain_end: float

    def build_table_entries(self, index_bits: int, is_wide: bool) -> np.ndarray:
        """Return 2^`index_bits` + 1 entries with `AMPLITUDE_BITS[is_wide]` fraction bits."""
        x = np.linspace(0, self.domain_end, 2 ** (index_bits + 1) + 1)
        entries = adjust_table_entries(self.function(x))
        max_entry = 2 ** AMPLITUDE_BITS[is_wide] - 1
        return np.asarray(np.rint(entries * max_entry).clip(-max_entry, max_entry), np.int64)


TABULATED_FUNCTIONS = {
    "tanh": TabulatedFunction(np.tanh, 6.0),  # tanh(6) and erf(3.2) equal 1 to 16 bits
    "erf": TabulatedFunction(lambda x: NUMPY_ALGEBRA.erf(x), 3.2),
    "sin": TabulatedFunction(np.sin, np.pi),
    "exp": TabulatedFunction(lambda x: 2.0**-x, 1.0),  # for the fractional part of an exponent
    "log": TabulatedFunction(lambda x: np.log2(1 + x), 1.0),  # for a mantissa
}


def _read_input(x: Any, fill_value: int, low: int, high: int) -> Any:
    return np.clip(np.where(x == MISSING_INT32, fill_value, x), low, high)


def _interpolate_table(table: np.ndarray, x: Any) -> Any:
    index = x >> FRACTION_BITS
    fraction = x & (2**FRACTION_BITS - 1)
    return table[index] + ((table[index + 1] - table[index]) * fraction >> FRACTION_BITS)


def _evaluate_odd(table: np.ndarray, x: Any, max_argument: int) -> Any:
    """Return `table` interpolated at min(|`x`|, `max_argument`), negated where `x` < 0."""
    return np.where(x < 0, -1, 1) * _interpolate_table(table, np.minimum(np.abs(x), max_argument))


def _evaluate_periodic(table: np.ndarray, x: Any, half_period: int) -> Any:
    """Return `table` interpolated at `x` modulo `half_period`, negated in odd half periods.

    `half_period` must be a power of two.
    """
    return np.where(x & half_period, -1, 1) * _interpolate_table(table, x & (half_period - 1))


def _evaluate_exp2(table: np.ndarray, x: Any, argument_bits: int) -> Any:
    """Return 2^-`x` in the scale of `table`, for `x` ≥ 0 with `argument_bits` fractional bits."""
    return _interpolate_table(table, x & (2**argument_bits - 1)) >> (x >> argument_bits)


def _evaluate_log2(table: np.ndarray, x: Any, argument_bits: int, amplitude_bits: int) -> Any:
    """Return log2(`x` / 2^29) with `amplitude_bits` - 4 fractional bits."""
    _, bit_length = np.frexp(x)
    shift = 30 - bit_length.astype(np.int64)
    mantissa = ((x << shift) - 2**29) >> (29 - argument_bits)
    return (_interpolate_table(table, mantissa) >> 4) - shift * 2 ** (amplitude_bits - 4)


NUMPY_ROUTINES = {
    "clip": np.clip,
    "clip64": np.clip,
    "read_input": _read_input,
    "multiply64": lambda x, y: x * y,
    "evaluate_odd_16": _evaluate_odd,
    "evaluate_odd_32": _evaluate_odd,
    "evaluate_periodic_16": _evaluate_periodic,
    "evaluate_periodic_32": _evaluate_periodic,
    "evaluate_exp2_16": _evaluate_exp2,
    "evaluate_exp2_32": _evaluate_exp2,
    "evaluate_log2_16": _evaluate_log2,
    "evaluate_log2_32": _evaluate_log2,
}

_CLIP_TEMPLATE = """\
int32_t @clip{suffix}({argument_type} x, int32_t low, int32_t high)
{{
    return x < low ? low : x > high ? high : (int32_t)x;
}}"""
_MULTIPLY64_SOURCE = """\
int64_t @multiply64(int32_t x, int32_t y)
{
    return (int64_t)x * y;
}"""
_READ_INPUT_SOURCE = """\
int32_t @read_input(int32_t x, int32_t fill_value, int32_t low, int32_t high)
{
    return x < low ? (x == -2147483647 - 1 ? fill_value : low) : x > high ? high : x;
}"""
_TABLE_ROUTINE_TEMPLATES = {
    "interpolate": """\
int32_t @interpolate_{bits}(const int{bits}_t *table, int32_t x)
{{
    const int{bits}_t *address = table + (x >> {fraction_bits});
    int32_t entry = @READ_{bits}(address);
    return entry + (int32_t)(
        ({product_type})(@READ_{bits}(address + 1) - entry) * (x & {mask}) >> {fraction_bits});
}}""",
    "evaluate_odd": """\
int32_t @evaluate_odd_{bits}(const int{bits}_t *table, int32_t x, int32_t max_argument)
{{
    int32_t magnitude = x < 0 ? -x : x;
    int32_t y = @interpolate_{bits}(table, magnitude > max_argument ? max_argument : magnitude);
    return x < 0 ? -y : y;
}}""",
    "evaluate_periodic": """\
int32_t @evaluate_periodic_{bits}(const int{bits}_t *table, int32_t x, int32_t half_period)
{{
    int32_t y = @interpolate_{bits}(table, x & (half_period - 1));
    return x & half_period ? -y : y;
}}""",
    "evaluate_exp2": """\
int32_t @evaluate_exp2_{bits}(const int{bits}_t *table, int32_t x, int argument_bits)
{{
    return @interpolate_{bits}(table, x & (((int32_t)1 << argument_bits) - 1))
        >> (x >> argument_bits);
}}""",
    "evaluate_log2": """\
int32_t @evaluate_log2_{bits}(
    const int{bits}_t *table, int32_t x, int argument_bits, int amplitude_bits)
{{
    int32_t shift = 0;
    for (; x >> 25 == 0; x <<= 4) shift += 4;
    for (; x >> 29 == 0; x <<= 1) shift++;
    x = @interpolate_{bits}(table, (x - ((int32_t)1 << 29)) >> (29 - argument_bits));
    return (x >> 4) - (shift << (amplitude_bits - 4));
}}""",
}


def _generate_c_routines() -> dict[str, str]:
    """Return the C source of each routine by name, with each callee before its callers."""
    routines = {
        "clip": _CLIP_TEMPLATE.format(suffix="", argument_type="int32_t"),
        "clip64": _CLIP_TEMPLATE.format(suffix="64", argument_type="int64_t"),
        "multiply64": _MULTIPLY64_SOURCE,
        "read_input": _READ_INPUT_SOURCE,
    }
    for name, template in _TABLE_ROUTINE_TEMPLATES.items():
        for entry_bits in (16, 32):
            routines[f"{name}_{entry_bits}"] = template.format(
                bits=entry_bits,
                product_type=f"int{2 * entry_bits}_t",
                fraction_bits=FRACTION_BITS,
                mask=2**FRACTION_BITS - 1,
            )
    return routines


C_ROUTINES = _generate_c_routines()
