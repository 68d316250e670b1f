"""Selection of the rows and quantizers with which a run's integer networks are calibrated.

The rows exclude the holdout set, and are never written to an export.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from evowire.data.dataset import Dataset
from evowire.data.schema import Schema
from evowire.data.window_array import WindowArray
from evowire.data.window_features import to_series
from evowire.integer.quantization import (
    Quantizer,
    choose_input_quantizers,
    choose_log_quantizers,
    choose_output_quantizers,
    is_log_of_sample,
)
from evowire.integer.routines import MISSING_INT32

# Many rows are needed, because few lie in a step activation's transition, where rounding errors
# are largest. A window costs far more to trace than a table row.
_TABLE_ROW_COUNT = 2000
_WINDOW_COUNT = 384
# The rows with the minimum and maximum of the first this many columns are always included.
_MAX_EXTREMUM_COLUMNS = 64


@dataclass(frozen=True)
class CalibrationSet:
    schema: Schema
    raw_rows: np.ndarray
    y: np.ndarray | None  # of the first `raw_rows`, scaled like the networks' outputs
    input_quantizers: list[Quantizer]
    output_quantizers: list[Quantizer]
    # By column index: the quantizer to use in a network that reads the column's logarithm.
    log_input_quantizers: dict[int, Quantizer]

    @cached_property
    def series(self) -> np.ndarray:
        """The windows of `raw_rows` as `WindowFeature.compute_values` takes them."""
        schema = self.schema
        return to_series(self.raw_rows.astype(float), schema.axes[0], schema.channel_fill_values)

    @classmethod
    def from_dataset(cls, schema: Schema, dataset: Dataset | None) -> CalibrationSet:
        """Return a calibration set of non-holdout rows of `dataset`, with quantizers for `schema`.

        The rows are synthetic if `dataset` is None or its columns differ from those of `schema`.
        A `calibration_dataset` adds its rows, and alone determines the quantizers.
        """
        row_count = _WINDOW_COUNT if schema.has_window_features else _TABLE_ROW_COUNT
        if dataset and dataset.calibration_dataset:
            old_set = cls.from_dataset(schema, dataset.calibration_dataset)
            row_indices = dataset.get_seen_indices()[:row_count]
            raw_rows = np.concatenate([dataset.x[row_indices], old_set.raw_rows])
            return replace(old_set, raw_rows=raw_rows, y=dataset.encode_rows(row_indices).y)
        y = None
        output_quantizers = choose_output_quantizers(schema)
        if dataset is None or dataset.schema.columns != schema.columns:
            raw_rows = generate_synthetic_rows(schema, row_count)
            input_quantizers = choose_input_quantizers(schema, raw_rows)
            log_quantizers = choose_log_quantizers(schema, raw_rows, input_quantizers)
            return cls(schema, raw_rows, y, input_quantizers, output_quantizers, log_quantizers)

        seen_indices = dataset.get_seen_indices()
        last_steps = dataset.x[seen_indices, -1] if schema.axes else dataset.x[seen_indices]
        values = np.hstack([dataset.y[seen_indices], last_steps[:, :_MAX_EXTREMUM_COLUMNS]])
        midpoints = np.fmin.reduce(values) / 2 + np.fmax.reduce(values) / 2
        values = np.where(np.isnan(values), midpoints, values)
        extremum_indices = seen_indices[np.r_[values.argmin(axis=0), values.argmax(axis=0)]]
        row_indices = np.unique(np.r_[seen_indices[:row_count], extremum_indices])
        if dataset.schema.targets == schema.targets:
            # A rare class may have no row among those selected so far.
            for class_code in range(len(schema.classes)):
                class_indices = seen_indices[dataset.y[seen_indices, 0] == class_code]
                rows_per_class = row_count // 4 // len(schema.classes)
                row_indices = np.union1d(row_indices, class_indices[:rows_per_class])
            y = dataset.encode_rows(row_indices).y
            output_quantizers = choose_output_quantizers(schema, dataset.y[seen_indices])
        # All rows count here: one fractional value means that a column is not integer-valued.
        all_samples = dataset.x.samples if isinstance(dataset.x, WindowArray) else dataset.x
        input_quantizers = choose_input_quantizers(schema, all_samples)
        log_quantizers = choose_log_quantizers(schema, last_steps, input_quantizers)
        raw_rows = dataset.x[row_indices].astype(float)
        if schema.anomaly:
            raw_rows = np.concatenate([raw_rows, _displace_rows(raw_rows, schema)])
        return cls(schema, raw_rows, y, input_quantizers, output_quantizers, log_quantizers)

    def select_quantizers(self, used_inputs: np.ndarray) -> CalibrationSet:
        """Return a copy that uses `log_input_quantizers` where `used_inputs` reads a logarithm.

        `used_inputs` holds indices into `schema.inputs`.
        """
        quantizers = list(self.input_quantizers)
        for input_index in used_inputs:
            feature = self.schema.inputs[input_index]
            if is_log_of_sample(feature) and feature.column_index in self.log_input_quantizers:
                quantizers[feature.column_index] = self.log_input_quantizers[feature.column_index]
        return replace(self, input_quantizers=quantizers)

    def quantize_inputs(self, raw_rows: np.ndarray) -> np.ndarray:
        """Return `raw_rows` quantized and saturated to int32, with `MISSING_INT32` for NaN.

        Unlike `FixedPoint.encode`, this does not reject fractional or saturating values.
        """
        values = raw_rows.astype(float)
        for column_index, quantizer in enumerate(self.input_quantizers):
            values[..., column_index] = quantizer.apply_log_transform(values[..., column_index])
        origins = np.array([quantizer.raw_origin for quantizer in self.input_quantizers])
        scales = np.array([quantizer.scale for quantizer in self.input_quantizers])
        integers = np.rint((values - origins) / scales).clip(MISSING_INT32 + 1, -MISSING_INT32 - 1)
        return np.ascontiguousarray(np.where(np.isnan(raw_rows), MISSING_INT32, integers), np.int32)

    def dequantize_outputs(self, outputs: np.ndarray) -> np.ndarray:
        origins = np.array([quantizer.origin for quantizer in self.output_quantizers])
        scales = np.array([quantizer.scale for quantizer in self.output_quantizers])
        values = np.asarray(origins + scales * outputs)
        log_mask = [quantizer.log_offset is not None for quantizer in self.output_quantizers]
        values[..., log_mask] = np.exp(values[..., log_mask])
        return values


def _displace_rows(raw_rows: np.ndarray, schema: Schema) -> np.ndarray:
    """Return `raw_rows` with a few columns shifted by up to their width, like anomalies."""
    rng = np.random.default_rng(0)
    widths = [
        0.0 if column.categories else column.train_max - column.train_min
        for column in schema.columns
    ]
    shape = (len(raw_rows), *[1] * len(schema.axes), len(widths))
    shifts = rng.uniform(-1, 1, shape) * (rng.random(shape) < 2 / len(widths))
    return np.asarray(raw_rows + shifts * widths)


def generate_synthetic_rows(schema: Schema, row_count: int) -> np.ndarray:
    """Return `row_count` synthetic raw rows for `schema`.

    In rows with an even index, log-scaled columns are remapped from uniform to log-uniform.
    """
    raw_rows = schema.generate_synthetic_rows(row_count)
    log_offsets = {
        feature.column_index: feature.log_offset or 0.0
        for feature in schema.inputs
        if is_log_of_sample(feature)
    }
    for column_index, log_offset in log_offsets.items():
        column = schema.columns[column_index]
        low, high = column.train_min + log_offset, column.train_max + log_offset
        if 0 < low < high:
            fractions = (raw_rows[::2, ..., column_index] + log_offset - low) / (high - low)
            raw_rows[::2, ..., column_index] = low * (high / low) ** fractions - log_offset
    return raw_rows
