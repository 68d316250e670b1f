"""A law as a short SymPy expression."""

from collections.abc import Callable
from typing import Any

import sympy

from evowire.data.schema import Schema
from evowire.laws.arrangement import merge_roots
from evowire.laws.constants import COEFFICIENT_FORMS, EXPONENTS
from evowire.laws.terms import Sum, Term


def _convert_coefficient(value: float) -> Any:
    if abs(value) not in COEFFICIENT_FORMS:
        return (
            sympy.Integer(value) if value.is_integer() and abs(value) < 1e6 else sympy.Float(value)
        )
    fraction, pi_power = COEFFICIENT_FORMS[abs(value)]
    return sympy.Rational(fraction if value > 0 else -fraction) * sympy.pi**pi_power


def _convert_exponent(value: float) -> Any:
    return sympy.Rational(value).limit_denominator() if value in EXPONENTS else sympy.Float(value)


def _convert_exponential(argument: Term, symbols: list[Any]) -> Any:
    """Return exp(`argument`), as a power if `argument` is a multiple of a logarithm."""
    for factor in argument.factors:
        base, exponent = factor
        if isinstance(base, Sum) and base.function == "log" and exponent == 1:
            other_factors = tuple(other for other in argument.factors if other != factor)
            power = _convert_term(Term(argument.coefficient, other_factors), symbols)
            return sympy.Add(*(_convert_term(inner, symbols) for inner in base.terms)) ** power
    return sympy.exp(_convert_term(argument, symbols))


def _convert_term(term: Term, symbols: list[Any]) -> Any:
    factors = []
    for base, exponent in term.factors:
        if isinstance(base, Sum) and base.function == "exp":
            value = sympy.Mul(*(_convert_exponential(inner, symbols) for inner in base.terms))
        elif isinstance(base, Sum):
            value = sympy.Add(*(_convert_term(inner, symbols) for inner in base.terms))
            if base.function != "identity":
                value = getattr(sympy, base.function)(value)
        else:
            value = symbols[base]
        factors.append(value ** _convert_exponent(exponent))
    coefficient, product = _convert_coefficient(term.coefficient), sympy.Mul(*factors)
    if product.is_Add and coefficient.is_Number and abs(coefficient) != 1:
        return sympy.Mul(coefficient, product, evaluate=False)  # SymPy would multiply it out.
    return coefficient * product


def convert_law(law: Term, schema: Schema, format_name: Callable[[str], str] = str) -> Any:
    """Return the expression of `law`, whose symbols are `format_name` of the columns' names."""
    symbols = [sympy.Symbol(format_name(column.name)) for column in schema.columns]
    expression = _convert_term(merge_roots(law), symbols)
    return sympy.Max(expression, 0) if schema.targets[0].is_non_negative else expression


def format_law(law: Term, schema: Schema, format_name: Callable[[str], str]) -> str:
    """Return the equation of `law` as one line, with `format_name` applied to every name."""
    text = sympy.sstr(convert_law(law, schema, format_name), full_prec=False)
    return f"{format_name(schema.targets[0].name)} = {text}"
