"""LLVM instructions for arithmetic on a tile of float32 values, each with its derivative.

libm's exp and tanh are scalar calls, so this module uses polynomial approximations that are
accurate to float32 rounding.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from evowire.data.rows import TILE_SIZE

FLOAT_VECTOR_TYPE = ir.VectorType(ir.FloatType(), TILE_SIZE)
_INT_VECTOR_TYPE = ir.VectorType(ir.IntType(32), TILE_SIZE)
FAST_MATH_FLAGS = ("contract", "nsz")

# These are minimax fits of f(x)/x on [0, limit] as a ratio of polynomials in x², with a relative
# error under 3e-7. Each holds the limit, the numerator and the denominator.
_TANH_APPROXIMATION = (
    8.5,
    (0.999999988, 0.134132465, 0.00353402633, 2.12510362e-05, 1.42692184e-08),
    (1.0, 0.467465692, 0.0260227493, 0.000334886396, 8.14511913e-07),
)
_ERF_APPROXIMATION = (
    3.9,
    (1.12837887, 0.310453114, 0.0669264676, 0.00839695866, 0.000300229207),
    (1.0, 0.608457036, 0.162172209, 0.0243826525, 0.00211567194, 1.75661659e-05),
)
_EXP_RANGE = (-40.0, 88.0)  # Lower arguments lead to denormals, which are slow.


@dataclass(frozen=True)
class Vector:
    """An LLVM vector value. Arithmetic on it emits instructions through `builder`."""

    builder: Any
    register: Any

    def to_vector(self, other: Vector | float) -> Vector:
        if isinstance(other, Vector):
            return other
        return Vector(self.builder, ir.Constant(FLOAT_VECTOR_TYPE, [float(other)] * TILE_SIZE))

    def _emit_binary_operation(self, operation: Any, other: Vector | float) -> Vector:
        return Vector(
            self.builder,
            operation(self.register, self.to_vector(other).register, flags=FAST_MATH_FLAGS),
        )

    def __add__(self, other: Vector | float) -> Vector:
        return self._emit_binary_operation(self.builder.fadd, other)

    def __sub__(self, other: Vector | float) -> Vector:
        return self._emit_binary_operation(self.builder.fsub, other)

    def __mul__(self, other: Vector | float) -> Vector:
        return self._emit_binary_operation(self.builder.fmul, other)

    def __truediv__(self, other: Vector | float) -> Vector:
        return self._emit_binary_operation(self.builder.fdiv, other)

    def where(
        self,
        comparison: str,
        threshold: Vector | float,
        then: Vector | float,
        otherwise: Vector | float,
    ) -> Vector:
        condition = self.builder.fcmp_ordered(
            comparison, self.register, self.to_vector(threshold).register
        )
        selected = self.builder.select(
            condition, self.to_vector(then).register, self.to_vector(otherwise).register
        )
        return Vector(self.builder, selected)

    def call_intrinsic(self, intrinsic: str) -> Vector:
        module = self.builder.module
        name = f"llvm.{intrinsic}.v{TILE_SIZE}f32"
        function = module.globals.get(name) or ir.Function(
            module, ir.FunctionType(FLOAT_VECTOR_TYPE, [FLOAT_VECTOR_TYPE]), name
        )
        return Vector(self.builder, self.builder.call(function, [self.register]))

    def clip(self, low: float, high: float) -> Vector:
        """Clip the values to [`low`, `high`], and propagate NaN."""
        lower_clipped = self.where("<", low, low, self)
        return lower_clipped.where(">", high, high, lower_clipped)

    def evaluate_polynomial(self, coefficients: Sequence[float]) -> Vector:
        result = self.to_vector(coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            result = result * self + coefficient
        return result

    def evaluate_odd_rational(
        self, limit: float, numerator: Sequence[float], denominator: Sequence[float]
    ) -> Vector:
        x = self.clip(-limit, limit)
        square = x * x
        return x * square.evaluate_polynomial(numerator) / square.evaluate_polynomial(denominator)

    def exp(self) -> Vector:
        """Return exp(x) for x clipped to `_EXP_RANGE`, computed as 2ⁿ·exp(r) with |r| ≤ ln(2)/2."""
        builder = self.builder
        x = self.clip(*_EXP_RANGE)
        n = (x * (1 / math.log(2))).call_intrinsic("rint")
        ln2_high = 355 / 512  # The high part of ln 2 has so few bits that n times it is exact.
        r = x - n * ln2_high - n * (math.log(2) - ln2_high)
        exponent = builder.add(builder.fptosi(n.register, _INT_VECTOR_TYPE), _build_int_vector(127))
        power = Vector(
            builder,
            builder.bitcast(builder.shl(exponent, _build_int_vector(23)), FLOAT_VECTOR_TYPE),
        )
        return r.evaluate_polynomial([1 / math.factorial(i) for i in range(7)]) * power

    def compute_sin_and_cos(self) -> tuple[Vector, Vector]:
        """Return sin(x) = (-1)ⁿ·sin(r) and cos(x) = (-1)ⁿ·cos(r), with r = x - nπ."""
        n = (self * (1 / math.pi)).call_intrinsic("rint")
        pi_high = 201 / 64  # The high part of π has so few bits that n times it is exact.
        r = (self - n * pi_high - n * (math.pi - pi_high)).clip(-2.0, 2.0)
        parity = (n - (n * 0.5).call_intrinsic("rint") * 2.0).call_intrinsic("fabs")
        sign = parity * -2.0 + 1.0
        square = r * r
        sinc = square.evaluate_polynomial([(-1) ** i / math.factorial(2 * i + 1) for i in range(6)])
        cosine = square.evaluate_polynomial([(-1) ** i / math.factorial(2 * i) for i in range(6)])
        return sinc * r * sign, cosine * sign

    def log(self) -> Vector:
        """Return log(x) = n·ln(2) + log(m) with √½ ≤ m < √2, for normal positive x."""
        builder = self.builder
        bits = builder.bitcast(self.register, _INT_VECTOR_TYPE)
        sqrt_half_bits = _build_int_vector(0x3F3504F3)
        n = builder.ashr(builder.sub(bits, sqrt_half_bits), _build_int_vector(23))
        m = Vector(
            builder,
            builder.bitcast(
                builder.sub(bits, builder.shl(n, _build_int_vector(23))), FLOAT_VECTOR_TYPE
            ),
        )
        return Vector(builder, builder.sitofp(n, FLOAT_VECTOR_TYPE)) * math.log(2) + (
            m - 1.0
        ).log1p(4)

    def log1p(self, term_count: int = 7) -> Vector:
        """Return log(1 + x) for x in [-0.3, 1].

        It sums `term_count` terms of the Taylor series of 2·atanh(s), with s = x / (x + 2).
        """
        s = self / (self + 2.0)
        return s * (s * s).evaluate_polynomial([2 / (2 * i + 1) for i in range(term_count)])


def _build_int_vector(value: int) -> Any:
    return ir.Constant(_INT_VECTOR_TYPE, [value] * TILE_SIZE)


@dataclass(frozen=True)
class DualNumber:
    """A value and its derivative, for forward-mode differentiation of an activation's formula."""

    value: Vector
    derivative: Vector

    def __add__(self, other: DualNumber | float) -> DualNumber:
        if isinstance(other, DualNumber):
            return DualNumber(self.value + other.value, self.derivative + other.derivative)
        return DualNumber(self.value + other, self.derivative)

    def __mul__(self, other: DualNumber | float) -> DualNumber:
        if isinstance(other, DualNumber):
            derivative = self.derivative * other.value + self.value * other.derivative
            return DualNumber(self.value * other.value, derivative)
        return DualNumber(self.value * other, self.derivative * other)

    def __truediv__(self, other: DualNumber) -> DualNumber:
        reciprocal = self.value.to_vector(1.0) / other.value
        ratio = self.value * reciprocal
        return DualNumber(ratio, (self.derivative - ratio * other.derivative) * reciprocal)


