"""The edits of a law. Each returns the variants to fit, or none if it does not apply."""

from collections.abc import Callable

import numpy as np

from evowire.laws.parent import Parent, list_inner_terms
from evowire.laws.terms import Factor, Sum, Term, raise_factors, replace_node
from evowire.training.spectrum import find_spectral_peak

Move = Callable[[Parent], list[Term]]

_ONE = Term(1.0)
_SINUSOID_CANDIDATE_COUNT = 12
_MAX_CANCELLATION = 0.8  # A new term may cancel this fraction of a sum that must stay positive.
_EXPONENT_RANGE = (-8.0, 3.0)  # of a new exponential's argument


def _build_sum(*terms: Term, exponent: float = 1.0) -> Factor:
    return Factor(Sum("identity", terms), exponent)


def _build_exponential(argument: Term) -> Factor:
    return Factor(Sum("exp", (argument,)))


def add_term(parent: Parent) -> list[Term]:
    node = parent.choose_sum()
    if not node:
        return []
    term = parent.sample_extension(node, 0.35)
    totals = sum(map(parent.evaluate_term, node.terms), np.zeros(1))
    if totals.min() > 0:
        cancellation = float((parent.evaluate_term(term) / -totals).max())
        term = term.scale(1 / max(1.0, cancellation / _MAX_CANCELLATION))
    return [replace_node(parent.term, node, Sum(node.function, (*node.terms, term)))]


def add_binomial(parent: Parent) -> list[Term]:
    """Multiply a term by a power of 1 plus a new term."""
    term = parent.choose_term()
    extension = parent.sample_extension(term, 0.3)
    factors = [_build_sum(_ONE, extension)]
    for exponent in (-1.0, parent.choose_option((0.5, -0.5, 2.0, -2.0))):
        addend = parent.limit_term(extension.scale(1 / exponent), -_MAX_CANCELLATION, 10.0)
        factors.append(_build_sum(_ONE, addend, exponent=exponent))
    return [parent.replace_factors(term, (*term.factors, factor)) for factor in factors]


def add_factor(parent: Parent) -> list[Term]:
    """Multiply a term by a compound term, or by a monomial, which may have signed variables."""
    term = parent.choose_term()
    return [parent.replace_factors(term, term.factors + parent.sample_extension(term, 0.7).factors)]


def add_exponential(parent: Parent) -> list[Term]:
    term = parent.choose_term()
    argument = parent.limit_term(parent.sample_extension(term, 0.15), *_EXPONENT_RANGE)
    return [parent.replace_factors(term, (*term.factors, _build_exponential(argument)))]


def _list_functions(parent: Parent, argument: Term) -> list[tuple[Factor, ...]]:
    """Return several functions of a multiple of `argument`, each constant where that is small."""
    values = parent.evaluate_term(argument)
    sign = 1.0 if values.mean() > 0 else -1.0
    bounded = argument.scale(sign * 0.9 / float(np.abs(values).max()))
    scale = parent.rng.uniform(0.5, 1.5) / np.median(np.abs(values))
    typical = argument.scale(sign * float(scale))
    exponent = parent.limit_term(typical, -20.0, 20.0)
    growth = Term(1.0, (_build_exponential(exponent),))
    decay = Term(1.0, (_build_exponential(exponent.scale(-1.0)),))
    # Each of these is proportional to a power of a small argument.
    vanishing_functions = [
        Factor(Sum("log", (_ONE, typical))),
        Factor(Sum("tanh", (typical,)), parent.choose_option((1.0, 1.0, 0.5))),
        Factor(Sum("sin", (bounded.scale(2.0),)), parent.choose_option((1.0, 2.0, -1.0, -2.0))),
        Factor(Sum("asin", (bounded,))),
        _build_sum(growth, Term(-1.0), exponent=parent.choose_option((1.0, -1.0, -1.0))),
        _build_sum(_ONE, decay.scale(-1.0)),
    ]
    functions = [
        (factor, *raise_factors(argument.factors, -factor.exponent))
        for factor in vanishing_functions
    ]
    addend = parent.choose_option((_ONE, growth))
    return [*functions, decay.factors, (_build_sum(addend, decay, exponent=-1.0),)]


