"""The tolerance for the difference between the integer and the float network's predictions."""

import math
from dataclasses import dataclass

import numpy as np

from evowire.data.schema import Schema
from evowire.integer.calibration import CalibrationSet
from evowire.integer.quantization import MIN_PROBABILITY

MAX_DEVIATION = 5  # in multiples of the tolerance: a fifth of a regression's error
# A regression's tolerance is a fraction of the network's error, which then rises by less than
# 0.1%, and at least a fraction of the target's scale.
_ERROR_FRACTION = 0.04
_TARGET_SCALE_FRACTION = 4e-4
_MAX_RATE_ERROR = 0.1  # Counts are very noisy, yet their rate should stay within 0.4%.
_MAX_SCORE_ERROR = 0.01  # of an anomaly score, relative to it if that is above 1
# The χ² distance between probabilities. It adds half its square to the log loss, so it is lowered
# where the minority classes have less than `_RARE_FRACTION` of the probability.
_MAX_CHI_DISTANCE = 0.03
_MIN_CHI_DISTANCE = 0.005
_RARE_FRACTION = 0.1
_MIN_WEIGHTED_PROBABILITY = 1e-4


@dataclass(frozen=True)
class Tolerance:
    schema: Schema
    max_rms_error: float  # the root mean square, over rows, of the norm of the weighted differences

    @classmethod
    def from_predictions(
        cls, float_predictions: np.ndarray, calibration_set: CalibrationSet
    ) -> Tolerance:
        """Return a tolerance for `float_predictions`, shape (rows, outputs), on `calibration_set`.

        In a regression it is `_ERROR_FRACTION` of the lowest scaled RMS error of a target, and at
        least `_TARGET_SCALE_FRACTION`. In a classification it is a χ² distance of probabilities.
        """
        schema = calibration_set.schema
        if schema.classes:
            minority_fraction = 1 - float_predictions[:, : len(schema.classes)].mean(axis=0).max()
            factor = math.sqrt(np.clip(minority_fraction / _RARE_FRACTION, 0, 1))
            return cls(schema, max(factor * _MAX_CHI_DISTANCE, _MIN_CHI_DISTANCE))
        if schema.anomaly:
            return cls(schema, _MAX_SCORE_ERROR)
        if calibration_set.y is None:
            return cls(schema, _TARGET_SCALE_FRACTION)
        scaled_predictions = schema.encode_targets(float_predictions, calibration_set.raw_rows)
        residuals = scaled_predictions[: len(calibration_set.y)] - calibration_set.y
        min_error = float(np.sqrt((residuals**2).mean(axis=0)).min())
        if schema.has_log_link:
            min_error = min(min_error, _MAX_RATE_ERROR)
        return cls(schema, max(_ERROR_FRACTION * min_error, _TARGET_SCALE_FRACTION))

    def compute_weights(self, float_predictions: np.ndarray) -> np.ndarray:
        """Return the factors that normalize errors in `float_predictions`, shape (rows, outputs).

        A factor is 1 / √probability, 1 / the target's scale, or for a log-scaled target
        1 / (scale × prediction). An anomaly score's error is relative.
        """
        if self.schema.classes:
            return np.asarray(np.maximum(float_predictions, _MIN_WEIGHTED_PROBABILITY) ** -0.5)
        if self.schema.anomaly:
            return np.asarray(1 / np.maximum(float_predictions, 1.0))
        log_mask = [target.is_log_scaled for target in self.schema.targets]
        scales = np.array([target.scale for target in self.schema.targets], float)
        return np.asarray(1 / (np.where(log_mask, float_predictions, 1.0) * scales))

    def compute_deviations(
        self, actual: np.ndarray, float_predictions: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """Return each row's L2 norm of `weights` × (`actual` - `float_predictions`) in tolerances.

        The arguments have shape (rows, outputs). The norm is divided by `max_rms_error`.
        """
        differences = actual - float_predictions
        class_count = len(self.schema.classes)
        if class_count:
            clipped_probabilities = float_predictions[:, :class_count].clip(
                MIN_PROBABILITY, 1 - MIN_PROBABILITY
            )
            differences[:, :class_count] = actual[:, :class_count] - clipped_probabilities
        return np.asarray(np.linalg.norm(differences * weights, axis=1) / self.max_rms_error)
