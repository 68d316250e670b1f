"""The functions that both C formats add to `predict`: a stream of samples, and the class."""

from typing import NamedTuple

from evowire.data.layouts import ForecastLayout, SegmentLayout, TensorLayout
from evowire.data.schema import Schema

_STREAM_DECLARATIONS = """\
#define @STRIDE {stride}

/* The latest samples. A stream that is all zeros is empty, like one after @stream_reset. */
typedef struct {{
    int32_t count; /* of the samples in the window; if negative, of those still to be skipped */
    {c_type} window[@INPUTS];
}} @stream;

/* Empties the stream. Call it at the start of a recording, and after lost samples. */
void @stream_reset(@stream *stream);

/* Appends one sample of @CHANNELS values. Returns 1 if it has set the outputs, and else 0.
 * That happens after @STEPS samples, and then after every @STRIDE. */
int @stream_push(@stream *stream, const {c_type} *sample, {c_type} *outputs);
"""
_STREAM_DEFINITIONS = """\
void @stream_reset(@stream *stream)
{{
    stream->count = 0;
}}

int @stream_push(@stream *stream, const {c_type} *sample, {c_type} *outputs)
{{
    {c_type} *entry;
    int i;
    if (stream->count == @STEPS) {{ /* The previous call completed a window. */
{shift_statement}        stream->count -= @STRIDE;
    }}
    if (stream->count++ < 0) return 0;
    entry = stream->window + (stream->count - 1) * @CHANNELS;
    for (i = 0; i < @CHANNELS; i++) entry[i] = sample[i];
{fill_statements}    if (stream->count < @STEPS) return 0;
    @predict(stream->window, outputs);
    return 1;
}}
"""
_SHIFT_STATEMENT = """\
        for (entry = stream->window; entry != stream->window + {kept_count}; entry++)
            *entry = entry[{dropped_count}];
"""
_FILL_TEMPLATE = """\
    for (i = 0; i < @CHANNELS && stream->count > 1; i++) /* A missing value repeats the last one. */
        if (entry[i] {missing_test}) entry[i] = entry[i - @CHANNELS];
"""
_CLASS_DECLARATIONS = """\
#define @CLASSES {class_count}

/* Returns the index of the class that `evowire predict` gives for these outputs. */
int @get_class(const {c_type} *outputs);

/* Returns the name of a class in UTF-8, or "" for an index that is out of range. */
const char *@get_class_name(int index);
"""
_CLASS_DEFINITIONS = """\
int @get_class(const {c_type} *outputs)
{{
{selection}
}}

const char *@get_class_name(int index)
{{
    static const char *const names[] = {{
{names}
    }};
    return index >= 0 && index < @CLASSES ? names[index] : "";
}}
"""
_ARGMAX_STATEMENTS = """\
    int i, best = 0;
    for (i = 1; i < @CLASSES; i++)
        if (outputs[i] > outputs[best]) best = i;
    return best;"""
_RANGE_CHECK_TEMPLATE = """\
for (int32_t index = 0, column = 0; index < @INPUTS; index++) {{ /* the range check */
    const {c_type} x = inputs[index];
    if (x > @READ_{suffix}(@bounds + column + 1)
        || (x < @READ_{suffix}(@bounds + column){missing_test}))
        outputs[0] = {max_score};
    column = column == {last_offset} ? 0 : column + 2;
}}
outputs[1] = outputs[0] > {threshold};"""


def generate_range_check(
    c_type: str, column_count: int, max_score: str, threshold: str
) -> list[str]:
    """Return the last lines of an anomaly network's `predict`. They read the table `@bounds`."""
    is_float = c_type == "float"
    return _RANGE_CHECK_TEMPLATE.format(
        c_type=c_type,
        suffix="FLOAT" if is_float else "32",
        missing_test="" if is_float else " && x != @GAP",
        max_score=max_score,
        last_offset=2 * (column_count - 1),
        threshold=threshold,
    ).splitlines()


class CSource(NamedTuple):
    declarations: str
    definitions: str


def get_stride(schema: Schema) -> int | None:
    """Return the samples between two predictions of a stream, or None if there is no stream.

    A table has none, nor has a network whose windows the caller must resample.
    """
    layout = schema.layout
    if not schema.has_window_features:
        return None
    if isinstance(layout, ForecastLayout):
        return 1
    if isinstance(layout, SegmentLayout):
        return layout.stride
    return None if isinstance(layout, TensorLayout) and layout.resampled_from else layout.axes[0]


def _generate_stream(schema: Schema, stride: int, c_type: str) -> CSource:
    (step_count,), channel_count = schema.axes, len(schema.columns)
    shift_statement = ""
    if stride < step_count:
        shift_statement = _SHIFT_STATEMENT.format(
            kept_count=(step_count - stride) * channel_count, dropped_count=stride * channel_count
        )
    fill_statements = ""
    if isinstance(schema.layout, ForecastLayout) and schema.layout.fills_missing_values:
        fill_statements = _FILL_TEMPLATE.format(
            missing_test="!= entry[i]" if c_type == "float" else "== @GAP"
        )
    return CSource(
        _STREAM_DECLARATIONS.format(stride=stride, c_type=c_type),
        _STREAM_DEFINITIONS.format(
            c_type=c_type, shift_statement=shift_statement, fill_statements=fill_statements
        ),
    )


def _format_string_literal(text: str) -> str:
    """Return a C literal of `text`, in which any unusual byte is an octal escape."""
    characters = (
        chr(byte) if byte < 128 and (chr(byte).isalnum() or byte in b" _-+.") else f"\\{byte:03o}"
        for byte in text.encode()
    )
    return f'"{"".join(characters)}"'


def _generate_class_functions(schema: Schema, c_type: str) -> CSource:
    selection = _ARGMAX_STATEMENTS
    if schema.threshold:
        class_code, _ = schema.threshold
        selection = f"    return outputs[2] > 0 ? {class_code} : {1 - class_code};"
    names = ",\n".join(f"        {_format_string_literal(str(label))}" for label in schema.classes)
    return CSource(
        _CLASS_DECLARATIONS.format(class_count=len(schema.classes), c_type=c_type),
        _CLASS_DEFINITIONS.format(c_type=c_type, selection=selection, names=names),
    )


def generate_helpers(schema: Schema, c_type: str) -> list[CSource]:
    """Return the stream and the class functions, where they apply to `schema`."""
    helpers = []
    if stride := get_stride(schema):
        helpers.append(_generate_stream(schema, stride, c_type))
    if schema.classes:
        helpers.append(_generate_class_functions(schema, c_type))
    return helpers
