"""A network's integer program, and its evaluation in NumPy."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from evowire.integer.calibration import CalibrationSet
from evowire.integer.packed_network import PackedNetwork
from evowire.integer.range_check import RangeCheck
from evowire.integer.routines import NUMPY_ROUTINES, LookupTable
from evowire.integer.softmax import compute_softmax
from evowire.integer.tolerance import Tolerance
from evowire.integer.windows import WindowProgram
from evowire.network.graph import FeedforwardNetwork


@dataclass(frozen=True)
class IntegerProgram:
    """The stages of a prediction: `window`, `packed_network`, `assignments`, and any softmax."""

    window: WindowProgram | None
    packed_network: PackedNetwork | None  # Its last values are a classifier's logits.
    assignments: list[tuple[str, str]]  # (variable, expression), valid in both C and Python
    lookup_tables: dict[str, LookupTable]  # of all stages
    operation_counts: Counter[str]  # of `assignments`
    network: FeedforwardNetwork  # the float network that it approximates
    tolerance: Tolerance
    calibration_set: CalibrationSet  # with this network's quantizers
    input_bounds: dict[int, tuple[int, int]]  # for each numeric column that it reads
    # The RMS deviation from `network` on the calibration rows, in multiples of the tolerance.
    quantization_error: float = 0.0
    range_check: RangeCheck | None = None  # the last stage of an anomaly network

    @property
    def output_count(self) -> int:
        return len(self.calibration_set.output_quantizers)

    @property
    def class_count(self) -> int:
        return len(self.calibration_set.schema.classes)

    @cached_property
    def _code_object(self) -> Any:
        source = "\n".join(
            f"{variable} = 1 * ({expression})" for variable, expression in self.assignments
        )
        return compile(source.replace("@", ""), "<integer network>", "exec")

    def compute_outputs(self, inputs: np.ndarray) -> np.ndarray:
        """Return int32 outputs, shape (rows, outputs), for `inputs` of (rows, *axes, columns)."""
        outputs = np.zeros((self.output_count, len(inputs)), np.int64)
        values = inputs.reshape(len(inputs), math.prod(inputs.shape[1:])).T.astype(np.int64, "C")
        namespace: dict[str, Any] = NUMPY_ROUTINES | {"inputs": values, "outputs": outputs}
        namespace |= {name: table.entries for name, table in self.lookup_tables.items()}
        classes = slice(self.class_count)
        if self.window:
            values = namespace["features"] = self.window.compute_features(values)
        if self.packed_network:
            values = namespace["values"] = self.packed_network.compute_values(values)
            outputs[classes] = values[len(values) - self.class_count :]
        exec(self._code_object, namespace)  # the code holds only generated names and numbers
        if self.class_count:
            outputs[classes] = compute_softmax(outputs[classes])
        if self.range_check:
            self.range_check.finish_outputs(inputs, outputs)
        return outputs.T.astype(np.int32)
