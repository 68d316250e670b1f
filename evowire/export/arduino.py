"""Export to an Arduino library: the integer C and an example sketch."""

import re
from pathlib import Path

from evowire import __version__
from evowire.data.schema import Schema
from evowire.errors import InputError, emit_warning
from evowire.export.c_fixed import build_c_module
from evowire.export.c_helpers import get_stride
from evowire.export.c_module import GENERATED_FILE_MARKER, CModule, can_overwrite_file
from evowire.export.request import ExportRequest
from evowire.network.base import Network

IS_SELF_DESCRIBING = True
MAIN_FILE_NAME = "library.properties"
_MAX_NAME_LENGTH = 63
# The `url` field is required. A generated library has no home page, so it links to the format.
_LIBRARY_URL = "https://docs.arduino.cc/arduino-cli/library-specification"
_PROPERTIES_TEMPLATE = """\
name={name}
version={version}
sentence=A network of {synapses} synapses, {marker}.
paragraph=It uses only integer arithmetic. {name}.h describes its inputs and outputs.
author=evowire
maintainer=evowire
category=Data Processing
url={url}
architectures=*
includes={name}.h
"""
_SKETCH_TEMPLATE = """\
// Replays {row_name}s from the serial port. Send one on each line: {value_count} integers in the
// units that {name}.h lists, with commas or spaces between. An empty field is a missing value.
// To read a sensor instead, fill `values` and call process_values() from loop().
#include <{name}.h>

{state}static int32_t values[@{count_macro}];

static void process_values() {{
  int32_t outputs[@OUTPUTS];
  {prediction}
  Serial.println({result});
}}

// Parses one character. Returns true at the end of a line that has filled `values`.
static bool parse_character(char character) {{
  static int count = 0;
  static uint32_t magnitude = 0;
  static bool has_digits = false, is_negative = false, is_invalid = false, needs_field = false;
  const bool is_line_end = character == '\\n';
  if (character >= '0' && character <= '9') {{
    is_invalid |= magnitude > 214748363;
    magnitude = 10 * magnitude + (uint32_t)(character - '0');
    has_digits = true;
  }} else if (character == '-' && !has_digits) {{
    is_negative = true;
  }} else if (character == ',' || character == ' ' || character == '\\r' || is_line_end) {{
    const bool is_empty_field =
        character == ',' ? needs_field || !count : is_line_end && needs_field;
    if (has_digits || is_empty_field) {{
      const int32_t value = (int32_t)(magnitude & 0x7fffffff);
      is_invalid |= count == @{count_macro};
      if (!is_invalid) values[count++] = !has_digits ? @GAP : is_negative ? -value : value;
      needs_field = false;
    }}
    needs_field |= character == ',';
    magnitude = 0;
    has_digits = is_negative = false;
  }} else {{
    is_invalid = true;
  }}
  if (!is_line_end) return false;
  const bool is_complete = count == @{count_macro} && !is_invalid;
  if (!is_complete && (count || is_invalid)) Serial.println("expected {value_count} integers");
  count = 0;
  is_invalid = needs_field = false;
  return is_complete;
}}

void setup() {{
  Serial.begin(9600);
  Serial.println(@self_test() == 0 ? "self-test passed" : "self-test FAILED");
}}

void loop() {{
  while (Serial.available())
    if (parse_character((char)Serial.read())) process_values();
}}
"""


def _format_sketch(name: str, schema: Schema, module: CModule) -> str:
    result = "@OUTPUT_0_ORIGIN + @OUTPUT_0_STEP * outputs[0], 4"
    if schema.classes:
        result = "@get_class_name(@get_class(outputs))"
    elif schema.anomaly:
        result = 'outputs[1] ? "anomaly" : "normal"'
    elif "OUTPUT_0_LOG_STEP" in module.macros:
        result = "exp(@OUTPUT_0_LOG_STEP * outputs[0]), 4"
    fields = {
        "row_name": "row",
        "value_count": module.test_inputs[0].size,
        "count_macro": "INPUTS",
        "state": "",
        "prediction": "@predict(values, outputs);",
    }
    if get_stride(schema):
        fields = {
            "row_name": "sample",
            "value_count": len(schema.columns),
            "count_macro": "CHANNELS",
            "state": "static @stream stream;\n",
            "prediction": "if (!@stream_push(&stream, values, outputs)) return;",
        }
    return module.apply_prefix(_SKETCH_TEMPLATE.format(name=name, result=result, **fields))


def _check_library_name(name: str) -> None:
    """Raise `InputError` if `name` is not a valid name for an Arduino library and its directory.

    Emit a warning if a valid `name` starts with "Arduino".
    """
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]*", name):
        raise InputError(
            f"A library's directory needs a name of letters, digits and _, not {name!r}. "
            "Choose another --out."
        )
    if len(name) > _MAX_NAME_LENGTH:
        raise InputError(
            f"An Arduino library's name has at most {_MAX_NAME_LENGTH} characters, and {name!r} "
            f"has {len(name)}. Choose a shorter --out."
        )
    if name.casefold() == "arduino":  # its header would shadow the core's Arduino.h
        raise InputError(f"The library name {name!r} is reserved. Choose another --out.")
    if name.casefold().startswith("arduino"):
        emit_warning(
            f"Arduino's Library Manager accepts no name that starts with 'Arduino', as {name!r}."
        )


def write_export(network: Network, schema: Schema, path: Path, request: ExportRequest) -> None:
    directory = request.path
    name = directory.resolve().name
    _check_library_name(name)
    module = build_c_module(network, request)
    file_contents = {
        directory / f"src/{name}.c": module.source_text,
        directory / f"src/{name}.h": module.header_text,
    }
    for file_path in (directory / MAIN_FILE_NAME, *file_contents):
        if not can_overwrite_file(file_path):
            raise InputError(f"The library would replace {file_path}. Choose another --out.")
    sketch_path = directory / "examples/Predict/Predict.ino"
    if not sketch_path.exists():  # an existing sketch may hold the user's edits
        file_contents[sketch_path] = _format_sketch(name, schema, module)
    request.extra_files.update(file_contents)
    properties = _PROPERTIES_TEMPLATE.format(
        name=name,
        version=__version__,
        synapses=network.synapses,
        marker=GENERATED_FILE_MARKER,
        url=_LIBRARY_URL,
    )
    path.write_text(properties, "ascii")
