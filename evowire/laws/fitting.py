"""Fitting a law's constants to a sample of rows, and snapping them to simple values."""

from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from evowire.laws import kernel
from evowire.laws.constants import COEFFICIENTS, EXPONENTS
from evowire.laws.normal_form import normalize_term
from evowire.laws.tape import Relaxation, TapedLaw
from evowire.laws.terms import Term, compute_description_length, get_structure_key

_MAX_STEPS = 30
_TOLERANCE = 3e-3  # the relative decrease of the loss at which a fit before snapping ends
_MAX_SNAP_PASSES = 2
_MAX_DIGIT_COUNT = 12
_MAX_ROUNDING_COST = 0.5  # in nats, which is one standard error
_FLOAT32_LOSS = 1e-15  # A network cannot show a smaller loss, so no digit is printed for it.


@dataclass(frozen=True)
class FittedLaw:
    term: Term
    loss: float  # the mean squared weighted residual

    @cached_property
    def length(self) -> float:
        return compute_description_length(self.term)

    @cached_property
    def structure_key(self) -> Hashable:
        return get_structure_key(self.term)

    @property
    def is_exact(self) -> bool:
        return self.loss < 10 * kernel.MIN_LOSS

    def compute_total_length(self, row_count: float) -> float:
        """Return the nats that describe the law and its residuals on `row_count` rows."""
        return self.length + row_count / 2 * float(np.log(self.loss))


@dataclass
class LawFitter:
    """Fits laws to one `sample`. A law fails, and gives None, if a row is outside its domain."""

    sample: kernel.Sample
    positive_variables: tuple[int, ...]
    work: np.ndarray = field(default_factory=lambda: np.zeros(1))  # as in `kernel.Workspace`

    @property
    def row_count(self) -> int:
        return len(self.sample.y)

    def build_tape(self, term: Term, relaxation: Relaxation) -> TapedLaw:
        return TapedLaw(term, relaxation, self.sample, self.positive_variables, self.work)

    def fit_best(self, terms: Iterable[Term], relaxation: Relaxation) -> FittedLaw | None:
        """Fit each of `terms` under `relaxation`, and return the one with the lowest loss."""
        best_loss, best_law = np.inf, None
        for term in terms:
            with suppress(ArithmeticError, ValueError):
                law = self.build_tape(normalize_term(term, self.positive_variables), relaxation)
                loss = kernel.fit_parameters(*law.kernel_arguments, _MAX_STEPS, _TOLERANCE)
                if loss < best_loss:
                    best_loss, best_law = loss, law
        if best_law:
            with suppress(ArithmeticError, ValueError):
                term = normalize_term(best_law.to_term(), self.positive_variables)
                return FittedLaw(term, best_loss)
        return None

    def snap_constants(self, term: Term) -> FittedLaw | None:
        """Return `term` with its other constants refitted, and snapped where the noise allows.

        The result has the form of `term`, which may then no longer be normal.
        """
        law = self.build_tape(term, Relaxation.NONE)
        kernel.fit_parameters(*law.kernel_arguments, _MAX_STEPS, 0.1 / self.row_count)
        tables = (EXPONENTS.table, COEFFICIENTS.table)
        loss = kernel.snap_parameters(*law.kernel_arguments, float(self.row_count), tables)
        return FittedLaw(law.to_term(), loss) if loss < np.inf else None

    def simplify_law(self, term: Term) -> FittedLaw | None:
        """Return `term` snapped and in normal form. If that merges constants, snap again."""
        law = None
        with suppress(ArithmeticError, ValueError):
            for _ in range(_MAX_SNAP_PASSES):
                snapped_law = self.snap_constants(term)
                if not snapped_law:
                    break
                previous_key = get_structure_key(term)
                term = normalize_term(snapped_law.term, self.positive_variables)
                law = FittedLaw(term, snapped_law.loss)
                if law.structure_key == previous_key:
                    break
        return law

    def fit_and_simplify(self, term: Term, relaxation: Relaxation) -> FittedLaw | None:
        law = self.fit_best([term], relaxation)
        return law and self.simplify_law(law.term)

    def round_constants(self, term: Term) -> Term:
        """Return `term` with each free constant in the fewest digits that keep its error."""
        law = self.build_tape(term, Relaxation.NONE)
        tolerance = 0.1 / self.row_count
        loss = kernel.fit_parameters(*law.kernel_arguments, _MAX_STEPS, tolerance)
        for edge, coefficient_edge in enumerate(law.tape.coefficient_edges):
            parameters = law.parameters.copy()
            if parameters[edge] in (COEFFICIENTS if coefficient_edge < 0 else EXPONENTS):
                continue
            law.is_free[edge] = False
            max_loss = (loss + _FLOAT32_LOSS) * np.exp(2 * _MAX_ROUNDING_COST / self.row_count)
            for digit_count in range(1, _MAX_DIGIT_COUNT + 1):
                law.parameters[:] = parameters
                law.parameters[edge] = float(f"{parameters[edge]:.{digit_count}g}")
                loss = kernel.fit_parameters(*law.kernel_arguments, _MAX_STEPS, tolerance)
                if loss <= max_loss:
                    break
        return law.to_term()
