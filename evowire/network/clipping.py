"""The clipping of a network's inputs and outputs, shared by prediction, scoring and all exports.

An input is clipped near its training range, and an output near the targets' range, so that no
nonlinear neuron diverges far from the data. An input that the outputs depend on only linearly may
be left unclipped, and the output limits then widen with its contribution. A law is clipped only to
stay within float32.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Protocol

import numpy as np

from evowire.data.schema import Schema
from evowire.data.schema_fields import InputFeature

# A linear input is clipped only at these bounds, which prevent float32 overflow at 3e38.
_MAX_SCALED_INPUT = 1e15
_MAX_MAGNITUDE = 1e30
# The fraction of an output's limits that remains for the nonlinear part when the linear part is
# large. The limits span four times the targets' range, so they shift once the linear part leaves
# that range.
NONLINEAR_FRACTION = 0.75


class ClippableNetwork(Protocol):
    """The members of `Network` that determine its clipping."""

    is_law: ClassVar[bool]

    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def used_inputs(self) -> np.ndarray: ...
    @property
    def is_linear(self) -> bool: ...
    def compute_linear_slopes(self) -> dict[int, np.ndarray]: ...


@dataclass(frozen=True, eq=False)
class ClippingSpec:
    """The input bounds and output limits of one network.

    With `linear = x[:, used_inputs] @ linear_coefficients`, an output is clipped to the range from
    min(low, linear + NONLINEAR_FRACTION * low) to max(high, linear + NONLINEAR_FRACTION * high).
    """

    inputs: tuple[InputFeature, ...]  # all features of the schema, with the linear ones unclipped
    used_inputs: np.ndarray
    linear_coefficients: np.ndarray  # shape (used inputs, outputs); 0 for a clipped input
    output_limits: np.ndarray | None  # scaled low and high, shape (2, outputs); None if unlimited

    @classmethod
    def from_network(cls, network: ClippableNetwork, schema: Schema) -> ClippingSpec:
        used_inputs = network.used_inputs
        features = list(schema.inputs)
        slopes = np.zeros((len(used_inputs), network.shape[1]))
        if network.is_law:
            for index in used_inputs:
                features[index] = _unclip_law_input(features[index])
            max_output = _MAX_MAGNITUDE / max(1.0, schema.targets[0].scale)
            return cls(
                tuple(features), used_inputs, slopes, np.array([[-max_output], [max_output]])
            )
        for index, input_slopes in network.compute_linear_slopes().items():
            if _can_extrapolate(features[index], input_slopes, schema):
                slopes[used_inputs.searchsorted(index)] = input_slopes
        gain = np.abs(slopes).sum() * max(1.0, *(target.scale for target in schema.targets))
        max_scaled_input = min(_MAX_SCALED_INPUT, _MAX_MAGNITUDE / max(gain, 1.0))
        for index in used_inputs[slopes.any(axis=1)]:
            features[index] = _unclip_input(features[index], max_scaled_input)
        output_limits = schema.get_output_limits(network.is_linear)
        return cls(tuple(features), used_inputs, slopes, output_limits)

    @cached_property
    def has_input_dependent_limits(self) -> bool:
        return self.output_limits is not None and bool(self.linear_coefficients.any())

    def clip_outputs(self, outputs: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Return `outputs`, shape (rows, outputs), clipped to the limits for each row of `x`.

        `x` holds the scaled inputs, shape (rows, all inputs).
        """
        if self.output_limits is None:
            return outputs
        low, high = self.output_limits
        if self.has_input_dependent_limits:
            linear_part = x[:, self.used_inputs] @ self.linear_coefficients
            low = np.minimum(low, linear_part + NONLINEAR_FRACTION * low)
            high = np.maximum(high, linear_part + NONLINEAR_FRACTION * high)
        return np.asarray(np.clip(outputs, low, high))


def _can_extrapolate(feature: InputFeature, slopes: np.ndarray, schema: Schema) -> bool:
    """Return whether the linear input `feature`, with one slope per output, may be unclipped.

    This requires `feature.extrapolates`. Unless `feature` is log-scaled, its slope must also be 0
    for every log-scaled target, because that target would grow exponentially with it.
    """
    if not feature.extrapolates:
        return False
    if schema.classes or feature.log_offset is not None:
        return True
    return not slopes[[target.is_log_scaled for target in schema.targets]].any()


def _unclip_input(feature: InputFeature, max_scaled_input: float) -> InputFeature:
    """Return `feature` with its clip bounds widened to ±`max_scaled_input` in scaled units.

    For a log-scaled feature, only the upper bound is widened, to `_MAX_MAGNITUDE` in raw units.
    """
    if feature.log_offset is not None:  # The lower bound keeps the logarithm's argument positive.
        return replace(feature, clip_max=max(feature.clip_max, _MAX_MAGNITUDE))
    half_range = min(max_scaled_input * feature.scale, _MAX_MAGNITUDE)
    return replace(
        feature,
        clip_min=min(feature.clip_min, feature.shift - half_range),
        clip_max=max(feature.clip_max, feature.shift + half_range),
    )


def _unclip_law_input(feature: InputFeature) -> InputFeature:
    """Return `feature` unclipped. If it is a plain logarithm, its argument may also be tiny."""
    feature = _unclip_input(feature, _MAX_SCALED_INPUT)
    if feature.log_offset == 0:
        return replace(feature, clip_min=min(feature.clip_min, 1 / _MAX_MAGNITUDE))
    return feature
