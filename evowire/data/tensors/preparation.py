"""Convert images, sequences or graphs to a `Dataset`, or to raw rows for prediction."""

import hashlib
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from evowire.data import splits
from evowire.data.dataset import Dataset
from evowire.data.folds import assign_folds
from evowire.data.layouts import LayoutName, TensorKind, TensorLayout
from evowire.data.parsed_column import ParsedColumn
from evowire.data.scaling import MAX_ONE_HOT_INPUTS, fit_column_encoding
from evowire.data.schema import Schema
from evowire.data.schema_fields import Column, InputFeature
from evowire.data.tables.cells import Dialect
from evowire.data.tables.frames import Table, append_targets, build_array_frame
from evowire.data.tables.targets import ParsedTargets, parse_targets
from evowire.data.tensors.array_dataset import ArrayDataset, pad_axes
from evowire.errors import InputError
from evowire.settings import Settings

_SCALING_SAMPLE_SIZE = 2_000_000  # A channel's scaling is fitted on about this many values.
_MAX_INTEGER_CLASSES = 20  # An integer target with at most this many values is categorical.
_MIN_SINGLE_SPLIT_ROWS = 400  # With fewer rows, a 20% test split is too noisy to rank networks.
_TABLE_OPTIONS = ("target", "inputs", "ignore", "categorical", "log", "missing", "keep", "group")
_POSITION_UNITS = {"image": "pixels", "sequence": "steps", "graph": "nodes"}


def infer_layout(arrays: ArrayDataset, prefer_sequence: bool, is_2d_sequence: bool) -> LayoutName:
    """Return the layout of `arrays`, inferred from the shape unless the source determines it.

    With `prefer_sequence`, a 3-D array is never an image. With `is_2d_sequence`, a 2-D array holds
    sequences and is not a table.
    """
    shape = arrays.x.shape
    if len(shape) == 1 and is_2d_sequence:
        raise InputError("x is a single series. To predict it from its past, add --window N.")
    if arrays.layout or len(shape) < 3:
        return arrays.layout or ("sequence" if is_2d_sequence else "table")
    if len(shape) > 4:
        raise InputError(f"x is {shape}, but an image is [height, width, channels] at most.")
    max_channel_count = 4 if len(shape) == 4 else 1
    if shape[1] <= max_channel_count < shape[-1]:
        raise InputError(
            f"x is {shape}, which looks as if its channels came first. Put them last: "
            "numpy.moveaxis(x, 1, -1)."
        )
    resembles_image = min(shape[1:]) >= 8 and (shape[1] == shape[2] or arrays.x.dtype == np.uint8)
    return "image" if len(shape) == 4 or (resembles_image and not prefer_sequence) else "sequence"


def flatten_to_table(
    arrays: ArrayDataset, settings: Settings, has_targets: bool
) -> tuple[Table, list[str], Any]:
    """Return a table with one flattened sample per row, its target names, and the task."""
    table = Table(
        build_array_frame(arrays.x.reshape(len(arrays.x), -1), "x"),
        has_column_names=False,
        is_flattened_tensor=arrays.x.ndim > 2,
    )
    if not has_targets or arrays.y is None:
        return table, [], settings.task
    y, task = _normalize_targets(arrays.y, settings.task)
    table, target_names = append_targets(table, y)
    return table, target_names, task


