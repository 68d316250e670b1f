"""Compilation of a trace to assignments in integer arithmetic.

Every value has bounds that hold for any input, and each sum's shift is chosen so that those
bounds cannot overflow it. A value that could leave its range is clipped.
"""

import math
from dataclasses import dataclass, replace
from functools import partialmethod

import numpy as np

from evowire.integer.assignments import AssignmentWriter, QuantizedValue
from evowire.integer.input_locator import InputLocator
from evowire.integer.precision import PrecisionPlan
from evowire.integer.quantization import MAX_MAGNITUDE, Quantizer
from evowire.integer.routines import MISSING_INT32, TABULATED_FUNCTIONS
from evowire.integer.trace import LinearCombination, TraceStep
from evowire.integer.windows import WindowProgram

# A value saturates this many times its calibration range beyond either end of that range.
_SATURATION_MARGIN = 1.0
# The next three are keyed by `is_wide`. The weights get the remaining bits of a sum.
_STD_BITS = {False: 13, True: 22}  # for a value's standard deviation
_BOUND_BITS = {False: 17, True: 28}  # for a value's bounds
_MAX_FACTOR_MAGNITUDE = {False: 46_000, True: 2**28}  # for each factor of a product
_MAX_EXP_SHIFT = 30  # after this many right shifts, the result of exp is 0


@dataclass(frozen=True)
class _Term:
    source: TraceStep
    value: QuantizedValue
    weight: float


