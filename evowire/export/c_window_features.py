"""The C routine that computes a `WindowFeature` in floats."""

import re

from evowire.data.window_features import POOLINGS

# The fields of `WindowFeature.c_table_row`, followed by their count.
_FIELD_NAMES = (
    "POOLING",
    "CHANNEL",
    "START",
    "COUNT",
    "ORDER",
    "LAG",
    "OTHER_CHANNEL",
    "IS_RELATIVE",
    "FIELD_COUNT",
)
FEATURE_FIELD_COUNT = len(_FIELD_NAMES) - 1
_ROUTINE_TEMPLATE = """\
enum {{
    {field_names}
}};
enum {{
    {pooling_names}
}};

static float @read_sample(const float *inputs, int channel, int step)
{{
    float x = inputs[(int32_t)step * {column_count} + channel];
    return x == x ? x : {fill_value};
}}

static float @compute_difference(const float *inputs, const int *spec, int step)
{{
    float first = @read_sample(inputs, spec[CHANNEL], step), second;
    if (spec[ORDER] == 0) return first;
    second = @read_sample(inputs, spec[CHANNEL], step + spec[LAG]);
    if (spec[ORDER] == 1) return second - first;
    return @read_sample(inputs, spec[CHANNEL], step + 2 * spec[LAG])
        - second - (second - first);
}}

/* Sums are not divided by the step count. The caller's scale factor includes that division. */
static float @compute_window_feature(const float *inputs, const int16_t *row)
{{
    int spec[FIELD_COUNT], i, end;
    float first, other_first = 0, sum = 0, other_sum = 0, maximum = 0, minimum = 0;
    float result = 0, count;
    for (i = 0; i < FIELD_COUNT; i++) spec[i] = @READ_16(row + i);
    end = spec[START] + spec[COUNT];
    count = (float)spec[COUNT];
    first = @compute_difference(inputs, spec, spec[START]);
    for (i = spec[START] + 1; i < end; i++) {{
        const float x = @compute_difference(inputs, spec, i) - first;
        sum += x;
        if (x > maximum) maximum = x;
        if (x < minimum) minimum = x;
    }}
    if (spec[POOLING] == MAX) return first + maximum;
    if (spec[POOLING] == MIN) return first + minimum;
    if (spec[IS_RELATIVE])
        first -= @read_sample(inputs, spec[CHANNEL], @STEPS - 1);
    if (spec[POOLING] == MEAN) return sum + count * first;
    if (spec[POOLING] == SIGN_CORRELATION) {{
        other_first = @read_sample(
            inputs, spec[OTHER_CHANNEL], spec[START] + spec[LAG]);
        for (i = spec[START]; i < end; i++)
            other_sum += @read_sample(
                inputs, spec[OTHER_CHANNEL], i + spec[LAG]) - other_first;
    }}
    for (i = spec[START]; i < end; i++) {{
        const float x = count * (@compute_difference(inputs, spec, i) - first) - sum;
        const float magnitude = x < 0 ? -x : x;
        if (spec[POOLING] == MAD) {{
            result += magnitude;
        }} else {{
            const float y = count * (@read_sample(
                inputs, spec[OTHER_CHANNEL], i + spec[LAG]) - other_first) - other_sum;
            if (x != 0 && y != 0) result += (x < 0) == (y < 0) ? 1 : -1;
        }}
    }}
    return result;
}}
"""


def generate_window_feature_routine(fill_value: str, column_count: int) -> str:
    """Return the C source of `@compute_window_feature` for `column_count` channels.

    `fill_value` is the C expression for the value that replaces NaN in `channel`.
    """
    pooling_names = [pooling.upper() for pooling in POOLINGS]
    source = _ROUTINE_TEMPLATE.format(
        fill_value=fill_value,
        column_count=column_count,
        field_names=",\n    ".join(_FIELD_NAMES),
        pooling_names=",\n    ".join(pooling_names),
    )
    # Without a prefix, the enumerators could collide with macros in a board's headers.
    enumerators = "|".join([*_FIELD_NAMES, *pooling_names])
    return re.sub(rf"(?<!@)\b({enumerators})\b", r"@SPEC_\1", source)
