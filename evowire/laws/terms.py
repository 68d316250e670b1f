"""The expression tree of a law. A law is one `Term`, over the raw values of a table's columns."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from evowire.laws.constants import COEFFICIENTS, EXPONENTS

# The kernel refers to a function by its index here.
FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "identity": lambda x: x,
    "exp": np.exp,
    "sin": np.sin,
    "cos": np.cos,
    "log": np.log,
    "tanh": np.tanh,
    "asin": np.arcsin,
}
# Description lengths in nats, apart from those of the constants.
VARIABLE_LENGTH = 2.0
TERM_LENGTH = 2.0
_FUNCTION_LENGTHS = {"identity": 0.0, "exp": 3.0, "sin": 3.0, "cos": 3.0, "log": 4.0}
_RARE_FUNCTION_LENGTH = 5.0
_MAX_PLAUSIBLE_EXPONENT = 6.0  # A larger one costs a nat for each unit, since it singles out rows.


class Sum(NamedTuple):
    """`function` of the sum of `terms`."""

    function: str
    terms: tuple[Term, ...]


class Factor(NamedTuple):
    base: int | Sum  # An integer is the index of a variable.
    exponent: float = 1.0


class Term(NamedTuple):
    """`coefficient` times the product of `factors`."""

    coefficient: float
    factors: tuple[Factor, ...] = ()

    def multiply(self, *factors: Factor) -> Term:
        return Term(self.coefficient, self.factors + factors)

    def scale(self, multiplier: float) -> Term:
        return Term(self.coefficient * multiplier, self.factors)


def raise_factors(factors: tuple[Factor, ...], power: float) -> tuple[Factor, ...]:
    return tuple(Factor(base, exponent * power) for base, exponent in factors)


def evaluate_term(term: Term, x: np.ndarray) -> np.ndarray:
    """Return the values of `term`, shape (rows,), for `x` of shape (variables, rows).

    A row outside the domain gives NaN or inf.
    """
    values = np.full(x.shape[1], term.coefficient)
    for base, exponent in term.factors:
        values *= (x[base] if isinstance(base, int) else evaluate_sum(base, x)) ** exponent
    return values


def evaluate_sum(node: Sum, x: np.ndarray) -> np.ndarray:
    return np.asarray(FUNCTIONS[node.function](sum(evaluate_term(term, x) for term in node.terms)))


def iter_nodes(term: Term) -> Iterator[Term | Sum]:
    """Yield the terms and sums of `term`, each after those that it contains."""
    for base, _ in term.factors:
        if isinstance(base, Sum):
            for inner_term in base.terms:
                yield from iter_nodes(inner_term)
            yield base
    yield term


def replace_node(term: Term, old_node: Term | Sum, new_node: Any) -> Term:
    """Return `term` with `new_node` instead of `old_node`, which is found by identity."""
    if term is old_node:
        return Term(*new_node)
    factors = []
    for base, exponent in term.factors:
        if base is old_node:
            base = new_node
        elif isinstance(base, Sum):
            inner_terms = tuple(replace_node(inner, old_node, new_node) for inner in base.terms)
            base = Sum(base.function, inner_terms)
        factors.append(Factor(base, exponent))
    return Term(term.coefficient, tuple(factors))


def list_variables(term: Term) -> list[int]:
    variables = {
        base
        for node in iter_nodes(term)
        if isinstance(node, Term)
        for base, _ in node.factors
        if isinstance(base, int)
    }
    return sorted(variables)


def map_variables(term: Term, new_indices: Mapping[int, int]) -> Term:
    factors = []
    for base, exponent in term.factors:
        if isinstance(base, int):
            factors.append(Factor(new_indices[base], exponent))
        else:
            inner_terms = tuple(map_variables(inner, new_indices) for inner in base.terms)
            factors.append(Factor(Sum(base.function, inner_terms), exponent))
    return Term(term.coefficient, tuple(factors))


def compute_description_length(term: Term) -> float:
    """Return the nats that it takes to state `term`. Simple constants take fewer than others."""
    length = TERM_LENGTH + COEFFICIENTS.get_length(term.coefficient)
    for base, exponent in term.factors:
        length += EXPONENTS.get_length(exponent) + max(abs(exponent) - _MAX_PLAUSIBLE_EXPONENT, 0)
        if isinstance(base, int):
            length += VARIABLE_LENGTH
        else:
            length += _FUNCTION_LENGTHS.get(base.function, _RARE_FUNCTION_LENGTH)
            length += sum(map(compute_description_length, base.terms))
    return length


def get_structure_key(term: Term) -> Hashable:
    """Return a key that ignores the order in `term` and all its constants but simple exponents."""
    factor_keys = []
    for base, exponent in term.factors:
        base_key: Hashable = base
        if isinstance(base, Sum):
            base_key = (base.function, frozenset(map(get_structure_key, base.terms)))
        factor_keys.append((base_key, exponent if exponent in EXPONENTS else None))
    return frozenset(factor_keys)


def decode_term(stored: Any) -> Term:
    """Return the term whose nested tuples JSON has turned into the lists `stored`.

    Raise ValueError or TypeError if `stored` is malformed.
    """
    coefficient, stored_factors = stored
    factors = []
    for base, exponent in stored_factors:
        if not isinstance(base, int):
            function, stored_terms = base
            if function not in FUNCTIONS or not stored_terms:
                raise ValueError(f"a law has an invalid sum with the function {function!r}")
            base = Sum(function, tuple(map(decode_term, stored_terms)))
        factors.append(Factor(base, float(exponent)))
    return Term(float(coefficient), tuple(factors))
