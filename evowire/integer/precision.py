"""Which steps of unrolled code need 64-bit sums, and how large its lookup tables must be."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from evowire.algebra import NUMPY_ALGEBRA
from evowire.integer.routines import AMPLITUDE_BITS, FRACTION_BITS, TABULATED_FUNCTIONS
from evowire.integer.trace import TraceStep, estimate_derivative

# The rounding error of a step with 32-bit sums, as a fraction of its standard deviation.
_NARROW_ROUNDING_ERROR = 6e-5
_TABLE_INDEX_BITS = range(2, 12)


@dataclass(frozen=True)
class TableFormat:
    index_bits: int  # log2 of the number of intervals
    is_wide: bool  # whether entries have 32 bits instead of 16

    @property
    def entry_bits(self) -> int:
        return 32 if self.is_wide else 16

    @property
    def argument_bits(self) -> int:
        return self.index_bits + FRACTION_BITS

    @property
    def amplitude_bits(self) -> int:
        return AMPLITUDE_BITS[self.is_wide]


@dataclass(frozen=True)
class PrecisionPlan:
    wide_steps: set[TraceStep]  # their values have more bits, and are summed in 64 bits
    table_formats: dict[str, TableFormat]  # by name of the tabulated function


def estimate_output_mse(step: TraceStep, noise: Any) -> float:
    """Return the mean squared output error that `noise` in the value of `step` causes."""
    return float(((step.output_gradient * noise) ** 2).sum(axis=0).mean())


def _estimate_max_deviation(step: TraceStep) -> float:
    """Return half the clip range of a linear input `step`, or else the range of `step.values`."""
    if step.kind in ("input", "window_feature") and step.parameters.log_offset is None:
        return float(step.parameters.clip_max - step.parameters.clip_min) / 2
    return float(np.ptp(step.values))


def plan_precision(steps: list[TraceStep], max_rms_error: float) -> PrecisionPlan:
    """Return which `steps` need 64-bit sums, and the table formats, to meet `max_rms_error`.

    Rounding and the lookup tables each get half of the mean squared error `max_rms_error`².
    """
    mse_budget = max_rms_error**2 / 2
    rounding_mse = {}
    for step in steps:
        if step.kind not in ("indicator", "heaviside", "output"):
            magnitude = max(step.values.std(), _estimate_max_deviation(step) / 16)
            rounding_mse[step] = estimate_output_mse(step, _NARROW_ROUNDING_ERROR * magnitude)
    sorted_steps = sorted(rounding_mse, key=rounding_mse.__getitem__)
    cumulative_mse = np.cumsum([rounding_mse[step] for step in sorted_steps])
    wide_steps = set(sorted_steps[np.searchsorted(cumulative_mse, mse_budget) :])

    steps_by_function = {}
    for function_name in TABULATED_FUNCTIONS:
        function_steps = [step for step in steps if step.kind == function_name]
        if function_steps:
            steps_by_function[function_name] = function_steps
    table_formats = {
        function_name: _choose_table_format(
            function_name, function_steps, mse_budget / len(steps_by_function)
        )
        for function_name, function_steps in steps_by_function.items()
    }
    return PrecisionPlan(wide_steps, table_formats)


def _choose_table_format(
    function_name: str, steps: list[TraceStep], mse_budget: float
) -> TableFormat:
    """Return the smallest table format for `function_name` that meets `mse_budget` in `steps`.

    The budget limits the estimated output MSE from interpolation and from entry rounding
    separately. If no size or entry width meets it, the largest is used.
    """
    # Linear interpolation between entries h apart has an error of h²/27 × the second derivative.
    domain_end = TABULATED_FUNCTIONS[function_name].domain_end
    single_interval_mse = sum(
        estimate_output_mse(step, _estimate_second_derivative(step) * domain_end**2 / 27)
        for step in steps
    )
    index_bits = next(
        (bits for bits in _TABLE_INDEX_BITS if single_interval_mse / 16**bits <= mse_budget),
        _TABLE_INDEX_BITS[-1],
    )
    entry_error = 2.0 ** -AMPLITUDE_BITS[False] * (3.2 if function_name == "log" else 0.4)
    narrow_entry_errors = []
    for step in steps:
        amplitude = 4 * step.values.max() if function_name == "exp" else 1
        narrow_entry_errors.append(estimate_output_mse(step, entry_error * amplitude))
    return TableFormat(index_bits, is_wide=sum(narrow_entry_errors) > mse_budget)


def _estimate_second_derivative(step: TraceStep) -> Any:
    """Return the second derivative of the value of `step` with respect to its table's argument."""
    if step.kind == "exp":
        return step.values * np.log(2) ** 2
    if step.kind == "log":
        return 0.55
    return estimate_derivative(getattr(NUMPY_ALGEBRA, step.kind), step.arguments[0].values, 2)
