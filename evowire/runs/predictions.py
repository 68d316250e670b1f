"""The table that `evowire predict` writes."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from evowire.data.drift import compute_range_excess
from evowire.errors import InputError
from evowire.runs.model import Model
from evowire.storage.run_directory import logger

if TYPE_CHECKING:
    from evowire.evaluation.intervals import UncertaintyEstimator


# In units of the training range's width. Some of a tensor's many values always lie just outside.
_TENSOR_RANGE_TOLERANCE = 0.5


def build_prediction_table(
    model: Model,
    get_uncertainty: Callable[[], UncertaintyEstimator],
    data: Any,
    interval: float | None,
    layout: dict[str, Any],
) -> pd.DataFrame:
    """Return the predictions of `model` for `data`, with any probabilities and index columns.

    `interval`, a coverage level, calls `get_uncertainty` to add bounds or prediction sets, and adds
    an "outside_range" column. Without it, rows outside the training range log a warning. `layout`
    holds keyword arguments for `Model.read`.
    """
    if interval is not None:
        # The import is deferred because it loads Numba.
        from evowire.evaluation.intervals import check_coverage_level

        check_coverage_level(interval)
    schema = model.schema
    raw_rows, index_columns = model.read_with_index_columns(data, **layout)
    if interval and (schema.anomaly or not schema.has_targets):
        raise InputError("--interval requires a run that has a target.")
    outputs = model.compute_outputs(raw_rows)
    range_excess = compute_range_excess(raw_rows, schema, model.column_indices)
    is_out_of_range = range_excess > (_TENSOR_RANGE_TOLERANCE if schema.axes else 0.0)
    if schema.is_autoencoder:
        columns = _build_autoencoder_columns(model, raw_rows, outputs)
    elif schema.anomaly:
        columns = model.to_anomaly_columns(outputs)
    elif schema.classes:
        target_name = schema.targets[0].name
        columns = {target_name: model.to_predictions(outputs)}
        for label, probabilities in zip(schema.classes, outputs.T, strict=True):
            columns[f"p_{label}"] = probabilities
        if interval:
            class_sets = get_uncertainty().predict_class_sets(raw_rows, interval)
            unique_sets, set_indices = np.unique(class_sets, axis=0, return_inverse=True)
            labels = np.array(schema.classes, str)
            set_labels = np.array(["|".join(labels[mask]) for mask in unique_sets])
            columns[f"{target_name}_set"] = set_labels[set_indices]
    else:
        values_by_suffix = {"": outputs}
        if interval:
            lower_bounds, upper_bounds = get_uncertainty().predict_interval(raw_rows, interval)
            values_by_suffix |= {"_low": lower_bounds, "_high": upper_bounds}
        columns = {}
        for target_index, target in enumerate(schema.targets):
            for suffix, values in values_by_suffix.items():
                columns[target.name + suffix] = values[:, target_index]
    if interval:
        columns["outside_range"] = is_out_of_range
    elif is_out_of_range.any() and not schema.anomaly:
        logger.warning(
            "%s of %s rows lie outside the training range.",
            f"{is_out_of_range.sum():,}",
            f"{len(raw_rows):,}",
        )
    columns = {
        name: model.align_to_input_rows(values, raw_rows) for name, values in columns.items()
    }
    columns |= {name: values for name, values in index_columns.items() if name not in columns}
    keeps_index = isinstance(data, pd.DataFrame) and schema.layout.predicts_each_row
    return pd.DataFrame(columns, data.index if keeps_index else None)


def _build_autoencoder_columns(
    model: Model, raw_rows: np.ndarray, outputs: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the prediction table's columns for `raw_rows` by name, each of shape (rows,).

    They are the reconstruction `outputs` (tables only), the latent code, and the reconstruction
    error in the units of `schema.compute_error`.
    """
    schema = model.schema
    encoder = model.encoder
    columns = {} if schema.axes else dict(zip(schema.output_names, outputs.T, strict=True))
    latent_codes = encoder.compute_outputs(raw_rows)
    columns.update(zip(encoder.schema.output_names, latent_codes.T, strict=True))
    x = schema.encode_inputs(raw_rows)
    losses = schema.loss.compute_row_losses(
        model.network.predict(x), x.reshape(len(x), schema.network_shape[1])
    )
    columns["reconstruction_error"] = np.sqrt(losses) * schema.compute_error(1.0)
    return columns
