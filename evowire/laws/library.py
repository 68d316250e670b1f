"""A library of small terms, and their screening as extensions of a law."""

from dataclasses import dataclass
from itertools import combinations, product

import numpy as np

from evowire.laws.terms import Factor, Sum, Term, compute_description_length, evaluate_term

_MAX_TERMS_PER_KIND = 300
_PAIR_EXPONENTS = (1.0, -1.0, 2.0, -2.0)


def build_difference(first: int, second: int, sign: float = -1.0) -> tuple[Term, Term]:
    return Term(1.0, (Factor(first),)), Term(sign, (Factor(second),))


def _list_monomials(variable_count: int, rng: np.random.Generator) -> list[list[Term]]:
    """Return monomials of 1, 2, 3 and more variables. The last two lists are random samples."""
    variables = range(variable_count)
    singles = [
        Term(1.0, (Factor(index, exponent),))
        for index in variables
        for exponent in (*_PAIR_EXPONENTS, 0.5, 3.0)
    ]
    pairs = [
        Term(1.0, tuple(map(Factor, indices, exponents, strict=True)))
        for indices in combinations(variables, 2)
        for exponents in product(_PAIR_EXPONENTS, repeat=2)
    ]
    groups = [singles, pairs]
    for size in range(3, min(variable_count, 5) + 1):
        monomials = []
        for _ in range(_MAX_TERMS_PER_KIND // (size - 2)):
            indices = sorted(rng.permutation(variable_count)[:size].tolist())
            exponents = rng.choice(_PAIR_EXPONENTS, size, p=[0.42, 0.42, 0.08, 0.08]).tolist()
            monomials.append(Term(1.0, tuple(map(Factor, indices, exponents, strict=True))))
        groups.append(list(dict.fromkeys(monomials)))
    return groups


def _list_compound_terms(variable_count: int) -> list[Term]:
    """Return sinusoids, logarithms and squares of variables and of their simple combinations."""
    variables = range(variable_count)
    pairs = list(combinations(variables, 2))
    differences = [build_difference(*pair) for pair in pairs]
    singles = [(Term(1.0, (Factor(index),)),) for index in variables]
    ratios = [(Term(1.0, (Factor(first), Factor(second, -1.0))),) for first, second in pairs]
    angles = [*singles, *differences, *(build_difference(*pair, 1.0) for pair in pairs)]
    angles += [(term.scale(2.0),) for (term,) in singles]
    angles += [(Term(1.0, (Factor(first), Factor(second))),) for first, second in pairs]
    factors = [Factor(Sum(function, terms)) for terms in angles for function in ("sin", "cos")]
    factors += [Factor(Sum("log", terms)) for terms in (*singles, *ratios)]
    factors += [
        Factor(Sum("identity", terms), power) for terms in differences for power in (1.0, 2.0)
    ]
    return [Term(1.0, (factor,)) for factor in factors]


@dataclass(frozen=True)
class Library:
    terms: list[Term]
    values: np.ndarray  # shape (terms, rows), each with a root mean square of 1
    lengths: np.ndarray

    @classmethod
    def from_terms(cls, terms: list[Term], x: np.ndarray) -> Library:
        """Return the library of those `terms` that are defined on `x`, shape (variables, rows)."""
        values = np.array([evaluate_term(term, x) for term in terms])
        scales = np.sqrt((values * values).mean(axis=1))
        indices = np.flatnonzero(np.isfinite(scales) & (scales > 0))
        lengths = np.array([compute_description_length(terms[index]) for index in indices])
        scaled_terms = [terms[index].scale(1 / float(scales[index])) for index in indices]
        return cls(scaled_terms, values[indices] / scales[indices, None], lengths)

    def sample_term(
        self, sensitivities: np.ndarray, projection: np.ndarray, rng: np.random.Generator
    ) -> tuple[Term, float]:
        """Return a random term among those that best explain the residuals, and its coefficient.

        The term would be added where the law has `sensitivities`, shape (rows,). `projection` has
        the residuals as its first column. The others are an orthonormal basis of the changes that
        the law's own parameters can make, to which the residuals are orthogonal.
        """
        products = self.values @ (projection * sensitivities[:, None])
        norms = np.square(self.values) @ np.square(sensitivities)
        norms = norms * (1 + 1e-9) - np.square(products[:, 1:]).sum(axis=1)
        explained = np.square(products[:, 0]) / norms / np.square(projection[:, 0]).sum()
        gains = -np.log1p(-np.nan_to_num(explained).clip(0, 0.999))
        gains /= gains.max() or 1.0
        index = np.argmax(
            gains * rng.uniform(3, 30) - 0.4 * self.lengths + rng.gumbel(size=len(gains))
        )
        return self.terms[index], float(products[index, 0] / norms[index])


def build_libraries(x: np.ndarray, rng: np.random.Generator) -> tuple[Library, Library]:
    """Return the library of monomials and that of compound terms, for `x` of (variables, rows)."""
    monomials = [Term(1.0)]
    for group in _list_monomials(len(x), rng):
        monomials += (group[index] for index in rng.permutation(len(group))[:_MAX_TERMS_PER_KIND])
    return Library.from_terms(monomials, x), Library.from_terms(_list_compound_terms(len(x)), x)
