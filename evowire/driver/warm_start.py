"""Initial networks for a warm start, from an earlier run or from a dense Keras model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from evowire.data.dataset import Dataset
from evowire.data.schema import Schema
from evowire.data.splits import DEFAULT_HOLDOUT_FRACTION, DEFAULT_TEST_FRACTION
from evowire.driver.schema_transfer import (
    check_same_columns,
    keep_seen_rows_out_of_holdout,
    transfer_networks,
)
from evowire.errors import InputError
from evowire.families import FAMILIES
from evowire.network.backend import load_keras
from evowire.network.base import Network
from evowire.network.stack import Layer, Stack
from evowire.search.state import compute_size_error_front
from evowire.settings import Settings
from evowire.storage.run_directory import RunDirectory

_PREPARATION_SETTINGS = ("group", "holdout", "test", "ordered", "log", "categorical")
_SPLIT_DEFAULTS = {"test": DEFAULT_TEST_FRACTION, "holdout": DEFAULT_HOLDOUT_FRACTION}
# The input at which the slope of an affine layer is measured. Near zero, rounding would dominate.
_SLOPE_TEST_INPUT = 65_536.0


def load_warm_start_run(
    path: Path, new_dataset: Dataset, settings: Settings
) -> tuple[Dataset, Settings, tuple[Network, ...]]:
    """Return the dataset and settings of a run that starts from `path`, and its initial networks.

    The networks are that run's front of size and test error, by ascending test error. On the same
    data its split is reused, and on other rows those that it has seen are not held out. Raise
    InputError if its columns, targets or requested split differ, or if its front is empty.
    """
    run_directory = RunDirectory(path)
    schema, _ = run_directory.read_schema_and_source()
    run_state = run_directory.load_run_state(schema)
    dataset = run_directory.load_dataset()
    if not FAMILIES[str(run_state.settings.family)].supports_warm_start:
        raise InputError(f"--start needs a run on a table, unlike the one in {path}.")
    check_same_columns(schema, new_dataset.schema, f"The run in {path}")
    state = run_state.search_state
    if not state.front:
        raise InputError(f"The run in {path} has no networks yet. Resume it: evowire resume {path}")
    # A law cannot be a parent. The new run searches for it again.
    front = [member for member in state.front if not member.is_law]
    candidates = compute_size_error_front(front or state.population or state.front)
    networks: tuple[Any, ...] = tuple(candidate.network for candidate in reversed(candidates))
    is_same_encoding = schema.has_log_link == new_dataset.schema.has_log_link
    if dataset.calibration_dataset or not (
        is_same_encoding and _has_same_data(dataset, new_dataset)
    ):
        networks = transfer_networks(networks, schema, new_dataset)
        for old_dataset in filter(None, (dataset, dataset.calibration_dataset)):
            new_dataset = keep_seen_rows_out_of_holdout(new_dataset, old_dataset)
        return new_dataset, settings, networks
    _check_same_preparation(path, run_state.settings, settings)
    schema = replace(
        dataset.schema,
        loss_name=new_dataset.schema.loss_name,
        class_weights=new_dataset.schema.class_weights,
    )
    dataset = replace(dataset, schema=schema, sample_weights=new_dataset.sample_weights)
    inherited_settings = {
        name: getattr(run_state.settings, name) for name in (*_PREPARATION_SETTINGS, "split_seed")
    }
    return dataset, settings.model_copy(update=inherited_settings), networks


def _has_same_data(saved_dataset: Dataset, new_dataset: Dataset) -> bool:
    """Return whether both datasets have the same column names, targets and numeric inputs."""
    saved_columns = saved_dataset.schema.columns
    saved_names = [column.name for column in saved_columns]
    new_names = [column.name for column in new_dataset.schema.columns]
    if saved_names != new_names or not np.array_equal(saved_dataset.y, new_dataset.y):
        return False
    numeric_indices = [
        index for index, column in enumerate(saved_columns) if column.kind == "number"
    ]
    saved_values = _restore_raw_inputs(saved_dataset)[..., numeric_indices]
    new_values = _restore_raw_inputs(new_dataset)[..., numeric_indices]
    return np.allclose(saved_values, new_values, rtol=1e-12, atol=0, equal_nan=True)


def _check_same_preparation(path: Path, earlier_settings: Settings, settings: Settings) -> None:
    """Raise InputError if `settings` request another split or scaling than `earlier_settings`."""
    for name in _PREPARATION_SETTINGS:
        value = getattr(settings, name)
        default = Settings.model_fields[name].default
        earlier_value = getattr(earlier_settings, name)
        if earlier_value is None:
            earlier_value = _SPLIT_DEFAULTS.get(name)
        if value not in (default, earlier_value):
            option = "--" + name.replace("_", "-")
            raise InputError(
                f"--start keeps the split and the scaling of the run in {path}, which had another "
                f"{option}. Drop {option}, or start from a run that had the same."
            )


def _restore_raw_inputs(dataset: Dataset) -> np.ndarray:
    """Return `dataset.x` in raw units, by adding each column's `origin` offset."""
    return np.asarray(dataset.x[:] + [column.origin for column in dataset.schema.columns])


