"""Export to a `.keras` file of built-in layers, with inputs and outputs in raw units."""

import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from evowire.data.schema import Schema
from evowire.errors import InputError
from evowire.export import keras_writer
from evowire.export.request import ExportRequest, ExportRuntime
from evowire.export.scaling import (
    clip_outputs,
    decode_outputs,
    drop_unused_inputs,
    finish_predictions,
    needs_raw_inputs,
    scale_inputs,
)
from evowire.network.backend import load_keras, use_float32_policy
from evowire.network.base import Network
from evowire.network.clipping import ClippingSpec
from evowire.network.graph import FeedforwardNetwork
from evowire.network.keras_layer_ops import KerasLayerOps


def build_end_to_end_model(
    network: Network, schema: Schema, portable: bool = True, keras: Any = None
) -> Any:
    """Return a Keras model from raw columns to predictions.

    With `portable`, it uses only built-in layers wherever those suffice. `keras` is the module
    to build it with: Keras by default, or `keras_writer`.
    """
    keras = keras or load_keras()
    with use_float32_policy(keras):
        return _build_model(network, schema, portable, keras)


def _build_model(network: Network, schema: Schema, portable: bool, keras: Any) -> Any:
    clipping = ClippingSpec.from_network(network, schema)
    network, features = drop_unused_inputs(network, schema)
    window_axes = schema.axes if schema.has_window_features else ()
    input_shape = (*window_axes, *network.get_input_shape(len(schema.columns)))
    raw_inputs = keras.Input(input_shape)
    network_outputs = keras.Input((schema.network_shape[1],))
    ops = KerasLayerOps(keras)

    column_indices = [feature.column_index for feature in features]
    needs_keras_ops = not schema.has_flat_inputs and (
        schema.layout.padding or column_indices != list(range(input_shape[-1] or 0))
    )
    if not portable or needs_keras_ops:
        x = scale_inputs(keras.ops, raw_inputs, features, schema)
    else:
        x = scale_inputs(ops, ops.wrap_tensor(raw_inputs), features, schema).value
    if schema.layout.padding:
        x = _append_padding_mask(x, raw_inputs, schema)
    preprocessor = keras.Model(raw_inputs, x, name="scale_inputs")

    network_model = network.to_keras(ops if portable else None)
    if clipping.has_input_dependent_limits:  # such limits read the network's scaled inputs
        scaled_inputs = keras.Input((len(features),))
        clipped_outputs = clip_outputs(
            ops,
            ops.wrap_tensor(network_model(scaled_inputs)),
            ops.wrap_tensor(scaled_inputs),
            clipping,
        )
        network_model = keras.Model(scaled_inputs, clipped_outputs.value, name="clipped_network")
        clipping = replace(clipping, output_limits=None)

    if portable:
        clipped_outputs = clip_outputs(ops, ops.wrap_tensor(network_outputs), None, clipping)
        predictions = decode_outputs(ops, clipped_outputs, schema).value
    else:
        clipped_outputs = clip_outputs(keras.ops, network_outputs, None, clipping)
        predictions = decode_outputs(keras.ops, clipped_outputs, schema)
    postprocessor = keras.Model(network_outputs, predictions, name="unscale_outputs")

    is_sequential = isinstance(network_model, keras.Sequential)
    network_layers = network_model.layers if is_sequential else [network_model]
    columns = keras.Input(input_shape, name="columns")
    model = keras.Sequential(
        [columns, preprocessor, *network_layers, postprocessor], name="evowire"
    )
    if not needs_raw_inputs(schema):
        return model
    window = keras.Input(input_shape, name="columns")
    outputs = finish_predictions(
        ops, ops.wrap_tensor(model(window)), ops.wrap_tensor(window), schema
    )
    return keras.Model(window, outputs.value, name="anomaly" if schema.anomaly else "forecast")


def _append_padding_mask(x: Any, raw_inputs: Any, schema: Schema) -> Any:
    """Return `x` with padded elements zeroed, and a mask and any adjacency columns appended.

    `x` holds the scaled `raw_inputs`, shape (rows, elements, features). The mask is 0 for padding
    and 1 elsewhere. The result equals that of `Schema.encode_inputs`.
    """
    ops = load_keras().ops
    column_count = len(schema.columns)
    values = ops.take(raw_inputs, list(range(column_count)), axis=2)
    has_value = (
        ops.abs(values) > 0 if schema.layout.padding == "zero" else ops.equal(values, values)
    )
    mask = ops.max(ops.cast(has_value, "float32"), axis=2, keepdims=True)
    adjacency = [raw_inputs[:, :, column_count:]] if schema.layout.adjacency_width else []
    return ops.concatenate([x * mask, mask, *adjacency], axis=2)


def write_export(
    network: Network, schema: Schema, path: Path, request: ExportRequest
) -> ExportRuntime:
    if path.suffix != ".keras":
        raise InputError(
            f"Keras loads only files that end in .keras, but --out is {request.path}. "
            "Change its extension."
        )
    can_use_writer = isinstance(network, FeedforwardNetwork) and schema.has_flat_inputs
    model = build_end_to_end_model(network, schema, keras=keras_writer if can_use_writer else None)
    model.save(path)
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        for name, text in request.archive_members.items():
            archive.writestr(name, text)
    return model
