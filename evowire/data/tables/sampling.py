"""The sampling interval of a time index: estimating it, finding gaps, and detecting a mismatch.

`steps` are the differences between consecutive rows' times, with NaN between two series.
"""

from dataclasses import replace

import numpy as np

from evowire.data.time_index import SECONDS_PER_DAY, SECONDS_PER_HOUR, TimeIndex

_MAD_TO_STD = 1.4826  # for a normal distribution
_BLOCK_STEP_COUNT = 64  # steps over which a change of interval within one table is looked for
_TABLE_TOLERANCE, _BLOCK_TOLERANCE = 0.05, 0.25  # relative differences from the interval
_MIN_BUSINESS_WEEKS = 3


def compute_robust_std(values: np.ndarray) -> float:
    return _MAD_TO_STD * float(np.median(np.abs(values - np.median(values))))


def estimate_max_step(steps: np.ndarray) -> float:
    """Return the largest step that is not a gap, in the unit of `steps`.

    It is the median positive step plus the greater of half that median and 4 robust standard
    deviations of the positive steps.
    """
    positive_steps = steps[steps > 0]
    median_step = float(np.median(positive_steps))
    return median_step + max(0.5 * median_step, 4 * compute_robust_std(positive_steps))


def fit_interval(index: TimeIndex, steps: np.ndarray, max_step: float) -> TimeIndex:
    """Return `index` with the interval and jitter of the `steps` up to `max_step`."""
    median_step = float(np.median(steps[steps > 0]))
    adjacent_steps = steps[(steps <= max_step) & (steps >= min(2 * median_step - max_step, 0))]
    is_exact = np.isclose(adjacent_steps, median_step, rtol=1e-3, atol=0).mean() > 0.9
    interval = float(adjacent_steps.mean())
    if is_exact and abs(interval / median_step - 1) < _TABLE_TOLERANCE:
        interval = median_step
    jitter = float(adjacent_steps.std()) / interval
    return replace(index, interval=interval, max_step=max_step, jitter=jitter)


def find_timer_step(steps: np.ndarray) -> float | None:
    """Return the recurring long step caused by a coarse timer or batched timestamps, or None.

    It is the median of the maxima of blocks of 64 `steps`; at least 4 blocks are required. The
    duration of 128 rows must be nearly constant, which excludes gaps from dropped samples.
    """
    steps = steps[steps >= 0]
    block_count = len(steps) // _BLOCK_STEP_COUNT
    if block_count < 4:
        return None
    blocks = steps[: block_count * _BLOCK_STEP_COUNT].reshape(block_count, -1)
    long_step = float(np.median(blocks.max(axis=1)))
    times = steps.cumsum()
    durations = times[2 * _BLOCK_STEP_COUNT :] - times[: -2 * _BLOCK_STEP_COUNT]
    low, median, high = np.quantile(durations, [0.25, 0.5, 0.75])
    mean_step = median / (2 * _BLOCK_STEP_COUNT)
    is_rounded = long_step < 2.2 * mean_step
    is_batched = np.median(steps) < 0.25 * mean_step
    if high - low <= 1.1 * long_step and (is_rounded or is_batched):
        return long_step
    return None


