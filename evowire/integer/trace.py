"""A prediction as a sequence of primitive steps, each with its values on the calibration rows.

Sums stay symbolic until a step needs one, so scale factors and biases fold into the weights.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial, partialmethod
from typing import Any

import numpy as np

from evowire.algebra import NUMPY_ALGEBRA
from evowire.data.schema import Schema
from evowire.data.schema_fields import InputFeature
from evowire.network.neurons import apply_activation

# A gradient for each output would take memory of steps × outputs × rows. So the outputs are added
# into this many buckets with random signs (a count sketch), which keeps the expected sum of
# squares over the outputs. With no more outputs than buckets it is exact.
_SKETCH_BUCKET_COUNT = 4
_MIN_STEP_STEEPNESS = 100.0  # the standard deviation of the argument of a tanh that is a comparison
_TANH_SATURATION = 4.5  # beyond it, tanh is within 3e-4 of ±1
_MIN_RESOLVED_FRACTION = 1e-8  # of a value's maximum; a smaller value rounds to 0


@dataclass(eq=False)
class TraceStep:
    kind: str  # selects the `compile_*` method of `IntegerCompiler`
    arguments: tuple[LinearCombination, ...]
    values: np.ndarray  # on the calibration rows
    partial_derivatives: tuple[Any, ...]  # of the value with respect to each argument
    parameters: Any = None
    # The gradient of the sketched, weighted outputs with respect to the value: (buckets, rows).
    output_gradient: Any = 0.0

    @cached_property
    def mean(self) -> float:
        return float(self.values.mean())


@dataclass(frozen=True, eq=False)
class LinearCombination:
    trace: Trace
    constant: float
    terms: dict[TraceStep, float] = field(default_factory=dict)

    @cached_property
    def values(self) -> np.ndarray:
        constants = np.full(len(self.trace.raw_rows), self.constant)
        return sum((weight * step.values for step, weight in self.terms.items()), constants)

    def __add__(self, value: Any) -> LinearCombination:
        other = self.trace.make_constant(value)
        terms = dict(self.terms)
        for step, weight in other.terms.items():
            total_weight = terms.pop(step, 0.0) + weight
            if total_weight:
                terms[step] = total_weight
        return LinearCombination(self.trace, self.constant + other.constant, terms)

    def __sub__(self, value: Any) -> LinearCombination:
        return self + self.trace.make_constant(value) * -1.0

    def __mul__(self, value: Any) -> LinearCombination:
        other = self.trace.make_constant(value)
        if not other.terms:
            factor = other.constant
            terms = {step: weight * factor for step, weight in self.terms.items()} if factor else {}
            return LinearCombination(self.trace, self.constant * factor, terms)
        if not self.terms:
            return other * self
        derivatives = (other.values, self.values)
        return self.trace.record_step(
            "product", (self, other), self.values * other.values, derivatives
        )

    def __truediv__(self, value: Any) -> LinearCombination:
        other = self.trace.make_constant(value)
        return self * (other.reciprocal if other.terms else 1 / other.constant)

    @cached_property
    def reciprocal(self) -> LinearCombination:
        """Return 1 / x as exp(-log(x)), for x > 0. A Cortex-M0+ has no division instruction."""
        return self.trace.exp(self.trace.log(self) * -1.0)


def estimate_derivative(function: Callable[[Any], Any], x: np.ndarray, order: int) -> np.ndarray:
    """Return the derivative of `function` at `x` by central differences. `order` is 1 or 2."""
    left, center, right = function(x + np.array([[-1e-3], [0], [1e-3]]))
    if order == 1:
        return np.asarray((right - left) / 2e-3)
    return np.asarray((right - 2 * center + left) / 1e-6)


class Trace:
    """A `FormulaBackend` that records each operation as a `TraceStep`."""

    def __init__(self, raw_rows: np.ndarray, schema: Schema, max_exponent: float = np.inf) -> None:
        """Start a trace on `raw_rows` that clips the argument of `exp` to `max_exponent`."""
        self.raw_rows = raw_rows
        self.schema = schema
        self.max_exponent = max_exponent
        self.steps: list[TraceStep] = []
        self._exp_cache: dict[
            tuple[float, frozenset[tuple[TraceStep, float]]], LinearCombination
        ] = {}

    def make_constant(self, value: Any) -> LinearCombination:
        if isinstance(value, LinearCombination):
            return value
        return LinearCombination(self, float(value))

    def record_step(
        self,
        kind: str,
        arguments: tuple[LinearCombination, ...],
        values: Any,
        partial_derivatives: tuple[Any, ...],
        parameters: Any = None,
    ) -> LinearCombination:
        """Append a `TraceStep` to `steps`, and return a linear combination of only that step.

        If there are `arguments` and all are constant, append nothing and return `values[0]` as a
        constant.
        """
        if arguments and not any(argument.terms for argument in arguments):
            return self.make_constant(values[0])
        step = TraceStep(
            kind, arguments, np.asarray(values, float), partial_derivatives, parameters
        )
        self.steps.append(step)
        return LinearCombination(self, 0.0, {step: 1.0})

    def extract_values(self, feature: InputFeature) -> np.ndarray:
        return self.schema.extract_feature_values([feature], self.raw_rows)[:, 0]

    def read_input(self, feature: InputFeature) -> LinearCombination:
        """Return the traced value of `feature`, which must be an indicator or a window feature.

        `InputTrace` overrides this method to also support numeric columns.
        """
        raw_values = self.extract_values(feature)
        if feature.match_value is not None:
            return self.record_step("indicator", (), feature.encode_values(raw_values), (), feature)
        values = raw_values.clip(feature.clip_min, feature.clip_max)
        return self.record_step("window_feature", (), values, (), feature)

    def _trace_function(self, name: str, x: LinearCombination) -> LinearCombination:
        function = (
            partial(apply_activation, name) if name == "gelu" else getattr(NUMPY_ALGEBRA, name)
        )
        derivative = estimate_derivative(function, x.values, 1)
        return self.record_step(name, (x,), function(x.values), (derivative,))

    gelu = partialmethod(_trace_function, "gelu")
    erf = partialmethod(_trace_function, "erf")
    sin = partialmethod(_trace_function, "sin")

    def tanh(self, x: LinearCombination) -> LinearCombination:
        """Trace tanh(`x`), as a comparison if it is steep and no row lies on its slope."""
        if x.values.std() > _MIN_STEP_STEEPNESS and np.abs(x.values).min() > _TANH_SATURATION:
            return self.record_step("heaviside", (x,), x.values > 0, (0.0,)) * 2.0 - 1.0
        return self._trace_function("tanh", x)

    def exp(self, x: LinearCombination) -> LinearCombination:
        if x.values.max() > self.max_exponent:
            x = self.clip_value(x, -np.inf, self.max_exponent)
        return self.trace_unclipped_exp(x)

    def trace_unclipped_exp(self, x: LinearCombination) -> LinearCombination:
        """Trace exp(`x`). Equal arguments, such as identical class logits, share one step."""
        cache_key = (x.constant, frozenset(x.terms.items()))
        if cache_key not in self._exp_cache:
            values = np.exp(np.minimum(x.values, 80))
            self._exp_cache[cache_key] = self.record_step("exp", (x,), values, (values,))
        return self._exp_cache[cache_key]

    def log(self, x: LinearCombination) -> LinearCombination:
        """Trace log(`x`). Simplify log(exp(y)) to y, since a quantized exp loses small values."""
        if not x.constant and len(x.terms) == 1:
            ((source, weight),) = x.terms.items()
            if source.kind == "exp":
                return source.arguments[0] + np.log(weight)
        logarithm = self.record_step("log", (x,), np.log(x.values), (1 / x.values,))
        if len(x.terms) == 1 and 0 < x.constant < _MIN_RESOLVED_FRACTION * x.values.max():
            (source,) = x.terms
            if source.parameters == (0.0, np.inf) and not source.values.all():
                # Rows lie on a neuron's floor, which is far below the integers' resolution.
                (margin,) = source.arguments
                is_above = self.record_step("heaviside", (margin,), margin.values > 0, (0.0,))
                return is_above * (logarithm - np.log(x.constant)) + np.log(x.constant)
        return logarithm

    def log1p(self, x: LinearCombination) -> LinearCombination:
        return self.log(x + 1.0)

    def sqrt(self, x: LinearCombination) -> LinearCombination:
        return self.trace_unclipped_exp(self.log(x) * 0.5)

    def clip_value(self, x: LinearCombination, low: float, high: float) -> LinearCombination:
        is_inside = (x.values >= low) & (x.values <= high)
        return self.record_step("clip", (x,), x.values.clip(low, high), (is_inside,), (low, high))

    def maximum(self, x: LinearCombination, floor: float) -> LinearCombination:
        return self.clip_value(x, floor, np.inf)

    def where_greater(
        self, x: LinearCombination, threshold: float, then: Any, otherwise: Any
    ) -> LinearCombination:
        margin = x - threshold
        difference = self.make_constant(then) - otherwise
        slope = next(
            (difference.terms.get(step, 0.0) / weight for step, weight in x.terms.items()), 0.0
        )
        remainder = difference - margin * slope
        if max(map(abs, (remainder.constant, *remainder.terms.values()))) < 1e-12:
            # The function is continuous and piecewise linear, so a clip implements it.
            return self.clip_value(margin, 0.0, np.inf) * slope + otherwise
        is_greater = self.record_step("heaviside", (margin,), margin.values > 0, (0.0,))
        return is_greater * difference + otherwise

    def trace_decision(self, margin: LinearCombination) -> LinearCombination:
        """Return 1 where `margin` is positive, with a straight-through derivative of 1."""
        return self.record_step("heaviside", (margin,), margin.values > 0, (1.0,))

    def compute_max(self, values: list[LinearCombination]) -> LinearCombination:
        operands = [value for value in values if value.terms]
        constants = [value.constant for value in values if not value.terms]
        if constants:
            operands.append(self.make_constant(max(constants)))
        running_max = operands[0]
        for operand in operands[1:]:
            increase = self.clip_value(operand - running_max, 0.0, np.inf)
            running_max = self.bind_variable(running_max + increase)
        return running_max

    def bind_variable(self, x: LinearCombination) -> LinearCombination:
        return self.clip_value(x, -np.inf, np.inf) if len(x.terms) > 1 else x

    def finalize_outputs(self, outputs: list[LinearCombination], weights: list[np.ndarray]) -> None:
        """Append a step for each of `outputs`, and backpropagate every step's `output_gradient`.

        `weights` holds, for each output, the weight of its error in each row. Steps that no output
        depends on are removed.
        """
        rng = np.random.default_rng(0)
        bucket_count = min(len(outputs), _SKETCH_BUCKET_COUNT)
        for output_index, (output, row_weights) in enumerate(zip(outputs, weights, strict=True)):
            signs = rng.choice((-1.0, 1.0), len(row_weights))
            gradient = np.zeros((bucket_count, len(row_weights)))
            gradient[output_index % bucket_count] = row_weights * signs
            self.steps.append(
                TraceStep("output", (output,), output.values, (1.0,), output_index, gradient)
            )
        self._simplify_steps()
        for step in reversed(self.steps):
            for argument, derivative in zip(step.arguments, step.partial_derivatives, strict=True):
                argument_gradient = step.output_gradient * derivative
                for source, weight in argument.terms.items():
                    source.output_gradient = source.output_gradient + weight * argument_gradient

    def _simplify_steps(self) -> None:
        """Remove unused `steps`, and inline each `bind_variable` step that is read only once."""
        use_counts: Counter[TraceStep] = Counter()
        for step in reversed(self.steps):
            if use_counts[step] or step.kind == "output":
                for argument in set(step.arguments):
                    use_counts.update(argument.terms.keys())
        inlined_steps = {
            step
            for step in self.steps
            if use_counts[step] == 1 and step.parameters == (-np.inf, np.inf)
        }

        def inline_variables(x: LinearCombination) -> LinearCombination:
            inlined_sources = [source for source in x.terms if source in inlined_steps]
            for source in inlined_sources:
                variable = LinearCombination(self, 0.0, {source: 1.0})
                x += (source.arguments[0] - variable) * x.terms[source]
            return x

        self.steps = [step for step in self.steps if use_counts[step] or step.kind == "output"]
        for step in self.steps:
            # The mapping keeps a repeated argument one object, by which a square is recognized.
            replacements = {argument: inline_variables(argument) for argument in step.arguments}
            step.arguments = tuple(replacements[argument] for argument in step.arguments)
        self.steps = [step for step in self.steps if step not in inlined_steps]
