"""Algebraic simplification of laws, so that equal formulas mostly get equal trees.

In normal form, no constant is 0, no base or term repeats, and no function has a constant argument.
A plain sum has several terms, of which the first has the coefficient 1 or -1, unless it only keeps
signed factors together under a root. The powers of positive variables are divided between a plain
sum and the term around it so that the description is shortest.
"""

import math
from collections.abc import Collection

from evowire.laws.constants import COEFFICIENTS, EXPONENTS
from evowire.laws.terms import FUNCTIONS, VARIABLE_LENGTH, Factor, Sum, Term, raise_factors

_ODD_FUNCTIONS = ("sin", "tanh", "asin")
_ROUNDING_TOLERANCE = 1e-12


def normalize_term(term: Term, positive_variables: Collection[int]) -> Term:
    """Return `term` in normal form. `positive_variables` may take fractional exponents.

    Raise ArithmeticError or ValueError if a constant is outside the domain of an operation.
    """
    coefficient = term.coefficient
    exponents: dict[int | Sum, float] = {}
    exp_terms: list[Term] = []
    for base, exponent in term.factors:
        if not exponent:
            continue
        if isinstance(base, int):
            exponents[base] = exponents.get(base, 0.0) + exponent
            continue
        expansion = _normalize_power(base, exponent, positive_variables)
        coefficient *= expansion.coefficient
        for inner_base, inner_exponent in expansion.factors:
            if isinstance(inner_base, Sum) and inner_base.function == "exp":
                exp_terms += (inner.scale(inner_exponent) for inner in inner_base.terms)
            else:
                exponents[inner_base] = exponents.get(inner_base, 0.0) + inner_exponent
    factors = [
        Factor(base, EXPONENTS.remove_rounding_error(exponent))
        for base, exponent in exponents.items()
        if abs(exponent) > _ROUNDING_TOLERANCE
    ]
    if merged_exp_terms := _merge_terms(exp_terms):
        factors.append(Factor(Sum("exp", merged_exp_terms)))
    factors.sort(key=lambda factor: factor.base if isinstance(factor.base, int) else math.inf)
    return Term(COEFFICIENTS.remove_rounding_error(coefficient), tuple(factors))


def _merge_terms(terms: list[Term]) -> tuple[Term, ...]:
    coefficients: dict[tuple[Factor, ...], float] = {}
    for coefficient, factors in terms:
        coefficients[factors] = coefficients.get(factors, 0.0) + coefficient
    return tuple(
        Term(COEFFICIENTS.remove_rounding_error(coefficient), factors)
        for factors, coefficient in coefficients.items()
        if coefficient
    )


def _get_sole_sum(term: Term, function: str) -> Sum | None:
    """Return the only factor of `term` if that is a sum with `function` and the exponent 1."""
    match term.factors:
        case (Factor(Sum() as base, 1.0),) if base.function == function:
            return base
    return None


def _normalize_power(base: Sum, exponent: float, positive_variables: Collection[int]) -> Term:
    """Return `base` to the power `exponent` as a term whose sums are in normal form."""
    flat_terms: list[Term] = []
    for term in base.terms:
        if term.coefficient:
            term = normalize_term(term, positive_variables)
            if inner_sum := _get_sole_sum(term, "identity"):
                flat_terms += (inner.scale(term.coefficient) for inner in inner_sum.terms)
            else:
                flat_terms.append(term)
    terms = _merge_terms(flat_terms)
    if not any(term.factors for term in terms):
        constant = FUNCTIONS[base.function](sum(term.coefficient for term in terms))
        return Term(math.pow(constant, exponent))
    if base.function == "identity":
        result = terms[0]
        if len(terms) > 1:
            result = _extract_common_factors(terms, exponent, positive_variables)
    elif base.function == "exp":
        result = _normalize_exponential(terms, positive_variables)
    else:
        result = _normalize_function(base.function, terms)
    has_signed_factor = any(factor.base not in positive_variables for factor in result.factors)
    is_separable = result.coefficient > 0 and (len(result.factors) == 1 or not has_signed_factor)
    is_plain_sum = base.function == "identity" and len(terms) > 1
    if not (exponent.is_integer() or is_separable or is_plain_sum):
        return Term(1.0, (Factor(Sum("identity", (result,)), exponent),))
    return Term(math.pow(result.coefficient, exponent), raise_factors(result.factors, exponent))


