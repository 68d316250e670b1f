"""Export to an ONNX file of standard operators."""

from functools import partialmethod
from pathlib import Path
from typing import Any

import numpy as np

from evowire.data.schema import Schema
from evowire.errors import import_optional_module
from evowire.export.request import ExportRequest, ExportRuntime
from evowire.export.scaling import (
    clip_outputs,
    compute_graph_outputs,
    decode_outputs,
    drop_unused_inputs,
    finish_predictions,
    scale_inputs,
)
from evowire.network.base import Network
from evowire.network.clipping import ClippingSpec
from evowire.network.keras_layer_ops import Operand
from evowire.network.neurons import NEURON_TYPES

# These versions are old enough for most runtimes.
_OPSET_VERSION = 13
_IR_VERSION = 7


class _GraphBuilder:
    """Builds an ONNX graph. It implements both `Algebra` and the `ops` of `export.scaling`."""

    def __init__(self) -> None:
        self.onnx = import_optional_module("onnx", "onnx")
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def add_node(self, operator: str, *arguments: Any, **attributes: Any) -> Operand:
        output_name = f"{operator}_{len(self.nodes)}"
        input_names = [self._resolve_tensor_name(argument) for argument in arguments]
        self.nodes.append(
            self.onnx.helper.make_node(operator, input_names, [output_name], **attributes)
        )
        return Operand(self, output_name)

    def _resolve_tensor_name(self, value: Any) -> str:
        """Return the ONNX tensor name of `value`. Append a non-`Operand` to `constants` first."""
        if isinstance(value, Operand):
            return str(value.value)
        name = f"constant_{len(self.constants)}"
        array = np.asarray(value)
        array = array.astype(np.int64 if array.dtype.kind == "i" else np.float32)
        self.constants.append(self.onnx.numpy_helper.from_array(array, name))
        return name

    add = partialmethod(add_node, "Add")
    subtract = partialmethod(add_node, "Sub")
    multiply = partialmethod(add_node, "Mul")
    divide = partialmethod(add_node, "Div")
    minimum = partialmethod(add_node, "Min")
    maximum = partialmethod(add_node, "Max")
    equal = partialmethod(add_node, "Equal")
    where = partialmethod(add_node, "Where")
    take = partialmethod(add_node, "Gather")
    matmul = partialmethod(add_node, "MatMul")
    softmax = partialmethod(add_node, "Softmax")
    exp = partialmethod(add_node, "Exp")
    log = partialmethod(add_node, "Log")
    sqrt = partialmethod(add_node, "Sqrt")
    tanh = partialmethod(add_node, "Tanh")
    abs = partialmethod(add_node, "Abs")
    sign = partialmethod(add_node, "Sign")
    sin = partialmethod(add_node, "Sin")
    erf = partialmethod(add_node, "Erf")

    def concatenate(self, tensors: list[Operand], axis: int) -> Operand:
        return self.add_node("Concat", *tensors, axis=axis)

    def reshape(self, x: Operand, shape: tuple[int, ...]) -> Operand:
        return self.add_node("Reshape", x, shape)

    def transpose(self, x: Operand, axes: tuple[int, ...]) -> Operand:
        return self.add_node("Transpose", x, perm=axes)

    def _add_reduction(self, operator: str, x: Operand, axis: int, keepdims: bool) -> Operand:
        return self.add_node(operator, x, axes=[axis], keepdims=keepdims)

    mean = partialmethod(_add_reduction, "ReduceMean")
    max = partialmethod(_add_reduction, "ReduceMax")
    min = partialmethod(_add_reduction, "ReduceMin")

    def log1p(self, x: Operand) -> Operand:
        return self.log(x + 1.0)

    def where_greater(self, x: Operand, threshold: float, then: Any, otherwise: Any) -> Operand:
        return self.where(self.add_node("Greater", x, threshold), then, otherwise)


def write_export(
    network: Network, schema: Schema, path: Path, request: ExportRequest
) -> ExportRuntime:
    ops: Any = _GraphBuilder()
    compact_network, features = drop_unused_inputs(network, schema)
    raw_inputs = Operand(ops, "columns")
    x = scale_inputs(ops, raw_inputs, features, schema)

    def apply_activation(name: str, pre_activation: Operand) -> Any:
        return NEURON_TYPES[name].formula(pre_activation, ops)

    graph_outputs = compute_graph_outputs(ops, x, compact_network.to_graph(), apply_activation)
    outputs = clip_outputs(ops, graph_outputs, x, ClippingSpec.from_network(network, schema))
    predictions = finish_predictions(ops, decode_outputs(ops, outputs, schema), raw_inputs, schema)
    helper = ops.onnx.helper
    ops.nodes.append(helper.make_node("Identity", [predictions.value], ["outputs"]))
    float_type = ops.onnx.TensorProto.FLOAT
    input_info = helper.make_tensor_value_info(
        "columns", float_type, ["rows", *schema.axes, len(schema.columns)]
    )
    output_info = helper.make_tensor_value_info(
        "outputs", float_type, ["rows", len(schema.export_output_names)]
    )
    model = helper.make_model(
        helper.make_graph(ops.nodes, "evowire", [input_info], [output_info], ops.constants),
        producer_name="evowire",
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", _OPSET_VERSION)],
    )
    path.write_bytes(model.SerializeToString())
    evaluator = import_optional_module("onnx.reference", "onnx").ReferenceEvaluator(model)

    def run_evaluator(raw_rows: np.ndarray) -> Any:
        with np.errstate(all="ignore"):
            (actual_outputs,) = evaluator.run(None, {"columns": raw_rows})
        return actual_outputs

    return run_evaluator
