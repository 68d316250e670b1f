"""Finding the columns that hold timestamps, and decoding them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from evowire.data.parsed_column import ParsedColumn
from evowire.data.tables.columns import tokenize_name
from evowire.data.time_index import SECONDS_PER_DAY, SECONDS_PER_HOUR, TimeEncoding

_CALENDAR_FIELDS = ("year", "month", "day", "hour", "minute", "second")
_FIELD_RANGES = ((0, 9999), (1, 12), (1, 31), (0, 24), (0, 59), (0, 60))
_TIME_WORDS = {"t", "ts", "time", "timestamp", "stamp", "date", "datetime", "epoch", "unix", "utc"}
_TIME_WORDS |= {"at", "when", "created", "logged", "recorded", "dt", "millis", "ms", "hr", "min"}
_UNIT_WORDS = {"s", "sec", "seconds", "us", "ns", "h", "hours", "minutes", "days", "in"}
_UNIX_RANGE_WITH_TIME_NAME = (1e8, 4.2e9)  # seconds: the years 1973 to 2103
_UNIX_RANGE = (1.2e9, 2.1e9)  # 2008 to 2036
_YEAR_RANGE = (1500, 2200)


@dataclass(frozen=True, eq=False)
class Timestamps:
    """A time for each row, decoded from `columns`. NaN is a missing value."""

    columns: tuple[str, ...]
    encoding: TimeEncoding
    values: np.ndarray  # seconds (for dates, since 1970), or a "number" column's own values

    @property
    def name(self) -> str:
        return " and ".join(self.columns[:2])

    @property
    def has_dates(self) -> bool:
        return self.encoding not in ("duration", "number")


def has_time_name(column_name: str) -> bool:
    """Return whether `column_name` contains a time word or a calendar field, such as "hour"."""
    return bool(tokenize_name(column_name) & {*_TIME_WORDS, *_CALENDAR_FIELDS})


def is_time_name(column_name: str) -> bool:
    """Return whether `column_name` has a time word, and no words besides time words and units."""
    other_words = tokenize_name(column_name) - {*_TIME_WORDS, *_CALENDAR_FIELDS, *_UNIT_WORDS}
    return has_time_name(column_name) and not other_words


def is_sorted(values: np.ndarray) -> bool:
    """Return whether `values`, ignoring NaN, mostly ascend or mostly descend.

    At least 3 steps must have one sign, and at most 5% as many the opposite sign.
    """
    steps = np.diff(values[~np.isnan(values)])
    minority, majority = sorted([(steps > 0).sum(), (steps < 0).sum()])
    return bool(majority >= 3 and minority <= 0.05 * majority)


def is_year_column(values: np.ndarray) -> bool:
    return _contains_integers(values, *_YEAR_RANGE)


def is_hour_column(column: ParsedColumn) -> bool:
    """Return whether `column` holds hours of the day.

    It must have integers from 0 to 24 and an hour word in its name, or exactly the values 0 to 23.
    """
    if column.kind != "number" or not _contains_integers(column.values, 0, 24):
        return False
    if tokenize_name(column.name) & {"hour", "hours", "hr"}:
        return True
    return np.array_equal(np.unique(column.values[~np.isnan(column.values)]), np.arange(24))


def decode_timestamps(encoding: TimeEncoding, columns: Sequence[ParsedColumn]) -> Timestamps:
    arrays = [column.values for column in columns]
    match encoding:
        case "date":
            values = arrays[0] * SECONDS_PER_DAY
        case "date and time":
            values = arrays[0] * SECONDS_PER_DAY + arrays[1]
        case "date and hour":
            values = arrays[0] * SECONDS_PER_DAY + arrays[1] * SECONDS_PER_HOUR
        case "packed date":
            values = _combine_fields(_unpack_fields(arrays[0]))
        case "calendar fields":
            values = _combine_fields(arrays)
        case "duration" | "number":
            values = arrays[0]
    if encoding != "number":
        values = values.round(6)  # removes the rounding error of fractional days
    return Timestamps(tuple(column.name for column in columns), encoding, values)


def find_timestamps(columns: Sequence[ParsedColumn]) -> Iterator[Timestamps]:
    """Yield the absolute times in `columns`, sorted or not: dates, Unix times, calendar fields."""
    for column in columns:
        if column.kind == "date":
            yield from _find_times_of_day(column, columns)
            yield decode_timestamps("date", [column])
    numeric_columns = [column for column in columns if column.kind == "number"]
    for column in numeric_columns:
        if _contains_packed_dates(column.values):
            yield decode_timestamps("packed date", [column])
        elif _contains_unix_times(column):
            yield decode_timestamps("number", [column])
    fields = _find_fields_by_name(numeric_columns) or _find_fields_by_value(numeric_columns)
    if fields:
        timestamps = decode_timestamps("calendar fields", fields)
        if np.isnan(timestamps.values).mean() < 0.1:
            yield timestamps


def _find_times_of_day(
    dates: ParsedColumn, columns: Sequence[ParsedColumn]
) -> Iterator[Timestamps]:
    """Yield `dates` combined with each time or hour column that leaves the rows sorted."""
    if (dates.values % 1 > 0).any():
        return
    for column in columns:
        if column.kind == "time":
            if np.nanmin(column.values) < 0 or np.nanmax(column.values) > SECONDS_PER_DAY:
                continue
            timestamps = decode_timestamps("date and time", [dates, column])
        elif is_hour_column(column) and (np.diff(dates.values) == 0).any():
            timestamps = decode_timestamps("date and hour", [dates, column])
        else:
            continue
        if is_sorted(timestamps.values):
            yield timestamps


def _contains_integers(values: np.ndarray, low: float, high: float) -> bool:
    for sample in (values[:100], values):  # the first rows rule out most columns
        observed_values = sample[~np.isnan(sample)]
        if ((observed_values < low) | (observed_values > high) | (observed_values % 1 > 0)).any():
            return False
    return len(observed_values) > 0


def _contains_unix_times(column: ParsedColumn) -> bool:
    """Return whether `column` holds Unix times, in seconds down to nanoseconds."""
    if not np.fmax.reduce(column.values[:1000]) > 1e7:
        return False
    low, high = np.nanmin(column.values), np.nanmax(column.values)
    if has_time_name(column.name):
        first, last = _UNIX_RANGE_WITH_TIME_NAME
    elif high < 1.2 * low:  # a frequency sweep has a wider range
        first, last = _UNIX_RANGE
    else:
        return False
    return any(first < low / unit and high / unit < last for unit in (1, 1e3, 1e6, 1e9))


def _contains_packed_dates(values: np.ndarray) -> bool:
    """Return whether all `values` are dates from YYYYMM to YYYYMMDDhhmmss."""
    magnitudes = [100**exponent for exponent in range(2, 7)]
    if not any(_contains_integers(values, 19 * scale, 21 * scale) for scale in magnitudes):
        return False
    seconds = _combine_fields(_unpack_fields(values))
    return np.array_equal(np.isnan(seconds), np.isnan(values))


def _unpack_fields(values: np.ndarray) -> list[np.ndarray]:
    fields: list[np.ndarray] = []
    while np.fmax.reduce(values) >= 10_000 and len(fields) < len(_CALENDAR_FIELDS) - 1:
        values, last_field = np.divmod(values, 100)
        fields.append(last_field)
    return [values, *reversed(fields)]


def _combine_fields(fields: Sequence[np.ndarray]) -> np.ndarray:
    """Return seconds since 1970 from year, month and further fields; NaN where one is invalid."""
    is_valid = np.ones(len(fields[0]), bool)
    for values, (low, high) in zip(fields, _FIELD_RANGES, strict=False):
        is_valid &= (values >= low) & (values < high + 1)
    valid_fields = [np.where(is_valid, values, 1.0) for values in fields]
    valid_fields += [np.full(len(is_valid), low) for low, _ in _FIELD_RANGES[len(fields) :]]
    year, month, day, hour, minute, second = valid_fields
    years = np.asarray(year, int)
    if is_valid.any() and years.max() < 100:
        # Two-digit years stay consecutive, also across 2000.
        first, last = years[is_valid].min(), years[is_valid].max()
        is_this_century = years < 50 if last - first > 50 else first < 50
        years = years + np.where(is_this_century, 2000, 1900)
    months = (12 * (years - 1970) + np.asarray(month, int) - 1).astype("datetime64[M]")
    days = months.astype("datetime64[D]").astype(float) + day - 1
    seconds = days * SECONDS_PER_DAY + hour * SECONDS_PER_HOUR + minute * 60 + second
    return np.where(is_valid, seconds, np.nan)


def _find_fields_by_name(columns: Sequence[ParsedColumn]) -> list[ParsedColumn]:
    by_name = {column.name.lower(): column for column in columns}
    fields = []
    for name in _CALENDAR_FIELDS:
        if name not in by_name:
            break
        fields.append(by_name[name])
    return fields if len(fields) >= 2 else []


def _find_fields_by_value(columns: Sequence[ParsedColumn]) -> list[ParsedColumn]:
    """Return the year, month and finer calendar fields among `columns`, or an empty list.

    They are identified by their integer ranges and sort order, not by their names.
    """
    months = [column for column in columns if _contains_integers(column.values, 1, 12)]
    if not any(is_sorted(month.values) or _is_month_sequence(month.values) for month in months):
        return []
    for year in columns:
        has_four_digits = is_year_column(year.values)
        if not (has_four_digits or _contains_integers(year.values, 0, 99)):
            continue
        if (np.diff(year.values) < 0).mean() > 0.05 and not is_sorted(year.values):
            continue
        fields = _extend_fields(year, columns)
        if len(fields) >= 3 and np.nanmax(fields[2].values) >= 28:
            return fields
        if len(fields) == 2 and has_four_digits and _is_month_sequence(fields[1].values):
            return fields
    return []


def _is_month_sequence(values: np.ndarray) -> bool:
    """Return whether `values` mostly change to the next month or mostly to the previous one."""
    changes = np.diff(values) % 12
    changes = changes[changes > 0]
    return len(changes) >= 11 and max((changes == 1).mean(), (changes == 11).mean()) > 0.9


def _extend_fields(year: ParsedColumn, columns: Sequence[ParsedColumn]) -> list[ParsedColumn]:
    """Return `year`, followed by the `columns` that act as its month, day and finer fields.

    Each field must be in its valid range, break ties of the coarser fields, and keep rows sorted.
    """
    fields = [year]
    sort_key = year.values
    for low, high in _FIELD_RANGES[1:]:
        for column in columns:
            if any(column is field for field in fields):
                continue
            if not _contains_integers(column.values, low, high):
                continue
            extended_key = 100 * sort_key + column.values
            breaks_ties = np.count_nonzero(np.diff(extended_key)) > np.count_nonzero(
                np.diff(sort_key)
            )
            if breaks_ties and is_sorted(extended_key):
                fields.append(column)
                sort_key = extended_key
                break
        else:
            break
    return fields