def convert_keras_model(model: Any, schema: Schema) -> Stack:
    """Convert `model`, a Keras model or its path, to a stack in the scaled units of `schema`.

    `model` must map the table's columns to its targets, both in raw units. Raise InputError for an
    unsupported layer, a shape mismatch, or a categorical or log-scaled column.
    """
    if isinstance(model, Path):
        model = _load_keras_model(model)
    activations, matrices = _extract_dense_layers(model)
    if (
        any(feature.log_offset is not None for feature in schema.inputs)
        or any(target.is_log_scaled for target in schema.targets)
        or any(column.kind == "category" for column in schema.columns)
    ):
        raise InputError("A Keras model can start a run only on numeric columns, without --log.")
    output_activation = activations.pop()
    if schema.loss.link.reference_class_count and matrices[-1].shape[1] == 2:
        matrices[-1] = matrices[-1] @ [[-1.0], [1.0]]  # Two logits become their difference.
    input_count = len(matrices[0]) - 1
    output_count = matrices[-1].shape[1]
    expected_input_count = len(schema.columns)
    _, expected_output_count = schema.network_shape
    if (input_count, output_count) != (expected_input_count, expected_output_count):
        raise InputError(
            f"The model has {input_count} inputs and {output_count} outputs, but the data needs "
            f"{expected_input_count} and {expected_output_count}."
        )
    valid_activations = ("linear", "sigmoid", "softmax") if schema.classes else ("linear",)
    if output_activation not in valid_activations:
        raise InputError(
            f"The model's output activation is {output_activation}. For {schema.task} it must be "
            f"{' or '.join(valid_activations)}."
        )
    matrices[0] = _build_unscaling_matrix(schema) @ matrices[0]
    if not schema.classes:
        matrices[-1][-1] -= [target.shift for target in schema.targets]
        matrices[-1] /= [target.scale for target in schema.targets]
    layers = tuple(map(Layer, activations))
    return Stack(layers, tuple(matrix.astype(np.float32) for matrix in matrices))


def _load_keras_model(path: Path) -> Any:
    if not path.exists():  # Checked first, since importing Keras takes seconds.
        raise InputError(f"--start {path} does not exist. Pass a run directory or a .keras file.")
    try:
        return load_keras().saving.load_model(path, compile=False, safe_mode=True)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot start from {path}: {str(error).splitlines()[0]}") from None


def _build_unscaling_matrix(schema: Schema) -> np.ndarray:
    """Return the affine map from scaled inputs to raw columns, shape (inputs + 1, columns + 1).

    The last row is the bias. A constant column has no input feature, so its bias is its value.
    """
    matrix = np.zeros((len(schema.inputs) + 1, len(schema.columns) + 1))
    matrix[-1] = [column.train_min for column in schema.columns] + [1.0]
    for input_index, feature in enumerate(schema.inputs):
        # Only a column's first input is used. A later one is its clipped copy.
        is_column_mapped = matrix[:input_index, feature.column_index].any()
        if feature.match_value is None and not is_column_mapped:
            matrix[input_index, feature.column_index] = feature.scale
            matrix[-1, feature.column_index] = feature.shift
    matrix[-1, :-1] += [column.origin for column in schema.columns]
    return matrix


def _extract_dense_layers(model: Any) -> tuple[list[str], list[np.ndarray]]:
    """Return the activation names and the weight matrices of the Dense layers of `model`.

    A matrix has shape (inputs + 1, units), and its last row is the bias. Rescaling and
    normalization layers are folded into the matrices. Raise InputError for an unsupported layer.
    """
    keras = load_keras()
    if not isinstance(model, keras.Model) or not model.built:
        raise InputError("start must be a run directory, a .keras file or a built Keras model.")
    activations: list[str] = []
    matrices: list[np.ndarray] = []
    # `scale` and `offset` are the elementwise affine map of the layers since the last Dense layer.
    scale: Any = 1.0
    offset: Any = 0.0
    for layer in model.layers:
        layer_type = type(layer).__name__
        config = layer.get_config()
        follows_linear_dense = (
            bool(matrices)
            and activations[-1] == "linear"
            and np.all(scale == 1.0)
            and np.all(offset == 0.0)
        )
        if layer_type == "Dense" and isinstance(config["activation"], str):
            kernel, *bias = (weights.astype(float) for weights in layer.get_weights())
            ones = np.ones(len(kernel))
            matrices.append(
                np.vstack([kernel * (ones * scale)[:, None], ones * offset @ kernel + sum(bias)])
            )
            activations.append(config["activation"])
            scale, offset = 1.0, 0.0
        elif (
            layer_type == "Activation"
            and follows_linear_dense
            and isinstance(config["activation"], str)
        ):
            activations[-1] = config["activation"]
        elif layer_type in ("Rescaling", "Normalization", "BatchNormalization"):
            slope, intercept = _measure_affine_layer(layer)
            if follows_linear_dense:
                matrices[-1] = matrices[-1] * slope
                matrices[-1][-1] += intercept
            else:
                scale, offset = scale * slope, offset * slope + intercept
        elif layer_type not in ("InputLayer", "Dropout", "Flatten"):
            raise InputError(
                f"Cannot start from a model with the {layer_type} layer {layer.name!r}. It may "
                "have only Dense, Activation, Dropout, Rescaling and normalization layers."
            )
    if not matrices or np.any(scale != 1.0) or np.any(offset != 0.0):
        raise InputError("A model to start from must end in a Dense layer.")
    return activations, matrices


def _measure_affine_layer(layer: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the slope and the intercept of an elementwise affine `layer` in inference mode."""
    test_inputs = np.outer([0.0, _SLOPE_TEST_INPUT], np.ones(layer.output.shape[-1]))
    call_options = {"training": False} if type(layer).__name__ == "BatchNormalization" else {}
    intercept, test_output = load_keras().ops.convert_to_numpy(layer(test_inputs, **call_options))
    return (test_output.astype(float) - intercept) / _SLOPE_TEST_INPUT, intercept
