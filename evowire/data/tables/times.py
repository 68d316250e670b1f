"""Parse cells as dates, durations and times of day."""

import datetime
import re

import numpy as np
import pandas as pd

from evowire.data.schema import DateOrder
from evowire.data.tables.cells import (
    Dialect,
    ParsedCells,
    compute_type_mask,
    format_cell_location,
    to_lowercase,
)
from evowire.errors import InputError

_TIME_SUFFIX = r"(?:[ t,]+\d{1,2}[:.]\d\d.*)?"
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"({'|'.join(_MONTHS)})[a-z]*\.?"
_YEAR = r"(\d{4}|\d\d)"
# The day, month and year of an all-numeric date may be in any order.
_NUMERIC_DATE = rf"(\d\d?)[-/.](\d\d?)[-/.]{_YEAR}({_TIME_SUFFIX})"
_DAY_MONTH = rf"(\d\d?)\.?[-/ ]?{_MONTH}[-/ ,]*{_YEAR}({_TIME_SUFFIX})"
_MONTH_DAY = rf"{_MONTH} (\d\d?)(?:st|nd|rd|th)?,? {_YEAR}({_TIME_SUFFIX})"
_FULL_YEAR_DATE = rf"\d{{4}}[-/.]\d\d?[-/.]\d\d?{_TIME_SUFFIX}|\d{{4}}-\d\d|{_MONTH}[- ]\d{{4}}"
_DATE = "|".join([_FULL_YEAR_DATE, _NUMERIC_DATE, _DAY_MONTH, _MONTH_DAY])
_DURATION = (
    r"(-?\d+ days?,? \+?)?(-)?(\d+):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))? ?([ap]m)?|(-?\d+) days?"
)
_NAMED_ZONE = r"\s*\(?\b(?:(?:utc|gmt) ?([+-])(\d\d?):?(\d\d)?|([a-z]{3,5}))\)?$"
_NUMERIC_ZONE = r"\d:\d\d[\d:.,]* ?(?:z|[+-]\d\d(?::?\d\d)?)$"
# Offsets are hours east of UTC. IST and CST each name several zones, so IST is omitted and CST is
# accepted only in a column that also has CDT.
_ZONE_OFFSETS = {
    name: hours
    for hours, names in {
        -10: "hst", -9: "akst", -8: "pst akdt", -7: "mst pdt", -6: "mdt", -5: "est cdt", -4: "edt",
        -3: "brt", 0: "utc gmt wet", 1: "cet mez west bst", 2: "cest mesz eet sast", 3: "eest msk",
        8: "awst hkt sgt", 9: "jst kst", 9.5: "acst", 10: "aest", 10.5: "acdt", 11: "aedt",
        12: "nzst", 13: "nzdt",
    }.items()
    for name in names.split()
}  # fmt: skip
_FIELD_NAMES = {
    "day-first": ["day", "month", "year", "time"],
    "month-first": ["month", "day", "year", "time"],
    "year-first": ["year", "month", "day", "time"],
}
_EPOCH = pd.Timestamp(0, unit="s", tz="UTC")
_MAX_TWO_DIGIT_YEAR = 2049  # RFC 5280 uses the same pivot year.
SECONDS_PER_DAY = 86_400
_PLAIN_DECIMAL = re.compile(r"-?\d+\.\d+")
_NUMBER_CHECK_CELL_COUNT = 32


def is_time(text: str) -> bool:
    """Return whether `text` is a date, a time of day or a duration."""
    return bool(re.fullmatch(f"{_DATE}|{_DURATION}", text.strip().lower()))


