"""The complete prediction as scalar formulas, from raw columns to targets or probabilities."""

from collections.abc import Callable, Collection
from functools import reduce
from operator import add, mul
from typing import Protocol

import numpy as np

from evowire.algebra import Algebra, Value
from evowire.data.anomaly_spec import MAX_SCORE
from evowire.data.schema import Schema
from evowire.data.schema_fields import InputFeature
from evowire.data.transforms import InputAlgebra, OutputAlgebra, decode_output, scale_input
from evowire.network.clipping import NONLINEAR_FRACTION, ClippingSpec
from evowire.network.graph import FeedforwardNetwork, Graph
from evowire.network.neurons import NEURON_TYPES

_UNBOUNDED = 1e300  # Not every backend can represent infinity.


class FormulaBackend(Algebra, InputAlgebra, OutputAlgebra, Protocol):
    """The operations from which `build_prediction_formulas` builds a prediction."""

    def make_constant(self, number: float) -> Value: ...
    def read_input(self, feature: InputFeature) -> Value:
        """Return the indicator of `feature`, or its raw value after imputation and clipping."""

    def clip_value(self, x: Value, low: Value, high: Value) -> Value:
        """Return `x` clipped to [`low`, `high`]. A backend for display may return `x` itself."""

    def compute_max(self, values: list[Value]) -> Value:
        """Return the maximum of the logits `values`, which softmax subtracts to avoid overflow.

        A backend that cannot overflow may return 0.
        """

    def bind_variable(self, x: Value) -> Value:
        """Return `x`, or a variable to which `x` has been assigned."""


def compute_forward_pass(
    graph: Graph,
    inputs: dict[int, Value],
    make_constant: Callable[[float], Value],
    apply_activation: Callable[[int, str, Value], Value],
) -> list[Value]:
    """Return the values of the output nodes, for the scaled `inputs` by index.

    `apply_activation` takes a neuron's node index, its activation name and its pre-activation,
    which is a weighted sum or product.
    """
    node_values = dict(inputs)
    sources = graph.source.tolist()
    weights = graph.weights.tolist()
    for node, activation, synapse_slice in graph.iter_neurons():
        terms = [
            node_values[source] * weight if source in node_values else make_constant(weight)
            for source, weight in zip(sources[synapse_slice], weights[synapse_slice], strict=True)
        ]
        if NEURON_TYPES[activation].is_product:
            factors = (term + 1.0 for term in terms)
            preactivation = reduce(mul, factors) if terms else make_constant(1.0)
        else:
            preactivation = reduce(add, terms) if terms else make_constant(0.0)
        node_values[node] = apply_activation(node, activation, preactivation)
    return [node_values[node] for node in range(graph.first_output_index, graph.node_count)]