class DualAlgebra:
    def exp(self, x: DualNumber) -> DualNumber:
        value = x.value.exp()
        return DualNumber(value, value * x.derivative)

    def log1p(self, x: DualNumber) -> DualNumber:
        return DualNumber(x.value.log1p(), x.derivative / (x.value + 1.0))

    def log(self, x: DualNumber) -> DualNumber:
        return DualNumber(x.value.log(), x.derivative / x.value)

    def sqrt(self, x: DualNumber) -> DualNumber:
        value = x.value.call_intrinsic("sqrt")
        return DualNumber(value, x.derivative / (value * 2.0))

    def tanh(self, x: DualNumber) -> DualNumber:
        value = x.value.evaluate_odd_rational(*_TANH_APPROXIMATION)
        return DualNumber(value, (value.to_vector(1.0) - value * value) * x.derivative)

    def sin(self, x: DualNumber) -> DualNumber:
        sine, cosine = x.value.compute_sin_and_cos()
        return DualNumber(sine, cosine * x.derivative)

    def erf(self, x: DualNumber) -> DualNumber:
        gaussian = (x.value * x.value * -1.0).exp() * (2 / math.sqrt(math.pi))
        return DualNumber(
            x.value.evaluate_odd_rational(*_ERF_APPROXIMATION), gaussian * x.derivative
        )

    def where_greater(
        self,
        x: DualNumber,
        threshold: float,
        then: DualNumber | float,
        otherwise: DualNumber | float,
    ) -> DualNumber:
        values = [
            branch.value if isinstance(branch, DualNumber) else branch
            for branch in (then, otherwise)
        ]
        derivatives = [
            branch.derivative if isinstance(branch, DualNumber) else 0.0
            for branch in (then, otherwise)
        ]
        return DualNumber(
            x.value.where(">", threshold, *values), x.value.where(">", threshold, *derivatives)
        )