def _matches_most_cells(cells: pd.Series, pattern: str, dialect: Dialect) -> bool:
    """Return whether `pattern` matches over half of a sample of the non-missing text `cells`."""
    if cells.dtype.kind != "O":
        return False
    # This rejects a column of decimals without pandas' overhead, which a wide table multiplies.
    positions = np.linspace(0, len(cells) - 1, min(len(cells), _NUMBER_CHECK_CELL_COUNT), dtype=int)
    if all(_PLAIN_DECIMAL.fullmatch(str(cell)) for cell in cells.array[positions].tolist()):
        return False
    non_null_cells = cells.dropna()
    sample = to_lowercase(non_null_cells.iloc[:: len(non_null_cells) // 1000 + 1])
    return bool(sample[~dialect.compute_missing_mask(sample)].str.fullmatch(pattern).mean() > 0.5)


def parse_dates(
    cells: pd.Series, dialect: Dialect, reference_day: float | None = None
) -> ParsedCells | None:
    """Return `cells` in days since 1970, or None unless most of them are dates.

    Two-digit years resolve to within 50 years of `reference_day`, in days since 1970, if it is set.
    """
    if cells.dtype.kind == "M":
        return ParsedCells.from_values(_to_epoch_days(cells))
    if not _matches_most_cells(cells, _DATE, dialect):
        return None
    typed_mask = compute_type_mask(cells, (datetime.date, np.datetime64))
    texts = to_lowercase(cells.mask(typed_mask)).reset_index(drop=True)
    date_texts, offset_hours = _split_named_zones(texts.where(texts.str.fullmatch(_DATE)), cells)
    date_texts = _to_year_first(date_texts, cells, dialect, reference_day).str.upper()
    date_texts = date_texts.str.replace(r" (\d\d?)\.(\d\d)\.(\d\d)$", r" \1:\2:\3", regex=True)
    timestamps = pd.to_datetime(date_texts, format="mixed", errors="coerce", utc=True)
    utc_timestamps = timestamps - pd.to_timedelta(offset_hours, "h")
    values = ParsedCells.from_values(_to_epoch_days(utc_timestamps)).values
    values[typed_mask] = _to_epoch_days(cells[typed_mask])
    return ParsedCells(values, np.isnan(values) & ~dialect.compute_missing_mask(texts))


def read_utc_offsets(cells: pd.Series) -> np.ndarray:
    """Return each date's offset from UTC in seconds, or NaN if it has no time zone."""
    if isinstance(cells.dtype, pd.DatetimeTZDtype):
        offsets = cells.dt.tz_localize(None) - cells.dt.tz_convert(None)
        return np.asarray(offsets.dt.total_seconds())
    if cells.dtype.kind != "O":
        return np.full(len(cells), np.nan)
    texts = to_lowercase(cells).reset_index(drop=True)
    date_texts, zone_hours = _split_named_zones(texts.where(texts.str.fullmatch(_DATE)), cells)
    offset_hours = zone_hours.where(date_texts.str.len() < texts.str.len())
    # Parsing the few distinct suffixes is faster than parsing every cell.
    has_offset = date_texts.str.contains(_NUMERIC_ZONE)
    codes, suffixes = pd.factorize(
        date_texts[has_offset].str[-6:].str.replace(r"^.*z$", "+00", regex=True)
    )
    fields = pd.Series(suffixes).str.extract(r"(?P<sign>[+-])(?P<hours>\d\d):?(?P<minutes>\d\d)?$")
    magnitudes = fields["hours"].astype(float) + fields["minutes"].astype(float).fillna(0) / 60
    offset_hours[has_offset] = magnitudes.mask(fields["sign"] == "-", -magnitudes).to_numpy()[codes]
    return np.asarray(3600 * offset_hours)


def _to_epoch_days(timestamps: pd.Series) -> pd.Series:
    return (pd.to_datetime(timestamps, utc=True).dt.as_unit("us") - _EPOCH) / pd.Timedelta(days=1)


def _extract_groups(texts: pd.Series, pattern: str) -> pd.DataFrame:
    """Return one column per capture group of `pattern`, for the `texts` that match it.

    Filtering by `fullmatch` first is a hundred times as fast as extracting from every cell.
    """
    return texts[texts.str.fullmatch(pattern)].str.extract(f"^(?:{pattern})$")


def _split_named_zones(date_texts: pd.Series, cells: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Return `date_texts` without named time zones, and each zone's UTC offset in hours.

    `cells` is the original column, for error messages.
    """
    offset_hours = pd.Series(0.0, date_texts.index)
    texts_with_letters = date_texts[date_texts.str.contains("[a-z]{3}")]
    fields = _extract_groups(texts_with_letters, rf"(.*\d[:.]\d\d.*?){_NAMED_ZONE}")
    if fields.empty:
        return date_texts, offset_hours
    local_texts, signs, hours, minutes, zone_names = (field for _, field in fields.items())
    zone_offsets = _ZONE_OFFSETS | ({"cst": -6} if (zone_names == "cdt").any() else {})
    explicit_offsets = (signs + "1").astype(float) * (
        hours.astype(float) + minutes.astype(float).fillna(0) / 60
    )
    # pandas applies a numeric offset itself, so a zone name after one adds nothing.
    has_numeric_offset = local_texts.str.contains(r"[+-]\d\d:?\d\d$")
    offsets = explicit_offsets.fillna(zone_names.map(zone_offsets))
    offset_hours[fields.index] = offsets.mask(has_numeric_offset, 0)
    if offset_hours.isna().any():
        location = format_cell_location(cells, int(offset_hours.isna().argmax()))
        raise InputError(
            f"{location} is in an unknown or ambiguous time zone. Write its offset, such as UTC+8."
        )
    return local_texts.reindex(date_texts.index).fillna(date_texts), offset_hours


def _to_year_first(
    date_texts: pd.Series, cells: pd.Series, dialect: Dialect, reference_day: float | None
) -> pd.Series:
    """Rewrite `date_texts` that begin with a day or a month as year-month-day with a full year."""
    numeric_fields = _extract_groups(date_texts, _NUMERIC_DATE)
    date_order = _infer_date_order(numeric_fields, cells, dialect)
    fields = pd.concat(
        [
            numeric_fields.set_axis(_FIELD_NAMES[date_order], axis=1),
            _extract_groups(date_texts, _DAY_MONTH).set_axis(_FIELD_NAMES["day-first"], axis=1),
            _extract_groups(date_texts, _MONTH_DAY).set_axis(_FIELD_NAMES["month-first"], axis=1),
        ]
    )
    if fields.empty:
        return date_texts
    months = fields["month"].replace({name: str(number) for number, name in enumerate(_MONTHS, 1)})
    years = fields["year"].astype(int)
    is_two_digit = years < 100
    if is_two_digit.any():
        if reference_day is None:
            max_year = _infer_max_year(years[is_two_digit], cells)
        else:
            max_year = round(2020 + reference_day / 365.25)  # This is the reference year plus 50.
        years = years.mask(is_two_digit, max_year - (max_year - years) % 100)
    iso_texts = years.astype("str") + "-" + months + "-" + fields["day"] + fields["time"]
    return iso_texts.reindex(date_texts.index).fillna(date_texts)


def _infer_date_order(fields: pd.DataFrame, cells: pd.Series, dialect: Dialect) -> DateOrder:
    """Return the field order of all-numeric dates, and set `dialect.date_order` if it is unset.

    The first three columns of `fields` are the dates' numbers. Raise an InputError if the order
    is ambiguous and affects a date.
    """
    first_field, second_field, third_field = (fields[index].astype(int) for index in range(3))
    # Misread as day-first, a few years of dates would be a few days in each of thirty years.
    min_day_count = max(2 * first_field.nunique(), 24)
    ends_with_day = third_field.between(1, 31).all() and third_field.nunique() > min_day_count
    has_short_third_field = (third_field < 100).all()
    detected_order: DateOrder | None = None
    if (second_field > 12).any():
        detected_order = "month-first"
    elif has_short_third_field and (
        not first_field.between(1, 31).all() or (ends_with_day and first_field.min() > 12)
    ):
        detected_order = dialect.date_order or "year-first"
    elif (first_field > 12).any():
        is_year_first = dialect.date_order == "year-first" and has_short_third_field
        detected_order = "year-first" if is_year_first else "day-first"
    dialect.date_order = dialect.date_order or detected_order
    ambiguous_mask = first_field != second_field
    if dialect.date_order is None and ambiguous_mask.any():
        raise InputError(
            f"{format_cell_location(cells, int(ambiguous_mask.idxmax()))} is an ambiguous date. "
            "Pass --dates day-first or --dates month-first."
        )
    return detected_order or dialect.date_order or "day-first"


def _infer_max_year(two_digit_years: pd.Series, cells: pd.Series) -> int:
    """Return the latest four-digit year, at most 2049, that minimizes the range of the years.

    Raise InputError, citing `cells`, if no two cyclically adjacent `two_digit_years` are 5 or more
    apart, because the century is then ambiguous.
    """
    unique_years = np.unique(two_digit_years)
    year_differences = np.diff(unique_years, append=unique_years[0] + 100)
    if year_differences.max() < 5:
        location = format_cell_location(cells, int(two_digit_years.index[0]))
        raise InputError(
            f"The century of {location} is ambiguous, because the column has nearly every "
            "two-digit year. Write the years with four digits."
        )
    latest_year = unique_years[year_differences.argmax()]
    return int(_MAX_TWO_DIGIT_YEAR - (_MAX_TWO_DIGIT_YEAR - latest_year) % 100)


def parse_durations(cells: pd.Series, dialect: Dialect) -> ParsedCells | None:
    """Return durations or times of day in seconds, or None unless most `cells` are such values."""
    if cells.dtype.kind == "m":
        return ParsedCells.from_values(cells.dt.total_seconds())
    if not _matches_most_cells(cells, _DURATION, dialect):
        return None
    typed_mask = compute_type_mask(cells, (datetime.time, datetime.timedelta))
    texts = to_lowercase(cells.mask(typed_mask)).reset_index(drop=True)
    day_prefixes, minus_signs, hours, minutes, seconds, meridiems, standalone_days = (
        field for _, field in _extract_groups(texts, _DURATION).items()
    )
    ambiguous_mask = hours.notna() & seconds.isna() & meridiems.isna()
    if seconds.notna().any() and ambiguous_mask.any():
        raise InputError(
            f"{format_cell_location(cells, int(ambiguous_mask.idxmax()))} may be hours or minutes, "
            "because other cells have three fields. Write them all as hours:minutes:seconds."
        )
    hours = hours.astype(float)
    hours = hours.mask(meridiems.notna(), hours % 12 + np.where(meridiems == "pm", 12, 0))
    time_seconds = 3600 * hours + 60 * minutes.astype(float)
    time_seconds += seconds.str.replace(",", ".").astype(float).fillna(0)
    signed_seconds = time_seconds.mask(minus_signs.notna(), -time_seconds).fillna(0)
    day_texts = day_prefixes.str.replace(" .*", "", regex=True).fillna(standalone_days)
    total_seconds = SECONDS_PER_DAY * day_texts.astype(float).fillna(0) + signed_seconds
    values = ParsedCells.from_values(total_seconds.reindex(texts.index)).values
    values[typed_mask] = [_to_seconds(cell) for cell in cells[typed_mask]]
    return ParsedCells(values, np.isnan(values) & ~dialect.compute_missing_mask(texts))


def _to_seconds(cell: datetime.time | datetime.timedelta) -> float:
    if isinstance(cell, datetime.timedelta):
        return cell.total_seconds()
    return 3600 * cell.hour + 60 * cell.minute + cell.second + cell.microsecond / 1e6
