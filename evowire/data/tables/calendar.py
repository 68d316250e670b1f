"""Calendar features, which are known in advance for a forecast's rows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

_DAYS_PER_YEAR = 365.2425
_MIN_PERIOD_COUNT = 3  # periods in the whole series, so that the training rows cover two


@dataclass(frozen=True)
class CalendarFeature:
    period_days: float
    compute_values: Callable[[np.ndarray], np.ndarray]  # of local days since Thursday 1970-01-01


CALENDAR_FEATURES = {
    "time of day, sine": CalendarFeature(1, lambda days: np.sin(2 * np.pi * days)),
    "time of day, cosine": CalendarFeature(1, lambda days: np.cos(2 * np.pi * days)),
    "Saturday": CalendarFeature(7, lambda days: (days + 3) // 1 % 7 == 5),
    "Sunday": CalendarFeature(7, lambda days: (days + 3) // 1 % 7 == 6),
    "time of year, sine": CalendarFeature(
        _DAYS_PER_YEAR, lambda days: np.sin(2 * np.pi * days / _DAYS_PER_YEAR)
    ),
    "time of year, cosine": CalendarFeature(
        _DAYS_PER_YEAR, lambda days: np.cos(2 * np.pi * days / _DAYS_PER_YEAR)
    ),
}


def select_calendar_features(local_days: np.ndarray | None) -> list[str]:
    """Return the names of the features that suit the times `local_days` (days since 1970).

    A feature's period must exceed 3 median positive steps, and fit more than 3 times in the range
    of `local_days`. The result is empty if `local_days` is None.
    """
    if local_days is None:
        return []
    steps = np.diff(local_days)
    step, span = np.median(steps[steps > 0]), np.ptp(local_days)
    return [
        name
        for name, feature in CALENDAR_FEATURES.items()
        if 3 * step < feature.period_days < span / _MIN_PERIOD_COUNT
    ]
