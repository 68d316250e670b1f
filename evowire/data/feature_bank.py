"""The window features that the signal family selects from, with names such as `mean(az[0:64])`."""

from collections.abc import Iterator
from itertools import combinations, islice, pairwise

import numpy as np

from evowire.data.layouts import ForecastLayout, SegmentLayout
from evowire.data.schema import Schema
from evowire.data.schema_fields import Column
from evowire.data.window_features import Pooling, WindowFeature
from evowire.errors import InputError

MAX_FEATURES = 4000  # selecting among more would take longer than a run
_MAX_CHANNELS = MAX_FEATURES // 8
_MAX_CHANNEL_PAIRS = 256  # the pairs whose sign correlation is a feature
_SUBWINDOW_COUNTS = (1, 2, 4, 8, 16)
_DISPERSION_POOLINGS: tuple[Pooling, ...] = ("mad", "max", "min")
_OCTAVE_LAGS = (1, 2, 4, 8, 16, 32)  # the MAD of a difference at each is a band's energy
_MAX_SINGLE_STEPS = 32  # a window of up to so many steps has a feature for each step
_MIN_ROUGHNESS_STEPS = 16  # in a shorter window, the differences' MAD repeats the values'
_MAX_TARGET_LAG, _MAX_INPUT_LAG = 64, 3  # every lag up to these is a feature

NamedFeatures = Iterator[tuple[str, WindowFeature]]