def prepare_tensors(
    arrays: ArrayDataset,
    layout: TensorKind,
    settings: Settings,
    source_name: str,
    sample_weight: Any,
    has_targets: bool,
) -> Dataset:
    """Return `arrays` as a split `Dataset`, with each channel's encoding fitted on train rows."""
    for option in _TABLE_OPTIONS:
        if getattr(settings, option):
            raise InputError(f"--{option} is for tables, and {source_name} holds {layout}s.")
    targets = _parse_array_targets(arrays, settings, sample_weight, has_targets)
    x = _to_raw_array(arrays, layout)
    channel_count = x.shape[-1]
    if layout == "graph":  # Each node's row of the adjacency matrix follows its channels.
        channel_count -= x.shape[1]
    if not targets.keep_mask.all():
        x = x[targets.keep_mask]
    holdout_count = int(targets.keep_mask[len(targets.keep_mask) - arrays.holdout_count :].sum())
    class_codes = targets.class_codes
    split, duplicate_ids = split_rows(x, class_codes, holdout_count, settings)

    sample_row_count = max(_SCALING_SAMPLE_SIZE // x[0, ..., 0].size, 100)
    train_sample = x[split.train_indices[:sample_row_count], ..., :channel_count]
    padding = _detect_padding(x[: len(x) - holdout_count, ..., :channel_count], layout)
    # Masking the padding needs only the layout and the number of columns.
    placeholder_schema = Schema(
        columns=(Column("", "number"),) * channel_count,
        inputs=(),
        targets=(),
        table_columns=(),
        layout=TensorLayout(
            layout, x.shape[1:-1], padding, has_high_bit_depth=arrays.has_high_bit_depth
        ),
    )
    _check_no_empty_rows(x, placeholder_schema)
    train_values = train_sample[placeholder_schema.compute_valid_mask(train_sample)]
    columns, inputs = _fit_channel_encodings(train_values, arrays.has_node_labels, layout)
    schema = replace(
        placeholder_schema, columns=columns, inputs=inputs, targets=targets.build_targets(split, [])
    )
    notes = [_describe_layout(schema), *arrays.notes, *targets.notes]
    dataset = split.build_dataset(
        schema, source_name, notes, _subtract_origins(x, schema), targets.y, targets.sample_weights
    )
    return _assign_folds(dataset, duplicate_ids, class_codes, settings) if has_targets else dataset


def split_rows(
    x: np.ndarray, class_codes: np.ndarray | None, holdout_count: int, settings: Settings
) -> tuple[splits.Split, np.ndarray]:
    """Return the split of `x`, and ids that are equal for duplicate rows.

    The last `holdout_count` rows are a predefined test set, and have no ids. They become the
    holdout rows, or are unused if `settings.holdout` is 0.
    """
    row_count = len(x) - holdout_count
    if holdout_count and settings.holdout:
        raise InputError("The data has test rows of its own, which are held out. Drop --holdout.")
    if row_count < 3:
        raise InputError(
            "The data has fewer than 3 rows besides its test rows. Add x_train and y_train."
        )
    digests = [hashlib.sha256(row.tobytes()).hexdigest() for row in x[:row_count]]
    duplicate_ids = np.arange(row_count) if settings.ordered else pd.factorize(np.array(digests))[0]
    if duplicate_ids.max() < 10:  # With so few distinct rows, new rows will be duplicates too.
        duplicate_ids = np.arange(row_count)
    split_settings = settings.model_copy(update={"holdout": 0.0}) if holdout_count else settings
    strata = None if class_codes is None else class_codes[:row_count]
    split = splits.build_split(duplicate_ids, None, None, strata, split_settings)
    if holdout_count:
        notes = (*split.notes, "The data's own test rows are the holdout rows.")
        split = replace(split, cluster_ids=None)
        if settings.holdout is None:
            split = replace(split, holdout_indices=np.arange(row_count, len(x)), notes=notes)
    return split, duplicate_ids


def read_raw_arrays(arrays: ArrayDataset, schema: Schema) -> np.ndarray:
    """Return `arrays` as raw rows for prediction, after checking their shape against `schema`."""
    layout = schema.layout
    if (arrays.adjacency is not None) != (layout.name == "graph"):
        raise InputError(f"This network takes {layout.name}s, and the data holds none.")
    expected_shape = (*schema.axes, len(schema.columns))
    is_single_row = arrays.x.shape == expected_shape or (
        len(schema.columns) == 1 and arrays.x.shape == schema.axes
    )
    if is_single_row:
        arrays = replace(arrays, x=arrays.x[None])
    if layout.padding and arrays.x.ndim > 1:
        length = expected_shape[0]
        adjacency = arrays.adjacency
        if adjacency is not None:
            adjacency = pad_axes(adjacency, length, (1, 2), 0.0)
        arrays = replace(arrays, x=pad_axes(arrays.x, length, (1,), np.nan), adjacency=adjacency)
    x = _to_raw_array(arrays, layout.name)
    channel_count = x.shape[-1] if arrays.adjacency is None else arrays.x.shape[-1]
    actual_shape = (*x.shape[1:-1], channel_count)
    first_fixed_axis = 1 if layout.padding else 0  # Padded rows may have any length.
    if actual_shape[first_fixed_axis:] != expected_shape[first_fixed_axis:]:
        raise InputError(
            f"This network takes rows of shape {expected_shape}, and these are {actual_shape}."
        )
    if layout.name == "sequence" and not layout.padding and _detect_padding(x, "sequence") == "nan":
        raise InputError(
            "This network was trained on sequences of one length, and takes no padding."
        )
    _check_no_empty_rows(x, schema)
    return _subtract_origins(x, schema)


def _subtract_origins(x: np.ndarray, schema: Schema) -> np.ndarray:
    """Return `x` minus each column's origin. If any origin is non-zero, padding becomes NaN."""
    origins = [column.origin for column in schema.columns]
    if not any(origins):
        return x
    return np.where(schema.compute_valid_mask(x)[..., None], x - origins, np.nan)


def _to_raw_array(arrays: ArrayDataset, layout: LayoutName) -> np.ndarray:
    """Return `arrays.x` with a channel axis, to which a graph's adjacency rows are appended."""
    ndim_without_channels = 3 if layout == "image" else 2
    x = arrays.x[..., None] if arrays.x.ndim == ndim_without_channels else arrays.x
    if arrays.adjacency is not None:
        return np.concatenate([x, arrays.adjacency], axis=-1, dtype=np.float32)
    if x.dtype in (np.uint8, np.float32):
        return x
    return x.astype(np.float32 if layout == "image" else float)


def _check_no_empty_rows(x: np.ndarray, schema: Schema) -> None:
    if not schema.layout.padding:
        return
    has_values = schema.compute_valid_mask(x).any(axis=1)
    if not has_values.all():
        raise InputError(f"Row {has_values.argmin()} (from 0) is nothing but padding. Remove it.")


def _normalize_targets(y: np.ndarray, task: str | None) -> tuple[np.ndarray, str | None]:
    """Return `y` with bytes and one-hot rows decoded, and "classification" or else `task`.

    Unless `task` is "regression", one-hot rows are classes. So are integers that have at most
    `_MAX_INTEGER_CLASSES` values or are consecutive from 0 or 1, with at least 2 rows per value on
    average.
    """
    if y.dtype.kind == "S":
        y = y.astype(str)
    if y.dtype.kind not in "biuf" or task == "regression" or y.ndim > 2:
        return y, task
    if y.ndim == 2 and y.shape[1] > 1:
        is_one_hot = np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all()
        return (y.argmax(axis=1), "classification") if is_one_hot else (y, task)
    values = np.unique(y[~np.isnan(y)]).astype(float)
    resembles_codes = len(values) <= _MAX_INTEGER_CLASSES or values[-1] - len(values) in (-1, 0)
    is_categorical = resembles_codes and not (values % 1).any() and 2 * len(values) <= len(y)
    return y, "classification" if is_categorical else task


def _parse_array_targets(
    arrays: ArrayDataset, settings: Settings, sample_weight: Any, has_targets: bool
) -> ParsedTargets:
    if not has_targets:
        empty_table = Table(pd.DataFrame(index=range(len(arrays.x))))
        return parse_targets(empty_table, [], None, settings, sample_weight, Dialect())
    if arrays.y is None:
        raise InputError(
            "The data has no targets. Add an array y or a directory for each class, or use "
            "--family autoencoder."
        )
    y, task = _normalize_targets(arrays.y, settings.task)
    table = Table(build_array_frame(y, "y"), is_text_source=bool(arrays.file_names))
    if arrays.file_names and not settings.task:
        task = "classification"
    return parse_targets(table, list(table.frame), task, settings, sample_weight, Dialect())


def _detect_padding(x: np.ndarray, layout: LayoutName) -> Any:
    """Return the padding value of `x`: "nan", "zero", or None if it has no padding.

    All-zero steps are padding only if they lie at the ends and leave rows of unequal length.
    """
    if layout != "sequence":
        return "nan" if layout == "graph" else None
    if np.isnan(x[:, [0, -1]]).all(axis=2).any():
        return "nan"
    nonzero_mask = x.any(axis=2)
    segment_counts = (np.diff(nonzero_mask, prepend=False, axis=1) & nonzero_mask).sum(axis=1)
    lengths = nonzero_mask.sum(axis=1)
    return "zero" if (segment_counts == 1).all() and lengths.min() < lengths.max() - 1 else None


def _fit_channel_encodings(
    train_values: np.ndarray, has_node_labels: bool, layout: LayoutName
) -> tuple[tuple[Column, ...], tuple[InputFeature, ...]]:
    """Return the columns and input features for `train_values`, shape (positions, channels).

    With `has_node_labels`, the most frequent values of the first channel are one-hot encoded.
    """
    columns = []
    inputs = []
    for channel_index, channel in enumerate(train_values.T.astype(float)):
        if has_node_labels and channel_index == 0:
            labels, counts = np.unique(channel.astype(int), return_counts=True)
            frequent_indices = np.argsort(-counts, kind="stable")[:MAX_ONE_HOT_INPUTS]
            frequent_labels = np.sort(labels[frequent_indices]).tolist()
            note = f"{len(labels)} labels"
            columns.append(Column("node label", "number", (), channel.min(), channel.max(), note))
            inputs += [InputFeature(f"label={label}", 0, label) for label in frequent_labels]
            continue
        parsed_column = ParsedColumn(f"channel {channel_index + 1}", "number", channel)
        column, features, _ = fit_column_encoding(
            parsed_column, channel_index, np.arange(len(channel)), False, False
        )
        if np.isin(channel, (0, 1)).all():
            # Standardizing a rare indicator would give it extreme values.
            features = [
                replace(feature, clip_min=0.0, clip_max=1.0, shift=0.0, scale=1.0)
                for feature in features
            ]
        columns.append(column)
        inputs += features
    if not inputs and layout != "graph":
        raise InputError("Every value of x is the same, so there is nothing to learn from.")
    return tuple(columns), tuple(inputs or [InputFeature("node", 0, clip_min=1.0, clip_max=1.0)])


def _describe_layout(schema: Schema) -> str:
    layout = schema.layout
    size_text = " × ".join(map(str, schema.axes))
    if layout.padding:
        size_text = f"up to {size_text}"
    channel_noun = "channels" if len(schema.columns) > 1 else "channel"
    description = (
        f"Rows are {layout.name}s of {size_text} {_POSITION_UNITS[layout.name]}, with "
        f"{len(schema.columns)} {channel_noun}."
    )
    if layout.padding == "zero":
        description += " Steps of zeros are padding."
    return description


def _assign_folds(
    dataset: Dataset, duplicate_ids: np.ndarray, class_codes: np.ndarray | None, settings: Settings
) -> Dataset:
    """Return `dataset` with `settings.folds` cross-validation folds, stratified by class.

    Rows with equal `duplicate_ids` share a fold. The default is 5 folds for fewer than
    `_MIN_SINGLE_SPLIT_ROWS` train and test rows, without --test or --ordered, and else none.
    """
    seen_indices = dataset.get_seen_indices()
    is_small = len(seen_indices) < _MIN_SINGLE_SPLIT_ROWS
    use_default_folds = is_small and not settings.ordered and settings.test is None
    fold_count = settings.folds or (5 if use_default_folds else 1)
    if fold_count == 1:
        return dataset
    distinct_row_count = len(np.unique(duplicate_ids[seen_indices]))
    if settings.ordered or settings.test or fold_count > distinct_row_count:
        raise InputError("--folds needs a row for each fold, and neither --test nor --ordered.")
    strata = np.zeros(len(seen_indices), int) if class_codes is None else class_codes[seen_indices]
    fold_ids = np.zeros(len(dataset.x), int)
    fold_ids[seen_indices] = assign_folds(duplicate_ids[seen_indices], strata, fold_count)
    note = f"test_error is cross-validated: each of {fold_count} folds is the test rows in turn."
    return replace(
        dataset,
        train_indices=seen_indices[fold_ids[seen_indices] > 0],
        test_indices=seen_indices[fold_ids[seen_indices] == 0],
        fold_ids=fold_ids,
        notes=(*dataset.notes, note),
    )
