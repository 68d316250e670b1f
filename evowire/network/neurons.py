"""The neuron types, each declared once for NumPy, the kernel, Keras, C and ONNX."""

import math
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from evowire.algebra import NUMPY_ALGEBRA, Algebra, Formula, TensorAlgebra, Value
from evowire.network.backend import load_keras
from evowire.network.keras_layer_ops import KerasLayerOps, Operand

# `log` and `reciprocal` take a smaller argument as this, and `sqrt` one below its square.
_MIN_ARGUMENT = 1e-12
# A least-squares fit of arccos(1 - u) / √u on [0, 1], in ascending powers of u. The error of the
# resulting arcsine is below 1e-8.
_ARCSIN_COEFFICIENTS = (
    1.414213591,
    0.1178494487,
    0.02654499579,
    0.007674450235,
    0.003571364041,
    -0.001087612436,
    0.003219844518,
    -0.00199025581,
    0.000800498395,
)


@dataclass(frozen=True)
class NeuronType:
    formula: Formula  # the activation, as a function of the pre-activation
    is_keras_builtin: bool = False  # whether Keras has this activation under the same name
    # Whether the output grows at most linearly with the pre-activation, and so cannot overflow.
    is_linearly_bounded: bool = False
    # Whether the pre-activation is ∏(1 + wx) over the synapses instead of a weighted sum. As in
    # a sum, a new synapse of weight 0 has no effect. One weight suffices to turn a standardized
    # input into a factor that is proportional to the raw input.
    is_product: bool = False
    # Whether the activation never decreases, also in integers, where no rounded terms may cancel.
    is_monotonic: bool = False


_make_builtin_type = partial(NeuronType, is_keras_builtin=True, is_linearly_bounded=True)
_make_monotonic_type = partial(_make_builtin_type, is_monotonic=True)


def _compute_sigmoid(x: Value, ops: Algebra) -> Value:
    return ops.tanh(x * 0.5) * 0.5 + 0.5


def _compute_abs(x: Value, ops: Algebra) -> Value:
    return ops.where_greater(x, 0.0, x, x * -1.0)


def _compute_elu(x: Value, ops: Algebra, alpha: float = 1.0) -> Value:
    """Compute ELU without evaluating exp of a positive `x`, which integers could not cancel."""
    positive_part = ops.where_greater(x, 0.0, x, 0.0)
    negative_part = ops.where_greater(x, 0.0, 0.0, x)
    return positive_part + (ops.exp(negative_part) + -1.0) * alpha


def _clip_below(x: Value, ops: Algebra, low: float = _MIN_ARGUMENT) -> Value:
    return ops.where_greater(x, low, x, low)


def _compute_sign(x: Value, ops: Algebra) -> Value:
    """Return -1 where `x` is negative, and 1 elsewhere."""
    return ops.where_greater(x * -1.0, 0.0, -1.0, 1.0)


def _compute_reciprocal(x: Value, ops: Algebra) -> Value:
    sign = _compute_sign(x, ops)
    return sign / _clip_below(x * sign, ops)


def _compute_arcsin(x: Value, ops: Algebra) -> Value:
    """Return the arcsine of `x` clipped to [-1, 1], from operations that every runtime has."""
    sign = _compute_sign(x, ops)
    complement = _clip_below(x * sign * -1.0 + 1.0, ops, _MIN_ARGUMENT**2)
    polynomial = complement * _ARCSIN_COEFFICIENTS[-1]
    for coefficient in _ARCSIN_COEFFICIENTS[-2:0:-1]:
        polynomial = (polynomial + coefficient) * complement
    arccos = (polynomial + _ARCSIN_COEFFICIENTS[0]) * ops.sqrt(complement)
    return (arccos * -1.0 + math.pi / 2) * sign


