"""Export to a LiteRT (TensorFlow Lite) file of built-in operators."""

import warnings
from pathlib import Path
from typing import Any

from evowire.algebra import TensorAlgebra, approximate_erf
from evowire.data.schema import Schema
from evowire.errors import InputError
from evowire.export.keras_file import build_end_to_end_model
from evowire.export.request import ExportRequest, ExportRuntime
from evowire.export.scaling import (
    clip_outputs,
    compute_graph_outputs,
    decode_outputs,
    drop_unused_inputs,
    finish_predictions,
    scale_inputs,
)
from evowire.network.backend import is_jax_backend, load_keras, suppress_output, use_float32_policy
from evowire.network.base import Network
from evowire.network.clipping import ClippingSpec
from evowire.network.graph import get_feedforward_network
from evowire.network.neurons import NEURON_TYPES


class _TFLiteMicroAlgebra(TensorAlgebra):
    """An algebra that uses only operators that TFLite Micro also supports."""

    def erf(self, x: Any) -> Any:
        return approximate_erf(x, self)


def _apply_activation(name: str, x: Any) -> Any:
    return NEURON_TYPES[name].formula(x, _TFLiteMicroAlgebra(load_keras().ops))


def _build_model(network: Network, schema: Schema, keras: Any) -> Any:
    compact_network, features = drop_unused_inputs(network, schema)
    is_feedforward = get_feedforward_network(compact_network)
    if not is_feedforward or not NEURON_TYPES.keys() >= set(compact_network.hidden_activations):
        # The converter mishandles a scale of 0, which the portable model may have.
        return build_end_to_end_model(network, schema, portable=False)
    # A graph's trainable Keras form would convert to a fixed number of rows.
    columns = keras.Input((*schema.axes, len(schema.columns)), name="columns")
    x = scale_inputs(keras.ops, columns, features, schema)
    graph_outputs = compute_graph_outputs(
        keras.ops, x, compact_network.to_graph(), _apply_activation
    )
    outputs = clip_outputs(keras.ops, graph_outputs, x, ClippingSpec.from_network(network, schema))
    predictions = decode_outputs(keras.ops, outputs, schema)
    return keras.Model(columns, finish_predictions(keras.ops, predictions, columns, schema))


def write_export(
    network: Network, schema: Schema, path: Path, request: ExportRequest
) -> ExportRuntime:
    keras = load_keras()
    if is_jax_backend():
        raise InputError("LiteRT's converter needs Keras on TensorFlow, and it is on JAX here.")
    import tensorflow as tf

    with use_float32_policy(keras):
        model = _build_model(network, schema, keras)
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    try:
        with suppress_output(), use_float32_policy(keras):
            flatbuffer = converter.convert()
    except Exception as error:
        if type(error).__name__ != "ConverterError":  # TensorFlow does not export the class
            raise
        raise InputError(
            "LiteRT lacks an operator for one of this network's activations. Use --format keras."
        ) from None
    path.write_bytes(flatbuffer)

    def run_interpreter(raw_rows: Any) -> Any:
        # The interpreter emits a deprecation warning.
        with suppress_output(), warnings.catch_warnings(action="ignore"):
            runner = tf.lite.Interpreter(model_content=flatbuffer).get_signature_runner()
            (outputs,) = runner(**dict.fromkeys(runner.get_input_details(), raw_rows)).values()
        return outputs

    return run_interpreter
