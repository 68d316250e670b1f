"""Fits of a law's constants under a Gaussian prior that is centred on their present values."""

from collections.abc import Iterator

import numpy as np
from scipy.optimize import least_squares

from evowire.data.rows import Rows
from evowire.data.schema import Schema
from evowire.laws.constants import EXPONENTS
from evowire.laws.network import LawNetwork, build_law_network
from evowire.laws.terms import Factor, Sum, Term, evaluate_term

_MAX_ROWS = 2048
_MAX_EVALUATIONS = 30
_MAX_RESIDUAL = 1e3  # It replaces the residual of a row outside the law's domain.
_RELATIVE_STEP = 1e-6


def _iter_constants(term: Term) -> Iterator[float]:
    """Yield the coefficients of `term`, and those exponents that are not simple."""
    yield term.coefficient
    for base, exponent in term.factors:
        if exponent not in EXPONENTS:
            yield exponent
        if isinstance(base, Sum):
            for inner_term in base.terms:
                yield from _iter_constants(inner_term)


def _replace_constants(term: Term, constants: Iterator[float]) -> Term:
    """Return `term` with the next `constants`, in the order of `_iter_constants`."""
    coefficient = next(constants)
    factors = []
    for base, exponent in term.factors:
        if exponent not in EXPONENTS:
            exponent = next(constants)
        if isinstance(base, Sum):
            inner_terms = tuple(_replace_constants(inner, constants) for inner in base.terms)
            base = Sum(base.function, inner_terms)
        factors.append(Factor(base, exponent))
    return Term(coefficient, tuple(factors))


class AnchoredLawFitter:
    """Fits the constants of `anchor` by least squares, like `AnchoredFitter` does a graph's."""

    def __init__(self, anchor: LawNetwork, reference_rows: Rows, schema: Schema) -> None:
        self.anchor = anchor
        self.schema = schema
        self._reference_rows = reference_rows
        self._constants = np.array(list(_iter_constants(anchor.law)))
        variables = self._decode_variables(reference_rows)
        outputs = self._compute_outputs(self._constants, variables)
        steps = np.diag(_RELATIVE_STEP * self._constants)
        effects = [
            self._compute_outputs(self._constants + step, variables) - outputs for step in steps
        ]
        self._step_sizes = steps.diagonal() / np.sqrt(np.nanmean(np.square(effects), 1) + 1e-30)

    def _decode_variables(self, rows: Rows) -> np.ndarray:
        """Return the raw values of the law's columns in `rows`, shape (columns, rows)."""
        variables = np.zeros((len(self.schema.columns), len(rows)))
        for index in self.anchor.used_inputs:
            feature = self.schema.inputs[index]
            values = rows.x[:, index].astype(float) * feature.scale + feature.shift
            if feature.log_offset is not None:
                values = np.exp(values) - feature.log_offset
            variables[feature.column_index] = (
                values + self.schema.columns[feature.column_index].origin
            )
        return variables

    def _build_law(self, constants: np.ndarray) -> Term:
        return _replace_constants(self.anchor.law, iter(constants.tolist()))

    def _compute_outputs(self, constants: np.ndarray, variables: np.ndarray) -> np.ndarray:
        (target,) = self.schema.targets
        values = evaluate_term(self._build_law(constants), variables)
        return ((np.log(values) if target.is_log_scaled else values) - target.shift) / target.scale

    def fit(self, initial_network: LawNetwork, rows: Rows, prior_strength: float) -> LawNetwork:
        rows = rows.select_rows(slice(_MAX_ROWS))
        variables = self._decode_variables(rows)

        def compute_residuals(offsets: np.ndarray) -> np.ndarray:
            outputs = self._compute_outputs(self._constants + offsets * self._step_sizes, variables)
            residuals = np.nan_to_num(outputs - rows.y[:, 0], nan=_MAX_RESIDUAL)
            residuals = residuals.clip(-_MAX_RESIDUAL, _MAX_RESIDUAL) * np.sqrt(rows.weights)
            return np.concatenate([residuals, prior_strength**0.5 * offsets])

        offsets = (list(_iter_constants(initial_network.law)) - self._constants) / self._step_sizes
        offsets = least_squares(compute_residuals, offsets, max_nfev=_MAX_EVALUATIONS).x
        constants = self._constants + offsets * self._step_sizes
        # Seven digits are all that float32 weights can represent.
        law = self._build_law(np.array([float(f"{constant:.7g}") for constant in constants]))
        try:
            return build_law_network(law, self.schema, self._reference_rows.x)
        except ArithmeticError, ValueError:
            return initial_network