def add_function(parent: Parent) -> list[Term]:
    """Multiply a term by a function of a new term."""
    term = parent.choose_term()
    functions = _list_functions(parent, parent.sample_extension(term, 0.1))
    return [parent.replace_factors(term, term.factors + factors) for factors in functions]


def wrap_term(parent: Parent) -> list[Term]:
    """Replace a term by a function of it."""
    term = parent.choose_term()
    if not term.factors:
        return []
    functions = _list_functions(parent, term)
    return [parent.replace_factors(term, term.factors + factors) for factors in functions]


def replace_sums(parent: Parent) -> list[Term]:
    """Replace sums in a term by a function of an inner term, which they may have approximated."""
    term = parent.choose_term()
    inner_terms = list_inner_terms(term)
    if not inner_terms:
        return []
    inner_term = parent.choose_option(inner_terms)
    argument = Term(1.0, raise_factors(inner_term.factors, parent.choose_option((1.0, -1.0))))
    keep_probability = parent.choose_option((0.0, 0.5))
    kept_factors = tuple(
        factor
        for factor in term.factors
        if isinstance(factor.base, int) or parent.rng.random() < keep_probability
    )
    functions = _list_functions(parent, argument)
    return [parent.replace_factors(term, kept_factors + factors) for factors in functions]


def add_sinusoid(parent: Parent) -> list[Term]:
    """Modulate a term at the dominant frequency of the residuals over a short monomial."""
    term = parent.choose_term()
    sensitivities = parent.get_sensitivities(term)
    residuals = parent.projection[:, 0] * sensitivities
    monomials = parent.monomials
    sort_keys = 0.8 * monomials.lengths - parent.rng.gumbel(size=len(monomials.terms))
    peak, index = max(
        (find_spectral_peak(monomials.values[index], residuals), index)
        for index in np.argsort(sort_keys)[:_SINUSOID_CANDIDATE_COUNT]
    )
    angle = (monomials.terms[index].scale(float(peak.angular_frequency)), Term(float(peak.phase)))
    amplitude = float(2 * peak.magnitude / np.square(sensitivities).sum())
    sinusoid = Term(amplitude, (Factor(Sum("sin", angle)),))
    return [replace_node(parent.term, term, term.multiply(_build_sum(_ONE, sinusoid)))]


def remove_term(parent: Parent) -> list[Term]:
    """Remove a term from a sum, or the function around a single term."""
    node = parent.choose_sum()
    if not node:
        return []
    if len(node.terms) == 1:
        return [replace_node(parent.term, node, Sum("identity", node.terms))]
    index = parent.rng.integers(len(node.terms))
    terms = node.terms[:index] + node.terms[index + 1 :]
    return [replace_node(parent.term, node, Sum(node.function, terms))]


def remove_factor(parent: Parent) -> list[Term]:
    term = parent.choose_term()
    if not term.factors:
        return []
    index = parent.rng.integers(len(term.factors))
    return [parent.replace_factors(term, term.factors[:index] + term.factors[index + 1 :])]


def round_exponents(parent: Parent) -> list[Term]:
    """Round a term's exponents to multiples of 1 or 1/2, at a cost that snapping would refuse."""
    term = parent.choose_term()
    step = parent.choose_option((1.0, 0.5))
    factors = tuple(Factor(base, round(power / step) * step) for base, power in term.factors)
    return [] if factors == term.factors else [parent.replace_factors(term, factors)]


# The relative probability of each move.
GROWTH_WEIGHTS: dict[Move, float] = {
    add_term: 4.0,
    add_binomial: 4.0,
    add_factor: 1.5,
    add_exponential: 1.2,
    add_function: 1.0,
    wrap_term: 0.4,
    add_sinusoid: 0.6,
}
SIMPLIFICATION_WEIGHTS: dict[Move, float] = {
    replace_sums: 1.5,
    remove_term: 2.0,
    remove_factor: 1.5,
    round_exponents: 1.0,
}
