"""A law that is about to be edited, with its linearization, which guides the edits."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from evowire.laws import kernel
from evowire.laws.fitting import LawFitter
from evowire.laws.library import Library
from evowire.laws.tape import Relaxation
from evowire.laws.terms import (
    Factor,
    Sum,
    Term,
    evaluate_term,
    iter_nodes,
    raise_factors,
    replace_node,
)

_REUSE_PROBABILITY = 0.2  # of an extension that repeats a part of the law
_MIN_RELATIVE_EXPONENT = 0.2  # below this fraction of a term's largest, an exponent counts as 0


def _round_to_primitive(term: Term) -> Term:
    """Return a power of `term` whose exponents are small integers, with the coefficient 1."""
    magnitudes = [abs(factor.exponent) for factor in term.factors]
    unit = min(value for value in magnitudes if value >= _MIN_RELATIVE_EXPONENT * max(magnitudes))
    factors = (Factor(base, float(round(exponent / unit))) for base, exponent in term.factors)
    return Term(1.0, tuple(factor for factor in factors if factor.exponent))


def list_inner_terms(term: Term) -> list[Term]:
    """Return the arguments of the functions in `term`, and the ratios of terms in its plain sums.

    Each is rounded to small integer exponents.
    """
    inner_terms: list[Term] = []
    for node in iter_nodes(term):
        if isinstance(node, Sum) and node.function == "identity":
            for inner in node.terms[1:]:
                exponents = dict(inner.factors)
                for base, exponent in node.terms[0].factors:
                    exponents[base] = exponents.get(base, 0.0) - exponent
                inner_terms.append(Term(1.0, tuple(Factor(*item) for item in exponents.items())))
        elif isinstance(node, Sum):
            inner_terms += node.terms
    return [
        _round_to_primitive(inner)
        for inner in inner_terms
        if any(factor.exponent for factor in inner.factors)
    ]


@dataclass
class Parent:
    term: Term
    fitter: LawFitter
    monomials: Library
    compound_terms: Library
    rng: np.random.Generator

    @cached_property
    def nodes(self) -> list[Term | Sum]:
        return list(iter_nodes(self.term))

    @cached_property
    def _linearization(self) -> tuple[np.ndarray, np.ndarray]:
        law = self.fitter.build_tape(self.term, Relaxation.SPARSE)
        kernel.compute_loss(law.tape, law.parameters, self.fitter.sample, law.space)
        jacobian = np.nan_to_num(kernel.compute_jacobian(*law.kernel_arguments))
        basis, _ = np.linalg.qr(jacobian.T)
        space = law.space
        residuals = space.residuals - basis @ (space.residuals @ basis)
        nodes = slice(len(self.fitter.sample.x), None)
        is_product = (law.tape.kinds == kernel.PRODUCT)[:, None]
        multipliers = np.where(is_product, space.values[nodes], space.slopes[nodes])
        return np.c_[residuals, basis], space.sensitivities[nodes] * multipliers

    @property
    def projection(self) -> np.ndarray:
        """The residuals and the basis that `Library.sample_term` takes."""
        projection, _ = self._linearization
        return projection

    def get_sensitivities(self, node: Term | Sum) -> np.ndarray:
        """Return the law's derivative by the logarithm of a term, or by the total of a sum."""
        _, sensitivities = self._linearization
        index = next(index for index, other in enumerate(self.nodes) if other is node)
        return np.asarray(sensitivities[index])

    def choose_option[T](self, options: Sequence[T]) -> T:
        return options[int(self.rng.integers(len(options)))]

    def choose_sum(self) -> Sum | None:
        sums = [node for node in self.nodes if isinstance(node, Sum)]
        return self.choose_option(sums) if sums else None

    def choose_term(self) -> Term:
        """Return the whole law half of the time, and otherwise any of its terms."""
        terms = [node for node in self.nodes if isinstance(node, Term)]
        return self.choose_option([self.term, self.choose_option(terms)])

    def sample_extension(self, node: Term | Sum, compound_probability: float) -> Term:
        """Return a term that lowers the loss as an addend of `node`, or as a fraction of a term."""
        library = self.monomials
        uniform_sample = self.rng.random()
        if uniform_sample < compound_probability:
            library = self.compound_terms
        elif uniform_sample > 1 - _REUSE_PROBABILITY and len(self.nodes) > 1:
            library = self._own_terms
        self.fitter.work += library.values.size
        sensitivities = self.get_sensitivities(node)
        term, coefficient = library.sample_term(sensitivities, self.projection, self.rng)
        return term.scale(coefficient)

    @cached_property
    def _own_terms(self) -> Library:
        terms = [Term(1.0, (Factor(node),)) for node in self.nodes if isinstance(node, Sum)]
        powers = [
            Term(1.0, raise_factors(term.factors, power))
            for term in (*terms, *list_inner_terms(self.term))
            for power in (1.0, -1.0, 2.0, -2.0)
        ]
        return Library.from_terms(powers, self.fitter.sample.x)

    def evaluate_term(self, term: Term) -> np.ndarray:
        return evaluate_term(term, self.fitter.sample.x)

    def limit_term(self, term: Term, low: float, high: float) -> Term:
        """Return `term`, scaled down if needed so that its values are from `low` to `high`."""
        values = self.evaluate_term(term)
        return term.scale(1 / max(1.0, float(values.min()) / low, float(values.max()) / high))

    def replace_factors(self, term: Term, factors: tuple[Factor, ...]) -> Term:
        """Return the law with `factors` in `term`, which keeps its median size."""
        ratios = self.evaluate_term(term) / self.evaluate_term(Term(1.0, factors))
        ratios = np.sort(ratios[np.isfinite(ratios)])
        coefficient = float(ratios[len(ratios) // 2]) if len(ratios) else 1.0
        return replace_node(self.term, term, Term(coefficient, factors))
