"""The formulas from a raw value to a scaled input, and from a scaled output to a prediction.

`predict` and every export evaluate them, each with its own `algebra`, which implements the
operations. A `Value` is one column or all columns. For all columns, the parameters are vectors, and
`algebra` applies `log`, `exp` and `clip_value` to the logarithmic columns only.
"""

from typing import Protocol

import numpy as np

from evowire.algebra import Value

MAX_LOG = 80.0  # a logarithmic prediction is clipped here, so that it stays finite in float32
_MIN_LOG = -10 * MAX_LOG  # exp gives 0 here in float64; not every notation can write infinity


class InputAlgebra(Protocol):
    def log(self, x: Value) -> Value: ...


class OutputAlgebra(Protocol):
    def exp(self, x: Value) -> Value: ...
    def clip_value(self, x: Value, low: Value, high: Value) -> Value: ...
    def maximum(self, x: Value, floor: Value) -> Value: ...


def scale_input(
    x: Value, algebra: InputAlgebra, *, log_offset: Value | None, shift: Value, scale: Value
) -> Value:
    """Standardise the imputed and clipped `x`, after a logarithm unless `log_offset` is None."""
    if log_offset is not None:
        if np.any(log_offset):
            x = x + log_offset
        x = algebra.log(x)
    return (x - shift) / scale


def decode_output(
    output: Value,
    algebra: OutputAlgebra,
    *,
    scale: Value,
    shift: Value,
    is_log: bool,
    base: Value | None = None,
    floor: Value | None = None,
) -> Value:
    """Return the prediction for a scaled `output`, in the target's units."""
    value = output * scale + shift
    if is_log:
        value = algebra.exp(algebra.clip_value(value, _MIN_LOG, MAX_LOG))
    return apply_base_and_floor(value, algebra, base=base, floor=floor)


def apply_base_and_floor(
    value: Value, algebra: OutputAlgebra, *, base: Value | None, floor: Value | None
) -> Value:
    """Add a forecast's `base`, then clip below at `floor`. None skips either step."""
    if base is not None:
        value = value + base
    if floor is not None:
        value = algebra.maximum(value, floor)
    return value


class NumPyOutputAlgebra:
    """An in-place `OutputAlgebra` for arrays `x` of shape (..., targets).

    `exp` and `clip_value` change only the columns in which `log_mask` is True.
    """

    def __init__(self, log_mask: list[bool]) -> None:
        self.log_indices = [index for index, is_log in enumerate(log_mask) if is_log]

    def exp(self, x: np.ndarray) -> np.ndarray:
        x[..., self.log_indices] = np.exp(x[..., self.log_indices])
        return x

    def clip_value(self, x: np.ndarray, low: float, high: float) -> np.ndarray:
        for index in self.log_indices:
            column = x[..., index]
            column.clip(low, high, out=column)
        return x

    def maximum(self, x: np.ndarray, floor: list[float]) -> np.ndarray:
        """Clip `x` below at `floor`, which is -inf for a target that may be negative."""
        for index, minimum in enumerate(floor):
            if minimum > -np.inf:
                np.maximum(x[..., index], minimum, out=x[..., index])
        return x
