"""The softmax loop and the power of two that it uses, in C and in NumPy."""

import math
from typing import Any

import numpy as np

from evowire.integer.quantization import Quantizer

EXP2_FRACTION_BITS = 12
_LOGIT_FRACTION_BITS = 8
LOGIT_QUANTIZER = Quantizer(scale=math.log(2) / 2**_LOGIT_FRACTION_BITS)
# 2^-f ≈ 1 - f × (a - f × (b - f × c)) on [0, 1], to 1e-4 and exact at both ends. Each has 16 bits.
_A, _B, _C = 45_315, 15_141, 2_594
_MAX_OCTAVES = 17  # From here on, a power rounds to 0.

EXP2_SOURCE = f"""\
uint32_t @exp2(uint32_t x)
{{
    const uint32_t f = x << {32 - EXP2_FRACTION_BITS} >> {32 - EXP2_FRACTION_BITS};
    uint32_t y = {_B} - (f * {_C} >> {EXP2_FRACTION_BITS});
    y = {_A} - (f * y >> {EXP2_FRACTION_BITS});
    return (65536 - (f * y >> {EXP2_FRACTION_BITS})) >> (x >> {EXP2_FRACTION_BITS});
}}"""
SOFTMAX_TEMPLATE = f"""\
void @softmax(int32_t *x)
{{{{
    int32_t maximum = x[0];
    uint32_t total = 0, remainder = 65535, reciprocal = 1;
    int i;
    for (i = 1; i < {{class_count}}; i++)
        if (x[i] > maximum) maximum = x[i];
    for (i = 0; i < {{class_count}}; i++) {{{{
        const int32_t distance = maximum - x[i];
        x[i] = distance >= {_MAX_OCTAVES << _LOGIT_FRACTION_BITS} ? 0
            : (int32_t)@exp2((uint32_t)distance << {EXP2_FRACTION_BITS - _LOGIT_FRACTION_BITS});
        total += (uint32_t)x[i];
    }}}}
    do {{{{ /* Long division of 2^32 - 1 by total, until the leading 1 marks 16 bits. */
        remainder = 2 * remainder + 1;
        reciprocal *= 2;
        if (remainder >= total) remainder -= total, reciprocal++;
    }}}} while (!(reciprocal >> 16));
    for (i = 0; i < {{class_count}}; i++) {{{{
        x[i] = (int32_t)((uint32_t)x[i] * (uint16_t)reciprocal >> 16);
        if (!x[i]) x[i] = 1;
    }}}}
}}}}"""


def compute_exp2(x: Any) -> Any:
    """Return 2^-`x` with 16 fractional bits, for `x` ≥ 0 with `EXP2_FRACTION_BITS`."""
    fraction = x & (2**EXP2_FRACTION_BITS - 1)
    slope = _B - (fraction * _C >> EXP2_FRACTION_BITS)
    slope = _A - (fraction * slope >> EXP2_FRACTION_BITS)
    return (65536 - (fraction * slope >> EXP2_FRACTION_BITS)) >> (x >> EXP2_FRACTION_BITS)


def compute_softmax(logits: np.ndarray) -> np.ndarray:
    """Return probabilities from 1 to 65,535, for int64 `logits` of shape (classes, rows)."""
    distances = np.minimum(logits.max(axis=0) - logits, _MAX_OCTAVES << _LOGIT_FRACTION_BITS)
    powers = compute_exp2(distances << (EXP2_FRACTION_BITS - _LOGIT_FRACTION_BITS))
    return np.asarray(np.maximum(powers * ((2**32 - 1) // powers.sum(axis=0)) >> 16, 1))
