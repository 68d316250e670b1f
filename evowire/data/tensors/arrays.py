"""Read arrays from `.npz` and `.npy` files, or from in-memory containers."""

import os
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from evowire.data.layouts import TensorKind
from evowire.data.schema import Schema
from evowire.data.tensors.array_dataset import ArrayDataset, check_array_size, pad_axes
from evowire.data.tensors.graphs import is_tu_directory, read_tu_directory
from evowire.data.tensors.images import is_image, read_images
from evowire.errors import InputError

_ADJACENCY_NAMES = ("adjacency", "adj", "a")


def load_array_dataset(
    data: Any, reference_schema: Schema | None = None, is_2d_sequence: bool = False
) -> ArrayDataset | None:
    """Return the arrays in `data`, which is a path or a container, or None if it is a table.

    Images are converted to the size and bit depth of `reference_schema`, if it is set. With
    `is_2d_sequence`, a 2-D array holds one sequence per row and is not a table.
    """
    if isinstance(data, str | os.PathLike):
        path = Path(data).expanduser()
        if path.is_dir() and is_tu_directory(path):
            return read_tu_directory(path)
        if path.is_dir() or (path.is_file() and is_image(path)):
            return read_images(path, reference_schema)
        if path.suffix.lower() in (".npz", ".npy"):
            return _build_array_dataset(_load_arrays(path))
        return None
    if isinstance(data, Mapping):
        return _build_array_dataset(data)
    if isinstance(data, list | tuple) and len(data) and np.ndim(data[0]):
        is_tensor = np.ndim(data[0]) > 1 or is_2d_sequence or len(set(map(len, data))) > 1
    else:
        min_ndim = 2 if is_2d_sequence else 3
        is_tensor = isinstance(data, np.ndarray) and data.ndim >= min_ndim
    return _build_array_dataset({"x": data}) if is_tensor else None


def _load_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        content = np.load(path, allow_pickle=False)
        if isinstance(content, np.ndarray):
            return {"x": content}
        with content:
            return dict(content)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        cause = getattr(error, "strerror", None) or (
            "it is corrupt or holds Python objects. Save numeric arrays with numpy.savez, and pad "
            "rows of unequal length with NaN"
        )
        raise InputError(f"Cannot read {path}: {cause}.") from None


def _build_array_dataset(named_arrays: Mapping[str, Any]) -> ArrayDataset:
    """Return the training, validation and test splits of `named_arrays`, concatenated in order.

    The test rows are counted in `holdout_count`. Raise InputError if no split is found.
    """
    arrays = {str(name).lower(): array for name, array in named_arrays.items()}
    splits = []
    for suffix in ("_train", "_val", "_valid"):
        if split := _pop_split_arrays(arrays, suffix):
            splits.append(split)
    if not splits:
        unsplit_arrays = _pop_split_arrays(arrays, "")
        if unsplit_arrays:
            splits.append(unsplit_arrays)
    holdout_split = _pop_split_arrays(arrays, "_test")
    if holdout_split:
        splits.append(holdout_split)
    if not splits:
        raise InputError(
            "The arrays must be named x and y, or x_train, y_train, x_test and y_test. These are "
            f"named: {', '.join(arrays) or 'nothing'}."
        )
    return replace(
        _concatenate_splits(splits),
        holdout_count=len(holdout_split.x) if holdout_split else 0,
        unused_array_names=tuple(arrays),
    )


def _pop_split_arrays(arrays: dict[str, Any], suffix: str) -> ArrayDataset | None:
    """Remove the split named by `suffix` from `arrays` and return it, or None if it is absent."""

    def pop_numeric_array(*base_names: str) -> np.ndarray | None:
        for base_name in base_names:
            name = base_name + suffix
            if name in arrays:
                return _to_numeric_array(arrays.pop(name), name)
        return None

    x = pop_numeric_array("x")
    adjacency = pop_numeric_array(*_ADJACENCY_NAMES)
    if adjacency is not None:
        if adjacency.ndim != 3 or adjacency.shape[1] != adjacency.shape[2]:
            raise InputError(
                f"The adjacency must be [graphs, nodes, nodes], not {adjacency.shape}."
            )
        adjacency = np.nan_to_num(adjacency)
        if x is None:  # Without node features, each node that has an edge gets the feature 1.
            x = np.abs(adjacency).max(axis=2, keepdims=True).astype(bool).astype(float)
        if x.shape[:2] != adjacency.shape[:2] or x.ndim > 3:
            raise InputError(
                f"x{suffix} is {x.shape}, which does not fit an adjacency {adjacency.shape}."
            )
        x = np.atleast_3d(x)
    if x is None:
        return None
    y = arrays.pop(f"y{suffix}", None)
    if y is not None and np.shape(y)[:1] != (len(x),):
        raise InputError(
            f"x{suffix} has {len(x):,} rows, but y{suffix} has the shape {np.shape(y)}."
        )
    mask = pop_numeric_array("mask")
    lengths = pop_numeric_array("lengths", "length", "n_nodes")
    valid_mask = _compute_valid_mask(x, mask, lengths, adjacency)
    layout: TensorKind | None = None
    if valid_mask is not None:
        x = np.where(valid_mask[..., None], np.atleast_3d(x), np.float32("nan"))
        if adjacency is None:
            layout = "sequence"
        else:
            layout = "graph"
            adjacency = adjacency * valid_mask[:, None] * valid_mask[:, :, None]
    return ArrayDataset(x, None if y is None else np.asarray(y), adjacency, layout=layout)


