"""An anomaly network's range check and decision in integers."""

from dataclasses import dataclass

import numpy as np

from evowire.data.anomaly_spec import MAX_SCORE
from evowire.integer.calibration import CalibrationSet
from evowire.integer.routines import MISSING_INT32


@dataclass(frozen=True)
class RangeCheck:
    """The integer form of an `AnomalySpec`."""

    bounds: np.ndarray  # each column's lowest and highest input, shape (columns, 2)
    max_score: int
    threshold: int

    @classmethod
    def from_calibration_set(cls, calibration_set: CalibrationSet) -> RangeCheck | None:
        spec = calibration_set.schema.anomaly
        if not spec:
            return None
        bounds = []
        for quantizer, raw_bounds in zip(
            calibration_set.input_quantizers, spec.bounds, strict=True
        ):
            low, high = map(
                quantizer.to_integer_scale, quantizer.apply_log_transform(np.array(raw_bounds))
            )
            bounds.append((np.ceil(low), np.floor(high)))
        to_integer_scale = calibration_set.output_quantizers[0].to_integer_scale
        return cls(
            np.clip(bounds, MISSING_INT32 + 1, -MISSING_INT32 - 1).astype(np.int32),
            round(to_integer_scale(MAX_SCORE)),
            int(np.floor(to_integer_scale(spec.threshold))),
        )

    def finish_outputs(self, inputs: np.ndarray, outputs: np.ndarray) -> None:
        """Update the score and the decision in `outputs`, shape (2, rows), for the `inputs`."""
        low, high = self.bounds.T
        is_outside = ((inputs < low) | (inputs > high)) & (inputs != MISSING_INT32)
        outputs[0, is_outside.any(tuple(range(1, inputs.ndim)))] = self.max_score
        outputs[1] = outputs[0] > self.threshold
