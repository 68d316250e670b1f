"""The training engines' input: scaled rows, with the loss that scores them."""

from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from evowire.losses import Loss

TILE_SIZE = 32  # rows that the kernel processes at once; a batch is a whole number of tiles
_HEAD_ROW_COUNT = 2048  # enough rows to initialize a threshold or a frequency


@dataclass(frozen=True, eq=False)
class Rows:
    """Scaled rows in shuffled order, so any contiguous slice is an unbiased sample."""

    x: np.ndarray  # float32, shape (rows, inputs) or (rows, *axes, inputs)
    y: np.ndarray  # float32, shape (rows, outputs)
    weights: np.ndarray  # float32, shape (rows,)
    loss: Loss
    fold_ids: np.ndarray | None = None  # each row's cross-validation fold
    # Under cross-validation, whether each row is scored by the weights that did not train on it.
    is_out_of_fold: bool = False
    output_floors: np.ndarray | None = None  # shape (rows, outputs), from `Schema.compute_floors`
    # The names of the columns of `x` and `y`, for users' objectives.
    input_names: tuple[str, ...] = ()
    output_names: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.x)

    def __getstate__(self) -> dict[str, object]:
        """Return the fields to pickle. The receiver recomputes the cached arrays."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def is_classification(self) -> bool:
        return self.loss.task == "classification"

    @property
    def class_codes(self) -> np.ndarray:
        """Each row's class code in a classification, shape (rows,)."""
        if self.loss.link.reference_class_count:
            return self.y[:, 0].astype(int)
        return np.asarray(self.y.argmax(axis=1))

    def select_rows(self, row_indices: np.ndarray | slice) -> Rows:
        fold_ids = None if self.fold_ids is None else self.fold_ids[row_indices]
        floors = None if self.output_floors is None else self.output_floors[row_indices]
        x, y, weights = self.x[row_indices], self.y[row_indices], self.weights[row_indices]
        return replace(self, x=x, y=y, weights=weights, fold_ids=fold_ids, output_floors=floors)

    def merge_rows(self, other: Rows) -> Rows:
        order = np.random.default_rng(0).permutation(len(self) + len(other))
        pairs = ((self.x, other.x), (self.y, other.y), (self.weights, other.weights))
        x, y, weights = (np.concatenate(pair)[order] for pair in pairs)
        return Rows(x, y, weights, self.loss)

    def apply_floors(self, outputs: np.ndarray) -> np.ndarray:
        """Return the scaled `outputs`, shape (rows, outputs), clipped below at `output_floors`."""
        return outputs if self.output_floors is None else np.maximum(outputs, self.output_floors)

    def compute_mean_loss(self, outputs: np.ndarray) -> float:
        return self.loss.compute_loss(outputs, self.y, self.weights)

    @cached_property
    def head_rows(self) -> Rows:
        return self.select_rows(slice(_HEAD_ROW_COUNT))

    @cached_property
    def input_columns(self) -> np.ndarray:
        """The transposed inputs: float32, C-contiguous, shape (inputs, rows)."""
        return np.array(self.x.T, np.float32, order="C")

    @cached_property
    def sort_indices(self) -> np.ndarray:
        """The row indices that sort each of `input_columns`, shape (inputs, rows)."""
        return self.input_columns.argsort(axis=1)

    @cached_property
    def tiles(self) -> np.ndarray:
        """The kernel's layout of x, y and the weights. Padding rows have weight 0.

        The array is float32, with shape (tiles, inputs + outputs + 1, TILE_SIZE).
        """
        columns = np.hstack([self.x, self.y, self.weights[:, None]], dtype=np.float32)
        padded = np.pad(columns, ((0, -len(self) % TILE_SIZE), (0, 0)), mode="wrap")
        padded[len(self) :, -1] = 0.0
        return np.ascontiguousarray(
            padded.reshape(-1, TILE_SIZE, columns.shape[1]).transpose(0, 2, 1)
        )