def build_prediction_formulas(
    network: FeedforwardNetwork,
    schema: Schema,
    ops: FormulaBackend,
    saturate: bool = False,
    fused_activations: Collection[str] = (),
    checks_range: bool = True,
) -> list[Value]:
    """Return one formula per target, or one per class probability.

    If `schema` has a decision threshold, a 0/1 formula for the decision follows the probabilities.
    `saturate` is for integer arithmetic: linear inputs are clipped too, every limit is a constant,
    a classifier gives its logits, and the caller clips the non-negative targets at 0. Each of
    `fused_activations` is a method of `ops`, which replaces its formula. An anomaly score is
    followed by its decision, and includes the range check if `checks_range`.
    """
    clipping = ClippingSpec.from_network(network, schema)
    features = schema.inputs if saturate else clipping.inputs
    graph = network.to_graph()
    scaled_inputs = {}
    for input_index in graph.used_inputs.tolist():
        feature = features[input_index]
        x = ops.read_input(feature)
        if feature.match_value is None:
            x = scale_input(
                x, ops, log_offset=feature.log_offset, shift=feature.shift, scale=feature.scale
            )
        scaled_inputs[input_index] = ops.bind_variable(x)

    def apply_activation(node: int, activation: str, preactivation: Value) -> Value:
        if activation in fused_activations:
            return getattr(ops, activation)(preactivation)
        formula = NEURON_TYPES[activation].formula
        return ops.bind_variable(formula(ops.bind_variable(preactivation), ops))

    outputs = compute_forward_pass(graph, scaled_inputs, ops.make_constant, apply_activation)
    if schema.classes and saturate:
        return outputs
    if schema.loss.link.reference_class_count:
        return _build_binary_formulas(outputs[0], schema, ops)
    if schema.classes:
        return _build_softmax_formulas(outputs, ops)

    predictions = []
    inputs = [scaled_inputs[index] for index in clipping.used_inputs.tolist()]
    for output_index, (output, target) in enumerate(zip(outputs, schema.targets, strict=True)):
        if clipping.output_limits is not None:
            low, high = clipping.output_limits[:, output_index].tolist()
            slopes = clipping.linear_coefficients[:, output_index]
            terms = [x * slope for x, slope in zip(inputs, slopes.tolist(), strict=True) if slope]
            if not terms:
                output = ops.clip_value(output, low, high)
            elif saturate:
                input_bounds = [
                    np.abs(features[index].encoded_bounds).max() for index in clipping.used_inputs
                ]
                linear_part = reduce(add, terms)
                margin = float(np.abs(slopes) @ input_bounds)
                nonlinear_part = ops.clip_value(output - linear_part, low - margin, high + margin)
                output = nonlinear_part + linear_part
            else:
                output = _clip_to_input_dependent_limits(output, reduce(add, terms), low, high, ops)
        prediction = decode_output(
            output,
            ops,
            scale=target.scale,
            shift=target.shift,
            is_log=target.is_log_scaled,
            base=ops.read_input(target.base_feature) if target.base_feature else None,
            floor=0.0 if target.is_non_negative and not saturate else None,
        )
        predictions.append(prediction)
    if schema.anomaly and not saturate:
        score = predictions[0]
        if checks_range and schema.anomaly.checked_columns:
            score = ops.where_greater(_count_outliers(schema, ops), 0.0, MAX_SCORE, score)
        score = ops.bind_variable(score)
        return [score, ops.where_greater(score, schema.anomaly.threshold, 1.0, 0.0)]
    return predictions


def _count_outliers(schema: Schema, ops: FormulaBackend) -> Value:
    """Return the number of a table's columns that fail the range check of `schema.anomaly`."""
    assert schema.anomaly
    indicators = []
    for index in schema.anomaly.checked_columns:
        low, high = schema.anomaly.bounds[index]
        feature = InputFeature("", index, None, (low + high) / 2, 2 * low - high, 2 * high - low)
        x = ops.bind_variable(ops.read_input(feature))
        is_below = ops.where_greater(x * -1.0, -low, 1.0, 0.0)
        indicators.append(ops.bind_variable(ops.where_greater(x, high, 1.0, is_below)))
    return reduce(add, indicators)


def _build_binary_formulas(logit: Value, schema: Schema, ops: FormulaBackend) -> list[Value]:
    """Return both class probabilities, then the 0/1 decision if `schema` has a threshold."""
    probability = ops.bind_variable(NEURON_TYPES["sigmoid"].formula(logit, ops))
    probabilities = [probability * -1.0 + 1.0, probability]
    if not schema.threshold:
        return probabilities
    class_index, threshold = schema.threshold
    return [*probabilities, ops.where_greater(probabilities[class_index], threshold, 1.0, 0.0)]


def _build_softmax_formulas(logits: list[Value], ops: FormulaBackend) -> list[Value]:
    max_logit = ops.bind_variable(ops.compute_max(logits))
    exponentials = [ops.bind_variable(ops.exp(logit - max_logit)) for logit in logits]
    normalizer = reduce(add, exponentials)
    return [exponential / normalizer for exponential in exponentials]


def _clip_to_input_dependent_limits(
    x: Value, linear_part: Value, low: float, high: float, ops: FormulaBackend
) -> Value:
    """Return the output `x` clipped to [`low`, `high`], widened by `linear_part`.

    The widened limits are defined in `ClippingSpec`.
    """
    lower_limit = ops.clip_value(linear_part + NONLINEAR_FRACTION * low, -_UNBOUNDED, low)
    upper_limit = ops.clip_value(linear_part + NONLINEAR_FRACTION * high, high, _UNBOUNDED)
    return ops.clip_value(x, lower_limit, upper_limit)
