"""The integer compiler's memory grows linearly with the output count."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import evowire
from evowire.data.schema_fields import Target
from evowire.integer.calibration import CalibrationSet
from evowire.integer.compilation import compile_network
from tests.helpers import make_numeric_table, prepare_dataset


def measure_peak_bytes(output_count, task):
    schema = prepare_dataset(make_numeric_table()).schema
    if task == "classification":
        targets = (Target("y", tuple(range(output_count))),)
    else:
        targets = tuple(Target(f"y{index}") for index in range(output_count))
    calibration_set = CalibrationSet.from_dataset(replace(schema, targets=targets), None)
    weights = np.random.default_rng(0).normal(size=(4, output_count)).astype(np.float32)
    network = evowire.Stack((), (weights,))
    tracemalloc.start()
    try:
        program = compile_network(network, calibration_set)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    predictions = calibration_set.dequantize_outputs(
        program.compute_outputs(calibration_set.quantize_inputs(calibration_set.raw_rows))
    )
    assert (
        np.abs(
            predictions - network.predict_targets(calibration_set.raw_rows, calibration_set.schema)
        ).mean()
        < 0.002
    )
    return peak_bytes


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_peak_memory_is_linear_in_output_count(task):
    assert measure_peak_bytes(60, task) < 5 * measure_peak_bytes(15, task)
