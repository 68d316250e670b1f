"""Export to one C99 file: tables of inputs, neurons and synapses, and a loop over them."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from evowire.algebra import approximate_erf
from evowire.data.anomaly_spec import MAX_SCORE
from evowire.data.schema import Schema
from evowire.data.schema_fields import MISSING_CATEGORY_CODE, InputFeature
from evowire.data.transforms import decode_output, scale_input
from evowire.export.c_helpers import generate_helpers, generate_range_check
from evowire.export.c_module import SELF_TEST_ROW_COUNT, CModule, format_c_array, format_c_literal
from evowire.export.c_window_features import FEATURE_FIELD_COUNT, generate_window_feature_routine
from evowire.export.expressions import Expression, SourceLanguage
from evowire.export.interface import format_interface_comment
from evowire.export.request import ExportRequest, ExportRuntime
from evowire.export.scaling import drop_unused_inputs, get_match_code
from evowire.network.base import Network
from evowire.network.clipping import NONLINEAR_FRACTION, ClippingSpec
from evowire.network.graph import Graph
from evowire.network.neurons import ACTIVATION_NAMES, IS_PRODUCT_BY_CODE, LINEAR_CODE, NEURON_TYPES

IS_SELF_DESCRIBING = True
# A fraction of an output's scale plus its magnitude. It allows for differences between libms.
_SELF_TEST_TOLERANCE = 1e-3
_LINEAR_INPUT, _INDICATOR_INPUT, _LOG_INPUT = range(3)
# Scaling has its own exp and log, so that a relu network needs no libm.
_EXP_SOURCE = """\
static float @exp(float x)
{
    float power = 1.0f, sum = 1.0f;
    int i;
    if (x < -87.0f) return 0.0f;
    for (; x > 0.5f; x -= 1.0f) power *= 2.71828183f;
    for (; x < -0.5f; x += 1.0f) power *= 0.367879441f;
    for (i = 8; i > 0; i--) sum = 1.0f + sum * x / (float)i;
    return power * sum;
}
"""
_LOG_SOURCE = """\
static float @log(float x)
{
    float exponent = 0.0f, ratio, sum = 0.0f;
    int i;
    for (; x > 1.5f; x *= 0.5f) exponent += 1.0f;
    for (; x < 0.75f && x > 0.0f; x *= 2.0f) exponent -= 1.0f;
    ratio = (x - 1.0f) / (x + 1.0f);
    for (i = 9; i > 0; i -= 2) sum = sum * ratio * ratio + 2.0f / (float)i;
    return exponent * 0.693147181f + ratio * sum;
}
"""


def _format_float(value: float) -> str:
    return format_c_literal(float(value))


class _CLanguage(SourceLanguage):
    """C expressions that use neither erff nor log1pf, which avr-libc lacks."""

    function_templates: ClassVar = {
        "exp": "expf({})",
        "tanh": "tanhf({})",
        "sin": "sinf({})",
        "erf": "@erf({})",
        "log": "logf({})",
        "sqrt": "sqrtf({})",
        "log1p": "logf(1.0f + {})",
        "where_greater": "({} > {} ? {} : {})",
    }

    def format_number(self, value: float) -> str:
        return _format_float(value)


class _TransformStatements(_CLanguage):
    """An algebra for `data.transforms` that generates C.

    `log`, `clip_value` and `maximum` append assignments of the C `variable` to `statements`.
    """

    def __init__(self, statements: list[str], variable: str, log_condition: str = "") -> None:
        """The code from `log` runs only where the C expression `log_condition` is true."""
        self.statements = statements
        self.variable = variable
        self.log_condition = log_condition

    def assign_variable(self, x: Expression) -> Expression:
        if x.text != self.variable:
            self.statements.append(f"{self.variable} = {x.text};")
        return self.make_constant(self.variable)

    def log(self, x: Expression) -> Expression:
        x = self.assign_variable(x)
        self.statements.append(f"if ({self.log_condition}) {x.text} = @log({x.text});")
        return x

    def exp(self, x: Expression) -> Expression:
        return self.make_constant(f"@exp({x.text})")

    def clip_value(self, x: Expression, low: float, high: float) -> Expression:
        x = self.maximum(x, low)
        self.statements.append(
            f"if ({x.text} > {_format_float(high)}) {x.text} = {_format_float(high)};"
        )
        return x

    def maximum(self, x: Expression, floor: float) -> Expression:
        x = self.assign_variable(x)
        self.statements.append(
            f"if ({x.text} < {_format_float(floor)}) {x.text} = {_format_float(floor)};"
        )
        return x


class _SourceBuilder:
    """Generates statements, and collects the tables and functions they use in `definitions`."""

    def __init__(self) -> None:
        self.definitions: list[str] = []

    def add_float_table(self, name: str, values: Iterable[float], index: str = "node") -> str:
        """Append a C array of `values` to `definitions`, and return C that reads it at `index`."""
        self.definitions.append(format_c_array("float", name, map(float, values)))
        return f"@READ_FLOAT(@{name} + {index})"

    def add_integer_table(self, name: str, values: Iterable[int], index: str = "node") -> str:
        """Append a C array of `values` to `definitions`, and return C that reads it at `index`.

        `values` must be non-negative. The array has the smallest sufficient type of uint8_t,
        int16_t and int32_t.
        """
        entries = list(values)
        if max(entries) < 2**8:
            c_type, bit_count = "uint8_t", 8
        elif max(entries) < 2**15:
            c_type, bit_count = "int16_t", 16
        else:
            c_type, bit_count = "int32_t", 32
        self.definitions.append(format_c_array(c_type, name, entries))
        return f"@READ_{bit_count}(@{name} + {index})"

    def add_window_routine(self, features: Sequence[InputFeature], schema: Schema) -> None:
        """Append `@compute_window_feature` and its tables to `definitions`.

        The feature table has a row for each of `features`, and then, in a regression, one for
        each target's base feature.
        """
        table_features = list(features)
        if not schema.classes:
            table_features += [target.base_feature or features[0] for target in schema.targets]
        table_rows = [
            feature.window_feature.c_table_row
            for feature in table_features
            if feature.window_feature
        ]
        self.definitions.append(format_c_array("int16_t", "window_features", np.ravel(table_rows)))
        fill_value = self.add_float_table(
            "channel_fill_value", schema.channel_fill_values, "channel"
        )
        self.definitions.append(generate_window_feature_routine(fill_value, len(schema.columns)))

    def _generate_raw_input(self, features: Sequence[InputFeature], schema: Schema) -> str:
        """Return the expression for the unscaled value of input `node`."""
        if not schema.has_window_features:
            column_indices = [feature.column_index for feature in features]
            return f"inputs[{self.add_integer_table('column_index', column_indices)}]"
        output_scale = self.add_float_table(
            "window_scale",
            (feature.window_feature.output_scale for feature in features if feature.window_feature),
        )
        row_pointer = f"@window_features + {FEATURE_FIELD_COUNT} * node"
        return f"@compute_window_feature(inputs, {row_pointer}) * {output_scale}"

    def generate_input_statements(
        self, features: Sequence[InputFeature], schema: Schema
    ) -> list[str]:
        """Return the statements that store the scaled input `node` in `value[node]`."""
        fill_values, lower_bounds, input_kinds = [], [], []
        for feature in features:
            if feature.match_value is not None:
                fill_values.append(MISSING_CATEGORY_CODE)
                lower_bounds.append(get_match_code(feature))
                input_kinds.append(_INDICATOR_INPUT)
            else:
                fill_values.append(feature.fill_value)
                lower_bounds.append(feature.clip_min)
                input_kinds.append(_LINEAR_INPUT if feature.log_offset is None else _LOG_INPUT)
        fill_value = self.add_float_table("fill_value", fill_values)
        low = self.add_float_table("low", lower_bounds)
        high = self.add_float_table("high", (feature.clip_max for feature in features))
        shift = self.add_float_table("shift", (feature.shift for feature in features))
        scale = self.add_float_table("scale", (feature.scale for feature in features))
        statements = [
            f"const float low = {low}, high = {high};",
            f"float x = {self._generate_raw_input(features, schema)};",
            f"if (x != x) x = {fill_value};",
        ]
        if _INDICATOR_INPUT in input_kinds or _LOG_INPUT in input_kinds:
            self.definitions.append(
                f"/* {_LINEAR_INPUT}: numeric; {_INDICATOR_INPUT}: indicator of one code; "
                f"{_LOG_INPUT}: numeric on a log scale */"
            )
            input_kind = self.add_integer_table("input_kind", input_kinds)
        if _INDICATOR_INPUT in input_kinds:
            statements.append(
                f"if ({input_kind} == {_INDICATOR_INPUT}) "
                "{ value[node] = x == low ? 1.0f : 0.0f; continue; }"
            )
        statements.append("x = x < low ? low : x > high ? high : x;")
        algebra = _TransformStatements(statements, "x")
        log_offset = None
        if _LOG_INPUT in input_kinds:
            algebra = _TransformStatements(statements, "x", f"{input_kind} == {_LOG_INPUT}")
            log_offsets = [feature.log_offset or 0.0 for feature in features]
            log_offset = algebra.make_constant(self.add_float_table("log_offset", log_offsets))
            self.definitions.append(_LOG_SOURCE)
        scaled_input = scale_input(
            algebra.make_constant("x"), algebra, log_offset=log_offset, shift=shift, scale=scale
        )
        return [*statements, f"value[node] = {scaled_input.text};"]

    def generate_neuron_statements(self, graph: Graph) -> list[str]:
        """Return the statements that store the activation of neuron `node` in `value[node]`."""
        algebra: Any = _CLanguage()
        x = algebra.make_constant("x")
        fan_in = np.bincount(graph.target, minlength=graph.node_count)[graph.first_neuron_index :]
        neuron_index = f"(node - {graph.first_neuron_index})"
        activation_codes = sorted({*graph.activations.tolist()} - {LINEAR_CODE})
        source = self.add_integer_table("source", graph.source, "i")
        weight = self.add_float_table("weight", graph.weights, "i")
        term = f"{weight} * value[{source}]"
        activation = ""
        if activation_codes:
            activation = self.add_integer_table("activation", graph.activations, neuron_index)
        statements = [
            "float x = 0.0f;",
            f"end += {self.add_integer_table('fan_in', fan_in, neuron_index)};",
        ]
        switch_cases = []
        for code in activation_codes:
            if IS_PRODUCT_BY_CODE[code]:
                statements += [
                    f"if ({activation} == {code})",
                    f"    for (x = 1.0f; i < end; i++) x *= 1.0f + {term};",
                ]
            name = ACTIVATION_NAMES[code]
            formula = NEURON_TYPES[name].formula(x, algebra).text
            if formula != "x":
                switch_cases.append(f"case {code}: x = {formula}; break; /* {name} */")
        statements.append(f"for (; i < end; i++) x += {term};")
        if any("@erf" in case for case in switch_cases):
            erf_formula = approximate_erf(x, algebra).text
            self.definitions.append(
                f"static float @erf(float x)\n{{\n    return {erf_formula};\n}}\n"
            )
        if switch_cases:
            statements += [f"switch ({activation}) {{", *switch_cases, "default: break;", "}"]
        return [*statements, "value[node] = x;"]

    def generate_output_statements(
        self, graph: Graph, schema: Schema, clipping: ClippingSpec
    ) -> list[str]:
        """Return the statements that store the predictions in `outputs`."""
        if schema.classes or any(target.is_log_scaled for target in schema.targets):
            self.definitions.append(_EXP_SOURCE)
        if schema.classes:
            return _generate_softmax_statements(graph.first_output_index, schema)
        statements = []
        for index, target in enumerate(schema.targets):
            variable = f"value[{graph.first_output_index + index}]"
            if clipping.output_limits is not None:
                statements += _format_output_clip(
                    variable,
                    clipping.output_limits[:, index],
                    clipping.linear_coefficients[:, index],
                )
            base = None
            if target.base_feature:
                row_offset = FEATURE_FIELD_COUNT * (graph.inputs + index)
                base = f"@compute_window_feature(inputs, @window_features + {row_offset})"
            algebra = _TransformStatements(statements, f"outputs[{index}]")
            prediction = decode_output(
                algebra.make_constant(variable),
                algebra,
                scale=target.scale,
                shift=target.shift - target.origin,
                is_log=target.is_log_scaled,
                base=base,
                floor=0.0 - target.origin if target.is_non_negative else None,
            )
            algebra.assign_variable(prediction)
        if spec := schema.anomaly:
            self.definitions.append(format_c_array("float", "bounds", np.ravel(spec.bounds)))
            limits = map(_format_float, (MAX_SCORE, spec.threshold))
            statements += generate_range_check("float", len(spec.bounds), *limits)
        return statements


def _generate_softmax_statements(first_output_index: int, schema: Schema) -> list[str]:
    """Return C statements that store the class probabilities in `outputs`.

    With `schema.threshold`, they also store the decision, 0 or 1, in `outputs[2]`.
    """
    class_loop = f"for (i = 0; i < {len(schema.classes)}; i++)"
    copy_logits = f"{class_loop} outputs[i] = value[{first_output_index} + i];"
    if schema.loss.link.reference_class_count:
        copy_logits = f"outputs[0] = 0.0f; outputs[1] = value[{first_output_index}];"
    statements = [
        copy_logits,
        "float max_logit = outputs[0], total = 0.0f;",
        f"{class_loop} if (outputs[i] > max_logit) max_logit = outputs[i];",
        f"{class_loop} total += outputs[i] = @exp(outputs[i] - max_logit);",
        f"{class_loop} outputs[i] /= total;",
    ]
    if schema.threshold:
        class_code, threshold = schema.threshold
        statements.append(
            f"outputs[2] = outputs[{class_code}] > {_format_float(threshold)} ? 1.0f : 0.0f;"
        )
    return statements


def _format_output_clip(variable: str, limits: np.ndarray, coefficients: np.ndarray) -> list[str]:
    """Return C statements that clip the output in `variable` as `ClippingSpec.clip_outputs` does.

    `limits` is (low, high). `coefficients` has the output's linear coefficient for each used input.
    """
    low, high = map(_format_float, limits)
    if not coefficients.any():
        return [
            f"{variable} = {variable} < {low} ? {low} : {variable} > {high} ? {high} : {variable};"
        ]
    low_offset, high_offset = map(_format_float, NONLINEAR_FRACTION * limits)
    return [
        "{ /* The limits move with the linear part, so that they never clip it. */",
        "    float linear = 0.0f, low, high;",
        *(
            f"    linear += {_format_float(coefficients[index])} * value[{index}];"
            for index in np.flatnonzero(coefficients)
        ),
        f"    low = linear + {low_offset};",
        f"    high = linear + {high_offset};",
        f"    if (low > {low}) low = {low};",
        f"    if (high < {high}) high = {high};",
        f"    {variable} = {variable} < low ? low : {variable} > high ? high : {variable};",
        "}",
    ]


def _generate_predict_source(network: Network, schema: Schema) -> str:
    compact_network, features = drop_unused_inputs(network, schema)
    graph = compact_network.to_graph()
    builder = _SourceBuilder()
    if schema.has_window_features:
        builder.add_window_routine(features, schema)
    if len(network.used_inputs) or schema.has_window_features:
        input_statements = builder.generate_input_statements(features, schema)
    else:
        input_statements = ["(void)inputs;", "value[node] = 0.0f;"]
    index_type = "unsigned" if max(graph.synapses, graph.node_count) < 2**16 else "unsigned long"
    statements = [
        f"float value[{graph.node_count}];",
        f"{index_type} node, i = 0, end = 0;",
        f"for (node = 0; node < {graph.inputs}; node++) {{",
        *(f"    {statement}" for statement in input_statements),
        "}",
        f"for (; node < {graph.first_neuron_index}; node++) value[node] = 1.0f;",
        f"for (; node < {graph.node_count}; node++) {{",
        *(f"    {statement}" for statement in builder.generate_neuron_statements(graph)),
        "}",
        *builder.generate_output_statements(
            graph, schema, ClippingSpec.from_network(network, schema)
        ),
    ]
    body = "".join(f"    {statement}\n" for statement in statements)
    function = f"void @predict(const float *inputs, float *outputs)\n{{\n{body}}}\n"
    return "\n".join(["#include <math.h>\n", *builder.definitions, function])


def write_export(
    network: Network, schema: Schema, path: Path, request: ExportRequest
) -> ExportRuntime:
    inputs = schema.generate_synthetic_rows(SELF_TEST_ROW_COUNT).astype(np.float32)
    outputs = schema.to_export_outputs(network.predict_targets(inputs, schema))
    output_scale = 1.0 if schema.classes else max(target.scale for target in schema.targets)
    tolerance = (
        f"{_format_float(_SELF_TEST_TOLERANCE)} * ({_format_float(output_scale)} + fabsf(expected))"
    )
    module = CModule(
        prefix=request.prefix,
        c_type="float",
        comment_lines=[
            *format_interface_comment(network, schema),
            "",
            "-ffast-math would break the test for NaN.",
        ],
        macros={},
        predict_source=_generate_predict_source(network, schema),
        helpers=generate_helpers(schema, "float"),
        used_input_indices=schema.get_used_columns(network.used_inputs),
        test_inputs=inputs,
        test_outputs=outputs,
        match_condition=f"fabsf(outputs[i] - expected) <= {tolerance}",
    )
    module.write_files(path, request)
    return module.run_compiled_source
