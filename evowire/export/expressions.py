"""Formulas as source text, for the C, Python and spreadsheet exports."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

_SUM_PRECEDENCE, _PRODUCT_PRECEDENCE, _ATOM_PRECEDENCE = range(3)


@dataclass(frozen=True)
class Expression:
    language: SourceLanguage
    text: str
    precedence: int = _ATOM_PRECEDENCE

    def _apply_operator(self, operator: str, other: Any, precedence: int) -> Expression:
        left = self._format_operand(precedence)
        right = self.language.make_constant(other)._format_operand(precedence + 1)
        return self.language.shorten_expression(
            Expression(self.language, f"{left} {operator} {right}", precedence)
        )

    def _format_operand(self, min_precedence: int) -> str:
        return self.text if self.precedence >= min_precedence else f"({self.text})"

    def __add__(self, other: Any) -> Expression:
        return self._apply_operator("+", other, _SUM_PRECEDENCE)

    def __sub__(self, other: Any) -> Expression:
        return self._apply_operator("-", other, _SUM_PRECEDENCE)

    def __mul__(self, other: Any) -> Expression:
        return self._apply_operator("*", other, _PRODUCT_PRECEDENCE)

    def __truediv__(self, other: Any) -> Expression:
        return self._apply_operator("/", other, _PRODUCT_PRECEDENCE)


class SourceLanguage:
    """An `Algebra` that formats each function call from `function_templates`."""

    function_templates: ClassVar[Mapping[str, str]]

    def format_number(self, value: float) -> str:
        return repr(float(value))

    def make_constant(self, value: Expression | str | float) -> Expression:
        if isinstance(value, Expression):
            return value
        return Expression(self, value if isinstance(value, str) else self.format_number(value))

    def shorten_expression(self, expression: Expression) -> Expression:
        """Return `expression`. A subclass may override this to replace long text by a reference."""
        return expression

    def __getattr__(self, function_name: str) -> Any:
        template = self.function_templates[function_name]

        def format_call(*arguments: Any) -> Expression:
            argument_texts = [self.make_constant(argument).text for argument in arguments]
            return self.make_constant(template.format(*argument_texts))

        return format_call
