"""Verification of an export against `predict`, before its files are written."""

import numpy as np

from evowire.data.schema import Schema
from evowire.errors import EvoWireError, emit_warning
from evowire.export.request import ExportRuntime
from evowire.network.base import Network

_ROW_COUNT = 32  # few rows suffice, because a bug in an export affects all of them
# A fraction of a target's scale. Synthetic rows are out of distribution, where rounding errors
# grow more than on the data.
_TOLERANCE = 1e-3
_FLOAT32_ROUNDING = 2.0**-22  # relative to an output's magnitude


def verify_export(runtime: ExportRuntime | None, network: Network, schema: Schema) -> None:
    """Raise `EvoWireError` if `runtime` and `network` predict differently on synthetic rows.

    The 90th percentile of each output's scaled error must be at most `_TOLERANCE`. The check is
    skipped if `runtime` is None or returns None. With a `runtime`, also emit a warning that lists
    the origins that are subtracted from inputs and outputs.
    """
    # Such a format subtracts no origins, and either verifies itself or cannot be run here.
    if runtime is None:
        return
    raw_rows = schema.generate_synthetic_rows(_ROW_COUNT).astype(np.float32)
    used_columns = [schema.columns[index] for index in schema.get_used_columns(network.used_inputs)]
    for verb, variables in (("takes", used_columns), ("returns", schema.targets)):
        descriptions = [
            f"{variable.name!r} minus {variable.origin:.15g}"
            for variable in variables
            if variable.origin
        ]
        if descriptions:
            emit_warning(
                f"Float32 has too few digits, so the export {verb} {', '.join(descriptions[:20])}."
            )
    outputs = runtime(raw_rows)
    if outputs is None:
        return
    predictions = network.predict_targets(raw_rows.astype(float), schema)
    expected = schema.to_export_outputs(predictions)
    actual = np.array(outputs, float).reshape(expected.shape)
    error_scales = np.ones(1)
    if not schema.classes:
        target_scales = np.array([target.scale or 1.0 for target in schema.targets])
        log_mask = [target.is_log_scaled for target in schema.targets]
        error_scales = target_scales * np.where(log_mask, predictions, 1.0)
    errors = np.maximum(np.abs(actual - expected) - _FLOAT32_ROUNDING * np.abs(expected), 0)
    # The quantile ignores the few rows at a discontinuity. It is taken for each output, so that
    # one wrong output among many is detected.
    max_error = np.quantile(errors / error_scales, 0.9, axis=0).max()
    if not max_error <= _TOLERANCE:
        raise EvoWireError(
            f"On synthetic rows the export differs from predict by {max_error:.2%} of the "
            f"target's scale, and the limit is {_TOLERANCE:.1%}. Nothing was written. Pick "
            "another network, or use another --format."
        )
