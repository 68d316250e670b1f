"""Export to integer-only C99."""

import json
import textwrap
from itertools import starmap
from pathlib import Path

import numpy as np

from evowire.data.schema import Schema
from evowire.errors import EvoWireError
from evowire.export.c_helpers import generate_helpers, generate_range_check
from evowire.export.c_module import SELF_TEST_ROW_COUNT, CModule, format_c_array, format_c_literal
from evowire.export.interface import build_interface_spec, format_window_comment
from evowire.export.request import ExportRequest
from evowire.integer.calibration import generate_synthetic_rows
from evowire.integer.program import IntegerProgram
from evowire.integer.quantization import Quantizer
from evowire.integer.routines import C_ROUTINES, MISSING_INT32
from evowire.integer.softmax import EXP2_SOURCE, SOFTMAX_TEMPLATE
from evowire.integer.windows import WindowProgram
from evowire.network.base import Network

IS_SELF_DESCRIBING = True
_VERIFICATION_ROW_COUNT = 64
# Without these attributes, GCC would inline the routines into their callers.
_ROUTINE_MACRO = """\
#if defined(__GNUC__) && !defined(__clang__)
#define @ROUTINE static __attribute__((noinline, noclone))
#else
#define @ROUTINE static
#endif
"""


def _format_assignment(variable: str, expression: str) -> str:
    declaration = "const int32_t " if variable.isidentifier() else ""
    text = f"{declaration}{variable} = {expression};"
    return textwrap.fill(text, 88, subsequent_indent=" " * 8, break_on_hyphens=False)


def _generate_window_statements(window: WindowProgram) -> list[str]:
    statements = [f"int32_t features[{window.feature_count}], samples[{window.buffer_size}];"]
    for variable, expression in window.assignments:
        statements.append(_format_assignment(variable, expression))
        if "@load_samples" in expression:
            statements.append(f"(void){variable};")
    return [*statements, "(void)features, (void)samples;"]


def _generate_statements(program: IntegerProgram) -> list[str]:
    statements = []
    if program.window and program.window.feature_count:
        statements += _generate_window_statements(program.window)
    if network := program.packed_network:
        statements += [
            f"uint16_t values[{network.value_count}];",
            f"@compute_inputs(values, {'features' if program.window else 'inputs'});",
            "@compute_records(values);",
        ]
        if program.class_count:
            first_logit_index = network.value_count - program.class_count
            statements.append(
                f"for (int i = 0; i < {program.class_count}; i++) "
                f"outputs[i] = values[{first_logit_index} + i];"
            )
    statements += starmap(_format_assignment, program.assignments)
    if program.class_count:
        statements.append("@softmax(outputs);")
    if check := program.range_check:
        limits = (str(check.max_score), str(check.threshold))
        statements += generate_range_check("int32_t", len(check.bounds), *limits)
    return [*statements, "(void)inputs;"]


def generate_predict_source(program: IntegerProgram) -> str:
    """Return the C source of `@predict` for `program`, with the tables and routines it uses."""
    body = "".join(f"    {statement}\n" for statement in _generate_statements(program))
    source = f"void @predict(const int32_t *inputs, int32_t *outputs)\n{{\n{body}}}\n"
    routines = C_ROUTINES | (
        program.window.routines.generate_c_routines() if program.window else {}
    )
    routines |= {
        "exp2": EXP2_SOURCE,
        "softmax": SOFTMAX_TEMPLATE.format(class_count=program.class_count),
    }
    routines |= program.packed_network.generate_c_routines() if program.packed_network else {}
    inlined_names = {"softmax", "exp2", "compute_inputs", "compute_records"}
    if program.packed_network and program.packed_network.has_inlined_loop:
        inlined_names.add("add_terms")
    for name, routine in reversed(routines.items()):  # A routine's callers are listed after it.
        if f"@{name}(" in source:
            source = f"{'static' if name in inlined_names else '@ROUTINE'} {routine}\n\n{source}"
    arrays = [
        format_c_array(
            f"{'u' if table.is_unsigned else ''}int{table.entry_bits}_t", name, table.entries
        )
        for name, table in program.lookup_tables.items()
    ]
    if program.range_check:
        arrays.append(format_c_array("int32_t", "bounds", program.range_check.bounds.ravel()))
    return "\n".join([_ROUTINE_MACRO, *arrays, source])


def _describe_quantizer(macro_prefix: str, quantizer: Quantizer) -> tuple[str, dict[str, str]]:
    """Return the C header's text for `quantizer`, and its macro values by macro name.

    A logarithmic quantizer has `_LOG_STEP` and `_LOG_OFFSET` instead of `_ORIGIN` and `_STEP`, so
    C code that assumes a linear mapping fails to compile.
    """
    if quantizer.log_offset is None:
        macros = {
            f"{macro_prefix}_ORIGIN": f"({quantizer.origin!r})",
            f"{macro_prefix}_STEP": repr(quantizer.scale),
        }
        return f"origin {quantizer.origin!r}, step {quantizer.scale!r}", macros
    macros = {
        f"{macro_prefix}_LOG_STEP": repr(quantizer.scale),
        f"{macro_prefix}_LOG_OFFSET": repr(quantizer.log_offset),
    }
    return f"logarithmic, log_step {quantizer.scale!r}, log_offset {quantizer.log_offset!r}", macros


