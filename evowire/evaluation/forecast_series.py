"""The evaluation rows of a forecast in time order, for the plot and the report."""

from dataclasses import dataclass

import numpy as np

from evowire.data.dataset import Dataset
from evowire.evaluation.formatting import describe_evaluation_rows
from evowire.evaluation.naive_forecasts import build_naive_forecaster


@dataclass(frozen=True)
class ForecastSeries:
    dataset: Dataset
    row_indices: np.ndarray
    description: str  # It names the rows, such as "holdout rows, one of 3 series".

    @classmethod
    def from_dataset(cls, dataset: Dataset, max_step_count: int) -> ForecastSeries:
        """Select the last `max_step_count` evaluation rows of the series that has the most."""
        _, row_indices = dataset.get_evaluation_split()
        description = describe_evaluation_rows(dataset)
        if dataset.series_ids is not None:
            series_ids = dataset.series_ids[row_indices]
            row_indices = row_indices[series_ids == np.bincount(series_ids).argmax()]
            description += f", one of {len(np.unique(series_ids)):,} series"
        return cls(dataset, np.sort(row_indices)[-max_step_count:], description)

    def compute_naive_forecasts(self) -> np.ndarray:
        """Return the last observed value for each target, shape (rows, targets)."""
        return build_naive_forecaster(self.dataset)(1, self.row_indices)

    def build_time_axis(self, target_index: int) -> tuple[np.ndarray, str]:
        """Return the dates or row numbers that `target_index` forecasts, and the axis label."""
        dataset, row_indices = self.dataset, self.row_indices
        step_offset = target_index % dataset.schema.layout.steps_per_target
        if dataset.local_days is None:
            steps = row_indices if dataset.time_steps is None else dataset.time_steps[row_indices]
            return steps + step_offset, "row"
        step_days = np.median(np.diff(dataset.local_days))
        days = dataset.local_days[row_indices] + step_offset * step_days
        return (days * 86_400).round().astype("datetime64[s]"), "date"
