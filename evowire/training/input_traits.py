"""The properties of a schema's inputs that training and variation depend on."""

from dataclasses import dataclass

import numpy as np

from evowire.data.schema import Schema

# In integer C, a window feature takes about the flash of 10 synapses and the instructions of 100.
_WINDOW_FEATURE_COST = 20.0


@dataclass(frozen=True)
class InputTraits:
    scaled_zeros: np.ndarray  # each input's scaled value for a raw 0, or 0 if it is logarithmic
    cost: float = 0.0  # of computing one input, in synapses
    directions: np.ndarray | None = None  # as in `Schema.input_directions`

    @classmethod
    def from_schema(cls, schema: Schema) -> InputTraits:
        scaled_zeros = [
            -feature.shift / feature.scale if feature.log_offset is None else 0.0
            for feature in schema.inputs
        ]
        cost = _WINDOW_FEATURE_COST if schema.has_pooled_features else 0.0
        return cls(np.array(scaled_zeros), cost, schema.input_directions)
