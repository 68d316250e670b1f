"""Compilation of a trace to a `PackedNetwork`, which takes less flash than unrolled code.

It extends `IntegerCompiler`, which describes the inputs, rounds the sums and writes the outputs.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from evowire.integer.assignments import QuantizedValue
from evowire.integer.compiler import IntegerCompiler
from evowire.integer.packed_network import (
    LOG_FRACTION_BITS,
    MAX_INPUT_INDEX,
    MAX_TERM_COUNT,
    MAX_VALUE,
    PRODUCT_SHIFT,
    SIGNED_ZERO,
    Activation,
    InputKind,
    InputRecord,
    PackedNetwork,
    Record,
)
from evowire.integer.precision import PrecisionPlan, estimate_output_mse
from evowire.integer.quantization import Quantizer
from evowire.integer.routines import adjust_table_entries
from evowire.integer.softmax import EXP2_FRACTION_BITS
from evowire.integer.trace import LinearCombination, TraceStep, estimate_derivative
from evowire.integer.windows import WindowProgram
from evowire.network.neurons import apply_activation

_INPUT_KINDS = ("input", "window_feature")
_CURVE_BITS = range(3, 10)
_MIN_WEIGHT_BITS = 7
_GELU_FLOOR = -0.1875  # below the minimum of gelu


class UnpackableError(Exception):
    """The network needs a step, a size or a range that the tables cannot hold."""


@dataclass(frozen=True)
class _Curve:
    """A table of the activation `name` from -`half_width` to `half_width`."""

    name: str
    half_width: float
    scale: float  # of the entries, like `offset`
    offset: float

    @classmethod
    def from_name(cls, name: str, curve_bits: int) -> _Curve:
        if name == "gelu":  # Its entries have the argument's scale, so that it can continue.
            half_width = 1.5 + 0.35 * curve_bits
            return cls(name, half_width, half_width / SIGNED_ZERO, _GELU_FLOOR)
        half_width = math.pi if name == "sin" else 0.5 + 0.65 * curve_bits
        return cls(name, half_width, 2 / MAX_VALUE, -1.0)

    def compute_values(self, x: Any) -> np.ndarray:
        return apply_activation(self.name, x)

    def build_entries(self, curve_bits: int) -> np.ndarray:
        x = np.linspace(-self.half_width, self.half_width, 2 ** (curve_bits + 1) + 1)
        values = self.compute_values(x)
        if self.name != "sin":  # The ends stand for all that lies beyond them.
            values[[0, -1]] = (-1, 1) if self.name == "tanh" else (0, self.half_width)
        entries = (adjust_table_entries(values) - self.offset) / self.scale
        return np.asarray(np.rint(entries).clip(0, MAX_VALUE), np.int64)


def choose_curve_bits(steps: list[TraceStep], mse_budget: float) -> int:
    """Return the smallest table size whose interpolation adds at most `mse_budget` in `steps`."""
    unit_errors = dict.fromkeys(("tanh", "sin", "gelu"), 0.0)
    for step in steps:
        if step.kind in unit_errors:
            function = _Curve.from_name(step.kind, 0).compute_values
            curvatures = estimate_derivative(function, step.arguments[0].values, 2)
            unit_errors[step.kind] += estimate_output_mse(step, curvatures / 27)
    for curve_bits in _CURVE_BITS:
        mse = sum(
            error * (2 * _Curve.from_name(name, curve_bits).half_width / 2**curve_bits) ** 4
            for name, error in unit_errors.items()
        )
        if mse <= mse_budget:
            break
    return curve_bits


class Packer(IntegerCompiler):
    """Compiles `steps` on construction. It raises `UnpackableError` if they do not fit."""

    def __init__(
        self,
        steps: list[TraceStep],
        quantizers: tuple[list[Quantizer], list[Quantizer]],
        window: WindowProgram | None,
        logit_count: int,
        word_bits: int,
        curve_bits: int,
    ) -> None:
        """The first `logit_count` outputs become the last values. `quantizers` is (in, out)."""
        super().__init__(PrecisionPlan(set(), {}), *quantizers, window)
        self._curve_bits = curve_bits
        self._inputs: list[InputRecord] = []
        self._records: list[Record] = []
        self._indices_by_step: dict[TraceStep, int] = {}
        linear_sources = {
            source
            for step in steps
            if step.kind != "log"
            for argument in step.arguments
            for source in argument.terms
        }
        input_steps = [step for step in steps if step.kind in (*_INPUT_KINDS, "indicator", "log")]
        for step in input_steps:
            if step.kind == "log" or step in linear_sources:
                self._store_value(step, self._pack_input(step))
        if not self._inputs:
            raise UnpackableError
        steps = [step for step in steps if step not in input_steps]
        max_value_count = len(self._inputs) + len(steps) + sum(s.kind == "product" for s in steps)
        offset_bits = (2 * max_value_count - 1).bit_length()
        self._weight_bits = 16 if word_bits == 32 else 16 - offset_bits
        if self._weight_bits < _MIN_WEIGHT_BITS or max_value_count > 2**15:
            raise UnpackableError
        self._gelu_shift = self._choose_gelu_shift(steps)
        logit_steps = [s for s in steps if s.kind == "output" and s.parameters < logit_count]
        for step in steps:
            if step.kind != "output":
                self._store_value(step, self._pack_step(step))
            elif step not in logit_steps:
                self._compile_packed_output(step)
        for step in logit_steps:
            scale = self.output_quantizers[step.parameters].scale
            self._add_record(Activation.LINEAR, step.arguments[0], scale, -SIGNED_ZERO * scale)
        curves = {
            activation: _Curve.from_name(activation.name.lower(), curve_bits).build_entries(
                curve_bits
            )
            for activation in sorted({record.activation for record in self._records})
            if activation >= Activation.TANH
        }
        if not self._records:
            raise UnpackableError
        self.network = PackedNetwork(
            tuple(self._inputs),
            tuple(self._records),
            word_bits,
            self._weight_bits,
            curves,
            curve_bits,
            self._gelu_shift,
        )

    @property
    def _last_index(self) -> int:
        return len(self._inputs) + len(self._records) - 1

    def _store_value(self, step: TraceStep, value: QuantizedValue) -> None:
        self._indices_by_step[step] = self._last_index
        self._values_by_step[step] = value

    def _build_value(self, scale: float, offset: float, high: int = MAX_VALUE) -> QuantizedValue:
        return QuantizedValue(f"values[{self._last_index}]", 0, high, scale, offset)

    def _add_input(self, record: InputRecord, is_feature: bool) -> None:
        if self.window and not is_feature:  # With a window, the loop reads only `features`.
            record = replace(record, index=self.window.add_feature(f"inputs[{record.index}]"))
        if record.index > MAX_INPUT_INDEX:
            raise UnpackableError
        self._inputs.append(record)

    def _pack_input(self, step: TraceStep) -> QuantizedValue:
        if step.kind == "indicator":
            self._add_input(
                InputRecord(InputKind.INDICATOR, *self.input_locator.locate_indicator(step)), False
            )
            return self._build_value(1 / MAX_VALUE, 0.0)
        if step.kind == "log":
            return self._pack_log_input(step)
        raw = self.input_locator.describe_input(step)
        span = raw.high - raw.low
        shift = 32 - max(span, 1).bit_length()
        fill_value = int((raw.fill_value - raw.low) * 2.0 ** (shift - 16))
        record = InputRecord(InputKind.LINEAR, raw.index, raw.low, span, shift, fill_value)
        self._add_input(record, step.kind == "window_feature")
        scale = raw.scale * 2.0 ** (16 - shift)
        offset = raw.offset + raw.low * raw.scale + max(scale - raw.scale, 0) / 2
        return self._build_value(scale, offset, span << shift >> 16)

    def _pack_log_input(self, step: TraceStep) -> QuantizedValue:
        (x,) = step.arguments
        ((source, weight), *other_terms) = x.terms.items()
        if other_terms or source.kind not in _INPUT_KINDS or weight <= 0:
            raise UnpackableError
        raw = self.input_locator.describe_input(source)
        zero = -(x.constant / weight + raw.offset) / raw.scale  # the input whose argument is 0
        low = max(raw.low, round(zero) + 1)
        log_base, span = low - round(zero), max(raw.high - low, 0)
        if log_base + span >= 2**31:
            raise UnpackableError
        record = InputRecord(InputKind.LOG, raw.index, low, span, log_base=log_base)
        min_log, max_log = int(record.compute_log(0)), int(record.compute_log(span))
        fill_log = math.log2(1 + max(raw.fill_value - low, 0) / log_base) * 2**LOG_FRACTION_BITS
        shift = 32 - (max_log + 2).bit_length()
        fill_value = min(min_log + round(fill_log), max_log) << shift >> 16
        record = replace(record, shift=shift, fill_value=fill_value)
        self._add_input(record, source.kind == "window_feature")
        log_scale = math.log(2) / 2**LOG_FRACTION_BITS
        scale = log_scale * 2.0 ** (16 - shift)
        offset = math.log(weight * raw.scale * log_base) - min_log * log_scale
        return self._build_value(scale, offset + scale / 2)

    def _add_record(
        self, activation: Activation, x: LinearCombination, scale: float, offset: float
    ) -> None:
        """Append a record that applies `activation` to (`x` - `offset`) / `scale`."""
        max_weight = 2 ** (self._weight_bits - 1) - 1
        weights, bias, shift = self._round_sum(x, scale, offset, False, max_weight)
        indices = (self._indices_by_step[source] for source in x.terms)
        terms = tuple(term for term in zip(weights, indices, strict=True) if term[0])
        if activation == Activation.STEP:  # Only the sign matters.
            shift = max(shift, 0)
        if shift < 0 or len(terms) > MAX_TERM_COUNT:
            raise UnpackableError
        self._records.append(Record(activation, shift, bias, terms or ((0, 0),)))

    def _pack_range(self, x: LinearCombination, low: float, high: float) -> QuantizedValue:
        scale = max(high - low, 1e-30) / MAX_VALUE
        self._add_record(Activation.LINEAR, x, scale, low)
        return self._build_value(scale, low)

    def _measure_magnitude(self, x: LinearCombination) -> float:
        return max(*map(abs, self._estimate_range(x)), 1e-30)

    def _choose_gelu_shift(self, steps: list[TraceStep]) -> int:
        """Return the right shift under which twice the largest gelu output is still a value."""
        max_output = max((step.values.max() for step in steps if step.kind == "gelu"), default=0.0)
        max_entry = (
            2 * (max_output - _GELU_FLOOR) / _Curve.from_name("gelu", self._curve_bits).scale
        )
        return int(np.clip(math.ceil(math.log2(max_entry / MAX_VALUE)), 0, 15))

    def _pack_step(self, step: TraceStep) -> QuantizedValue:
        x = step.arguments[0]
        if step.kind == "clip":
            return self._pack_range(x, *np.clip(self._estimate_range(x), *step.parameters))
        if step.kind == "product":
            return self._pack_product(step)
        if step.kind == "heaviside":
            self._add_record(Activation.STEP, x, self._measure_magnitude(x) / 2**30, 0.0)
            return self._build_value(1 / MAX_VALUE, 0.0)
        if step.kind == "exp":
            max_exponent = self._choose_max_exponent(x)
            self._add_record(Activation.EXP, x, -math.log(2) / 2**EXP2_FRACTION_BITS, max_exponent)
            scale = math.exp(max_exponent) / (MAX_VALUE + 1)
            return self._build_value(scale, 0.0)
        curve = _Curve.from_name(step.kind, self._curve_bits)
        argument_scale = curve.half_width / SIGNED_ZERO
        self._add_record(Activation[step.kind.upper()], x, argument_scale, -curve.half_width)
        if step.kind == "gelu":
            return self._build_value(curve.scale * 2**self._gelu_shift, curve.offset)
        return self._build_value(curve.scale, curve.offset)

    def _pack_product(self, step: TraceStep) -> QuantizedValue:
        left, right = step.arguments
        margin = np.ptp(step.values)
        max_product = max(margin - step.values.min(), margin + step.values.max(), 1e-30)
        min_scale_product = max_product / SIGNED_ZERO / 2**PRODUCT_SHIFT  # of the factors' scales
        scale = self._measure_magnitude(right) / SIGNED_ZERO
        if left is right:
            activation = Activation.SQUARE
            left_scale = scale = max(scale, math.sqrt(min_scale_product))
        else:
            activation = Activation.PRODUCT
            left_scale = self._pack_left_factor(left)
            scale = max(scale, min_scale_product / abs(left_scale))
        self._add_record(activation, right, scale, -SIGNED_ZERO * scale)
        product_scale = left_scale * scale * 2**PRODUCT_SHIFT
        return self._build_value(product_scale, -SIGNED_ZERO * product_scale)

    def _pack_left_factor(self, x: LinearCombination) -> float:
        """Make `x` the last value, around `SIGNED_ZERO`, unless it is. Return its scale."""
        source, weight = next(iter(x.terms.items()))
        is_last = len(x.terms) == 1 and self._indices_by_step[source] == self._last_index
        if is_last and source.kind == "product" and not x.constant:
            return weight * self._values_by_step[source].scale
        scale = self._measure_magnitude(x) / SIGNED_ZERO
        self._add_record(Activation.LINEAR, x, scale, -SIGNED_ZERO * scale)
        return scale

    def _compile_packed_output(self, step: TraceStep) -> None:
        """Write an output as unrolled code on one value, since it may need more than 16 bits."""
        (x,) = step.arguments
        if len(x.terms) > 1:
            total = TraceStep("clip", (x,), x.values, ())
            self._store_value(total, self._pack_range(x, *self._estimate_range(x)))
            x = LinearCombination(x.trace, 0.0, {total: 1.0})
        for source in x.terms:
            self._values_by_step[source] = self.writer.bind_variable(self._values_by_step[source])
        self.compile_output(replace(step, arguments=(x,)))
