"""The simple values that a law's constants snap to, and their description lengths in nats."""

import math
from fractions import Fraction

import numpy as np

# The description length of any other value. It exceeds that of every simple value.
FREE_CONSTANT_LENGTH = 9.0
_PI_LENGTH = 2.0  # for each power of π in a coefficient
_ROUNDING_TOLERANCE = 1e-12  # the relative error that arithmetic on simple values can leave


def _measure_fraction(fraction: Fraction) -> float:
    return 1.5 * math.log(abs(fraction.numerator) * fraction.denominator)


def _build_exponent_lengths() -> dict[float, float]:
    lengths = {0.0: 0.0}
    for denominator in (1, 2, 3, 4):
        for numerator in range(1, 7 if denominator == 1 else 6):
            fraction = Fraction(numerator, denominator)
            length = _measure_fraction(fraction) + 1.5 * (fraction.denominator - 1)
            lengths[float(fraction)] = min(length, FREE_CONSTANT_LENGTH - 1.5)
            lengths[-float(fraction)] = lengths[float(fraction)] + 0.2
    return lengths


def _build_coefficient_forms() -> dict[float, tuple[Fraction, int]]:
    """Map each simple positive coefficient to its fraction and its power of π."""
    fractions = {Fraction(p, q) for p in range(1, 7) for q in range(1, 7)}
    fractions |= {Fraction(p) ** sign for p in (7, 8, 9, 10, 12, 16) for sign in (1, -1)}
    fractions |= {Fraction(8, 3), Fraction(3, 8)}
    forms = {}
    for fraction in sorted(fractions):
        for pi_power in (0, 1, -1, 2, -2):
            if _measure_fraction(fraction) + _PI_LENGTH * abs(pi_power) < FREE_CONSTANT_LENGTH - 2:
                forms[float(fraction) * math.pi**pi_power] = fraction, pi_power
    return forms


COEFFICIENT_FORMS = _build_coefficient_forms()
_COEFFICIENT_LENGTHS = {
    sign * value: _measure_fraction(fraction) + _PI_LENGTH * abs(pi_power) + min(abs(pi_power), 1)
    for value, (fraction, pi_power) in COEFFICIENT_FORMS.items()
    for sign in (1, -1)
}
COEFFICIENT_FORMS[math.pi / 180] = Fraction(1, 180), 1  # An angle may be in degrees.
_COEFFICIENT_LENGTHS |= {0.0: 0.0, math.pi / 180: 4.0, -math.pi / 180: 4.0}


class SimpleValues:
    """A sorted set of simple values with their description lengths."""

    def __init__(self, lengths: dict[float, float]) -> None:
        self._lengths = lengths
        self.table = np.array(sorted(lengths.items())).T.copy()  # values and lengths: (2, count)
        self._values_by_key = {self._get_key(value): value for value in lengths}

    @staticmethod
    def _get_key(value: float) -> float:
        return round(value / _ROUNDING_TOLERANCE / 10, 0)

    def __contains__(self, value: float) -> bool:
        return value in self._lengths

    def get_length(self, value: float) -> float:
        return self._lengths.get(value, FREE_CONSTANT_LENGTH)

    def remove_rounding_error(self, value: float) -> float:
        """Return the nonzero simple value that differs from `value` only by rounding, if any."""
        return self._values_by_key.get(self._get_key(value)) or value


EXPONENTS = SimpleValues(_build_exponent_lengths())
COEFFICIENTS = SimpleValues(_COEFFICIENT_LENGTHS)