# Checkpoints store indices into this table, so append new entries at the end.
NEURON_TYPES: dict[str, NeuronType] = {
    "linear": _make_monotonic_type(lambda x, ops: x),
    "relu": _make_monotonic_type(lambda x, ops: ops.where_greater(x, 0.0, x, 0.0)),
    "leaky_relu": _make_monotonic_type(lambda x, ops: ops.where_greater(x, 0.0, x, x * 0.2)),
    "elu": _make_builtin_type(_compute_elu),
    "selu": _make_builtin_type(
        lambda x, ops: _compute_elu(x, ops, 1.6732632423543772) * 1.0507009873554805
    ),
    "gelu": _make_builtin_type(lambda x, ops: x * (ops.erf(x * 0.7071067811865476) * 0.5 + 0.5)),
    "silu": _make_builtin_type(lambda x, ops: x * _compute_sigmoid(x, ops)),
    "softplus": _make_builtin_type(
        lambda x, ops: (
            ops.where_greater(x, 0.0, x, 0.0) + ops.log1p(ops.exp(_compute_abs(x, ops) * -1.0))
        )
    ),
    "softsign": _make_builtin_type(lambda x, ops: x / (_compute_abs(x, ops) + 1.0)),
    "tanh": _make_monotonic_type(lambda x, ops: ops.tanh(x)),
    "sigmoid": _make_monotonic_type(_compute_sigmoid),
    "hard_sigmoid": _make_builtin_type(
        lambda x, ops: ops.where_greater(
            x, 3.0, 1.0, ops.where_greater(x, -3.0, x * (1 / 6) + 0.5, 0.0)
        )
    ),
    "exponential": NeuronType(lambda x, ops: ops.exp(x), is_keras_builtin=True, is_monotonic=True),
    "sin": NeuronType(lambda x, ops: ops.sin(x), is_linearly_bounded=True),
    "square": NeuronType(lambda x, ops: x * x),
    "product": NeuronType(lambda x, ops: x, is_linearly_bounded=True, is_product=True),
    # The weight penalty prevents an ordinary tanh neuron from becoming this steep.
    "step": NeuronType(
        lambda x, ops: ops.tanh(x * 8.0), is_linearly_bounded=True, is_monotonic=True
    ),
    "log": NeuronType(lambda x, ops: ops.log(_clip_below(x, ops))),
    "sqrt": NeuronType(lambda x, ops: ops.sqrt(_clip_below(x, ops, _MIN_ARGUMENT**2))),
    "reciprocal": NeuronType(_compute_reciprocal),
    "arcsin": NeuronType(_compute_arcsin),
}
ACTIVATIONS = ACTIVATION_NAMES = tuple(NEURON_TYPES)
ACTIVATION_CODES = {name: code for code, name in enumerate(ACTIVATION_NAMES)}
LINEAR_CODE = ACTIVATION_CODES["linear"]
# Every linearly bounded activation f satisfies |f(x)| <= max(2, _MAX_LINEAR_GAIN * |x|).
_MAX_LINEAR_GAIN = 1.07
IS_PRODUCT_BY_CODE = np.array([neuron.is_product for neuron in NEURON_TYPES.values()])


def apply_activation(name: str, x: np.ndarray) -> np.ndarray:
    """Return the activation `name` of `x`, with the shape and dtype of `x`.

    A Keras-only activation is computed in float32. Overflow yields inf without a warning, and the
    caller must check for it.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        if name in NEURON_TYPES:
            return np.asarray(NEURON_TYPES[name].formula(x, NUMPY_ALGEBRA))
    ops = load_keras().ops
    output_tensor = apply_keras_activation(name, ops.convert_to_tensor(x, "float32"))
    return np.asarray(ops.convert_to_numpy(output_tensor), x.dtype)


def compute_activation_bound(name: str, input_bound: float) -> float:
    """Return an upper bound on |f(x)| for |x| <= `input_bound`, where f is the activation `name`.

    The bound is at least 2, which covers any extremum other than at 0 and at the interval's ends.
    """
    if NEURON_TYPES[name].is_linearly_bounded:
        return max(min(_MAX_LINEAR_GAIN * input_bound, _compute_saturation_bound(name)), 2.0)
    extreme_values = apply_activation(name, np.array([input_bound, 0.0, -input_bound]))
    return max(float(np.abs(extreme_values).max()), 2.0)


@cache
def _compute_saturation_bound(name: str) -> float:
    """Return the larger magnitude of the activation `name` at ±1e100."""
    return float(np.abs(apply_activation(name, np.array([1e100, -1e100]))).max())


def compute_neuron_output(name: str, weights: np.ndarray, source_values: np.ndarray) -> np.ndarray:
    """Return the output of a neuron with the activation `name`, shape (rows,).

    `weights` has shape (synapses,), and `source_values` has shape (synapses, rows).
    """
    if NEURON_TYPES[name].is_product:
        return apply_activation(name, (1 + weights[:, None] * source_values).prod(axis=0))
    return apply_activation(name, weights @ source_values)


def is_keras_builtin(name: str) -> bool:
    """Return whether Keras provides the activation `name`.

    A name outside `NEURON_TYPES` is a Keras-only activation, which a dense layer may use.
    """
    return name not in NEURON_TYPES or NEURON_TYPES[name].is_keras_builtin


def apply_activation_layers(name: str, x: Operand) -> Any:
    """Apply the activation `name` to the symbolic operand `x`, using built-in Keras layers."""
    if is_keras_builtin(name):
        return x.ops.apply_layer("Activation", x, activation=name)
    return NEURON_TYPES[name].formula(x, x.ops)


def apply_keras_activation(name: str, x: Any) -> Any:
    """Apply the activation `name` to a backend tensor, or as layers to a symbolic tensor."""
    keras = load_keras()
    if keras.backend.is_keras_tensor(x):
        return apply_activation_layers(name, KerasLayerOps().wrap_tensor(x)).value
    if is_keras_builtin(name):
        return keras.activations.get(name)(x)
    return NEURON_TYPES[name].formula(x, TensorAlgebra(keras.ops))