def build_feature_bank(schema: Schema) -> dict[WindowFeature, str]:
    """Return the name of each candidate window feature, in reverse order of generation.

    Raise InputError if `schema` has more than `_MAX_CHANNELS` numeric channels.
    """
    (window_size,) = schema.axes
    layout = schema.layout
    channels = sorted(
        {feature.column_index for feature in schema.inputs if feature.match_value is None}
    )
    if len(channels) > _MAX_CHANNELS:
        raise InputError(
            f"The signal family takes at most {_MAX_CHANNELS} channels, but the data has "
            f"{len(channels)}. Use --family recurrent."
        )
    # A recording's windows start anywhere within a labelled segment, so subwindows have no meaning.
    is_aligned = not (isinstance(layout, SegmentLayout) and schema.classes)
    log_targets = {target.name for target in schema.targets if target.is_log_scaled}
    named_features: list[tuple[str, WindowFeature]] = []
    for channel in channels:
        column = schema.columns[channel]
        if schema.anomaly:
            features = _generate_anomaly_features(column.name, channel, window_size)
        elif not isinstance(layout, ForecastLayout):
            features = _generate_shape_features(column.name, channel, window_size, is_aligned)
        elif column.is_known_ahead:
            features = _generate_ahead_features(column, channel, layout)
        else:
            is_log_target = column.role == "past" and column.source_name in log_targets
            features = _generate_lag_features(column, channel, window_size, is_log_target)
        named_features += islice(features, MAX_FEATURES // len(channels))
    if not (isinstance(layout, ForecastLayout) or schema.anomaly) and window_size > 3:
        for channel, other_channel in islice(combinations(channels, 2), _MAX_CHANNEL_PAIRS):
            name = (
                f"sign_corr({schema.columns[channel].name}, {schema.columns[other_channel].name})"
            )
            named_features.append(
                (
                    name,
                    WindowFeature(
                        "sign_correlation", channel, 0, window_size, other_channel=other_channel
                    ),
                )
            )
    return {feature: name for name, feature in reversed(named_features)}


def format_step(column_name: str, offset: int) -> str:
    """Return the name of a value `offset` rows after the forecast row, such as "load[t-1]"."""
    return f"{column_name}[t{offset:+}]" if offset else f"{column_name}[t]"


def _generate_anomaly_features(name: str, channel: int, window_size: int) -> NamedFeatures:
    """Yield the level, amplitude and roughness of `channel`. More would blur a distance."""
    yield f"mean({name})", WindowFeature("mean", channel, 0, window_size)
    yield f"mad({name})", WindowFeature("mad", channel, 0, window_size)
    if window_size >= _MIN_ROUGHNESS_STEPS:
        yield f"mad(diff({name}, lag=1))", WindowFeature("mad", channel, 0, window_size - 1, 1, 1)


def _generate_shape_features(
    name: str, channel: int, window_size: int, is_aligned: bool
) -> NamedFeatures:
    """Yield the named features of one `channel`, beginning with those of the whole window.

    Features of subwindows and single steps follow only if `is_aligned`, that is, if a step index
    has the same meaning in every window.
    """
    yield from _generate_subwindow_features(name, channel, window_size, 1)
    for lag in _OCTAVE_LAGS:
        if 4 * lag > window_size:
            break
        for order, function_name in ((1, "diff"), (2, "diff2")):
            for pooling in _DISPERSION_POOLINGS:
                feature = WindowFeature(pooling, channel, 0, window_size - order * lag, order, lag)
                yield f"{pooling}({function_name}({name}, lag={lag}))", feature
        feature = WindowFeature("sign_correlation", channel, 0, window_size - lag, 0, lag, channel)
        yield f"sign_corr({name}, lag={lag})", feature
    if not is_aligned:
        return
    for subwindow_count in _SUBWINDOW_COUNTS[1:]:
        yield from _generate_subwindow_features(name, channel, window_size, subwindow_count)
    if window_size <= _MAX_SINGLE_STEPS:
        for step in range(window_size):
            yield f"{name}[{step}]", WindowFeature("mean", channel, step)


def _generate_subwindow_features(
    name: str, channel: int, window_size: int, subwindow_count: int
) -> NamedFeatures:
    if window_size < 2 * subwindow_count:
        return
    poolings: tuple[Pooling, ...] = (
        ("mean", *_DISPERSION_POOLINGS) if subwindow_count <= 4 else ("mean",)
    )
    boundaries = np.linspace(0, window_size, subwindow_count + 1).round().astype(int).tolist()
    for start, stop in pairwise(boundaries):
        step_count = stop - start
        argument = f"{name}[{start}:{stop}]"
        for pooling in poolings:
            yield f"{pooling}({argument})", WindowFeature(pooling, channel, start, step_count)
        if subwindow_count <= 8:  # the mean of the second half, less that of the first
            slope = WindowFeature(
                "mean", channel, start, step_count // 2, 1, step_count - step_count // 2
            )
            yield f"slope({argument})", slope


def _generate_ahead_features(column: Column, channel: int, layout: ForecastLayout) -> NamedFeatures:
    """Yield a feature for each of the last `layout.horizon` steps of a known-ahead `column`.

    The last step is named after the last forecast row if the role is "ahead", and after the first
    if it is "calendar". At most `layout.size` features are yielded.
    """
    last_offset = layout.horizon - 1 if column.role == "ahead" else 0
    for distance in range(min(layout.horizon, layout.size)):
        name = format_step(column.table_name, last_offset - distance)
        yield name, WindowFeature("mean", channel, layout.size - 1 - distance)


def _generate_lag_features(
    column: Column, channel: int, window_size: int, is_log_target: bool
) -> NamedFeatures:
    """Yield the named lags, differences and pooled statistics of `column` for a forecast.

    With `is_log_target`, the differences between a lag and the last value are omitted.
    """
    name = column.table_name
    is_target = column.role == "past"
    last_name = format_step(name, -1)
    octaves = [2**exponent for exponent in range(1, window_size.bit_length())]
    yield last_name, WindowFeature("mean", channel, window_size - 1)
    lags = set(range(2, min(window_size, _MAX_TARGET_LAG if is_target else _MAX_INPUT_LAG) + 1))
    if is_target:
        lags |= {*octaves, window_size - 1, window_size} - {0, 1}
    for lag in sorted(lags):
        lag_name = format_step(name, -lag)
        step = window_size - lag
        if is_target:
            yield lag_name, WindowFeature("mean", channel, step)
        if not is_log_target:
            yield (
                f"{lag_name} - {last_name}",
                WindowFeature("mean", channel, step, is_relative=True),
            )
        if lag > 2:
            difference = WindowFeature("mean", channel, step, 1, 1, 1)
            yield f"{format_step(name, 1 - lag)} - {lag_name}", difference
    step_counts = octaves[1:] if is_target else octaves[1::2]
    for step_count in sorted({*step_counts, window_size} - {1, 2}):
        argument = f"{name}[t-{step_count}:t]"
        start = window_size - step_count
        mean = WindowFeature("mean", channel, start, step_count, is_relative=True)
        yield f"mean({argument}) - {last_name}", mean
        if is_target:
            for pooling in _DISPERSION_POOLINGS:
                yield f"{pooling}({argument})", WindowFeature(pooling, channel, start, step_count)
