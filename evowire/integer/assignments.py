"""Integer expressions as source text, their assignment to variables, and their operation counts."""

import re
from collections import Counter
from dataclasses import dataclass, replace

_MAX_TERMS_PER_GROUP = 200  # Python's parser recurses once for each consecutive term


@dataclass(frozen=True)
class QuantizedValue:
    """An integer `expression` in [`low`, `high`], whose real value is offset + scale × integer."""

    expression: str
    low: int
    high: int
    scale: float
    offset: float = 0.0

    @property
    def max_magnitude(self) -> int:
        return max(-self.low, self.high, 1)


class AssignmentWriter:
    def __init__(self) -> None:
        self.assignments: list[tuple[str, str]] = []  # (variable, expression)
        # The operations of the next assignment, for the cost model.
        self.operation_counts: Counter[str] = Counter()
        self._operation_counts_by_variable: dict[str, Counter[str]] = {}
        # A C compiler computes a repeated expression once, so the cost model counts it once.
        self._variables_by_expression: dict[str, str] = {}
        self._emitted_products: set[tuple[int, str, bool]] = set()  # (weight, operand, is_wide)

    def bind_variable(self, value: QuantizedValue) -> QuantizedValue:
        """Return `value` with a variable name as its expression, and reset `operation_counts`.

        A new expression is appended to `assignments`, and the counts are stored for its variable.
        """
        pending_counts = self.operation_counts
        self.operation_counts = Counter()
        if value.expression.isidentifier():
            return value
        if value.expression not in self._variables_by_expression:
            variable = f"v{len(self.assignments)}"
            self._variables_by_expression[value.expression] = variable
            self.assignments.append((variable, value.expression))
            self._operation_counts_by_variable[variable] = pending_counts + Counter(assignment=1)
        return replace(value, expression=self._variables_by_expression[value.expression])

    def assign_output(self, output_index: int, value: QuantizedValue) -> None:
        variable = f"outputs[{output_index}]"
        self.assignments.append((variable, self.bind_variable(value).expression))
        self._operation_counts_by_variable[variable] = Counter(output=1)

    def eliminate_dead_code(self) -> tuple[list[tuple[str, str]], Counter[str]]:
        """Return the assignments that the outputs depend on, and their operation counts.

        An assignment is dead if all the weights that read it were rounded to 0.
        """
        live_variables = {"outputs"}
        live_assignments = []
        operation_counts: Counter[str] = Counter()
        for variable, expression in reversed(self.assignments):
            if variable.split("[")[0] in live_variables:
                live_assignments.append((variable, expression))
                live_variables.update(re.findall(r"v\d+", expression))
                operation_counts.update(self._operation_counts_by_variable[variable])
        return live_assignments[::-1], operation_counts

    def format_literal(self, number: int) -> str:
        """Return `number` as source text, and add its load operation to `operation_counts`."""
        lowest_set_bit = abs(number) & -abs(number)
        odd_factor = abs(number) // (lowest_set_bit or 1)
        if 0 <= number < 256:
            self.operation_counts["byte literal"] += 1
        elif odd_factor < 256:  # loaded as a byte and then shifted
            self.operation_counts["shifted literal"] += 1
        else:
            self.operation_counts["literal"] += 1
        return str(number)

    def format_call(self, routine: str, *arguments: str | int) -> str:
        self.operation_counts[routine] += 1
        argument_texts = [
            argument if isinstance(argument, str) else self.format_literal(argument)
            for argument in arguments
        ]
        return f"@{routine}({', '.join(argument_texts)})"

    def _format_term(self, weight: int, operand: str, is_wide: bool) -> str:
        if is_wide:
            return f"+ {self.format_call('multiply64', weight, operand)}"
        self.operation_counts["term"] += 1
        # A power of two compiles to a shift.
        self.operation_counts["product"] += 1 if abs(weight).bit_count() > 1 else 0
        factor = "" if abs(weight) == 1 else f"{self.format_literal(abs(weight))} * "
        return f"{'-' if weight < 0 else '+'} {factor}{operand}"

    def format_sum(
        self, summands: list[tuple[int, QuantizedValue]], bias: int, is_wide: bool
    ) -> str:
        term_texts = []
        for weight, operand in summands:
            previous_counts = self.operation_counts.copy()
            term_texts.append(self._format_term(weight, operand.expression, is_wide))
            product_key = (weight, operand.expression, is_wide)
            if abs(weight) > 1 and product_key in self._emitted_products:
                self.operation_counts = previous_counts + Counter({"repeated term": 1})
            self._emitted_products.add(product_key)
        if bias or not summands:
            term_texts.append(f"{'-' if bias < 0 else '+'} {self.format_literal(abs(bias))}")
        self.operation_counts["wide sum"] += 1 if is_wide else 0
        if len(term_texts) > _MAX_TERMS_PER_GROUP:
            term_texts = [
                f"+ ({' '.join(term_texts[start : start + _MAX_TERMS_PER_GROUP])})"
                for start in range(0, len(term_texts), _MAX_TERMS_PER_GROUP)
            ]
        return " ".join(term_texts).removeprefix("+ ")

    def shift_and_clip(
        self,
        expression: str,
        min_value: int,
        max_value: int,
        shift: int,
        low: int,
        high: int,
        is_wide: bool,
    ) -> QuantizedValue:
        """Divide `expression` by 2^`shift`, and clip the result to `low` and `high`.

        `min_value` and `max_value` bound `expression`. A negative `shift` multiplies it.
        """
        gain = 2 ** min(max(-shift, 0), 29)
        if shift > 0:
            self.operation_counts["shift"] += 1
            expression = f"({expression}) >> {shift}"
            min_value >>= shift
            max_value >>= shift
        clip_min = -(-low // gain)
        clip_max = max(high // gain, clip_min)
        # A wide value is always clipped, because clip64 also converts it to int32.
        if min_value < clip_min or max_value > clip_max or is_wide:
            routine = "clip64" if is_wide else "clip"
            expression = self.format_call(routine, expression, clip_min, clip_max)
        min_value = min(max(min_value, clip_min), clip_max)
        max_value = min(max(max_value, clip_min), clip_max)
        if gain > 1:
            variable = self.bind_variable(QuantizedValue(expression, 0, 0, 1)).expression
            expression = f"{variable} * {gain}"
        return QuantizedValue(expression, min_value * gain, max_value * gain, 1.0)
