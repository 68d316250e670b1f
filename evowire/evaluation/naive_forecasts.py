"""The naive and seasonal naive forecast baselines."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from evowire.data.dataset import Dataset
from evowire.data.layouts import ForecastLayout
from evowire.evaluation.metrics import HoldoutEvaluator

_SEASON_LENGTHS_DAYS = (1.0, 7.0, 365.25)
_SERIES_KEY_STRIDE = 2**40  # The offset between two series' keys. It exceeds any time step.
_MAX_PERIOD_STEPS = 400  # Limits the search for a seasonal period in data without dates.

type NaiveForecaster = Callable[[int, np.ndarray], np.ndarray]


def build_naive_forecaster(dataset: Dataset) -> NaiveForecaster:
    """Return `forecast_rows(period, row_indices)`, whose result has shape (rows, targets).

    It predicts each target as the last value observed at least `period` time steps earlier. Steps
    beyond one period use the smallest multiple of `period` that precedes the forecast's start.
    """
    horizon = dataset.schema.layout.steps_per_target
    keys = np.arange(len(dataset.y)) if dataset.time_steps is None else dataset.time_steps
    if dataset.series_ids is not None:
        keys = keys + dataset.series_ids * _SERIES_KEY_STRIDE
    observations = _collect_observed_targets(dataset, keys)
    observed_keys = observations.index.to_numpy()
    observed_values = observations.ffill().bfill().to_numpy()
    steps = np.arange(horizon)

    def forecast_rows(period: int, row_indices: np.ndarray) -> np.ndarray:
        row_keys = keys[row_indices, None]
        lagged_keys = row_keys + steps - period * (steps // period + 1)
        series_starts = np.searchsorted(observed_keys, row_keys - _SERIES_KEY_STRIDE // 2)
        latest_indices = np.searchsorted(observed_keys, lagged_keys, "right") - 1
        forecasts = observed_values[np.maximum(latest_indices, series_starts)]
        return np.asarray(forecasts.transpose(0, 2, 1).reshape(len(row_indices), -1))

    return forecast_rows


def _collect_observed_targets(dataset: Dataset, keys: np.ndarray) -> pd.DataFrame:
    """Return the observed values of each target column, indexed by sorted time step key.

    `keys` holds each dataset row's time step, offset per series. The values come from `dataset.y`
    and from the input window of the first row of each contiguous segment.
    """
    schema = dataset.schema
    horizon = schema.layout.steps_per_target
    frames = [pd.DataFrame(dataset.y[:, step::horizon], keys + step) for step in range(horizon)]
    column_indices = schema.find_past_columns()
    past_indices = [column_indices.get(target.name, -1) for target in schema.targets[::horizon]]
    if -1 not in past_indices:
        segment_starts = np.flatnonzero(np.diff(keys, prepend=-_SERIES_KEY_STRIDE) != 1)
        origins = [schema.columns[index].origin for index in past_indices]
        past_values = dataset.x[segment_starts][..., past_indices] + origins
        past_keys = keys[segment_starts, None] + np.arange(-schema.axes[0], 0)
        frames.append(pd.DataFrame(past_values.reshape(past_keys.size, -1), past_keys.ravel()))
    return pd.concat(frames).groupby(level=0).first()


def _select_seasonal_period(dataset: Dataset, forecaster: NaiveForecaster) -> int | None:
    """Return the period, in steps, whose naive forecast has the lowest test MSE, or None.

    The candidates are the business week, or else a day, a week and a year. If none applies, they
    are the periods from 2 to below both `_MAX_PERIOD_STEPS` and half the train row count. None
    means that there is no candidate.
    """
    train_size = len(dataset.train_indices)
    test_indices = dataset.test_indices[:2048]
    periods = list(range(2, min(_MAX_PERIOD_STEPS, train_size // 2)))
    assert isinstance(dataset.schema.layout, ForecastLayout)
    time_index = dataset.schema.layout.time_index
    if time_index and time_index.weekmask:
        periods = [time_index.weekmask.count("1")]
    elif dataset.local_days is not None:
        step_days = np.median(np.diff(dataset.local_days))
        if step_days > 0:
            calendar_periods = [round(days / step_days) for days in _SEASON_LENGTHS_DAYS]
            valid_periods = [period for period in calendar_periods if 2 <= period <= train_size]
            periods = valid_periods or periods
    errors = {
        period: np.mean((forecaster(period, test_indices) - dataset.y[test_indices]) ** 2)
        for period in periods
    }
    return min(errors, key=errors.__getitem__, default=None)


def evaluate_naive_forecasts(dataset: Dataset) -> dict[str, dict[str, float]]:
    """Return the holdout metrics of the naive and seasonal naive forecasts, by baseline name.

    Return `{}` unless `dataset` is a numeric forecast with holdout rows.
    """
    schema = dataset.schema
    row_indices = dataset.holdout_indices
    if not isinstance(schema.layout, ForecastLayout) or schema.classes or not len(row_indices):
        return {}
    evaluator = HoldoutEvaluator(dataset)
    forecaster = build_naive_forecaster(dataset)
    periods = {"naive forecast": 1}
    if seasonal_period := _select_seasonal_period(dataset, forecaster):
        periods[f"seasonal naive forecast ({seasonal_period} steps)"] = seasonal_period
    metrics = {}
    for name, period in periods.items():
        outputs = schema.to_network_outputs(forecaster(period, row_indices), dataset.x[row_indices])
        metrics[name] = evaluator.compute_metrics(outputs)
    return metrics