def _to_numeric_array(data: Any, name: str) -> np.ndarray:
    """Return `data` as an array. Rows of unequal length are padded with NaN.

    Raise InputError, citing `name`, if it is non-numeric, empty or too large, or contains inf.
    """
    try:
        if isinstance(data, list | tuple) and len(set(map(np.shape, data))) > 1:
            rows = [np.asarray(row, np.float32) for row in data]
            max_length = max(map(len, rows))
            axes = (0, 1) if name.split("_")[0] in _ADJACENCY_NAMES else (0,)
            data = [pad_axes(row, max_length, axes, np.nan) for row in rows]
        array = np.asarray(data)
    except ValueError, TypeError:
        raise InputError(f"The rows of {name} may differ only in their length.") from None
    if array.dtype.kind not in "biuf" or not array.ndim or not array.size:
        raise InputError(f"{name} must hold rows of numbers, not {array.dtype} {array.shape}.")
    check_array_size(*array.shape)
    if np.isinf(array).any():
        raise InputError(f"{name} holds an infinite value. Use NaN for a missing value.")
    return array


def _compute_valid_mask(
    x: np.ndarray, mask: np.ndarray | None, lengths: np.ndarray | None, adjacency: np.ndarray | None
) -> np.ndarray | None:
    """Return a mask of shape (rows, positions) that is False for padding.

    Return None if `mask`, `lengths` and `adjacency` are all None.
    """
    if mask is None and lengths is None:
        if adjacency is None:
            return None
        has_features = np.nan_to_num(x).any(axis=2)
        return np.asarray(has_features | adjacency.any(axis=1) | adjacency.any(axis=2))
    if mask is None and lengths is not None and x.ndim > 1 and lengths.shape == (len(x),):
        mask = np.arange(x.shape[1]) < lengths[:, None] if lengths.max() <= x.shape[1] else None
    if mask is None or mask.shape != x.shape[:2] or x.ndim > 3:
        raise InputError(
            f"x is {x.shape}. It needs a mask of [rows, positions], or one length for each row "
            "that is within its positions."
        )
    return mask.astype(bool)


def _concatenate_splits(splits: list[ArrayDataset]) -> ArrayDataset:
    first_split = splits[0]
    if len(splits) == 1:
        return first_split
    x_arrays = [split.x for split in splits]
    y_arrays = [split.y for split in splits if split.y is not None]
    adjacencies = [split.adjacency for split in splits if split.adjacency is not None]
    if len(y_arrays) not in (0, len(splits)) or len(adjacencies) not in (0, len(splits)):
        raise InputError("Each x array needs its y and its adjacency, if one of them has any.")
    if first_split.x.ndim > 1 and (first_split.layout or np.isnan(first_split.x[:, -1]).any()):
        # Each split may have been padded to its own maximum length.
        max_length = max(x.shape[1] for x in x_arrays)
        x_arrays = [pad_axes(x, max_length, (1,), np.nan) for x in x_arrays]
        adjacencies = [pad_axes(adjacency, max_length, (1, 2), 0.0) for adjacency in adjacencies]
    for name, arrays in (("x", x_arrays), ("y", y_arrays)):
        row_shapes = {array.shape[1:] for array in arrays}
        if len(row_shapes) > 1:
            shapes_text = " and ".join(map(str, sorted(row_shapes)))
            raise InputError(f"The rows of the {name} arrays differ in shape: {shapes_text}.")
    return replace(
        first_split,
        x=np.concatenate(x_arrays),
        y=np.concatenate(y_arrays) if y_arrays else None,
        adjacency=np.concatenate(adjacencies) if adjacencies else None,
    )
