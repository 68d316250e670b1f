"""Choosing, among algebraically equal forms of a law, one with few operations."""

from collections.abc import Collection, Iterator

from evowire.laws.constants import COEFFICIENT_FORMS, COEFFICIENTS, EXPONENTS
from evowire.laws.terms import Factor, Sum, Term, iter_nodes, raise_factors, replace_node

_MAX_REWRITES = 40


def count_operations(term: Term) -> float:
    """Return about the number of operators and functions in the printed `term`.

    Of forms with equal counts, one with fewer divisions inside its sums counts less.
    """
    fraction, pi_power = COEFFICIENT_FORMS.get(abs(term.coefficient), (2, 0))
    constant_count = (fraction.numerator != 1) + (fraction.denominator != 1) + abs(pi_power)
    count = max(constant_count + len(term.factors) - 1, 0.0)
    if term.factors and all(exponent < 0 for _, exponent in term.factors):
        count += 1.2 if fraction.numerator == 1 else 0.2
    root_count = sum(_is_root(factor) for factor in term.factors)
    count += 2.0 if root_count else 0.0
    for factor in term.factors:
        base, exponent = factor
        if _is_root(factor):
            count += abs(exponent) != 0.5
        elif abs(exponent) != 1:
            count += 1.0 if exponent.is_integer() else 2.0
        if isinstance(base, Sum):
            count += len(base.terms) - 1 + (base.function != "identity")
            count += sum(map(count_operations, base.terms))
            inner_factors = (factor for inner in base.terms for factor in inner.factors)
            count += 0.2 * sum(inner.exponent < 0 for inner in inner_factors)
    return count


def _is_root(factor: Factor) -> bool:
    return isinstance(factor.base, int) and factor.exponent % 1 == 0.5


def _multiply_terms(left: Term, right: Term) -> Term:
    exponents = dict(left.factors)
    for base, exponent in right.factors:
        exponents[base] = EXPONENTS.remove_rounding_error(exponents.get(base, 0.0) + exponent)
    factors = tuple(Factor(*item) for item in exponents.items() if abs(item[1]) > 1e-12)
    return Term(COEFFICIENTS.remove_rounding_error(left.coefficient * right.coefficient), factors)


def _raise_term(term: Term, power: float) -> Term:
    return Term(term.coefficient**power, raise_factors(term.factors, power))


def _iter_divisors(outer: Term, factor: Factor, positive: Collection[int]) -> Iterator[Term]:
    """Yield monomials to move out of the sum of `factor`, into the term `outer` that holds it."""
    assert isinstance(factor.base, Sum)
    terms = factor.base.terms
    if factor.exponent.is_integer():
        yield Term(-1.0)
    for term in (
        *terms,
        _raise_term(Term(abs(outer.coefficient), outer.factors), -1 / factor.exponent),
    ):
        factors = tuple(
            Factor(base, exponent)
            for base, exponent in term.factors
            if base in positive or (isinstance(base, int) and abs(factor.exponent) == 1)
        )
        yield Term(abs(term.coefficient))
        yield Term(1.0, factors)
        yield Term(abs(term.coefficient), factors)
        yield from (Term(1.0, (single_factor,)) for single_factor in factors)


def _iter_rewrites(law: Term, positive_variables: Collection[int]) -> Iterator[Term]:
    for outer in iter_nodes(law):
        if not isinstance(outer, Term):
            continue
        for factor in outer.factors:
            base, exponent = factor
            if not isinstance(base, Sum) or base.function != "identity":
                continue
            rest = Term(
                outer.coefficient, tuple(other for other in outer.factors if other != factor)
            )
            for divisor in _iter_divisors(rest, factor, positive_variables):
                inverse = _raise_term(divisor, -1.0)
                terms = tuple(_multiply_terms(term, inverse) for term in base.terms)
                new_outer = _multiply_terms(rest, _raise_term(divisor, exponent))
                new_factor = Factor(Sum("identity", terms), exponent)
                yield replace_node(law, outer, new_outer.multiply(new_factor))


def _measure_form(law: Term) -> float:
    """Return the operation count, with penalties for constants that are not simple, and signs."""
    terms = [node for node in iter_nodes(law) if isinstance(node, Term)]
    free_count = sum(term.coefficient not in COEFFICIENTS for term in terms)
    free_count += sum(factor.exponent not in EXPONENTS for term in terms for factor in term.factors)
    negative_count = sum(term.coefficient < 0 for term in terms)
    return count_operations(law) + 3 * free_count + 0.05 * (negative_count + (law.coefficient < 0))


def arrange_law(law: Term, positive_variables: Collection[int]) -> Term:
    """Return a short form of `law`, by a bounded greedy search over moves of common factors."""
    for _ in range(_MAX_REWRITES):
        best_form = min(_iter_rewrites(law, positive_variables), key=_measure_form, default=law)
        if _measure_form(best_form) >= _measure_form(law):
            break
        law = best_form
    return law


def merge_roots(term: Term) -> Term:
    """Return `term` with the square roots of several variables in one product under one root."""
    roots = tuple(filter(_is_root, term.factors))
    factors = []
    for factor in term.factors:
        base, exponent = factor
        if isinstance(base, Sum):
            factors.append(
                Factor(Sum(base.function, tuple(map(merge_roots, base.terms))), exponent)
            )
        elif len(roots) < 2 or factor not in roots:
            factors.append(factor)
    if len(roots) > 1:
        power = 0.5 if any(exponent > 0 for _, exponent in roots) else -0.5
        radicand = Term(1.0, raise_factors(roots, 1 / power))
        factors.append(Factor(Sum("identity", (radicand,)), power))
    return Term(term.coefficient, tuple(factors))
