"""The common parts of both C formats: a standalone source file, its header and a self-test."""

import re
import subprocess
import tempfile
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from evowire.errors import EvoWireError, InputError, emit_warning
from evowire.export.c_helpers import CSource
from evowire.export.request import ExportRequest

# A file with this text in its opening comment is generated, so an export may overwrite it.
GENERATED_FILE_MARKER = "evolved by evowire"
SELF_TEST_ROW_COUNT = 4
# On AVR a constant would be copied into RAM, and must be read from flash by other instructions.
_FLASH_MACROS = """\
#ifdef __AVR__
#include <avr/pgmspace.h>
#define @FLASH PROGMEM
#define @READ_8(address) pgm_read_byte(address)
#define @READ_16(address) ((int16_t)pgm_read_word(address))
#define @READ_32(address) ((int32_t)pgm_read_dword(address))
#define @READ_FLOAT(address) pgm_read_float(address)
#else
#define @FLASH
#define @READ_8(address) (*(address))
#define @READ_16(address) (*(address))
#define @READ_32(address) (*(address))
#define @READ_FLOAT(address) (*(address))
#endif
"""
_HEADER_TEMPLATE = """\
#ifndef @H
#define @H

#include <stdint.h>

{defines}

#ifdef __cplusplus
extern "C" {{
#endif

void @predict(const {c_type} *inputs, {c_type} *outputs);
{helpers}
/* Runs stored synthetic inputs, and returns the number of wrong outputs: 0 on success. */
int @self_test(void);

#ifdef __cplusplus
}}
#endif

#endif
"""
_SELF_TEST_TEMPLATE = """\
int @self_test(void)
{{
    {c_type} inputs[@INPUTS] = {{0}}, outputs[@OUTPUTS];
    int row, i, failure_count = 0;
    for (row = 0; row < {row_count}; row++) {{
        for (i = 0; i < {input_count}; i++)
            inputs[@READ_32(@test_input_indices + i)] =
                @READ_{type_suffix}(@test_inputs + row * {input_count} + i);
        @predict(inputs, outputs);
        for (i = 0; i < @OUTPUTS; i++) {{
            {c_type} expected = @READ_{type_suffix}(@test_outputs + row * @OUTPUTS + i);
            failure_count += !({match_condition});
        }}
    }}
    return failure_count;
}}
"""
_STDIO_MAIN_TEMPLATE = """
#include <stdio.h>
int main(void)
{{
    static {c_type} inputs[@INPUTS], outputs[@OUTPUTS];
    while (fread(inputs, sizeof inputs, 1, stdin)) {{
        @predict(inputs, outputs);
        fwrite(outputs, sizeof outputs, 1, stdout);
    }}
    return @self_test() != 0;
}}
"""
# If this does not build and run, the compiler is broken, and the export cannot be verified.
_EMPTY_PROGRAM = "#include <math.h>\n#include <stdio.h>\nint main(void) { return 0; }\n"
_MAX_MESSAGE_LENGTH = 500
_RUN_TIMEOUT_SECONDS = 300


def can_overwrite_file(path: Path) -> bool:
    """Return whether `path` is absent, or has `GENERATED_FILE_MARKER` in its first 400 bytes."""
    return not path.exists() or (
        path.is_file() and GENERATED_FILE_MARKER.encode() in path.read_bytes()[:400]
    )


def format_c_literal(value: float | int) -> str:
    if isinstance(value, np.unsignedinteger):
        return f"{value}u"
    if isinstance(value, int | np.integer):
        return "-2147483647 - 1" if value == -(2**31) else str(value)
    return f"{np.float32(value)!s}f"


def format_c_array(c_type: str, name: str, values: Iterable[float | int]) -> str:
    literals = ", ".join(map(format_c_literal, values))
    body = textwrap.fill(
        literals, 96, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False
    )
    return f"static const {c_type} @{name}[] @FLASH = {{\n{body}\n}};\n"


