"""Scoring of networks, and numerical verification of those that may join the front."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import cast

import numpy as np

from evowire.data.rows import Rows
from evowire.data.schema import Schema
from evowire.integer.calibration import CalibrationSet
from evowire.network.base import Network
from evowire.network.graph import Graph
from evowire.network.monotonicity import is_monotonic
from evowire.search.loop import EvaluationFailure
from evowire.search.objectives import TEST_LOSS, TRAIN_LOSS, ObjectiveContext, complete_scores
from evowire.training.engine import Engine

# Maps (network, train rows, test rows) to a score, which is minimized.
UserObjective = Callable[[Network, Rows, Rows], float]

_VERIFICATION_ROW_COUNT = 256  # Verifying this many rows costs about a tenth of a fit.
_OUTPUT_TOLERANCE = 2e-5  # A fifth of the tolerance that exports guarantee.
# The relative tolerance of a reported error. It is a third of the documented tolerance, since only
# a sample of the rows is verified.
_ERROR_TOLERANCE = 3e-4


@dataclass(frozen=True)
class Scorer:
    engine: Engine
    schema: Schema
    train_rows: Rows
    test_rows: Rows
    calibration_sample: CalibrationSet | None = None  # Set if a selected objective needs it.
    selected_objectives: Sequence[str] = ()
    user_objectives: Mapping[str, UserObjective] = field(default_factory=dict)

    def build_objective_context(self, network: Network) -> ObjectiveContext:
        return ObjectiveContext(
            network,
            self.schema,
            lambda: (self.train_rows, self.test_rows),
            self._compute_loss,
            lambda: cast(CalibrationSet, self.calibration_sample),
        )

    def _compute_loss(self, network: Network, rows: Rows) -> float:
        """Return the engine's loss, or the exact loss of a law, whose error may be rounding."""
        if network.is_law:
            return network.compute_mean_loss(rows, self.schema)
        return self.engine.compute_loss(network, rows)

    def compute_scores(self, network: Network) -> dict[str, float]:
        """Return the objective scores, TRAIN_LOSS and TEST_LOSS of `network`, keyed by name.

        If a loss or an inexpensive built-in score is not finite, the expensive and user-defined
        objectives are omitted. If `calibration_sample` is set and `network` can overflow, TEST_LOSS
        is inf and the expensive objectives are omitted.
        """
        context = self.build_objective_context(network)
        scores = complete_scores({}, context)
        if not np.isfinite(list(scores.values())).all():
            return scores
        if self.test_rows.output_floors is not None and not network.is_law:
            scores |= self._compute_floored_scores(network)
        if self.calibration_sample:
            if network.is_law or network.is_overflow_safe(*self._input_bounds):
                scores = complete_scores(scores, context, self.selected_objectives)
            else:
                scores[TEST_LOSS] = np.inf
        for name, objective in self.user_objectives.items():
            scores[name] = float(objective(network, self.train_rows, self.test_rows))
        return scores

    def _compute_floored_scores(self, network: Network) -> dict[str, float]:
        """Return train_error, test_error and TEST_LOSS with outputs clipped to `output_floors`.

        The engines do not clip. TRAIN_LOSS is omitted, since early termination compares it with
        the unclipped losses of running fits.
        """
        losses = []
        for rows in (self.train_rows, self.test_rows):
            if rows.fold_ids is None:
                outputs = self.engine.predict(network, rows)
            else:
                outputs = network.compute_outputs(rows)
            losses.append(
                max(rows.compute_mean_loss(rows.apply_floors(outputs)), rows.loss.noise_floor)
            )
        train_loss, test_loss = losses
        return {
            "train_error": self.schema.compute_error(train_loss),
            "test_error": self.schema.compute_error(test_loss),
            TEST_LOSS: test_loss,
        }

    @cached_property
    def _verification_rows(self) -> Rows:
        rows_per_split = _VERIFICATION_ROW_COUNT // 2
        return self.test_rows.select_rows(slice(rows_per_split)).merge_rows(
            self.train_rows.select_rows(slice(rows_per_split))
        )

    @cached_property
    def _input_bounds(self) -> np.ndarray:
        return np.array([feature.encoded_bounds for feature in self.schema.inputs]).T

    @cached_property
    def _input_directions(self) -> np.ndarray | None:
        return self.schema.input_directions

    def verify_scores(
        self, network: Network, scores: dict[str, float]
    ) -> dict[str, float] | EvaluationFailure:
        """Return a copy of `scores` whose errors and losses agree with `network.predict`.

        They are recomputed if the engine's rounding is significant relative to the error, or if an
        output exceeds the schema's output limits. Return an EvaluationFailure if `network` can
        overflow or violate a constraint, or if the engine's outputs differ from `network.predict`
        beyond the tolerance.
        """
        if not network.is_overflow_safe(*self._input_bounds):
            return EvaluationFailure("it can overflow")
        directions = self._input_directions
        if directions is not None and not is_monotonic(cast(Graph, network), directions):
            return EvaluationFailure("it is not monotonic")
        loss = self.schema.loss
        sample_rows = self._verification_rows
        exact_outputs = network.predict(sample_rows.x)
        max_abs_error = np.abs(self.engine.predict(network, sample_rows) - exact_outputs).max()
        output_tolerance = _OUTPUT_TOLERANCE * max(1.0, np.abs(exact_outputs).max() / 4)
        sample_loss = max(sample_rows.compute_mean_loss(exact_outputs), loss.noise_floor)
        relative_resolution = loss.compute_relative_resolution(
            sample_loss, 0 * exact_outputs, max_abs_error - 2e-6
        )
        # Rounding may account for at most 2% of the error.
        if not (max_abs_error <= output_tolerance and relative_resolution <= 0.02):
            return EvaluationFailure("exact arithmetic gives other predictions")
        scores = dict(scores)
        for rows, loss_key, error_key in (
            (self.train_rows, TRAIN_LOSS, "train_error"),
            (self.test_rows, TEST_LOSS, "test_error"),
        ):
            if loss_key in scores and (
                loss.compute_relative_resolution(scores[loss_key], exact_outputs, max_abs_error)
                > _ERROR_TOLERANCE
                or self._exceeds_output_limits(network, rows, scores[loss_key])
            ):
                exact_loss = max(network.compute_mean_loss(rows, self.schema), loss.noise_floor)
                scores[error_key] = self.schema.compute_error(exact_loss)
                if loss_key == TEST_LOSS or rows.output_floors is None:
                    scores[loss_key] = exact_loss
        return scores

    def _exceeds_output_limits(self, network: Network, rows: Rows, mean_loss: float) -> bool:
        """Return whether an output of `network` on `rows` is outside the schema's output limits.

        `mean_loss`, its loss on `rows`, bounds the residuals, which can avoid a forward pass.
        """
        limits = self.schema.get_output_limits(network.is_linear)
        if limits is None:
            return False
        lower_limits, upper_limits = limits
        margin = min((rows.y - lower_limits).min(), (upper_limits - rows.y).min())
        min_weight_fraction = rows.weights.min() / rows.weights.sum() / rows.y.shape[1]
        max_residual = rows.loss.compute_error(
            mean_loss / rows.loss.transform_mean(min_weight_fraction)
        )
        if rows.loss.is_symmetric and max_residual < margin:
            return False  # Even if one row had all of `mean_loss`, it would be within the limits.
        outputs = self.engine.predict(network, rows)
        return bool(((outputs < lower_limits) | (outputs > upper_limits)).any())
