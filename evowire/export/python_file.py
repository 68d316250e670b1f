"""Export to a Python module that needs only NumPy."""

import runpy
from pathlib import Path
from typing import Any, ClassVar

from evowire.data.schema import Schema
from evowire.data.schema_fields import InputFeature
from evowire.export.expressions import Expression, SourceLanguage
from evowire.export.interface import format_interface_comment
from evowire.export.request import ExportRequest, ExportRuntime
from evowire.network.formulas import build_prediction_formulas
from evowire.network.graph import FeedforwardNetwork

IS_SELF_DESCRIBING = True
_MODULE_TEMPLATE = """\
{comment}

import math

import numpy as np

_erf = np.vectorize(math.erf, otypes=[float])


def predict(rows):
    \"\"\"Return the outputs listed above for `rows`, which has shape (rows, {input_count}).\"\"\"
    x = np.atleast_2d(np.asarray(rows, float))
    if x.shape[1:] != ({input_count},):
        raise ValueError("Each row needs {input_count} values.")
    outputs = np.empty((len(x), {output_count}))
    with np.errstate(over="ignore"):
{body}
    return outputs
"""


class _NumPyLanguage(SourceLanguage):
    function_templates: ClassVar = {
        "exp": "np.exp({})",
        "log": "np.log({})",
        "sqrt": "np.sqrt({})",
        "log1p": "np.log1p({})",
        "tanh": "np.tanh({})",
        "sin": "np.sin({})",
        "erf": "_erf({})",
        "where_greater": "np.where({} > {}, {}, {})",
        "clip_value": "np.clip({}, {}, {})",
        "maximum": "np.maximum({}, {})",
    }

    def __init__(self) -> None:
        self.lines: list[str] = []

    def read_input(self, feature: InputFeature) -> Any:
        x = f"x[:, {feature.column_index}]"
        if feature.match_value == "missing":
            return self.make_constant(f"np.isnan({x})")
        if feature.match_value is not None:
            return self.make_constant(f"({x} == {feature.match_value})")
        imputed = f"np.where(np.isnan({x}), {self.format_number(feature.fill_value)}, {x})"
        return self.clip_value(imputed, feature.clip_min, feature.clip_max)

    def compute_max(self, values: list[Expression]) -> Expression:
        arguments = ", ".join(value.text for value in values)
        return self.make_constant(f"np.max(np.broadcast_arrays({arguments}), axis=0)")

    def bind_variable(self, x: Expression) -> Expression:
        if x.text.isidentifier():
            return x
        variable = f"v{len(self.lines)}"
        self.lines.append(f"{variable} = {x.text}")
        return self.make_constant(variable)


def write_export(
    network: FeedforwardNetwork, schema: Schema, path: Path, request: ExportRequest
) -> ExportRuntime:
    language: Any = _NumPyLanguage()
    predictions = build_prediction_formulas(network, schema, language)
    for index, prediction in enumerate(predictions):
        origin = 0.0 if schema.classes or schema.anomaly else schema.targets[index].origin
        output = prediction - origin if origin else prediction
        language.lines.append(f"outputs[:, {index}] = {output.text}")
    comment_lines = format_interface_comment(network, schema)
    source = _MODULE_TEMPLATE.format(
        comment="\n".join(f"# {line}".rstrip() for line in comment_lines),
        input_count=len(schema.columns),
        output_count=len(predictions),
        body="\n".join(f"        {line}" for line in language.lines),
    )
    path.write_text(source, "ascii")
    return lambda raw_rows: runpy.run_path(str(path))["predict"](raw_rows)
