"""Backend-independent formulas, which are written once and evaluated over any `Algebra`.

A formula uses +, * and / and the operations of `Algebra`. NumPy, Keras, the kernel (which also
computes the derivative), the C export and the ONNX export each supply an implementation.
"""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

Value = Any  # An array, a tensor, a vector register or a source code expression.


class Algebra(Protocol):
    def exp(self, x: Value) -> Value: ...
    def log1p(self, x: Value) -> Value: ...
    def log(self, x: Value) -> Value: ...
    def sqrt(self, x: Value) -> Value: ...
    def tanh(self, x: Value) -> Value: ...
    def erf(self, x: Value) -> Value: ...
    def sin(self, x: Value) -> Value: ...
    def where_greater(self, x: Value, threshold: float, then: Value, otherwise: Value) -> Value:
        """Return `then` where `x > threshold`, and `otherwise` elsewhere."""


Formula = Callable[[Value, Any], Value]  # The second argument is an `Algebra`.


class TensorAlgebra:
    """An `Algebra` that delegates to `ops`, which is `numpy` or `keras.ops`."""

    def __init__(self, ops: Any) -> None:
        self.ops = ops

    def __getattr__(self, name: str) -> Any:
        if name == "erf" and self.ops is np:
            from scipy.special import erf  # SciPy is slow to import, and only gelu needs it.

            return erf
        return getattr(self.ops, name)

    def where_greater(self, x: Value, threshold: float, then: Value, otherwise: Value) -> Value:
        return self.ops.where(x > threshold, then, otherwise)


NUMPY_ALGEBRA = TensorAlgebra(np)

# Coefficients of a least-squares fit of artanh(erf(x)) / x in ascending powers of x². The maximum
# absolute error of the resulting erf is 7e-8.
_ERF_COEFFICIENTS = (
    1.1283798,
    0.102764533,
    -1.82094644e-4,
    -6.27801578e-4,
    9.05333421e-5,
    -6.12574649e-6,
)
_ERF_LEADING_COEFFICIENT = 1.67328967e-7


def approximate_erf(x: Value, algebra: Algebra) -> Value:
    """Return erf(`x`) as the tanh of a polynomial, for runtimes that have no erf."""
    x_squared = x * x
    polynomial = x_squared * _ERF_LEADING_COEFFICIENT
    for coefficient in _ERF_COEFFICIENTS[:0:-1]:
        polynomial = (polynomial + coefficient) * x_squared
    return algebra.tanh((polynomial + _ERF_COEFFICIENTS[0]) * x)