class IntegerCompiler:
    def __init__(
        self,
        precision: PrecisionPlan,
        input_quantizers: list[Quantizer],
        output_quantizers: list[Quantizer],
        window: WindowProgram | None,
    ) -> None:
        self.precision = precision
        self.output_quantizers = output_quantizers
        self.window = window
        self.writer = AssignmentWriter()
        self.input_locator = InputLocator(input_quantizers, window)
        self._values_by_step: dict[TraceStep, QuantizedValue] = {}
        self._is_wide = False

    def compile_step(self, step: TraceStep) -> None:
        self._is_wide = step in self.precision.wide_steps
        compilers_by_kind = {
            "indicator": self.compile_indicator,
            "window_feature": self.compile_input,
            "input": self.compile_input,
            "clip": self.compile_clip,
            "heaviside": self.compile_heaviside,
            "product": self.compile_product,
            "tanh": self.compile_tanh,
            "erf": self.compile_erf,
            "sin": self.compile_sin,
            "exp": self.compile_exp,
            "log": self.compile_log,
            "output": self.compile_output,
        }
        self._values_by_step[step] = self.writer.bind_variable(compilers_by_kind[step.kind](step))

    def _get_terms(self, x: LinearCombination) -> list[_Term]:
        return [
            _Term(source, self._values_by_step[source], weight)
            for source, weight in x.terms.items()
        ]

    def _estimate_range(self, x: LinearCombination) -> tuple[float, float]:
        """Return (low, high) for `x` in real units, from the bounds of its terms.

        Each is at most `_SATURATION_MARGIN` times the range of `x.values` outside that range,
        unless `x.values` is constant.
        """
        term_lows, term_highs = [], []
        for term in self._get_terms(x):
            value = term.value
            term_low, term_high = sorted(
                term.weight * (value.offset + value.scale * bound)
                for bound in (value.low, value.high)
            )
            term_lows.append(term_low)
            term_highs.append(term_high)
        low = x.constant + sum(term_lows)
        high = x.constant + sum(term_highs)
        observed_min, observed_max = x.values.min(), x.values.max()
        margin = _SATURATION_MARGIN * (observed_max - observed_min) or math.inf
        return max(low, observed_min - margin), min(high, observed_max + margin)

    def _round_sum(
        self,
        x: LinearCombination,
        scale: float,
        offset: float,
        is_wide: bool,
        max_weight: float = math.inf,
    ) -> tuple[list[int], int, int]:
        """Return the weights, bias and right shift that compute (`x` - `offset`) / `scale`.

        The shift is the largest under which no input overflows the sum. It may be negative.
        """
        terms = self._get_terms(x)
        operands = [term.value for term in terms]
        factors = [term.weight * term.value.scale / scale for term in terms]
        operand_means = [
            (term.source.mean - term.value.offset) / term.value.scale for term in terms
        ]
        target_mean = (x.values.mean() - offset) / scale
        real_bias = target_mean - _sum_products(factors, operand_means)
        shift = _choose_initial_shift(factors, operands, real_bias, is_wide)
        if max_weight < math.inf and any(factors):
            shift = min(shift, math.floor(math.log2(max_weight / max(map(abs, factors)))))
        overflow_limit = 2 ** (63 if is_wide else 31) - 1
        while True:
            weights = [round(factor * 2.0**shift) for factor in factors]
            # The bias cancels the weights' mean rounding error, and makes the shift round.
            weighted_mean = _sum_products(weights, operand_means)
            rounding = 0.5 if shift > 0 else 0.0
            bias = round((target_mean + rounding) * 2.0**shift - weighted_mean - rounding)
            magnitude = sum(
                abs(weight) * operand.max_magnitude
                for weight, operand in zip(weights, operands, strict=True)
            )
            if abs(bias) + magnitude < overflow_limit:
                return weights, bias, shift
            shift -= 1

    def _compile_sum(
        self, x: LinearCombination, scale: float, offset: float, low: int, high: int
    ) -> QuantizedValue:
        """Return (`x` - `offset`) / `scale` as an integer, clipped to `low` and `high`."""
        is_wide = self._is_wide or not self.precision.wide_steps.isdisjoint(x.terms)
        weights, bias, shift = self._round_sum(x, scale, offset, is_wide)
        summands = [
            (weight, self._values_by_step[source])
            for weight, source in zip(weights, x.terms, strict=True)
            if weight
        ]
        sum_min = sum_max = bias
        for weight, operand in summands:
            sum_min += min(weight * operand.low, weight * operand.high)
            sum_max += max(weight * operand.low, weight * operand.high)
        expression = self.writer.format_sum(summands, bias, is_wide)
        value = self.writer.shift_and_clip(expression, sum_min, sum_max, shift, low, high, is_wide)
        return replace(value, scale=scale, offset=offset)

    def _quantize_to_range(
        self,
        x: LinearCombination,
        low: float,
        high: float,
        offset: float,
        max_magnitude: float,
        reference_scale: float = 0.0,
    ) -> QuantizedValue:
        """Return `x`, clipped to the real bounds `low` and `high`, as an integer around `offset`.

        The scale maps the bounds into ±`max_magnitude`. If `x` has one term, the scale is rounded
        up to that term's scale times a power of two. `reference_scale` (if 0, the standard
        deviation of `x`) then sets the resolution to which a coarse term is scaled up.
        """
        scale = max(high - offset, offset - low, 1e-30) / max_magnitude
        terms = self._get_terms(x)
        if len(terms) == 1:  # a power of two times the term's scale needs no multiplication
            (term,) = terms
            term_scale = abs(term.weight) * term.value.scale
            # The scale of an indicator or a count is too coarse to represent the constant.
            resolution = (reference_scale or x.values.std()) / 2 ** (_STD_BITS[self._is_wide] - 2)
            min_scale = max(scale, min(term_scale, resolution))
            scale = term_scale * 2.0 ** math.ceil(math.log2(min_scale / term_scale))
        integer_low, integer_high = (
            min(max(round((bound - offset) / scale), -MAX_MAGNITUDE), MAX_MAGNITUDE)
            for bound in (low, high)
        )
        return self._compile_sum(x, scale, offset, integer_low, integer_high)

    def _choose_max_magnitude(self, values: np.ndarray, max_deviation: float) -> float:
        """Return the integer magnitude that represents the real distance `max_deviation`.

        The standard deviation of `values` gets `_STD_BITS` bits, unless the magnitude would then
        exceed `_BOUND_BITS` bits.
        """
        std = max(values.std(), 1e-9 * max_deviation, 1e-30)
        magnitude = 2 ** _STD_BITS[self._is_wide] * max_deviation / std
        return float(min(magnitude, 2 ** _BOUND_BITS[self._is_wide])) + 1

    def _reduce_bit_width(
        self, value: QuantizedValue, calibration_values: np.ndarray
    ) -> QuantizedValue:
        """Return `value` right-shifted so that its magnitude is within `_choose_max_magnitude`.

        That bound depends on the standard deviation of `calibration_values`, the real values of
        `value`. It leaves bits for the weights of later sums.
        """
        max_deviation = value.max_magnitude * value.scale
        target_magnitude = self._choose_max_magnitude(calibration_values, max_deviation)
        shift = math.ceil(math.log2(value.max_magnitude / target_magnitude))
        if shift <= 0:
            return value
        self.writer.operation_counts["shift"] += 1
        scale = value.scale * 2**shift
        offset = value.offset + (scale - value.scale) / 2  # the shift rounds down
        expression = f"({value.expression}) >> {shift}"
        return QuantizedValue(expression, value.low >> shift, value.high >> shift, scale, offset)

    def _format_table_call(self, routine: str, function_name: str, *arguments: str | int) -> str:
        """Return a call of `routine` on the lookup table of `function_name`."""
        entry_bits = self.precision.table_formats[function_name].entry_bits
        return self.writer.format_call(
            f"{routine}_{entry_bits}", f"@{function_name}_table", *arguments
        )

    def _choose_max_exponent(self, x: LinearCombination) -> float:
        """Return the value of `x` at which its exponential saturates."""
        # A coarse scale can round the estimated upper bound to below the observed maximum.
        observed_max = x.values.max()
        _, estimated_max = self._estimate_range(x)
        exponent_limit = observed_max + math.log(1 + 3 * _SATURATION_MARGIN)
        return float(np.clip(estimated_max, observed_max, exponent_limit).clip(-80, 80))

    # The methods below compile one kind of step each.

    def compile_indicator(self, step: TraceStep) -> QuantizedValue:
        self.writer.operation_counts["comparison"] += 1
        input_index, code = self.input_locator.locate_indicator(step)
        literal = "-2147483647 - 1" if code == MISSING_INT32 else code
        return QuantizedValue(f"inputs[{input_index}] == {literal}", 0, 1, 1.0)

    def compile_input(self, step: TraceStep) -> QuantizedValue:
        raw = self.input_locator.describe_input(step)
        if step.kind == "window_feature":
            expression = self.writer.format_call(
                "clip", f"features[{raw.index}]", raw.low, raw.high
            )
        else:
            expression = self.writer.format_call(
                "read_input", f"inputs[{raw.index}]", round(raw.fill_value), raw.low, raw.high
            )
        value = QuantizedValue(expression, raw.low, raw.high, raw.scale, raw.offset)
        return self._center_input(value, step)

    def _center_input(self, value: QuantizedValue, step: TraceStep) -> QuantizedValue:
        if step.parameters.log_offset is not None:  # small values must keep their precision
            return value
        midpoint = (value.low + value.high) // 2
        if abs(midpoint) > (value.high - value.low) // 4:
            value = QuantizedValue(
                f"{value.expression} - ({self.writer.format_literal(midpoint)})",
                value.low - midpoint,
                value.high - midpoint,
                value.scale,
                value.offset + midpoint * value.scale,
            )
        return self._reduce_bit_width(value, step.values)

    def compile_clip(self, step: TraceStep) -> QuantizedValue:
        (x,) = step.arguments
        low, high = np.clip(self._estimate_range(x), *step.parameters)
        max_magnitude = self._choose_max_magnitude(step.values, (high - low) / 2)
        return self._quantize_to_range(x, low, high, (low + high) / 2, max_magnitude)

    def compile_heaviside(self, step: TraceStep) -> QuantizedValue:
        self.writer.operation_counts["comparison"] += 1
        (x,) = step.arguments
        argument = self._quantize_to_range(x, *self._estimate_range(x), 0.0, MAX_MAGNITUDE)
        return QuantizedValue(f"{self.writer.bind_variable(argument).expression} > 0", 0, 1, 1.0)

    def compile_product(self, step: TraceStep) -> QuantizedValue:
        max_factor = _MAX_FACTOR_MAGNITUDE[self._is_wide]
        factors = {}
        for x in dict.fromkeys(step.arguments):
            factor = self._quantize_to_range(x, *self._estimate_range(x), 0.0, max_factor)
            factors[x] = self.writer.bind_variable(factor)
        left, right = (factors[x] for x in step.arguments)
        bound_products = [
            left.low * right.low,
            left.low * right.high,
            left.high * right.low,
            left.high * right.high,
        ]
        min_value = 0 if left is right else min(bound_products)
        max_value = max(bound_products)
        scale = left.scale * right.scale
        margin = _SATURATION_MARGIN * np.ptp(step.values) or math.inf
        low = max(min_value, (step.values.min() - margin) / scale)
        high = min(max_value, (step.values.max() + margin) / scale)
        magnitude = max(-low, high, 1)
        target_magnitude = self._choose_max_magnitude(step.values, magnitude * scale)
        shift = max(math.ceil(math.log2(magnitude / target_magnitude)), 0)
        if self._is_wide:
            self.writer.operation_counts["wide sum"] += 1
            expression = self.writer.format_call("multiply64", left.expression, right.expression)
        else:
            self.writer.operation_counts["product"] += 1
            expression = f"{left.expression} * {right.expression}"
        clip_min, clip_max = sorted((int(low) >> shift, int(high) >> shift))
        value = self.writer.shift_and_clip(
            expression, min_value, max_value, shift, clip_min, clip_max, self._is_wide
        )
        return replace(value, scale=scale * 2**shift, offset=scale * (2**shift - 1) / 2)

    def _compile_table_lookup(self, routine: str, step: TraceStep) -> QuantizedValue:
        (x,) = step.arguments
        table_format = self.precision.table_formats[step.kind]
        domain_size = 2**table_format.argument_bits
        argument_scale = TABULATED_FUNCTIONS[step.kind].domain_end / domain_size
        argument = self._compile_sum(x, argument_scale, 0.0, -MAX_MAGNITUDE, MAX_MAGNITUDE)
        # `evaluate_odd` takes the maximum argument, and `evaluate_periodic` half the period.
        limit = domain_size - 1 if routine == "evaluate_odd" else domain_size
        expression = self._format_table_call(routine, step.kind, argument.expression, limit)
        max_entry = 2**table_format.amplitude_bits - 1
        value = QuantizedValue(expression, -max_entry, max_entry, 1 / max_entry)
        return self._reduce_bit_width(value, step.values)

    compile_tanh = compile_erf = partialmethod(_compile_table_lookup, "evaluate_odd")
    compile_sin = partialmethod(_compile_table_lookup, "evaluate_periodic")

    def compile_exp(self, step: TraceStep) -> QuantizedValue:
        """Return the exponential as a fixed-point fraction of its maximum value."""
        (x,) = step.arguments
        table_format = self.precision.table_formats["exp"]
        argument_bits = table_format.argument_bits
        max_exponent = self._choose_max_exponent(x)
        argument_scale = math.log(2) / 2**argument_bits
        argument = self._compile_sum(
            x * -1.0, argument_scale, -max_exponent, 0, _MAX_EXP_SHIFT << argument_bits
        )
        expression = self._format_table_call(
            "evaluate_exp2", "exp", argument.expression, argument_bits
        )
        max_entry = 2**table_format.amplitude_bits - 1
        scale = math.exp(max_exponent) / max_entry
        value = QuantizedValue(expression, 0, max_entry, scale, scale / 2)
        # A wide value keeps all its bits, for the relative accuracy of small values.
        return value if self._is_wide else self._reduce_bit_width(value, step.values)

    def compile_log(self, step: TraceStep) -> QuantizedValue:
        (x,) = step.arguments
        table_format = self.precision.table_formats["log"]
        term_highs = []
        for term in self._get_terms(x):
            bound = term.value.high if term.weight > 0 else term.value.low
            term_highs.append(term.weight * (term.value.offset + term.value.scale * bound))
        upper_bound = x.constant + sum(term_highs)
        argument = self._quantize_to_range(x, 0.0, upper_bound, 0.0, MAX_MAGNITUDE, x.values.min())
        if argument.low < 1:
            clip_call = self.writer.format_call("clip", argument.expression, 1, MAX_MAGNITUDE)
            argument = replace(argument, expression=clip_call, low=1)
        expression = self._format_table_call(
            "evaluate_log2",
            "log",
            argument.expression,
            table_format.argument_bits,
            table_format.amplitude_bits,
        )
        # The routine normalizes its argument by shifts of 4 bits, and then of 1 bit.
        shifts = np.floor(np.log2(MAX_MAGNITUDE * argument.scale / x.values).clip(0, 30))
        self.writer.operation_counts["each doubling"] += round(np.mean(shifts // 4 + shifts % 4))
        steps_per_octave = 2 ** (table_format.amplitude_bits - 4)
        low, high = (
            (max(bound, 1).bit_length() - 30) * steps_per_octave
            for bound in (argument.low, argument.high)
        )
        scale = math.log(2) / steps_per_octave
        offset = math.log(argument.scale * 2**29) + scale / 2
        value = QuantizedValue(expression, low, high + steps_per_octave, scale, offset)
        return self._reduce_bit_width(value, step.values)

    def compile_output(self, step: TraceStep) -> QuantizedValue:
        (x,) = step.arguments
        output_index = step.parameters
        quantizer = self.output_quantizers[output_index]
        value = self._compile_sum(
            x, quantizer.scale, quantizer.raw_origin, *quantizer.integer_bounds
        )
        self.writer.assign_output(output_index, value)
        return replace(value, expression="none")


def _sum_products(weights: list[float] | list[int], values: list[float]) -> float:
    return sum(weight * value for weight, value in zip(weights, values, strict=True))


def _choose_initial_shift(
    factors: list[float], operands: list[QuantizedValue], bias: float, is_wide: bool
) -> int:
    """Return the number of fractional bits to try first when rounding `factors` to integers.

    It is chosen so that Σ factor × operand + `bias` fits in int32, or with `is_wide` in int64.
    It ignores rounding, so the caller must still check for overflow. It may be negative.
    """
    magnitude = sum(
        abs(factor) * operand.max_magnitude
        for factor, operand in zip(factors, operands, strict=True)
    )
    accumulator_bits = 62 if is_wide else 30.99
    max_shift = 60 if is_wide else 30
    shift = min(math.floor(accumulator_bits - math.log2(magnitude + abs(bias) + 1)), max_shift)
    if is_wide and factors:  # each weight must fit in int32
        shift = min(shift, math.floor(30 - math.log2(max(map(abs, factors)))))
    if len(factors) == 1:
        mantissa, _ = math.frexp(abs(factors[0]) * (1 + 1e-12))
        if mantissa < 0.5 + 1e-9:  # the factor is a power of two, so a shift alone applies it
            shift = min(shift, max(-round(math.log2(abs(factors[0]))), 0))
    return shift
