"""The stored description of a recording's or a series' time index."""

from dataclasses import dataclass
from typing import Literal

SECONDS_PER_HOUR = 3600
SECONDS_PER_DAY = 86_400
_SECONDS_PER_MONTH = 365.2425 / 12 * SECONDS_PER_DAY

# How one or more columns encode time. A packed date is a number such as 20240131.
TimeEncoding = Literal[
    "date", "date and time", "date and hour", "packed date", "calendar fields", "duration", "number"
]


@dataclass(frozen=True)
class TimeIndex:
    """The columns that encode each row's time, and the sampling of the training rows.

    A step is the difference between the times of consecutive rows. It is in the column's own
    unit if `encoding` is "number", in business days if there is a `weekmask`, else in seconds.
    """

    columns: tuple[str, ...]
    encoding: TimeEncoding
    interval: float  # the mean step between adjacent rows
    max_step: float  # a longer step has missing timestamps
    jitter: float = 0.0  # the standard deviation of adjacent rows' steps, divided by `interval`
    descending: bool = False  # whether the training table had its newest row first
    time_zone: str | None = None  # the IANA name, if the training dates had one
    utc_offsets: tuple[float, ...] = ()  # those of the training dates, in seconds
    weekmask: str | None = None  # the business days from Monday, such as "1111100"
    # The local times of a day's last and first rows, in seconds, if those rows count as adjacent.
    overnight_break: tuple[float, float] | None = None
    max_filled_steps: int = 0  # up to this many missing timestamps in a row are forward-filled

    def format_interval(self, interval: float | None = None) -> str:
        """Return `interval`, by default the index's own, with its unit."""
        interval = self.interval if interval is None else interval
        if self.encoding == "number":
            return f"{interval:.4g} in the unit of {self.columns[0]!r}"
        if self.weekmask:
            return _format_count(interval, "business day")
        return format_duration(interval)


def format_duration(seconds: float) -> str:
    """Return `seconds` as text in a unit from seconds to years, such as "6 hours" or "0.02 s"."""
    month_count = round(seconds / _SECONDS_PER_MONTH)
    if month_count and abs(seconds - month_count * _SECONDS_PER_MONTH) < 0.7 * SECONDS_PER_DAY:
        if month_count % 12 == 0:
            return _format_count(month_count // 12, "year")
        return _format_count(month_count, "month")
    for unit, length in (("day", SECONDS_PER_DAY), ("hour", SECONDS_PER_HOUR), ("minute", 60)):
        if seconds > 0.995 * length:
            return _format_count(seconds / length, unit)
    return f"{seconds:.4g} s"


def _format_count(count: float, unit: str) -> str:
    number = f"{count:.3g}"
    return f"1 {unit}" if number == "1" else f"{number} {unit}s"
