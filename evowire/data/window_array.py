"""Overlapping windows of one array, without a copy of each."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


@dataclass(frozen=True, eq=False)
class WindowArray:
    """An array view of shape (windows, window_size, columns). Indexing copies the selection."""

    samples: np.ndarray  # (rows, columns)
    start_indices: np.ndarray  # each window's first row
    window_size: int

    def __len__(self) -> int:
        return len(self.start_indices)

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.start_indices), self.window_size, self.samples.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return self.samples.dtype

    def __getitem__(self, key: Any) -> np.ndarray:
        rows, *other_axes = key if isinstance(key, tuple) else (key,)
        if rows is Ellipsis:
            rows, other_axes = slice(None), [Ellipsis, *other_axes]
        all_windows = sliding_window_view(self.samples, self.window_size, axis=0).transpose(0, 2, 1)
        return np.asarray(all_windows[:, *other_axes][self.start_indices[rows]])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)