def _extract_common_factors(
    terms: tuple[Term, ...], outer_exponent: float, positive_variables: Collection[int]
) -> Term:
    """Return the sum of `terms` as a monomial times a sum, which has the power `outer_exponent`."""
    exponents_by_term = [dict(term.factors) for term in terms]
    common_factors = []
    for base in dict.fromkeys(base for term in terms for base, _ in term.factors):
        exponents = [exponents.get(base, 0.0) for exponents in exponents_by_term]
        shift = 0.0
        if base in positive_variables:
            shift = _choose_shift(exponents, outer_exponent)
        elif outer_exponent.is_integer() and min(exponents) == max(exponents):
            shift = exponents[0]
        if shift:
            common_factors.append(Factor(base, shift))
            for term_exponents, exponent in zip(exponents_by_term, exponents, strict=True):
                term_exponents[base] = EXPONENTS.remove_rounding_error(exponent - shift)
    scale = abs(terms[0].coefficient)
    inner_terms = []
    for term, term_exponents in zip(terms, exponents_by_term, strict=True):
        factors = [Factor(*item) for item in term_exponents.items() if item[1]]
        factors.sort(key=lambda factor: factor.base if isinstance(factor.base, int) else math.inf)
        coefficient = COEFFICIENTS.remove_rounding_error(term.coefficient / scale)
        inner_terms.append(Term(coefficient, tuple(factors)))
    return Term(scale, (*common_factors, Factor(Sum("identity", tuple(inner_terms)))))


def _choose_shift(exponents: list[float], outer_exponent: float) -> float:
    """Return the power of a variable to move out of a sum whose terms have it to `exponents`."""

    def measure_exponents(shift: float) -> float:
        shifted_exponents = [exponent - shift for exponent in exponents]
        return sum(
            VARIABLE_LENGTH + EXPONENTS.get_length(EXPONENTS.remove_rounding_error(exponent))
            for exponent in (*shifted_exponents, shift * outer_exponent)
            if exponent
        )

    if exponents[0] not in EXPONENTS:  # A fit keeps the first term constant, so it must be simple.
        return exponents[0]
    return min((0.0, *(value for value in exponents if value in EXPONENTS)), key=measure_exponents)


def _normalize_exponential(terms: tuple[Term, ...], positive_variables: Collection[int]) -> Term:
    """Return exp of the sum of `terms`, with constants and logarithms moved out as factors."""
    result = Term(1.0)
    remaining_terms = []
    for term in terms:
        if not term.factors:
            result = result.scale(math.exp(term.coefficient))
        elif logarithm := _get_sole_sum(term, "log"):
            base = Sum("identity", logarithm.terms)
            power = _normalize_power(base, term.coefficient, positive_variables)
            result = result.scale(power.coefficient).multiply(*power.factors)
        else:
            remaining_terms.append(term)
    return result.multiply(Factor(Sum("exp", tuple(remaining_terms))))


def _normalize_function(function: str, terms: tuple[Term, ...]) -> Term:
    """Return `function` of the sum of `terms`, with its symmetries used to simplify the sum."""
    sign = 1.0
    if function in ("sin", "cos"):
        phase = sum(term.coefficient for term in terms if not term.factors)
        quarter_count = round(phase / (math.pi / 2))
        phase -= quarter_count * math.pi / 2
        quarter_count += 1 if function == "cos" else 0
        function = "cos" if quarter_count % 2 else "sin"
        sign = -1.0 if quarter_count % 4 > 1 else 1.0
        terms = tuple(term for term in terms if term.factors)
        if abs(phase) > _ROUNDING_TOLERANCE:
            terms += (Term(COEFFICIENTS.remove_rounding_error(phase)),)
    if terms[0].coefficient < 0 and function != "log":
        terms = tuple(term.scale(-1.0) for term in terms)
        sign *= -1.0 if function in _ODD_FUNCTIONS else 1.0
    return Term(sign, (Factor(Sum(function, terms)),))
