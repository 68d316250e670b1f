"""The in-memory form of non-tabular data: images, sequences and graphs."""

import math
from dataclasses import dataclass

import numpy as np

from evowire.data.layouts import TensorKind
from evowire.errors import InputError

MAX_VALUES = 250_000_000  # This is one gigabyte in float32.


@dataclass(frozen=True)
class ArrayDataset:
    x: np.ndarray  # shape (rows, ...); padding is NaN, or zero if the source has no lengths
    y: np.ndarray | None = None
    adjacency: np.ndarray | None = None  # shape (rows, nodes, nodes)
    holdout_count: int = 0  # the number of trailing rows that are the source's own test set
    layout: TensorKind | None = None  # None unless the source determines it
    has_node_labels: bool = False  # whether the first channel holds node labels
    has_high_bit_depth: bool = False
    file_names: tuple[str, ...] = ()
    unused_array_names: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def check_array_size(*shape: int) -> None:
    if math.prod(shape) > MAX_VALUES:
        shape_text = " × ".join(f"{size:,}" for size in shape)
        raise InputError(
            f"The data would have {shape_text} values, and the limit is {MAX_VALUES:,}. Use fewer "
            "or smaller rows."
        )


def pad_axes(x: np.ndarray, length: int, axes: tuple[int, ...], fill_value: float) -> np.ndarray:
    """Pad the end of each of `axes` to `length` with `fill_value`. A padded copy is float32."""
    if all(x.shape[axis] >= length for axis in axes):
        return x
    pad_widths = [(0, length - size if axis in axes else 0) for axis, size in enumerate(x.shape)]
    return np.pad(x.astype(np.float32), pad_widths, constant_values=fill_value)