@dataclass(frozen=True)
class CModule:
    """A C source and header. `@` is a placeholder for `prefix`, in upper case for a macro."""

    prefix: str
    c_type: str  # the type of inputs and outputs
    comment_lines: list[str]
    macros: dict[str, str]
    predict_source: str  # the definition of @predict
    helpers: list[CSource]
    used_input_indices: list[int]  # of the columns that @predict reads
    test_inputs: np.ndarray  # for the self-test: (rows, inputs), or (rows, steps, channels)
    test_outputs: np.ndarray  # the expected outputs: (rows, outputs)
    match_condition: str  # the C condition that outputs[i] matches `expected`

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", self.prefix):
            raise InputError(
                f"The prefix {self.prefix!r} is not a C name. Use letters, digits and _."
            )

    def apply_prefix(self, source: str) -> str:
        source = re.sub(r"@(?=[A-Z])", f"{self.prefix.upper()}_", source)
        return source.replace("@", f"{self.prefix}_")

    @property
    def header_text(self) -> str:
        """Return the header. Comment delimiters and trigraphs in `comment_lines` are escaped."""
        escaped_text = re.sub(r"(?<=\*)/|/(?=\*)", r"\\u002f", "\n".join(self.comment_lines))
        escaped_text = escaped_text.replace("??", "?\\u003f")
        comment_body = "".join(f" * {line}".rstrip() + "\n" for line in escaped_text.split("\n"))
        sizes = {"INPUTS": self.test_inputs[0].size, "OUTPUTS": self.test_outputs.shape[1]}
        if self.test_inputs.ndim == 3:
            _, sizes["STEPS"], sizes["CHANNELS"] = self.test_inputs.shape
        defines = "\n".join(
            f"#define @{name} {value}" for name, value in (sizes | self.macros).items()
        )
        helpers = "".join(f"\n{helper.declarations}" for helper in self.helpers)
        declarations = _HEADER_TEMPLATE.format(defines=defines, c_type=self.c_type, helpers=helpers)
        return f"/*\n{comment_body} */\n{self.apply_prefix(declarations)}"

    @property
    def source_text(self) -> str:
        """Return the source. It repeats the header, so that it compiles without another file."""
        inputs, outputs = self.test_inputs, self.test_outputs
        input_indices = self.used_input_indices or [0]
        if inputs.ndim == 3:  # a window is large, so the self-test has only one
            flat_indices = np.arange(inputs[0].size).reshape(inputs.shape[1:])
            input_indices = flat_indices[:, input_indices].ravel().tolist()
            inputs, outputs = inputs[:1].reshape(1, -1), outputs[:1]
        sections = [
            _FLASH_MACROS,
            self.predict_source,
            *(helper.definitions for helper in self.helpers),
            format_c_array("int32_t", "test_input_indices", input_indices),
            format_c_array(self.c_type, "test_inputs", inputs[:, input_indices].ravel()),
            format_c_array(self.c_type, "test_outputs", outputs.ravel()),
            _SELF_TEST_TEMPLATE.format(
                c_type=self.c_type,
                row_count=len(inputs),
                input_count=len(input_indices),
                type_suffix={"float": "FLOAT", "int32_t": "32"}[self.c_type],
                match_condition=self.match_condition,
            ),
        ]
        return f"{self.header_text}\n" + self.apply_prefix("\n".join(sections))

    def write_files(self, source_path: Path, request: ExportRequest) -> None:
        source_path.write_text(self.source_text, "ascii")
        header_path = request.path.with_suffix(".h")
        if header_path != request.path and can_overwrite_file(header_path):
            request.extra_files[header_path] = self.header_text
        else:
            emit_warning(f"No header is written, as it would replace {header_path}.")

    def run_compiled_source(self, inputs: np.ndarray) -> np.ndarray | None:
        """Compile and run the source, and return its outputs for `inputs`, shape (rows, outputs).

        The dtype of `inputs` must match `c_type`. Return None if there is no working `cc`. Raise
        `EvoWireError` if compilation or the self-test fails, or if the run times out.
        """
        program = self.source_text + self.apply_prefix(
            _STDIO_MAIN_TEMPLATE.format(c_type=self.c_type)
        )
        with tempfile.TemporaryDirectory() as directory:
            executable = Path(directory) / "model"
            try:
                _build_executable(_EMPTY_PROGRAM, executable)
                subprocess.run([executable], check=True)
            except OSError, subprocess.CalledProcessError:
                return None
            try:
                _build_executable(program, executable)
            except subprocess.CalledProcessError as error:
                messages = error.stderr.decode(errors="replace").strip()[:_MAX_MESSAGE_LENGTH]
                raise EvoWireError(
                    f"The generated C does not compile, so nothing was written:\n{messages}"
                ) from None
            try:
                outputs = subprocess.check_output(
                    [executable], input=inputs.tobytes(), timeout=_RUN_TIMEOUT_SECONDS
                )
            except subprocess.SubprocessError:
                raise EvoWireError(
                    "The generated C fails its self-test, so nothing was written. "
                    "Pick another network, or use another --format."
                ) from None
        return np.frombuffer(outputs, inputs.dtype).reshape(len(inputs), -1)


def _build_executable(source: str, path: Path) -> None:
    command = ["cc", "-x", "c", "-", "-o", str(path), "-lm"]
    subprocess.run(command, input=source.encode(), capture_output=True, check=True)
