"""The rows that a law is fitted to, their noise model, and a test of residuals for structure."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from evowire.laws.fitting import LawFitter
from evowire.laws.kernel import Sample
from evowire.laws.terms import Term, evaluate_term

# The noise model is variance ∝ floor² + prediction². These floors are quantiles of |prediction|.
_FLOOR_QUANTILES = (0.02, 0.2, 0.6, 0.95)
_HETEROSCEDASTICITY_LENGTH = 6.0  # the nats by which that model must beat a constant variance
_MAX_NEIGHBOR_ROWS = 3000
# Residuals are noise unless their signs correlate with their nearest neighbours' by this much, plus
# three standard errors.
_MAX_NOISE_CORRELATION = 0.1


@dataclass(frozen=True, eq=False)
class LawTable:
    x: np.ndarray  # raw values in float64, shape (variables, rows). The rows are shuffled.
    y: np.ndarray
    weights: np.ndarray  # of each row's squared residual

    @cached_property
    def positive_variables(self) -> tuple[int, ...]:
        return tuple(np.flatnonzero(self.x.min(axis=1) > 0).tolist())

    @cached_property
    def relative_noise_scales(self) -> np.ndarray:
        """Noise scales under which a fit resembles one of the target's logarithm."""
        return np.asarray(np.hypot(self.y, np.median(np.abs(self.y)) or self.y.std()))

    def estimate_noise_scales(self, term: Term) -> np.ndarray:
        """Return the most likely relative size of each row's noise, if `term` is the law."""
        predictions = evaluate_term(term, self.x)
        constant_scales = np.ones(len(self.y))
        squared_residuals = self.weights * (self.y - predictions) ** 2

        def measure_residuals(scales: np.ndarray) -> float:
            variance = np.mean(squared_residuals / scales**2)
            return float(len(scales) / 2 * np.log(variance) + np.log(scales).sum())

        floors = np.quantile(np.abs(predictions), _FLOOR_QUANTILES)
        scales = min((np.hypot(predictions, floor) for floor in floors), key=measure_residuals)
        gain = measure_residuals(constant_scales) - measure_residuals(scales)
        return scales if gain > _HETEROSCEDASTICITY_LENGTH else constant_scales

    def create_fitter(
        self, noise_scales: np.ndarray | float, row_indices: np.ndarray | slice = slice(None)
    ) -> LawFitter:
        weights = np.sqrt(self.weights) / noise_scales
        weights /= np.sqrt(np.mean((weights * self.y) ** 2))
        x = np.ascontiguousarray(self.x[:, row_indices])
        log_x = np.log(np.abs(x).clip(1e-300))
        sample = Sample(x, log_x, log_x.mean(axis=1), self.y[row_indices], weights[row_indices])
        return LawFitter(sample, self.positive_variables)

    @cached_property
    def _neighbor_indices(self) -> np.ndarray:
        from scipy.spatial import KDTree  # SciPy is slow to import.

        ranks = self.x[:, :_MAX_NEIGHBOR_ROWS].argsort(axis=1).argsort(axis=1).T
        _, indices = KDTree(ranks).query(ranks, [2])
        return np.asarray(indices[:, 0])

    def has_random_residuals(self, term: Term) -> bool:
        """Return whether the residuals of `term` look like noise, and not like a smooth misfit."""
        rows = slice(_MAX_NEIGHBOR_ROWS)
        signs = np.sign(self.y[rows] - evaluate_term(term, self.x[:, rows]))
        correlation = np.mean(signs * signs[self._neighbor_indices])
        return bool(correlation <= _MAX_NOISE_CORRELATION + 3 / len(signs) ** 0.5)
