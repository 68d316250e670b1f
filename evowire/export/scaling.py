"""Input scaling, graphs and output decoding as tensor operations, for Keras, ONNX and LiteRT.

`ops` is `keras.ops`, or an object that implements the functions used here.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from evowire.data.anomaly_spec import MAX_SCORE
from evowire.data.schema import Schema
from evowire.data.schema_fields import MISSING_CATEGORY_CODE, InputFeature
from evowire.data.transforms import apply_base_and_floor, decode_output, scale_input
from evowire.data.window_features import WindowFeature, compute_window_features
from evowire.network.base import Network
from evowire.network.clipping import NONLINEAR_FRACTION, ClippingSpec
from evowire.network.graph import Graph
from evowire.network.levels import iter_graph_levels

_MAX_FLOAT32 = np.finfo(np.float32).max


class _MaskedAlgebra:
    """An algebra on `ops` tensors for columns of which only some are log-scaled.

    `log`, `exp` and `clip_value` change only the columns where `log_mask` is true.
    """

    def __init__(self, ops: Any, log_mask: Sequence[bool]) -> None:
        self.ops = ops
        self.log_mask = np.array(log_mask, np.float32)

    def log(self, x: Any) -> Any:
        mask = self.log_mask  # the other columns get log(1) = 0 added
        return x * (1 - mask) + self.ops.log(x * mask + (1 - mask))

    def exp(self, x: Any) -> Any:
        mask = self.log_mask
        return x * (1 - mask) + self.ops.exp(x * mask) * mask

    def clip_value(self, x: Any, low: float, high: float) -> Any:
        lower_bounds = np.where(self.log_mask, low, -_MAX_FLOAT32)
        upper_bounds = np.where(self.log_mask, high, _MAX_FLOAT32)
        return self.ops.minimum(self.ops.maximum(x, lower_bounds), upper_bounds)

    def maximum(self, x: Any, floor: np.ndarray) -> Any:
        return self.ops.maximum(x, floor)


def drop_unused_inputs(network: Network, schema: Schema) -> tuple[Any, list[InputFeature]]:
    """Return `network` without its unused inputs, and the features of the remaining inputs.

    The features have the clip bounds of the network's `ClippingSpec`. A network that reads no
    input gets one placeholder feature.
    """
    all_features = ClippingSpec.from_network(network, schema).inputs
    features = [all_features[index] for index in network.used_inputs]
    if not features:
        window_feature = WindowFeature("mean", 0, 0) if schema.has_window_features else None
        features = [InputFeature("placeholder", 0, clip_max=0.0, window_feature=window_feature)]
    return network.drop_unused_inputs(), features


def get_match_code(feature: InputFeature) -> float:
    if feature.match_value == "missing":
        return MISSING_CATEGORY_CODE
    return float(feature.match_value or 0)


def _extract_features(
    ops: Any, raw_inputs: Any, features: Sequence[InputFeature], schema: Schema
) -> Any:
    if schema.has_window_features:
        window_features = [feature.window_feature for feature in features if feature.window_feature]
        return compute_window_features(
            window_features, raw_inputs, schema.axes[0], schema.channel_fill_values, ops
        )
    column_indices = [feature.column_index for feature in features]
    return ops.take(raw_inputs, column_indices, axis=len(schema.axes) + 1)


def _apply_step(ops: Any, margin: Any) -> Any:
    """Return 1 where `margin` is positive, and else 0, with operators that every runtime has."""
    bounded_margin = ops.minimum(ops.maximum(margin, 0.0), 1.0)
    return ops.minimum(ops.multiply(bounded_margin, 1e30), 1.0)


def _apply_range_check(ops: Any, scores: Any, raw_inputs: Any, schema: Schema) -> Any:
    assert schema.anomaly
    low, high = np.tile(np.transpose(schema.anomaly.bounds), math.prod(schema.axes)).astype("f")
    values = ops.reshape(raw_inputs, (-1, len(low))) if schema.axes else raw_inputs
    values = ops.where(ops.equal(values, values), values, low / 2 + high / 2)
    excesses = ops.maximum(
        ops.subtract(values, high), ops.multiply(ops.subtract(values, low), -1.0)
    )
    is_outside = _apply_step(ops, ops.max(excesses, axis=1, keepdims=True))
    is_inside = ops.add(ops.multiply(is_outside, -1.0), 1.0)
    scores = ops.add(ops.multiply(scores, is_inside), ops.multiply(is_outside, MAX_SCORE))
    decisions = _apply_step(ops, ops.subtract(scores, schema.anomaly.threshold))
    return ops.concatenate([scores, decisions], axis=1)


def needs_raw_inputs(schema: Schema) -> bool:
    """Return whether `finish_predictions` changes the predictions of `schema`."""
    return bool(schema.anomaly) or any(target.base_feature for target in schema.targets)


def finish_predictions(ops: Any, predictions: Any, raw_inputs: Any, schema: Schema) -> Any:
    """Return `predictions` after the steps that read `raw_inputs`: a base, or a range check."""
    if schema.anomaly:
        return _apply_range_check(ops, predictions, raw_inputs, schema)
    return _add_forecast_bases(ops, predictions, raw_inputs, schema)


def _add_forecast_bases(ops: Any, predictions: Any, raw_inputs: Any, schema: Schema) -> Any:
    """Return `predictions` plus each target's base feature, computed from `raw_inputs`.

    Non-negative targets are then clipped at their minimum. If no target has a base feature, return
    `predictions` unchanged.
    """
    targets = schema.targets
    base_features = [target.base_feature for target in targets if target.base_feature]
    if not base_features:
        return predictions
    # A target without a base feature reads the first one, and `base_mask` zeroes it.
    features = [target.base_feature or base_features[0] for target in targets]
    base_values = _extract_features(ops, raw_inputs, features, schema)
    base_mask = _to_float32_array(bool(target.base_feature) for target in targets)
    algebra = _MaskedAlgebra(ops, [target.is_log_scaled for target in targets])
    return apply_base_and_floor(
        predictions, algebra, base=base_values * base_mask, floor=_build_floors(schema)
    )


def _to_float32_array(values: Iterable[Any]) -> np.ndarray:
    return np.array(list(values), np.float32)


def _build_floors(schema: Schema) -> np.ndarray | None:
    """Return each target's lower bound minus its origin, or None if no target is non-negative.

    An unbounded target gets the lowest float32.
    """
    if not any(target.is_non_negative for target in schema.targets):
        return None
    return _to_float32_array(
        0.0 - target.origin if target.is_non_negative else -_MAX_FLOAT32
        for target in schema.targets
    )


def scale_inputs(
    ops: Any, raw_inputs: Any, features: Sequence[InputFeature], schema: Schema
) -> Any:
    """Return `features` of `raw_inputs` as network inputs: imputed, clipped and scaled."""
    indicator_mask = _to_float32_array(feature.match_value is not None for feature in features)
    log_mask = [feature.log_offset is not None for feature in features]
    log_offsets = _to_float32_array(feature.log_offset or 0.0 for feature in features)
    lower_bounds = _to_float32_array(feature.clip_min for feature in features)
    upper_bounds = _to_float32_array(feature.clip_max for feature in features)
    fill_values = _to_float32_array(
        feature.fill_value if feature.match_value is None else MISSING_CATEGORY_CODE
        for feature in features
    )
    values = _extract_features(ops, raw_inputs, features, schema)
    imputed_values = ops.where(ops.equal(values, values), values, fill_values)
    x = scale_input(
        ops.minimum(ops.maximum(imputed_values, lower_bounds), upper_bounds),
        _MaskedAlgebra(ops, log_mask),
        log_offset=log_offsets if any(log_mask) else None,
        shift=_to_float32_array(feature.shift for feature in features),
        scale=_to_float32_array(feature.scale for feature in features),
    )
    if indicator_mask.any():
        is_match = ops.equal(imputed_values, _to_float32_array(map(get_match_code, features)))
        indicators = ops.where(is_match, indicator_mask, np.zeros_like(indicator_mask))
        x = ops.add(ops.multiply(x, 1 - indicator_mask), indicators)
    return x


def clip_outputs(ops: Any, outputs: Any, x: Any, clipping: ClippingSpec) -> Any:
    """Return the tensor `outputs`, clipped as by `ClippingSpec.clip_outputs`.

    `x` holds the scaled inputs, shape (rows, used inputs). It may be None unless
    `clipping.has_input_dependent_limits`.
    """
    if clipping.output_limits is None:
        return outputs
    low, high = clipping.output_limits.astype(np.float32)
    if clipping.has_input_dependent_limits:
        linear = ops.matmul(x, clipping.linear_coefficients.astype(np.float32))
        low = ops.minimum(ops.add(linear, NONLINEAR_FRACTION * low), low)
        high = ops.maximum(ops.add(linear, NONLINEAR_FRACTION * high), high)
    return ops.minimum(ops.maximum(outputs, low), high)


def decode_outputs(ops: Any, outputs: Any, schema: Schema) -> Any:
    if schema.classes:
        if schema.loss.link.reference_class_count:
            outputs = ops.multiply(ops.take(outputs, [0, 0], axis=1), np.array([-0.5, 0.5], "f"))
        probabilities = ops.softmax(outputs)
        if not schema.threshold:
            return probabilities
        class_code, threshold = schema.threshold
        margin = ops.subtract(ops.take(probabilities, [class_code], axis=1), threshold)
        return ops.concatenate([probabilities, _apply_step(ops, margin)], axis=1)
    scale = _to_float32_array(target.scale for target in schema.targets)
    shift = _to_float32_array(target.shift - target.origin for target in schema.targets)
    if schema.is_autoencoder:
        outputs = ops.reshape(outputs, (-1, *schema.axes, len(scale)))
    log_mask = [target.is_log_scaled for target in schema.targets]
    is_forecast = any(target.base_feature for target in schema.targets)
    return decode_output(
        outputs,
        _MaskedAlgebra(ops, log_mask),
        scale=scale,
        shift=shift,
        is_log=any(log_mask),
        # `finish_predictions` applies a forecast's floors.
        floor=None if is_forecast else _build_floors(schema),
    )


def compute_graph_outputs(
    ops: Any, x: Any, graph: Graph, apply_activation: Callable[[str, Any], Any]
) -> Any:
    """Return the outputs of `graph`, shape (rows, outputs), for `x` of shape (rows, inputs).

    Each topological level is one matrix product. `apply_activation` takes an activation's name and
    a tensor.
    """
    value_blocks = [x, ops.take(x, [0], axis=1)]  # the second is a placeholder for the bias node
    for level in iter_graph_levels(graph):
        node_values = ops.concatenate(value_blocks, axis=1)
        source_columns, row_indices = np.unique(level.source_columns, return_inverse=True)
        weights = np.zeros((len(source_columns), level.sum_count), np.float32)
        weights[row_indices, level.target_sum_indices] = graph.weights[level.synapse_indices]
        is_bias = (source_columns == graph.inputs)[:, None]
        source_values = ops.take(node_values, source_columns.tolist(), axis=1)
        products = ops.matmul(source_values, weights * ~is_bias)
        sums = ops.add(products, (weights * is_bias).sum(axis=0))
        activations = level.compute_activations(sums, partial(ops.take, axis=1), apply_activation)
        value_blocks = [node_values, *activations]
    return sums