def find_weekmask(local_seconds: np.ndarray, steps: np.ndarray) -> str | None:
    """Return a NumPy weekmask such as "1111100" for daily rows that omit fixed weekdays, or None.

    `local_seconds` are local times in seconds since 1970, and `steps` are in seconds.
    """
    if not 0.8 < np.median(steps[steps >= 0]) / SECONDS_PER_DAY < 4.2:
        return None
    days = np.unique(local_seconds[~np.isnan(local_seconds)] // SECONDS_PER_DAY).astype(int)
    weekday_counts = np.bincount((days + 3) % 7, minlength=7)  # 1970-01-01 was a Thursday
    is_business_day = weekday_counts > 0.1 * weekday_counts.max()
    if weekday_counts.max() < _MIN_BUSINESS_WEEKS or not 2 <= is_business_day.sum() < 7:
        return None
    return "".join("1" if is_open else "0" for is_open in is_business_day)


def find_overnight_break(
    local_seconds: np.ndarray, is_gap: np.ndarray
) -> tuple[float, float] | None:
    """Return the times of day, in seconds, before and after a recurring overnight gap, or None.

    At least 3 and half of the gaps must share both times. `local_seconds` has shape (rows,), and
    the mask `is_gap` has shape (rows - 1,).
    """
    times_of_day = (local_seconds % SECONDS_PER_DAY).round()
    pairs = np.column_stack([times_of_day[:-1], times_of_day[1:]])[is_gap]
    distinct_pairs, counts = np.unique(pairs, axis=0, return_counts=True)
    if counts.max(initial=0) < max(3, len(pairs) / 2):
        return None
    closing_time, opening_time = distinct_pairs[counts.argmax()].tolist()
    return (closing_time, opening_time) if opening_time < closing_time else None


def count_intervals(
    index: TimeIndex, steps: np.ndarray, local_seconds: np.ndarray | None
) -> np.ndarray:
    """Return the number of sampling intervals of `index` that each of `steps` spans.

    It is 1 for adjacent rows, at least 2 for a gap, 0 between series and -1 for a backward step.
    `local_seconds`, if given, is used to count the end of daylight saving time and
    `index.overnight_break` as 1.
    """
    counts = np.ones(len(steps), np.int64)
    is_gap = steps > index.max_step
    counts[is_gap] = np.clip((steps[is_gap] / index.interval).round(), 2, 2**31)
    counts[steps < _compute_min_step(index)] = -1
    counts[np.isnan(steps)] = 0
    if local_seconds is not None and not index.weekmask:
        # Without a zone, local time repeats an hour when daylight saving time ends.
        counts[np.isclose(index.interval - steps, SECONDS_PER_HOUR, rtol=0, atol=1)] = 1
        if index.overnight_break:
            closing_time, opening_time = index.overnight_break
            times_of_day = (local_seconds % SECONDS_PER_DAY).round()
            is_overnight = (times_of_day[:-1] == closing_time) & (times_of_day[1:] == opening_time)
            counts[is_gap & is_overnight] = 1
    return counts


def find_other_interval(index: TimeIndex, steps: np.ndarray) -> tuple[int, float] | None:
    """Return the first row index and the interval of `steps` that deviate from `index`, or None.

    The tolerance, besides jitter, is 5% for all steps together and 25% for a block of 64 steps.
    """
    row_indices = np.flatnonzero(steps >= _compute_min_step(index))
    if not len(row_indices):
        return None
    if interval := _find_mismatch(index, steps[row_indices], _TABLE_TOLERANCE):
        return int(row_indices[0]), interval
    block_count = len(row_indices) // _BLOCK_STEP_COUNT
    block_rows = row_indices[: block_count * _BLOCK_STEP_COUNT].reshape(
        block_count, _BLOCK_STEP_COUNT
    )
    is_suspect = np.abs(steps[block_rows].mean(axis=1) / index.interval - 1) > _BLOCK_TOLERANCE
    for block in block_rows[is_suspect]:
        if interval := _find_mismatch(index, steps[block], _BLOCK_TOLERANCE):
            return int(block[0]), interval
    return None


def _find_mismatch(index: TimeIndex, steps: np.ndarray, tolerance: float) -> float | None:
    """Return the interval of `steps` if it deviates from `index.interval`, or else None.

    The mean of the non-gap steps is compared, with the relative `tolerance` plus 5 standard errors
    of jitter. If over 80% of `steps` are gaps, their median is returned.
    """
    adjacent_steps = steps[steps <= index.max_step]
    if len(adjacent_steps) < 0.2 * len(steps):
        return float(np.median(steps))
    interval = float(adjacent_steps.mean())
    if (
        abs(interval / index.interval - 1)
        > tolerance + 5 * index.jitter / len(adjacent_steps) ** 0.5
    ):
        return interval
    return None


def _compute_min_step(index: TimeIndex) -> float:
    """Return the smallest step, at most 0, that counts as jitter and not as a backward step."""
    if index.jitter > 1:  # repeated or batched timestamps, which never go back
        return 0.0
    return min(index.interval * (1 - 4 * index.jitter), 0.0)