def _describe_interface(program: IntegerProgram, prefix: str) -> tuple[list[str], dict[str, str]]:
    """Return the C header's comment lines for `program`, and its macro values by macro name."""
    schema = program.calibration_set.schema
    input_quantizers = program.calibration_set.input_quantizers
    output_quantizers = program.calibration_set.output_quantizers
    interface_spec = build_interface_spec(program.network, schema)
    lines = [
        f"A network of {program.network.synapses} synapses in integers, evolved by evowire.",
        "",
        "A value is origin + step * its integer. Round an input to the nearest integer.",
    ]
    all_quantizers = (*input_quantizers, *output_quantizers)
    if any(quantizer.log_offset is not None for quantizer in all_quantizers):
        lines.append("A logarithmic value is exp(log_step * its integer) - log_offset.")
    lines += [
        "Any int32 input is safe: it saturates at its min and max, given below as integers.",
        f"Pass {prefix.upper()}_GAP for a missing value.",
        "The code assumes that >> is an arithmetic shift, as in GCC and Clang.",
        *format_window_comment(schema),
        "inputs:",
    ]
    macros = {"GAP": f"({format_c_literal(MISSING_INT32)})"}
    for index, (entry, quantizer) in enumerate(
        zip(interface_spec["inputs"], input_quantizers, strict=True)
    ):
        details = []
        if "training_range" in entry and entry["read"]:
            description, quantizer_macros = _describe_quantizer(f"INPUT_{index}", quantizer)
            training_range = np.add(entry["training_range"], entry.get("subtract_first", 0.0))
            details += [description, f"training_range {json.dumps(training_range.tolist())}"]
            macros |= quantizer_macros
        if index in program.input_bounds:
            low, high = program.input_bounds[index]
            details.append(f"min {low}, max {high}")
            macros |= {f"INPUT_{index}_MIN": f"({low})", f"INPUT_{index}_MAX": f"({high})"}
            if quantizer.requires_integers:
                details.append("integer values only: rounding a fraction changes the prediction")
            if program.window and index in program.window.channels:
                channel_scale = program.window.channels[index].quantizer.scale
                if channel_scale > quantizer.scale:
                    resolution = round(channel_scale / quantizer.scale)
                    details.append(f"window features have a resolution of {resolution} steps")
        for key in ("codes", "other", "unit"):
            if key in entry:
                details.append(f"{key} {json.dumps(entry[key])}")
        description = ", ".join(details) if entry["read"] else "never read"
        lines.append(f"  [{index}] {json.dumps(entry['name'])}: {description}")
    lines.append("outputs:")
    for index, (output_name, quantizer) in enumerate(
        zip(interface_spec["outputs"], output_quantizers, strict=True)
    ):
        description, quantizer_macros = _describe_quantizer(f"OUTPUT_{index}", quantizer)
        lines.append(f"  [{index}] {json.dumps(output_name)}: {description}")
        macros |= quantizer_macros
    if schema.threshold:
        lines.append(
            "The last output is the decision. It is more precise than the rounded probabilities."
        )
    return lines, macros


def build_c_module(network: Network, request: ExportRequest) -> CModule:
    """Return the integer C module of `request.build_fixed_point()`, which quantizes `network`.

    If a C compiler is installed, raise `EvoWireError` unless the compiled module and the NumPy
    program give identical outputs on synthetic rows.
    """
    program = request.build_fixed_point().program
    calibration_set = program.calibration_set
    comment_lines, macros = _describe_interface(program, request.prefix)
    raw_rows = generate_synthetic_rows(calibration_set.schema, _VERIFICATION_ROW_COUNT)
    inputs = calibration_set.quantize_inputs(raw_rows)
    expected_outputs = program.compute_outputs(inputs)
    module = CModule(
        prefix=request.prefix,
        c_type="int32_t",
        comment_lines=comment_lines,
        macros=macros,
        predict_source=generate_predict_source(program),
        helpers=generate_helpers(calibration_set.schema, "int32_t"),
        used_input_indices=calibration_set.schema.get_used_columns(network.used_inputs),
        test_inputs=inputs[:SELF_TEST_ROW_COUNT],
        test_outputs=expected_outputs[:SELF_TEST_ROW_COUNT],
        match_condition="outputs[i] == expected",
    )
    actual_outputs = module.run_compiled_source(inputs)
    if actual_outputs is not None and not np.array_equal(actual_outputs, expected_outputs):
        raise EvoWireError("The integer C differs from fixed_point(). Please report this bug.")
    return module


def write_export(network: Network, schema: Schema, path: Path, request: ExportRequest) -> None:
    build_c_module(network, request).write_files(path, request)
