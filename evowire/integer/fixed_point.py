"""The public interface of an integer network."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from evowire.errors import InputError
from evowire.integer.calibration import CalibrationSet
from evowire.integer.costs import estimate_costs
from evowire.integer.program import IntegerProgram
from evowire.integer.tolerance import MAX_DEVIATION

_BLOCK_ROW_COUNT = 8192  # keeps a prediction's working set in cache
_INTEGER_TOLERANCE = 1e-6  # a smaller fractional part is floating-point noise
_MIN_LOGIT_MARGIN = 1e-6


@dataclass(frozen=True, repr=False)
class FixedPoint:
    """An integer network that computes the same bits as the `--format c-fixed` export."""

    program: IntegerProgram
    run_calibration_set: CalibrationSet  # has the quantizers that the run's networks share
    read_raw_rows: Callable[[Any], np.ndarray]  # converts users' data to raw rows
    # Converts (outputs, raw rows) to the format that `Model.predict` returns.
    format_predictions: Callable[[np.ndarray, np.ndarray], np.ndarray]

    def __post_init__(self) -> None:
        quantization_error = self.program.quantization_error
        if not quantization_error <= MAX_DEVIATION:
            raise InputError(
                "This network cannot be quantized: the integer outputs differ from predict by "
                f"{quantization_error:.3g} times the tolerance, and the limit is {MAX_DEVIATION}. "
                "Pick another network, or use --format c."
            )

    @property
    def calibration_set(self) -> CalibrationSet:
        return self.program.calibration_set

    def __repr__(self) -> str:
        return "<evowire.FixedPoint: {flash} bytes, {instructions} instructions>".format(
            **self.costs
        )

    @property
    def costs(self) -> dict[str, int]:
        return estimate_costs(self.program)

    def encode(self, data: Any) -> np.ndarray:
        """Convert `data`, a file, DataFrame or array, to the C function's int32 input rows.

        Raise `InputError` for a fractional value in a column that requires integers, or for a
        value whose saturation changes the prediction by over `MAX_DEVIATION` tolerances.
        """
        return self._quantize_and_validate(self.read_raw_rows(data))

    def _quantize_and_validate(self, raw_rows: np.ndarray) -> np.ndarray:
        inputs = self.calibration_set.quantize_inputs(raw_rows)
        for column_index in self.program.input_bounds:
            self._check_integer_column(raw_rows, column_index)
            if not self.program.range_check:  # With one, a far value has a defined score.
                self._check_saturation(raw_rows, inputs, column_index)
        return inputs

    def _check_integer_column(self, raw_rows: np.ndarray, column_index: int) -> None:
        if not self.calibration_set.input_quantizers[column_index].requires_integers:
            return
        column = self.calibration_set.schema.columns[column_index]
        values = raw_rows[..., column_index].astype(float) + column.origin
        values = values[np.isfinite(values)]
        fractional_values = values[np.abs(values - np.rint(values)) > _INTEGER_TOLERANCE]
        if len(fractional_values):
            raise InputError(
                f"The integer network requires integer values in {column.name!r}, like all its "
                f"training values, but got {fractional_values[0]:.12g}. Round the column, "
                "train on rows with fractional values, or use --format c."
            )

    def _check_saturation(
        self, raw_rows: np.ndarray, inputs: np.ndarray, column_index: int
    ) -> None:
        """Raise `InputError` if saturating column `column_index` changes a prediction too much.

        A row fails if both the float network on the clipped row and the integer network on
        `inputs`, the quantized `raw_rows`, deviate by over `MAX_DEVIATION` times the tolerance.
        """
        schema = self.calibration_set.schema
        quantizer = self.calibration_set.input_quantizers[column_index]
        column = schema.columns[column_index]
        tolerance = self.program.tolerance
        integer_bounds = np.array(self.program.input_bounds[column_index])
        low, high = quantizer.dequantize_values(integer_bounds) - column.origin
        values = raw_rows[..., column_index]
        is_outside = (values < low) | (values > high)
        row_indices = np.flatnonzero(is_outside.any(axis=tuple(range(1, is_outside.ndim))))
        if not len(row_indices):
            return
        clipped_rows = raw_rows[row_indices].astype(float)
        clipped_rows[..., column_index] = clipped_rows[..., column_index].clip(low, high)
        float_predictions = self.program.network.predict_targets(raw_rows[row_indices], schema)
        weights = tolerance.compute_weights(float_predictions)
        exceeds_tolerance = np.ones(len(row_indices), bool)
        for predictions in (
            self.program.network.predict_targets(clipped_rows, schema),
            self.decode(self.run(inputs[row_indices]))[:, : float_predictions.shape[1]],
        ):
            deviations = tolerance.compute_deviations(predictions, float_predictions, weights)
            exceeds_tolerance &= deviations > MAX_DEVIATION
        if exceeds_tolerance.any():
            row_index = row_indices[exceeds_tolerance][0]
            value = np.extract(is_outside[row_index], values[row_index])[0] + column.origin
            raise InputError(
                f"The integer network takes {column.name!r} from {low + column.origin:.10g} to "
                f"{high + column.origin:.10g}, so {value:.10g} would saturate and change the "
                "prediction. Clip the column, train on such values, or use --format c."
            )

    def run(self, inputs: Any) -> np.ndarray:
        """Return the int32 outputs, shape (rows, outputs), for the `inputs` from `encode`."""
        shape = (*self.calibration_set.schema.axes, len(self.calibration_set.input_quantizers))
        rows = np.array(inputs, ndmin=len(shape) + 1)
        if (
            rows.dtype.kind not in "iu"
            or rows.shape[1:] != shape
            or (rows != rows.astype(np.int32)).any()
        ):
            raise InputError(
                f"inputs must be rows of shape {shape} with int32 values, but got {rows.dtype} "
                f"rows of shape {rows.shape[1:]}. Convert the data with encode()."
            )
        output_blocks = [
            self.program.compute_outputs(rows[start : start + _BLOCK_ROW_COUNT])
            for start in range(0, max(len(rows), 1), _BLOCK_ROW_COUNT)
        ]
        return np.concatenate(output_blocks)

    def decode(self, outputs: Any) -> np.ndarray:
        """Convert the int32 `outputs` of `run` to real values.

        The result has shape (rows, targets) in the targets' units, or holds probabilities of
        shape (rows, classes). With a decision threshold, a third column holds the decision.
        """
        return self.calibration_set.dequantize_outputs(np.asarray(outputs))

    def compute_outputs(self, raw_rows: np.ndarray) -> np.ndarray:
        return self.decode(self.run(self.calibration_set.quantize_inputs(raw_rows)))

    def compute_scaled_outputs(self, raw_rows: np.ndarray) -> np.ndarray:
        """Return `compute_outputs(raw_rows)` scaled like a network's outputs, for holdout metrics.

        With a decision threshold, logits are clamped so that thresholding them reproduces the
        integer network's decision output.
        """
        schema = self.calibration_set.schema
        predictions = self.compute_outputs(raw_rows)
        outputs = schema.to_network_outputs(predictions, raw_rows)
        if not schema.threshold:
            return outputs
        class_code, threshold = schema.threshold
        if not 0 < threshold < 1:
            return outputs
        sign = 1.0 if class_code else -1.0
        threshold_logit = np.log(threshold) - np.log1p(-threshold)
        margins = sign * outputs - threshold_logit
        margins = np.where(
            predictions[:, 2:] > 0.5,
            np.maximum(margins, _MIN_LOGIT_MARGIN),
            np.minimum(margins, -_MIN_LOGIT_MARGIN),
        )
        return np.asarray(sign * (threshold_logit + margins))

    def predict(self, data: Any) -> Any:
        """Return values or labels for `data`, a file, DataFrame or array, like `Model.predict`."""
        raw_rows = self.read_raw_rows(data)
        outputs = self.decode(self.run(self._quantize_and_validate(raw_rows)))
        return self.format_predictions(outputs, raw_rows)
