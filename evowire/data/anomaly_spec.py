"""The range check and the threshold that turn a network's output into an anomaly decision."""

from dataclasses import dataclass

import numpy as np

SCORE_NAME, DECISION_NAME = "anomaly_score", "is_anomaly"
# A score is a distance to the normal rows, as a multiple of a normal row's.
MIN_SCORE, MAX_SCORE = -1.0, 100.0
UNCHECKED_BOUNDS = (-1e30, 1e30)


@dataclass(frozen=True)
class AnomalySpec:
    """A row or window gets `MAX_SCORE` if a value is outside `bounds`, whatever the network reads.

    Attributes:
        bounds: Each column's lowest and highest raw value that the network scores.
        threshold: A score above it is an anomaly. Each network of a front has its own.
    """

    bounds: tuple[tuple[float, float], ...]
    threshold: float = 0.0

    @property
    def checked_columns(self) -> list[int]:
        return [index for index, bounds in enumerate(self.bounds) if bounds != UNCHECKED_BOUNDS]

    def apply_range_check(self, scores: np.ndarray, raw_rows: np.ndarray) -> np.ndarray:
        """Return `scores`, shape (rows, 1), with `MAX_SCORE` where `raw_rows` leave `bounds`."""
        low, high = np.transpose(self.bounds)
        is_outside = ((raw_rows < low) | (raw_rows > high)).any(tuple(range(1, raw_rows.ndim)))
        return np.where(is_outside[:, None], MAX_SCORE, scores)
