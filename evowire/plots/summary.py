"""The data of runs that the plot functions and the report read."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from evowire.data.schema import Schema
from evowire.search.state import State
from evowire.settings import Settings

FrontRow = dict[str, Any]  # One row of front.csv, by column name.


@dataclass(frozen=True)
class RunSummary:
    source_name: str
    schema: Schema
    settings: Settings
    state: State
    front_rows: list[FrontRow]
    size_error_front_rows: list[FrontRow]  # Non-dominated in synapses and test error.
    selected_row: FrontRow
    baseline_metrics: dict[str, dict[str, float]]  # The holdout metrics by baseline name.


@dataclass(frozen=True)
class MedianFront:
    """The quartiles of one or more runs' errors, at each of the ascending `size_limits`."""

    name: str
    error_name: str  # "holdout_error" or "test_error"
    size_limits: np.ndarray
    medians: np.ndarray
    lower_quartiles: np.ndarray
    upper_quartiles: np.ndarray
    recommended_points: np.ndarray  # The synapses and error of each run's, shape (runs, 2).

    @property
    def run_count(self) -> int:
        return len(self.recommended_points)
